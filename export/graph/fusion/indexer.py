"""Scores a sparse indexer's keys in one node, which never holds a score for each head."""

import onnx_ir as ir

from ....custom_ops.graph.builder import GraphBuilder
from ....custom_ops.graph.domains import DOMAIN
from ....custom_ops.schemas.index_scores import INDEX_SCORES
from ..values import KEY_COUNT, get_features, get_operands, get_scalar, is_per_token, set_features


def fuse_index_scores(graph: ir.Graph) -> None:
    """Replaces each sum over heads, weighted or not, of `relu(queries @ keys.T)` times positive factors."""
    builder = GraphBuilder(graph)
    for node in [node for node in graph if _has_features(node.outputs[0], 1, KEY_COUNT)]:
        if node.op_type == "MatMul" and is_per_token(node.inputs[0]):
            *weights, by_head = get_operands(node)
        elif node.op_type == "ReduceSum" and get_scalar(node.inputs[1]) == -2:
            weights, by_head = [], get_operands(node)[0]
        else:
            continue
        rectified, outer_scale = _split_scale(by_head)
        if relu := _get_producer(rectified, "Relu"):
            dots, inner_scale = _split_scale(get_operands(relu)[0])
            if factors := _match_query_key_matmul(dots):
                scores = builder.op(
                    f"{DOMAIN}::{INDEX_SCORES}", *factors, *weights, scale=outer_scale * inner_scale
                )
                node.outputs[0].replace_all_uses_with(set_features(scores, [1, KEY_COUNT]))


def _match_query_key_matmul(dots: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """The factors of `queries @ keys.mT`, if a row's tokens share the keys, as `broadcast_keys` arranges."""
    product = _get_producer(dots, "MatMul")
    transpose = product and _get_producer(get_operands(product)[1], "Transpose")
    shared = transpose and _get_producer(get_operands(transpose)[0], "Unsqueeze")
    if not product or not transpose or not shared or not is_per_token(queries := get_operands(product)[0]):
        return None
    size = get_features(queries)[-1]
    swaps = _has_features(shared.outputs[0], KEY_COUNT, size) and _has_features(
        transpose.outputs[0], size, KEY_COUNT
    )
    return (queries, get_operands(shared)[0]) if swaps and get_scalar(shared.inputs[1]) == 1 else None


def _split_scale(value: ir.Value) -> tuple[ir.Value, float]:
    product = _get_producer(value, "Mul")
    factor = product and get_scalar(product.inputs[1])
    return (get_operands(product)[0], factor) if product and factor and factor > 0 else (value, 1.0)


def _get_producer(value: ir.Value, op_type: str) -> ir.Node | None:
    node = value.producer()
    return node if node and node.op_type == op_type else None


def _has_features(value: ir.Value, *features: int) -> bool:
    return is_per_token(value) and get_features(value) == features
