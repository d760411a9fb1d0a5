"""Aggregates an export's per-token comparisons into a Validation."""

import math
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import numpy as np

from ...export.manifest import get_tool_versions
from .original import ReferenceModel
from .original.loading import describe_unchecked_reader
from .references import ReferenceExport
from .results import Continuation, Validation, WorstToken
from .runs import ExportUnderTest, ValidationRun
from .scoring import Comparison, ReferenceResults, Scores, compute_mean_kl, compute_perplexity
from .windows import Window

WORST_TOKEN_COUNT = 12
CONTEXT_TOKEN_COUNT = 16

Decode = Callable[[list[int]], str]


def summarize_run(
    run: ValidationRun,
    reference: ReferenceModel | ReferenceExport,
    reference_results: ReferenceResults,
    scores: Scores,
) -> Validation:
    """The result has no checks or advice yet."""
    export, text = run.export, run.text
    total = Comparison.concatenate(scores.total[window] for window in text.short)
    notes = describe_unchecked_reader(reference_results.unchecked_reader)
    if text.unreached_lengths:
        lengths = " and ".join(f"{length:,}" for length in text.unreached_lengths)
        notes += (
            f"The model computes in another way past {lengths} tokens, which no run here reached. More "
            "--windows allow a longer run, if it fits in memory.",
        )
    return Validation(
        model=str(export.directory.path),
        reference=reference.name,
        reference_revision=reference.revision,
        reference_adapter=reference.adapter,
        **_get_manifest_fields(export),
        provider=export.session_config.provider.name,
        cache=export.cache,
        layer_cache_types=export.layer_cache_types,
        text=text.name,
        text_digest=text.digest,
        versions=get_tool_versions(),
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        tokens=len(total.kl),
        mean_kl=float(total.kl.mean(dtype=np.float64)),
        kl_standard_error=float(total.kl.std()) / math.sqrt(len(total.kl)),
        p99_kl=float(np.percentile(total.kl, 99)),
        top1_agreement=float(np.mean(total.top_tokens[:, 0] == total.top_tokens[:, 1])),
        perplexity=compute_perplexity(total.loss),
        reference_perplexity=compute_perplexity(total.reference_loss),
        quantization_kl=compute_mean_kl(scores.quantization, text.short),
        implementation_kl=compute_mean_kl(scores.implementation, text.short),
        decode_kl=compute_mean_kl(scores.total, run.generations),
        cache_kl=compute_mean_kl(scores.cache, run.generations),
        long_run_tokens=len(text.long.tokens) if text.long else None,
        long_run_kl=compute_mean_kl(scores.total, [text.long]),
        long_run_implementation_kl=compute_mean_kl(scores.implementation, [text.long]),
        layers=reference_results.layers,
        tied_layers=reference_results.tied_layers,
        worst_tokens=_find_worst_tokens(text.short, total, export.decode),
        continuations=tuple(
            _create_continuation(window, scores.total[window], export.decode) for window in run.generations
        ),
        notes=notes,
        unchecked_reader=reference_results.unchecked_reader,
    )


def _get_manifest_fields(export: ExportUnderTest) -> dict[str, Any]:
    """Empty for another tool's directory, which has no manifest."""
    if not (manifest := export.manifest):
        return {}
    return {
        "source": manifest.source,
        "revision": manifest.revision,
        "adapter": manifest.adapter,
        "adapter_revision": manifest.adapter_revision,
        "recipe": asdict(manifest.recipe)
        | {"overrides": [str(override) for override in manifest.recipe.overrides]},
        "weight_bytes": manifest.plan.size,
        "export_id": manifest.checksums.export_id if manifest.checksums else None,
        "export_versions": manifest.versions,
    }


def _create_continuation(window: Window, comparison: Comparison, decode: Decode) -> Continuation:
    """Up to the first disagreement, the reference's choices on this text are its own greedy generation."""
    differing = np.flatnonzero(comparison.top_tokens[:, 0] != window.targets)
    prompt, generated = window.tokens[: window.positions[0] + 1], window.targets.tolist()
    return Continuation(
        decode(prompt), decode(generated), len(generated), int(differing[0]) if differing.size else None
    )


def _find_worst_tokens(windows: list[Window], total: Comparison, decode: Decode) -> tuple[WorstToken, ...]:
    contexts = [
        window.tokens[: end + 1][-CONTEXT_TOKEN_COUNT:] for window in windows for end in window.positions
    ]

    def describe_token(index: int) -> WorstToken:
        original, exported = (
            _decode_token(token, contexts[index], decode) for token in total.top_tokens[index].tolist()
        )
        probabilities = [*total.reference_probabilities[index].tolist(), *total.probabilities[index].tolist()]
        return WorstToken(float(total.kl[index]), decode(contexts[index]), original, exported, *probabilities)

    return tuple(map(describe_token, np.argsort(-total.kl)[:WORST_TOKEN_COUNT]))


def _decode_token(token: int, context: list[int], decode: Decode) -> str:
    """Decoded after `context`, which preserves a leading space. Special tokens decode to nothing."""
    before, after = decode(context), decode([*context, token])
    return (after[len(before) :] if after.startswith(before) else decode([token])) or f"<token {token}>"
