"""Decomposes attention that CUDA's GroupQueryAttention rejects into MatMuls over the same in-place cache."""

import numpy as np
import onnx_ir as ir

from .....custom_ops.graph.builder import GraphBuilder
from ....model_format.nodes import (
    BIAS,
    LAST_POSITIONS,
    PAST_KEY,
    PAST_VALUE,
    SINKS,
    TOTAL_LENGTH,
    describe_attention,
)
from ....model_format.providers import needs_plain_attention
from .editing import get_input, replace


def decompose_attention(graph: ir.Graph) -> None:
    builder = GraphBuilder(graph)
    for node in [node for node in graph if node.op_type == "GroupQueryAttention"]:
        if needs_plain_attention(describe_attention(node)):
            decompose_node(builder, node, graph.inputs[0])


def decompose_node(builder: GraphBuilder, node: ir.Node, input_ids: ir.Value) -> None:
    """The cache needs capacity for the new tokens. `input_ids` has the shape `[batch, new tokens]`."""
    op, facts = builder.op, describe_attention(node)
    heads, kv_heads, size = facts.heads, facts.kv_heads, facts.head_size
    count, capacity = op("Shape", input_ids, start=1), op("Shape", node.inputs[PAST_KEY], start=2, end=3)
    last = op("Cast", op("Reshape", node.inputs[LAST_POSITIONS], [-1, 1, 1, 1]), to=ir.DataType.INT64)
    steps = op("Unsqueeze", op("Range", op("Sub", 1, op("Squeeze", count)), 1, 1), [1])
    positions = op("Add", last, steps)  # [batch, 1, tokens, 1]

    def split_heads(x: ir.Value | None, head_count: int) -> ir.Value:
        return op("Transpose", op("Reshape", x, [0, 0, head_count, size]), perm=[0, 2, 1, 3])

    def make_shape(*sizes: int | ir.Value) -> ir.Value:
        return op("Concat", [0], *([size] if isinstance(size, int) else size for size in sizes), axis=0)

    query, key, value = node.inputs[:3]
    slots = op("Expand", positions, [1, kv_heads, 1, size])
    keys, values = (
        op("ScatterElements", node.inputs[past], slots, split_heads(new, kv_heads), axis=2)
        for past, new in ((PAST_KEY, key), (PAST_VALUE, value))
    )
    # The queries that share a head of the cache become rows of one product, so the cache is read once.
    rows = op("Reshape", split_heads(query, heads), [0, kv_heads, -1, size])
    scale = node.attributes.get_float("scale") or size**-0.5  # as `alpha` it applies before the fp16 rounding
    scores = op("com.microsoft::FusedMatMul", rows, keys, transB=1, alpha=scale)
    scores = op("Reshape", scores, make_shape(heads, count, -1))
    weights = _compute_weights(builder, node, scores, positions, capacity)
    output = op("MatMul", op("Reshape", weights, make_shape(kv_heads, -1, capacity)), values)
    output = op("Transpose", op("Reshape", output, [0, heads, -1, size]), perm=[0, 2, 1, 3])
    for old, new in zip(node.outputs, (op("Reshape", output, [0, 0, -1]), keys, values), strict=False):
        replace(old, new)


def _compute_weights(
    builder: GraphBuilder, node: ir.Node, scores: ir.Value, positions: ir.Value, capacity: ir.Value
) -> ir.Value:
    """From `[batch, heads, tokens, capacity]` scores to each token's weights for the cache's slots."""
    op = builder.op
    if softcap := node.attributes.get_float("softcap"):
        scores = op(
            "Mul", op("Tanh", op("Div", scores, _make_scalar(node, softcap))), _make_scalar(node, softcap)
        )
    distance = op("Sub", positions, op("Range", 0, op("Squeeze", capacity), 1))
    visible = op("GreaterOrEqual", distance, 0)
    if (window := node.attributes.get_int("local_window_size", -1)) > 0:
        visible = op("And", visible, op("Less", distance, window))
    mask = op("Cast", op("Where", visible, np.float32(0), np.float32(-np.inf)), to=_get_float_type(node))
    scores = op("Add", scores, mask)
    if (bias := get_input(node, BIAS)) is not None:  # it is only as wide as the longest row
        total = op("Cast", node.inputs[TOTAL_LENGTH], to=ir.DataType.INT64)
        scores = op("Add", scores, op("Pad", bias, op("Mul", op("Sub", capacity, total), [0, 1]), None, [3]))
    if (sinks := get_input(node, SINKS)) is None:
        return op("Softmax", scores)
    column = op(
        "Add", op("Reshape", sinks, [-1, 1, 1]), op("Cast", op("Mul", positions, 0), to=_get_float_type(node))
    )
    return op("Slice", op("Softmax", op("Concat", scores, column, axis=3)), [0], [-1], [3])


def _get_float_type(node: ir.Node) -> ir.DataType:
    past = node.inputs[PAST_KEY]
    assert past is not None and past.dtype
    return past.dtype


def _make_scalar(node: ir.Node, value: float) -> np.ndarray:
    return np.array(value, _get_float_type(node).numpy())
