"""Export a PyTorch model of the user's own, with PyTorch's exporter for all but its MoE blocks."""

import contextlib
import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import nn

from ...custom_ops.errors import InputError
from ...custom_ops.graph.domains import OPSET
from ...custom_ops.torch.probe import use_eval_mode
from ..checkpoint.parameters import ModuleWeights
from ..graph.lowering import CPU, Lowering, Planner, replace_placeholders
from ..graph.routing_signs import mark_signed_routing
from ..graph.specs import PLACEHOLDER
from ..quantization.config import FLOAT_BITS, QuantizationConfig
from ..writer.staging import stage_output
from .blocks import Block, open_blocks
from .matrices import mark_matrices
from .saving import FILES, release_names, save_export


def export_module(
    model: nn.Module,
    inputs: Sequence[Any],
    output: str | os.PathLike[str],
    *,
    bits: int = 4,
    block_size: int | None = None,
    dense_bits: int = FLOAT_BITS,
    overrides: Iterable[str] = (),
    force: bool = False,
    **options: Any,
) -> Path:
    """Export a float32 `model`, traced on the example `inputs`, to a directory. Returns the ONNX file's path.

    Each MoE block is checked against its own code and becomes a QMoE node; `model` stays as it is. With
    `dense_bits` the other matrices are quantized too. `options`, such as `dynamic_shapes`, go to
    `torch.onnx.export`.
    """
    recipe, name = (
        QuantizationConfig.from_options(bits, block_size, dense_bits, overrides),
        type(model).__name__,
    )
    if isinstance(inputs, torch.Tensor):
        raise InputError("inputs is a tensor. Pass the model's arguments in a tuple, as in (x,).")
    if any(parameter.dtype != torch.float32 for parameter in model.parameters()):
        raise InputError(f"{name} has parameters that are not float32. Pass model.float().")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError(f"The weights of {name} are offloaded or not loaded. Load the whole model first.")
    with stage_output(output, force) as staging, use_eval_mode(model):
        staging.check_output(FILES)
        blocks = open_blocks(model, lambda: model(*inputs, **options.get("kwargs") or {}))
        exported, weights = _trace(model, inputs, options, blocks), ModuleWeights(model)
        mark_signed_routing(exported.graph)
        lowering = Lowering(exported.graph, CPU, Planner(recipe))
        release_names(exported.graph, mark_matrices(lowering, weights.names))
        replace_placeholders(lowering)
        recipe.check_overrides_apply(lowering.planner.used_roles)
        save_export(exported, lowering.planner, weights, name, staging)
    return staging.output / CPU.file


def _trace(
    model: nn.Module, inputs: Sequence[Any], options: dict[str, Any], blocks: dict[str, Block]
) -> ir.Model:
    """Each block leaves the placeholder that lowering expects."""
    with contextlib.ExitStack() as stack:
        for block in blocks.values():
            # The exporter names a model's inputs after its forward method's parameters.
            forward = functools.wraps(block.module.forward)(functools.partial(block.run_traceable))
            stack.enter_context(mock.patch.object(block.module, "forward", forward))
        options = {"verbose": False, **options, "opset_version": OPSET, "optimize": False}
        program = torch.onnx.export(model, tuple(inputs), **options)
    assert program
    ClearMetadataAndDocStringPass()(program.model)  # they quote the user's source lines, with their paths
    for node in program.model.graph.all_nodes():
        if node.domain == PLACEHOLDER:
            path = node.attributes["path"].as_string()
            if node.graph is not program.model.graph:
                raise InputError(f"Cannot export {path}, which runs inside a branch or a loop of the graph.")
            node.meta["spec"] = blocks[path].describe(node.attributes["k"].as_int())
    return program.model
