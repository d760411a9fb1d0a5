"""Keeps the GPU graph's fp16 values below 65,504, where the weights could take them past it.

A dense product at risk runs in fp32. Experts and attention have no fp32 kernel on CUDA, so they compute
their result divided by a power of two, which rounds no differently, and it is multiplied back in fp32.
"""

import math
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ....custom_ops.graph.builder import GraphBuilder
from ....custom_ops.graph.passes import remove_unused
from ....runtime.model_format.nodes import UNSCALED
from ...plan import Plan
from ..values import FLOAT
from .context import FLOAT16
from .magnitudes import Magnitudes, MatrixNorms

FP16_MAX = 65504.0
# Below this an fp16 scale has under 8 bits left. An overflow stops generation with an error, while
# lost precision would go unnoticed, so scales are never made smaller.
MIN_SCALE = 2.0**-16
# For the same reason: queries and keys near 0.1 are still normal fp16 numbers after this shift.
MAX_ATTENTION_SHIFT = 10


def prevent_overflow(model: ir.Model, plan: Plan, weight_file: Path) -> None:
    """Edit the GPU graph in place, once its weights are written. Most layers of most models need nothing."""
    graph = model.graph
    sizes, builder = Magnitudes(graph, plan, weight_file), GraphBuilder(graph)
    edits = {
        "MatMulNBits": _protect_dense,
        "GroupQueryAttention": _protect_attention,
        "QMoE": _protect_experts,
    }
    # From the end, so that each node still has the inputs that were estimated.
    for node in [node for node in reversed(graph) if node.op_type in edits]:
        edits[node.op_type](builder, node, sizes)
    remove_unused(graph)


def _protect_dense(builder: GraphBuilder, node: ir.Node, sizes: Magnitudes) -> None:
    if max(sizes.get_norm(node.inputs[0]), sizes.get_norm(node.outputs[0])) <= FP16_MAX:
        return
    for index in (0, 2, 5):  # the input, the scales and the bias
        if index < len(node.inputs) and (value := node.inputs[index]) is not None:
            node.replace_input_with(index, _get_fp32_value(builder, value))
    _replace_output(builder, node, builder.add_node("Identity", node.outputs[0]))


def _protect_attention(builder: GraphBuilder, node: ir.Node, sizes: Magnitudes) -> None:
    shift = min(_compute_shift(max(map(sizes.get_norm, node.inputs[:3]))), MAX_ATTENTION_SHIFT)
    if not shift:
        return
    for index in range(3):
        _scale_input(builder, node, index, 2.0**-shift)
    node.attributes.add(ir.AttrFloat32("scale", node.attributes["scale"].as_float() * 4**shift))
    _scale_output(builder, node, shift)


def _protect_experts(builder: GraphBuilder, node: ir.Node, sizes: Magnitudes) -> None:
    inner_shift = _scale_inside_experts(builder, node, sizes)
    shift = _limit_shift(
        _compute_shift(sizes.get_norm(node.outputs[0]) / 2**inner_shift),
        sizes.get_matrix_norms(node.inputs[5]),
    )
    if shift:
        _scale_input(builder, node, 6, 2.0**-shift)
    if inner_shift + shift:
        _scale_input(builder, node, 7, 2.0 ** -(inner_shift + shift))
        _scale_output(builder, node, inner_shift + shift)


def _scale_inside_experts(builder: GraphBuilder, node: ir.Node, sizes: Magnitudes) -> int:
    """GPUs keep the activation's result in fp16 too. Returns the shift that it gets."""
    attributes, codes = node.attributes, node.inputs[2]
    required_shift, matrix = (
        _compute_shift(sizes.estimate_activation_norm(node)),
        sizes.get_matrix_norms(codes),
    )
    if not required_shift or "swiglu_limit" in attributes or attributes.get_float("activation_beta"):
        return 0
    if attributes.get_int("swiglu_fusion"):  # linear in the up rows, which are the odd ones
        assert codes is not None and codes.shape is not None
        shift = _limit_shift(required_shift, matrix)
        factors = np.resize(np.array([1, 2.0**-shift], np.float32), codes.shape.numpy()[1])
    elif attributes.get_string("activation_type") == "relu2":
        shift = 2 * _limit_shift(math.ceil(required_shift / 2), matrix)
        factors = np.array([2.0 ** (-shift / 2)], np.float32)
    else:
        return 0
    _scale_input(builder, node, 3, factors[:, None])
    _scale_input(builder, node, 4, factors)
    return shift


def _compute_shift(magnitude: float) -> int:
    """How many halvings bring it into fp16's range."""
    return math.ceil(math.log2(max(magnitude / FP16_MAX, 1)))


def _limit_shift(shift: int, matrix: MatrixNorms) -> int:
    return min(shift, math.floor(math.log2(max(matrix.typical_scale / MIN_SCALE, 1))))


def _get_fp32_value(builder: GraphBuilder, value: ir.Value) -> ir.Value:
    """An fp16 value in fp32, from before it was rounded if possible."""
    node = value.producer()
    if node and node.op_type == "Cast" and node.inputs[0] is not None:
        return node.inputs[0]
    return builder.op("Cast", value, to=FLOAT)


def _scale_input(builder: GraphBuilder, node: ir.Node, index: int, factor: float | np.ndarray) -> None:
    """For a weight, ONNX Runtime does this once, as it loads the model."""
    if index < len(node.inputs) and (value := node.inputs[index]) is not None:
        scaled = builder.op("Mul", _get_fp32_value(builder, value), factor)
        node.replace_input_with(index, builder.op("Cast", scaled, to=FLOAT16))


def _scale_output(builder: GraphBuilder, node: ir.Node, shift: int) -> None:
    wide = ir.node("Cast", node.outputs[:1], {"to": FLOAT})
    builder.graph.append(wide)
    restored = builder.add_node("Mul", wide.outputs[0], 2.0**shift)
    restored.outputs[0].name = f"{node.outputs[0].name}{UNSCALED}"
    _replace_output(builder, node, restored, wide)


def _replace_output(
    builder: GraphBuilder, node: ir.Node, last: ir.Node, first: ir.Node | None = None
) -> None:
    """Give the node's users the fp32 result of the new nodes from `first` to `last`."""
    result = last.outputs[0]
    node.outputs[0].type = None
    for user, index in list(node.outputs[0].uses()):
        if user is (first or last):
            continue
        is_cast = user.op_type == "Cast"
        user.replace_input_with(index, result if is_cast else builder.op("Cast", result, to=FLOAT16))
