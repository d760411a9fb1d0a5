"""`qmoe inspect`"""

from typing import TYPE_CHECKING, Annotated

from rich.filesize import decimal
from typer import Argument, Option

from ..display import (
    format_counts,
    get_memory_facts,
    get_node_assignment_facts,
    show_facts,
    show_json,
    show_lines,
)
from ..options import ExpertsOn, Json
from .export import show_estimate

if TYPE_CHECKING:
    from ...inspection import Inspection


def inspect(
    target: Annotated[str, Argument(metavar="DIR|MODEL", help="An export, an ONNX file or a checkpoint.")],
    provider: Annotated[
        str | None, Option(metavar="P", help="Load the export there, and say which nodes run where.")
    ] = None,
    experts_on: ExpertsOn = None,
    json: Json = False,
) -> None:
    """Describe an export, or what exporting a checkpoint would give."""
    from ... import inspection

    result = inspection.inspect(target, provider=provider, experts_on=experts_on)
    if json:
        show_json(result)
    elif isinstance(result, inspection.Inspection):
        show_inspection(result)
    else:
        show_estimate(result)


def show_inspection(report: "Inspection") -> None:
    recipe = report.recipe
    show_facts(
        {
            "Graph": report.graph,
            "Source": report.source,
            "Revision": report.revision,
            "Weights": decimal(report.weight_bytes),
            **get_memory_facts(report),
            "QMoE nodes": report.qmoe_nodes,
            "Experts": "\n".join(f"{count} x {form}" for form, count in report.experts.items()),
            "Other matrices": recipe and f"{recipe.dense_bits} bits",
            "Overrides": recipe and " ".join(map(str, recipe.overrides)),
            "Calibration": recipe and recipe.calibration,
            "Operators": format_counts(report.operators),
            "Our kernels take": format_counts(report.claimed) or "nothing",
            "Our kernels leave": "\n".join(f"{count} x {reason}" for reason, count in report.left.items()),
            "Providers": ", ".join(name for name, reason in report.objections.items() if not reason),
            **{f"Not {name}": reason and f"it {reason}" for name, reason in report.objections.items()},
            **get_node_assignment_facts(report.placement or {}),
        }
    )
    show_lines(*report.notes)
