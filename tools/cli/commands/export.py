"""`qmoe export`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.filesize import decimal
from typer import Argument, Option

from ..display import get_memory_facts, show_facts, show_lines
from ..progress_bars import open_progress_bars

if TYPE_CHECKING:
    from ....export import Estimate, ExportResult


def export(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A Hub id, a checkpoint's directory, or an ONNX file.")
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="The output directory.")
    ] = None,
    revision: Annotated[
        str | None, Option(metavar="REV", help="A branch, tag or commit of the model on the Hub.")
    ] = None,
    adapter: Annotated[
        str | None, Option(metavar="DIR", help="A LoRA adapter to merge in: a directory or a Hub id.")
    ] = None,
    bits: Annotated[int, Option(metavar="4|8", help="Bits for each expert weight.")] = 4,
    block_size: Annotated[
        int | None, Option(metavar="32|64|128", help="Weights for each scale. Default: 32, or 128 at 8 bits.")
    ] = None,
    dense_bits: Annotated[
        int | None, Option(metavar="4|5|6|8|32", help="Bits for the other matrices: 6, or 8 with --bits 8.")
    ] = None,
    override: Annotated[
        list[str] | None,
        Option(
            metavar="ROLE[:LAYERS]=BITS[/BLOCK]", help="Another precision, as in experts:0,20-23=8. Repeats."
        ),
    ] = None,
    calibration: Annotated[
        str | None,
        Option(
            metavar="FILE|self", help="Lose less by fitting to text, JSON Lines, or the model's own writing."
        ),
    ] = None,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="The memory limit of generating text for --calibration self."),
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Quantize on the workers of this dask scheduler.")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run Python code that comes with the checkpoint.")
    ] = False,
    portable: Annotated[
        bool, Option("--portable", help="Convert codes that only CPUs run (MXFP4, zero points), for GPUs.")
    ] = False,
    keep_mxfp4: Annotated[
        bool, Option("--keep-mxfp4", help="Refuse the export unless the experts are MXFP4 and stay so.")
    ] = False,
    stream: Annotated[
        bool,
        Option("--stream", help="Download a few shards at a time, and delete each once it is converted."),
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check and print sizes; fetch no weights.")] = False,
    force: Annotated[bool, Option("--force", help="Replace an earlier export in DIR.")] = False,
) -> None:
    """Export a checkpoint to ONNX with quantized experts."""
    from ....custom_ops.errors import InputError

    if output is None and not dry_run:
        raise InputError("Name the output directory with -o DIR.")
    from ....export import estimate_export, export_model

    plan: dict[str, Any] = {"bits": bits, "block_size": block_size, "dense_bits": dense_bits}
    plan |= {"overrides": override or (), "keep_mxfp4": keep_mxfp4, "portable": portable}
    plan |= {"revision": revision, "adapter": adapter, "calibration": calibration}
    plan |= {"trust_remote_code": trust_remote_code}
    if dry_run or output is None:
        show_estimate(estimate_export(model, **plan))
        return
    with open_progress_bars() as progress:
        result = export_model(
            model,
            output,
            memory=memory,
            stream=stream,
            force=force,
            scheduler=scheduler,
            progress=progress,
            **plan,
        )
    show_export(result)


def show_export(result: "ExportResult") -> None:
    show_lines(f"Exported {decimal(result.weight_bytes)} of weights to {result.folder}", *result.notes)


def show_estimate(estimate: "Estimate") -> None:
    show_facts(
        {
            "Family": estimate.model_type,
            "Layers": estimate.layers,
            "Experts": f"top {estimate.top_k} of {estimate.experts}",
            "Parameters": f"{estimate.parameters:,}",
            "Checkpoint": decimal(estimate.source_bytes),
            "Exported weights": decimal(estimate.output_bytes),
            "Memory to export": decimal(estimate.export_memory),
            **get_memory_facts(estimate),
        }
    )
    show_lines(*estimate.notes)
