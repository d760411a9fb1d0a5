"""A layer's experts, as QMoE with its router."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ....custom_ops.graph.builder import Operand
from ....custom_ops.graph.domains import OPSET, ORT_DOMAIN
from ....custom_ops.schemas.experts import make_qmoe_attributes
from ....custom_ops.schemas.router import SMALLEST_WEIGHT, RouterSpec, define_router, make_router_node
from ....runtime.model_format.providers import GPU_SIZE_MULTIPLE
from ...plan import QuantizedEntry, get_layer_index
from ...quantization.config import Precision, Role
from ..specs import ExpertSpec, Projection
from ..values import FLOAT, add_reshape, get_features, get_operands, set_features
from .context import FLOAT16, Lowering, make_entry_name, round_up


def lower_experts(lowering: Lowering, node: ir.Node) -> ir.Value:
    spec: ExpertSpec = node.meta["spec"]
    if spec.has_signed_weights:
        return _lower_signed_experts(lowering, node, spec)
    x, hidden = get_operands(node)[0], spec.down.rows
    scores, total = _route(lowering, node, spec)
    if len(get_features(x)) == 1:
        y = emit_qmoe(lowering, spec, x, scores)
    else:
        rows = emit_qmoe(lowering, spec, lowering.op("Reshape", x, [-1, hidden]), scores)
        y = lowering.op("Reshape", rows, lowering.op("Shape", x))
    return y if total is None else lowering.op("Mul", _set_shape_like(node.outputs[0], y, hidden), total)


def _lower_signed_experts(lowering: Lowering, node: ir.Node, spec: ExpertSpec) -> ir.Value:
    """Run one row per token and selected expert with k=1, and apply the routing weights to the outputs."""
    (x, indices, weights), hidden, op = get_operands(node), spec.down.rows, lowering.op
    repeated = op("Expand", op("Reshape", x, [-1, 1, hidden]), [1, spec.k, 1])
    is_selected = op("Equal", op("Reshape", indices, [-1, 1]), np.arange(spec.count, dtype=np.int64))
    rows, scores = op("Reshape", repeated, [-1, hidden]), op("Cast", is_selected, to=FLOAT)
    outputs = op("Reshape", emit_qmoe(lowering, replace(spec, k=1), rows, scores), [-1, spec.k, hidden])
    total = op("ReduceSum", op("Mul", outputs, op("Reshape", weights, [-1, spec.k, 1])), [1])
    return op("Reshape", total, op("Shape", x))


def emit_qmoe(lowering: Lowering, spec: ExpertSpec, x: ir.Value, scores: ir.Value) -> ir.Value:
    """One QMoE node in the portable form. `x` has two or three axes, and `scores` a row for each token."""
    hidden = spec.down.rows
    precision = lowering.planner.get_precision(Role.EXPERTS, get_layer_index(spec.down.weights[0].name))
    multiple = max(precision.block_size, GPU_SIZE_MULTIPLE)
    width, size = round_up(hidden, multiple), round_up(spec.down.columns, multiple)
    up_rows = size * (1 + spec.activation.gated)
    y = lowering.op(
        f"{ORT_DOMAIN}::QMoE",
        lowering.to_fp16(x if width == hidden else lowering.op("Pad", x, [0, width - hidden], None, [-1])),
        lowering.to_fp16(scores),
        *_add_expert_weights(lowering, spec.up, (spec.count, up_rows, width), precision, spec.gate_above_up),
        *_add_expert_weights(lowering, spec.down, (spec.count, width, size), precision, False),
        **make_qmoe_attributes(
            k=spec.k,
            bits=precision.bits,
            block_size=precision.block_size,
            activation=spec.activation,
            int8_activations=not lowering.target.for_gpu,
        ),
    )
    return (
        lowering.to_fp32(y)
        if width == hidden
        else lowering.op("Slice", lowering.to_fp32(y), [0], [hidden], [-1])
    )


def _route(lowering: Lowering, node: ir.Node, spec: ExpertSpec) -> tuple[ir.Value, ir.Value | None]:
    """The scores whose softmax over the top k QMoE takes, and what must then multiply its output."""
    if spec.router is None:
        return _scatter_choices(lowering, get_operands(node)[1], get_operands(node)[2], spec)
    x, logits, *bias = get_operands(node)
    batched = (
        not lowering.target.for_gpu
    )  # qmoe's CPU kernel takes the token axes as they are, which saves two nodes
    if spec.router == RouterSpec(spec.k) and not bias and batched:
        return lowering.op("Reshape", logits, [-1, spec.count]), None
    logits = (
        add_reshape(lowering.builder, logits, [spec.count])
        if batched
        else lowering.op("Reshape", logits, [-1, spec.count])
    )
    lowering.routers.setdefault(spec.router, define_router(spec.router, OPSET, batched))
    zeros = lowering.builder.add_constant(np.zeros(spec.count, np.float32))
    router = make_router_node(spec.router, logits, bias[0] if bias else zeros)
    lowering.builder.graph.append(router)
    if spec.router.normalize and spec.router.scale == 1:
        return router.outputs[0], None
    if batched:
        return router.outputs[0], set_features(router.outputs[1], [1])
    if (tokens := node.meta.get("logits_indices")) not in lowering.token_shapes:
        lowering.token_shapes[tokens] = lowering.op("Concat", lowering.op("Shape", x, end=2), [1], axis=0)
    return router.outputs[0], lowering.op("Reshape", router.outputs[1], lowering.token_shapes[tokens])


def _scatter_choices(
    lowering: Lowering, indices: ir.Value, weights: ir.Value, spec: ExpertSpec
) -> tuple[ir.Value, ir.Value]:
    """Adding lets an expert be chosen twice. `weights` must be non-negative."""

    def op(width: int, name: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return _set_shape_like(weights, lowering.op(name, *inputs, **attributes), width)

    count = spec.count
    zeros = op(count, "Mul", op(1, "Slice", weights, [0], [1], [-1]), np.zeros(count, np.float32))
    dense = op(count, "ScatterElements", zeros, indices, weights, axis=-1, reduction="add")
    scores = op(count, "Log", op(count, "Add", dense, SMALLEST_WEIGHT))
    total = op(1, "ReduceSum", op(count, "Exp", scores), [-1])
    return lowering.op("Reshape", scores, [-1, spec.count]), total


def _set_shape_like(rows: ir.Value, value: ir.Value, width: int) -> ir.Value:
    """Describe `value`, which lets it be fused, as `width` floats for each of these rows."""
    assert rows.shape is not None
    value.shape, value.dtype = ir.Shape([*rows.shape[:-1], width]), FLOAT
    return value


def _add_expert_weights(
    lowering: Lowering, spec: Projection, shape: tuple[int, int, int], precision: Precision, interleaved: bool
) -> list[ir.Value | None]:
    count, rows, columns = shape
    name, block_size = make_entry_name(spec.weights), precision.block_size
    entry = lowering.planner.add(
        QuantizedEntry(name, spec.weights, shape, precision.bits, block_size, interleaved=interleaved)
    )
    scales = lowering.add_initializer(entry.scales_name, FLOAT16, [count, rows, columns // block_size])
    bias = None
    if spec.biases:
        bias = lowering.to_fp16(
            lowering.add_float_initializer(
                spec.biases, (count, rows, 1), [count, rows], interleaved=interleaved
            )
        )
    return [lowering.add_codes_initializer(entry, count, rows), scales, bias]
