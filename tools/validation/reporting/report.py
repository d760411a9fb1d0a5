"""Writes validations as one HTML page that needs no other file."""

import base64
import io
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ....custom_ops.errors import InputError
from ..results import LayerResult, Validation
from . import formatting

_LOCAL_ERRORS = {
    "output_error": "original against export",
    "quantization_error": "quantization",
    "implementation_error": "implementation",
}
_ACCUMULATED = {"drift": "error of the experts' input", "route_changes": "chosen experts that differ"}


def write_report(results: Sequence[Validation], path: Path) -> None:
    source = resources.files(__name__.rpartition(".")[0]).joinpath("report.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    page = template.render(results=results, formatting=formatting, plots=_render_plots)
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file.") from error


def _render_plots(layers: Sequence[LayerResult]) -> dict[str, str]:
    return {"errors": _to_data_url(_plot_errors(layers)), "load": _to_data_url(_plot_expert_load(layers))}


def _plot_errors(layers: Sequence[LayerResult]) -> Figure:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    local_axes, accumulated_axes, share_axes = figure.subplots(1, 3)
    layer_indices = [layer.layer for layer in layers]
    for axes, series in ((local_axes, _LOCAL_ERRORS), (accumulated_axes, _ACCUMULATED)):
        for (field, label), style in zip(series.items(), ("o-", ".--", ".-"), strict=False):
            if getattr(layers[0], field) is not None:
                axes.plot(
                    layer_indices,
                    [getattr(layer, field) for layer in layers],
                    style,
                    label=label,
                    markersize=4,
                )
        axes.legend(frameon=False)
    share_axes.bar(layer_indices, [layer.loss_share for layer in layers])
    titles = ("Each layer's experts alone", "Accumulated up to the layer", "Share of the experts' error")
    for axes, title in zip(figure.axes, titles, strict=True):
        axes.set(title=title, xlabel="layer", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _plot_expert_load(layers: Sequence[LayerResult]) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    axes = figure.subplots()
    max_expert_count = max(len(layer.expert_load) for layer in layers)
    rows = [
        [share * len(layer.expert_load) for share in layer.expert_load]
        + [0] * (max_expert_count - len(layer.expert_load))
        for layer in layers
    ]
    figure.colorbar(axes.imshow(rows, aspect="auto", cmap="Blues", vmin=0), label="times an even share")
    ticks = range(0, len(layers), len(layers) // 12 + 1)
    axes.set_yticks(ticks, [str(layers[row].layer) for row in ticks])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="expert", ylabel="layer")
    return figure


def _to_data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
