"""Preserves a checkpoint's codes that the portable format cannot represent: MXFP4, and zero points.

Only CPU kernels read those forms, so such an export has no graph for GPUs.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...custom_ops.errors import InputError
from ...custom_ops.formats.quantized_matrix import BLOCK_SIZES
from ...runtime.model_format.file_names import CPU_GRAPH_FILE, GPU_GRAPH_FILE
from ..checkpoint.formats import mxfp4
from ..checkpoint.parameters import Weights
from ..plan import Plan, QuantizedEntry
from ..quantization.assembly import view_parts
from ..quantization.config import QuantizationConfig, Role
from ..quantization.requantize import get_source_formats
from .pipeline import Graphs

# Input indices of each operator's matrices. The scales follow the codes.
_CODES = {"QMoE": (2, 5), "MatMulNBits": (1,)}
_ZERO_POINTS = {"QMoE": (11, 12), "MatMulNBits": (3,)}
_EXPERT_FACTORS = (15, 16)
_E8M0_IR_VERSION = 12  # the first with the type of MXFP4's scales


def keep_exact_codes(graphs: Graphs, weights: Weights, recipe: QuantizationConfig) -> Graphs:
    """Switch each node whose source has the width of its entries. The others convert their weights."""
    if recipe.portable or recipe.calibration:
        return graphs
    if (model := graphs.models.get(CPU_GRAPH_FILE)) is None:  # an encoder and a decoder
        if recipe.keep_mxfp4:
            raise InputError("The experts of this model cannot stay MXFP4. Leave out --keep-mxfp4.")
        return graphs
    planned = {entry.name: entry for entry in graphs.plan.entries if isinstance(entry, QuantizedEntry)}
    exact_entries: dict[str, QuantizedEntry] = {}
    for node in model.graph:
        entries = _get_exclusive_entries(node, planned, graphs.plan)
        if entries and node.op_type == "QMoE" and _can_be_mxfp4(entries, weights):
            exact_entries |= {entry.name: entry for entry in _use_mxfp4(model, node, entries)}
        elif node.op_type == "QMoE" and recipe.keep_mxfp4:
            raise InputError(
                "This is not an MXFP4 checkpoint, or its experts cannot stay so. Leave out --keep-mxfp4."
            )
        elif entries and _needs_zero_points(entries, weights):
            if node.op_type == "QMoE" and not recipe.has_explicit_block_size(Role.EXPERTS, entries[0].layer):
                entries = _use_max_block_size(node, entries, weights)
            exact_entries |= {entry.name: entry for entry in _use_zero_points(model.graph, node, entries)}
    if not exact_entries:
        return graphs
    description = (
        "MXFP4 codes" if any(entry.mxfp4 for entry in exact_entries.values()) else "codes and zero points"
    )
    note = (
        f"The checkpoint's {description} are kept exactly. They run on CPUs only, so there is no "
        f"{GPU_GRAPH_FILE}. For a GPU, export with --portable, which converts them and adds some error."
    )
    plan = _update_plan(model.graph, graphs.plan, exact_entries)
    return replace(graphs, models={CPU_GRAPH_FILE: model}, plan=plan, notes=(*graphs.notes, note))


def _get_exclusive_entries(
    node: ir.Node, planned: Mapping[str, QuantizedEntry], plan: Plan
) -> list[QuantizedEntry]:
    """A node's quantized matrices; none if something else reads them too, as with a tied head."""
    values = [node.inputs[input_index] for input_index in _CODES.get(node.op_type, ())]
    names = [str(value.name) for value in values if value is not None and len(value.uses()) == 1]
    is_exclusive = len(names) == len(values) and all(
        n in planned and n not in plan.aliases.values() for n in names
    )
    return [planned[name] for name in names] if is_exclusive else []


def _can_be_mxfp4(entries: list[QuantizedEntry], weights: Weights) -> bool:
    return all(
        (entry.bits, entry.block_size) == (4, mxfp4.BLOCK_SIZE)
        and all(part.scale == 1 for part in entry.parts)
        and (formats := get_source_formats(view_parts(entry, weights.tensors), entry.block_size))
        and all(source_format.is_float for source_format in formats)
        for entry in entries
    )


def _needs_zero_points(entries: list[QuantizedEntry], weights: Weights) -> bool:
    """Wider codes need none, since they can represent a code minus its zero point."""
    return all(
        not any(part.level_bits for part in entry.parts)
        and (formats := get_source_formats(view_parts(entry, weights.tensors), entry.block_size))
        and all(
            source_format.has_zero_points and source_format.bits == entry.bits for source_format in formats
        )
        for entry in entries
    )


def _use_max_block_size(
    node: ir.Node, entries: list[QuantizedEntry], weights: Weights
) -> list[QuantizedEntry]:
    """Blocks as long as the source's groups repeat no scale, which more than pays for the zero points."""
    size = max(
        size
        for size in BLOCK_SIZES
        if all(
            e.columns % size == 0 and get_source_formats(view_parts(e, weights.tensors), size)
            for e in entries
        )
    )
    node.attributes.add(ir.AttrInt64("block_size", size))
    for input_index, entry in zip(_CODES["QMoE"], entries, strict=True):
        _get_scales(node, input_index).shape = ir.Shape([entry.count, entry.rows, entry.columns // size])
    return [replace(entry, block_size=size) for entry in entries]


def _use_mxfp4(model: ir.Model, node: ir.Node, entries: list[QuantizedEntry]) -> list[QuantizedEntry]:
    model.ir_version = max(model.ir_version, _E8M0_IR_VERSION)
    node.attributes.add(ir.AttrString("quant_type", "fp4"))
    node.attributes.add(ir.AttrInt64("weights_prepacked", 1))
    for codes_index, factor_index, entry in zip(_CODES["QMoE"], _EXPERT_FACTORS, entries, strict=True):
        _get_scales(node, codes_index).dtype = ir.DataType.FLOAT8E8M0
        ones = ir.val(f"{entry.name}.factor", const_value=ir.tensor(np.ones(entry.count, np.float32)))
        _add_input(model.graph, node, factor_index, ones)
    return [replace(entry, mxfp4=True) for entry in entries]


def _use_zero_points(graph: ir.Graph, node: ir.Node, entries: list[QuantizedEntry]) -> list[QuantizedEntry]:
    entries = [replace(entry, zero_points=True) for entry in entries]
    for input_index, entry in zip(_ZERO_POINTS[node.op_type], entries, strict=True):
        shape = [*entry.shape[:-1], entry.row_bytes[entry.zero_points_name]]
        _add_input(graph, node, input_index, ir.val(entry.zero_points_name, ir.DataType.UINT8, shape))
    return entries


def _get_scales(node: ir.Node, codes_index: int) -> ir.Value:
    scales = node.inputs[codes_index + 1]
    assert scales is not None
    return scales


def _add_input(graph: ir.Graph, node: ir.Node, input_index: int, initializer: ir.Value) -> None:
    graph.initializers.add(initializer)
    node.resize_inputs(max(len(node.inputs), input_index + 1))
    node.replace_input_with(input_index, initializer)


def _update_plan(graph: ir.Graph, plan: Plan, exact_entries: Mapping[str, QuantizedEntry]) -> Plan:
    """Drops the entries that only the GPU graph used."""
    aliases = {alias: name for alias, name in plan.aliases.items() if alias in graph.initializers}
    used = {*graph.initializers, *aliases.values()}
    return Plan(
        tuple(exact_entries.get(entry.name, entry) for entry in plan.entries if entry.name in used), aliases
    )
