"""A validation's metadata and metrics as text, which the terminal and the report share."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from ..advice import COMPONENT_NAMES
from ..encoders import TaskValidation
from ..results import Attribution, Validation, WorstToken

WORST_TOKEN_HEADINGS = ("KL", "After", "Token", "Reference", "Export")
_WHITESPACE_SYMBOLS = {" ": "·", "\n": "↵", "\t": "→"}
_REPORTED_PACKAGES = ("qmoe", "onnxruntime", "transformers", "torch")


def format_metadata(result: Validation) -> dict[str, str]:
    """What was validated, and how."""
    fields = {
        "Export": result.model + (f" (id {result.export_id})" if result.export_id else ""),
        "Source": result.source and _format_revision(result.source, result.revision),
        "Adapter": result.adapter and _format_revision(result.adapter, result.adapter_revision),
        "Recipe": result.recipe and format_recipe(result.recipe),
        "Exported with": result.export_versions and _format_versions(result.export_versions),
        "Reference": _format_revision(result.reference, result.reference_revision)
        + (f", with the adapter {result.reference_adapter}" if result.reference_adapter else ""),
        "Text": f"{result.text} (digest {result.text_digest})",
        "Provider": result.provider + (f", with a cache of {_format_cache(result)}" if result.cache else ""),
        "Validated with": _format_versions(result.versions),
        "Date": result.date,
    }
    return {name: value for name, value in fields.items() if value}


def format_metrics(result: Validation) -> dict[str, str]:
    parts = {
        "First window: KL from quantization": result.quantization_kl,
        "First window: KL from the implementation": result.implementation_kl,
        "KL of cached decode": result.decode_kl,
        f"KL at the end of {result.long_run_tokens or 0:,} tokens": result.long_run_kl,
    }
    metrics = {
        "Tokens scored": f"{result.tokens:,}",
        "Mean KL": f"{result.mean_kl:.4f} (standard error {result.kl_standard_error:.4f})",
        "99th-percentile KL": f"{result.p99_kl:.4f}",
        **{name: f"{kl:.4f}" for name, kl in parts.items() if kl is not None},
        "Top-1 agreement": f"{result.top1_agreement:.1%}",
        "Perplexity": f"{result.perplexity:.3f}",
        "Reference perplexity": f"{result.reference_perplexity:.3f}",
    }
    if result.continuations:
        metrics["Greedy tokens before parting"] = ", ".join(run.agreement for run in result.continuations)
    return metrics


def format_verdict(results: Sequence[Validation | TaskValidation]) -> str:
    """The verdict on all of `results`. A pass says so if the exporter's reader was not checked."""
    failure_count = sum(not result.passed for result in results)
    if failure_count:
        return "Failed" if len(results) == 1 else f"Failed: {failure_count} of {len(results)} exports"
    verdict = "Passed" if len(results) == 1 else f"Passed: all {len(results)} exports"
    if kinds := dict.fromkeys(result.unchecked_reader for result in results if result.unchecked_reader):
        return f"{verdict}, but the reading of {' and '.join(kinds)} was not checked"
    return verdict


def format_attribution(attribution: Attribution) -> list[tuple[str, str]]:
    """A table of the components, headings first."""
    rows = [(COMPONENT_NAMES[name], f"{kl:.4f}") for name, kl in attribution.component_kl.items()]
    return [
        ("Component", f"KL on {attribution.window}"),
        *rows,
        ("all together", f"{attribution.total_kl:.4f}"),
    ]


def format_comparison_table(results: Sequence[Validation]) -> list[tuple[str, ...]]:
    """A table of several exports, headings first."""
    rows = [
        (
            result.model + (f" (adapter {result.adapter})" if result.adapter else ""),
            format_recipe(result.recipe) if result.recipe else "",
            f"{result.weight_bytes / 1e6:,.0f} MB" if result.weight_bytes else "",
            f"{result.mean_kl:.4f}",
            f"{result.top1_agreement:.1%}",
            f"{result.perplexity:.3f}",
            "passed" if result.passed else "FAILED",
        )
        for result in results
    ]
    return [("Export", "Recipe", "Weights", "Mean KL", "Top-1", "Perplexity", ""), *rows]


def format_worst_token(token: WorstToken) -> list[tuple[str, ...]]:
    """The likeliest token of each model, with the probability that each gives it."""
    choices = {
        token.original: (token.original_probability, token.original_probability_in_export),
        token.exported: (token.exported_probability_in_original, token.exported_probability),
    }
    starts = [(f"{token.kl:.3f}", escape_whitespace(token.context)), ("", "")]
    return [
        (*start, escape_whitespace(text), *(f"{probability:.1%}" for probability in both))
        for start, (text, both) in zip(starts, choices.items(), strict=False)
    ]


def escape_whitespace(text: str) -> str:
    """Replace spaces, newlines and tabs with symbols, and escape other invisible characters."""

    def escape_character(character: str) -> str:
        hidden = unicodedata.category(character)[0] in "CZ"
        return _WHITESPACE_SYMBOLS.get(character) or (ascii(character)[1:-1] if hidden else character)

    return "".join(map(escape_character, text))


def format_recipe(fields: Mapping[str, Any]) -> str:
    """As options of `qmoe export`."""
    options = []
    for name, value in fields.items():
        option = "--override" if name == "overrides" else f"--{name.replace('_', '-')}"
        values = value if isinstance(value, list) else [value]
        options += [option if item is True else f"{option} {item}" for item in values if item]
    return " ".join(options)


def _format_cache(result: Validation) -> str:
    """The type of the cache, with the attention layers that are wider than int8."""
    if not result.layer_cache_types:
        return str(result.cache)
    descriptions = ["int8"] if "int8" in result.layer_cache_types else []
    for wide_type in sorted(set(result.layer_cache_types) - {"int8"}):
        indices = [str(index) for index, name in enumerate(result.layer_cache_types) if name == wide_type]
        descriptions.append(f"{wide_type} in attention layer {', '.join(indices)}")
    return f"{result.cache} ({'; '.join(descriptions)})"


def _format_revision(name: str, revision: str | None) -> str:
    return f"{name} at {revision}" if revision else name


def _format_versions(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{tool} {versions[tool]}" for tool in _REPORTED_PACKAGES if tool in versions)
