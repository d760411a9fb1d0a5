"""Preconditions of calibration. Most are checked before any weight is downloaded or quantized."""

from typing import Any

from torch import Tensor

from ....custom_ops.errors import InputError
from ....runtime.model_format.file_names import CPU_GRAPH_FILE
from ...graph import Graphs, build_meta_model
from ...graph.step import PAST
from ...verification.layerwise import LayerwiseModel
from ...writer.graphs import compute_footprint
from .text import choose_sampling_budget


def check_can_calibrate(
    config: Any, graphs: Graphs, is_self_calibration: bool, memory: str | int | None
) -> None:
    if not LayerwiseModel(build_meta_model(config)).experts:
        raise InputError(f"Calibration does not cover {config.model_type} models. Export without it.")
    if not is_self_calibration:
        return
    if not any(str(value.name).startswith(PAST) for value in graphs.models[CPU_GRAPH_FILE].graph.inputs):
        raise InputError("This model cannot write its own calibration text. Name a text file.")
    choose_sampling_budget(compute_footprint(graphs.models[CPU_GRAPH_FILE], graphs.plan), memory)


def check_finite(inputs: Tensor, location: str) -> Tensor:
    if not inputs.isfinite().all():
        raise InputError(f"The model's activations are not finite at {location}. Check the checkpoint.")
    return inputs
