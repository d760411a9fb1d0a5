"""Fuses the nodes between two fp16 MatMuls (Cast, Add, RMS norm, Cast) into one kernel of qmoe's library."""

import onnx_ir as ir

from .....custom_ops.graph.builder import GraphBuilder
from .....custom_ops.graph.domains import DOMAIN
from .editing import get_inline_constant, get_input, get_producer, replace

RESIDUAL_NORM = "ResidualNorm"
_SCALES = {"MatMulNBits": 2, "QMoE": 3}  # the index of the scales input


def fuse_residual_norms(graph: ir.Graph) -> None:
    builder = GraphBuilder(graph)
    for node in [node for node in graph if node.op_type == "SkipSimplifiedLayerNormalization"]:
        first, second, gain = node.inputs[:3]
        choices = [
            (residual_input, *branch)
            for residual_input, x in ((first, second), (second, first))
            if (branch := _find_fp16_source(x))
        ]
        if not choices or get_input(node, 3) is not None:
            continue
        residual, branch, factor = choices[0]
        epsilon = node.attributes["epsilon"].as_float()
        fp16_output, fp32_output, total = builder.add_node(
            f"{DOMAIN}::{RESIDUAL_NORM}", residual, branch, gain, outputs=3, epsilon=epsilon, factor=factor
        ).outputs
        for user in node.outputs[0].consumers():
            if _is_cast(user, ir.DataType.FLOAT16):
                replace(user.outputs[0], fp16_output)
        replace(node.outputs[0], fp32_output)
        if len(node.outputs) > 3:
            replace(node.outputs[3], total)


def _find_fp16_source(value: ir.Value | None) -> tuple[ir.Value, float] | None:
    """The fp16 product that `value` is a constant multiple of, and that constant."""
    if product := get_producer(value, "Mul"):
        factor, match = get_inline_constant(product.inputs[1]), _find_fp16_source(product.inputs[0])
        return (
            (match[0], match[1] * factor.item())
            if match and factor is not None and factor.size == 1
            else None
        )
    cast = get_producer(value, "Cast")
    source = cast.inputs[0] if cast and _is_cast(cast, ir.DataType.FLOAT) else None
    if source is None:
        return None
    return (source, 1.0) if _is_fp16_matmul(source) else _find_fp16_source(source)


def _is_fp16_matmul(value: ir.Value) -> bool:
    """Files give no types for inner values, but a product has the type of its scales."""
    node = value.producer()
    scales = node.inputs[_SCALES[node.op_type]] if node and node.op_type in _SCALES else None
    if cast := get_producer(scales, "Cast"):
        return _is_cast(cast, ir.DataType.FLOAT16)
    return scales is not None and scales.dtype == ir.DataType.FLOAT16


def _is_cast(node: ir.Node, to: ir.DataType) -> bool:
    return node.op_type == "Cast" and node.attributes["to"].as_int() == to
