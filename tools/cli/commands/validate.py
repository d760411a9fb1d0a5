"""`qmoe validate`"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from ..display import show_facts, show_json, show_lines, show_table
from ..options import Json, with_load_options
from ..progress_bars import open_progress_bars

if TYPE_CHECKING:
    from ...validation import TaskValidation, Validation

CHECK_FAILED = 1
_WORST_TOKENS_SHOWN = 3
_LAYER_COLUMNS = {
    "Error": "output_error",
    "Quantizing": "quantization_error",
    "Kernel": "implementation_error",
    "Share": "loss_share",
    "Drift": "drift",
    "Rerouted": "route_changes",
}
_TASK_METRICS = {
    "Mean KL": ("mean_kl", ".4f"),
    "Same top choice": ("top1_agreement", ".1%"),
    "Mean cosine": ("mean_cosine", ".4f"),
    "Worst cosine": ("worst_cosine", ".4f"),
    "Same nearest text": ("neighbour_agreement", ".1%"),
    "Output error": ("output_error", ".1%"),
}


@dataclass(frozen=True)
class _ValidationSet:
    passed: bool
    results: "list[Any]"


@with_load_options
def validate(
    model_directories: Annotated[
        list[Path],
        Argument(metavar="DIR...", help="An export's directory, or several of one model to compare."),
    ],
    reference: Annotated[
        str | None,
        Option(metavar="MODEL", help="The original, or another export. Default: what DIR was exported from."),
    ] = None,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Text or JSON Lines to score. Default: a short sample.")
    ] = None,
    windows: Annotated[int, Option(metavar="N", help="Score at most this many runs of 512 tokens.")] = 8,
    max_kl: Annotated[
        float | None, Option(metavar="KL", help="Fail above this mean KL. The default follows from the bits.")
    ] = None,
    layers: Annotated[bool, Option(help="Check each layer, and say where the loss comes from.")] = True,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with plots.")] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run Python code that comes with the original.")
    ] = False,
    json: Json = False,
    *,
    load_options: dict[str, Any],
) -> None:
    """Measure how close an export stays to the original. Exits with 1 if a check fails."""
    # Each layer of the original takes fresh memory, which huge pages give far faster. torch reads this once.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from ... import validation

    with open_progress_bars() as progress:
        results = validation.validate_all(
            model_directories,
            reference=reference,
            text=text,
            windows=windows,
            max_kl=max_kl,
            layers=layers,
            report=report,
            trust_remote_code=trust_remote_code,
            progress=progress,
            **load_options,
        )
    passed = all(result.passed for result in results)
    validation_set = _ValidationSet(passed, list(results))
    if json:
        show_json(results[0] if len(results) == 1 else validation_set)
    elif isinstance(results[0], validation.TaskValidation):
        for result in validation_set.results:
            _show_task(result)
    elif len(results) == 1:
        _show_result(results[0])
    else:
        _show_comparison(validation_set)
    if not passed:
        raise typer.Exit(CHECK_FAILED)


def _show_result(result: "Validation") -> None:
    from ...validation.reporting import formatting

    show_lines(*(f"{name}: {value}" for name, value in formatting.format_metadata(result).items()))
    if result.layers:
        rows = (
            (
                item.layer,
                item.bits,
                *(_format_percent(getattr(item, field)) for field in _LAYER_COLUMNS.values()),
            )
            for item in result.layers
        )
        show_table(("Layer", "Bits", *_LAYER_COLUMNS), rows)
    worst = result.worst_tokens[:_WORST_TOKENS_SHOWN]
    show_table(
        formatting.WORST_TOKEN_HEADINGS,
        (row for item in worst for row in formatting.format_worst_token(item)),
    )
    show_facts(formatting.format_metrics(result))
    if result.attribution:
        headings, *rows = formatting.format_attribution(result.attribution)
        show_table(headings, rows)
    _show_verdict(result)


def _show_task(result: "TaskValidation") -> None:
    show_lines(f"Model: {result.model}", f"Task: {result.task}", f"Reference: {result.reference}")
    if result.adapter:
        show_lines(f"Adapter: {result.adapter}")
    show_lines(f"Text: {result.text} ({result.texts} texts)", f"Provider: {result.provider}")
    metrics = {name: (getattr(result, field), spec) for name, (field, spec) in _TASK_METRICS.items()}
    show_facts({name: format(value, spec) for name, (value, spec) in metrics.items() if value is not None})
    _show_verdict(result)


def _show_verdict(result: "Validation | TaskValidation") -> None:
    from ...validation.reporting import formatting

    show_table(
        ("Check", "Value", "Limit", ""),
        (
            (check.name, f"{check.value:.4f}", f"{check.limit:g}", "ok" if check.passed else "FAILED")
            for check in result.checks
        ),
    )
    show_lines(
        *(
            f"The worst {check.name} is in {check.where}."
            for check in result.checks
            if check.where and not check.passed
        )
    )
    show_lines(*result.notes, *result.advice, f"{formatting.format_verdict([result])}.")


def _show_comparison(validation_set: _ValidationSet) -> None:
    from ...validation.reporting import formatting

    metadata = formatting.format_metadata(validation_set.results[0])
    show_lines(*(f"{name}: {metadata[name]}" for name in ("Reference", "Text", "Validated with", "Date")))
    headings, *rows = formatting.format_comparison_table(validation_set.results)
    show_table(headings, rows)
    show_lines(*dict.fromkeys(note for result in validation_set.results for note in result.notes))
    for result in (result for result in validation_set.results if not result.passed):
        failed = ", ".join(check.name for check in result.checks if not check.passed)
        show_lines(f"{result.model} failed on: {failed}.", *result.advice)
    show_lines(f"{formatting.format_verdict(validation_set.results)}.")


def _format_percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.1%}"
