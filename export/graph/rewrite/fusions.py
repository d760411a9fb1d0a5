"""Fewer and larger nodes: at one token a step, each node's fixed overhead is significant."""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from ....custom_ops.graph.builder import GraphBuilder
from ....custom_ops.graph.domains import ORT_DOMAIN
from ...plan import get_layer_index
from ..specs import EMBEDDING, EXPERTS, LINEAR, PLACEHOLDER, Projection
from ..values import find_producer, get_features, get_operands, get_scalar, is_per_token, set_features


def fold_multipliers(graph: ir.Graph) -> None:
    """Move a constant factor into the weights that made its operand."""
    builder = GraphBuilder(graph)
    tied = {node.meta["spec"].weights[0].name for node in graph if node.op_type == EMBEDDING}
    for node in [node for node in graph if node.op_type == "Mul"]:
        source, factor = sorted(get_operands(node), key=lambda value: get_scalar(value) is not None)
        factor, weighted = get_scalar(factor), _find_scalable_sources(source)
        if not factor or not weighted:
            continue
        for product in weighted:
            spec = product.meta["spec"]
            if product.op_type == LINEAR and spec.weights[0].name in tied:
                # The embedding reads the same bytes, so scale the head's input, which is the smaller side.
                x = get_operands(product)[0]
                product.replace_input_with(0, set_features(builder.op("Mul", x, factor), get_features(x)))
                product.meta["spec"] = Projection(spec.weights, spec.scale_by(factor).biases)
            else:
                product.meta["spec"] = spec.scale_by(factor)
        _replace_uses(node.outputs[0], source)
        graph.remove(node, safe=True)


def _find_scalable_sources(value: ir.Value) -> list[ir.Node]:
    """Products that scale `value`, and nothing else, when all of them are scaled. Empty if there are none."""
    node = value.producer()
    if not node or len(value.uses()) > 1 or value.is_graph_output():
        return []
    if node.op_type in (LINEAR, EXPERTS):
        return [node]
    if node.op_type not in ("Add", "Reshape"):
        return []
    terms = [_find_scalable_sources(term) for term in get_operands(node)[: 2 if node.op_type == "Add" else 1]]
    return [product for term in terms for product in term] if all(terms) else []


def merge_linears(graph: ir.Graph) -> None:
    """One product for the matrices that read the same input: Q, K and V, or gate and up."""
    builder, groups = GraphBuilder(graph), defaultdict(list)
    for node in graph:
        if node.op_type == LINEAR and not (spec := node.meta["spec"]).is_float:
            groups[node.inputs[0], bool(spec.biases), get_layer_index(spec.weights[0].name)].append(node)
    for (x, _, layer), nodes in groups.items():
        if len(nodes) < 2 or layer is None:
            continue
        specs: list[Projection] = [node.meta["spec"] for node in nodes]
        merged = Projection(
            tuple(part for spec in specs for part in spec.weights),
            tuple(part for spec in specs for part in spec.biases),
        )
        product = builder.op(f"{PLACEHOLDER}::{LINEAR}", x, spec=merged)
        set_features(product, [*get_features(x)[:-1], merged.rows])
        split = builder.add_node("Split", product, [spec.rows for spec in specs], outputs=len(specs), axis=-1)
        for node, piece in zip(nodes, split.outputs, strict=True):
            _replace_uses(node.outputs[0], set_features(piece, get_features(node.outputs[0])))


def pack_qkv(graph: ir.Graph) -> None:
    """Pass the packed QKV projection to attention, if only a Split separates them."""
    for node in graph:
        split = node.op_type == "GroupQueryAttention" and find_producer(node.inputs[0], "Split")
        if (
            split
            and _are_identical(split.outputs, node.inputs[:3])
            and len(get_features(get_operands(split)[0])) == 1
        ):
            for index, value in enumerate([split.inputs[0], None, None]):
                node.replace_input_with(index, value)


def fuse_skip_norms(graph: ir.Graph) -> None:
    """One node for a residual sum and the RMS norm that follows it."""
    builder = GraphBuilder(graph)
    for norm in [node for node in graph if node.op_type == "RMSNormalization"]:
        total, gain = get_operands(norm)
        add = total.producer()
        if not add or add.op_type != "Add" or len(get_features(total)) != 1:
            continue
        if all(
            is_per_token(term) and get_features(term) == get_features(total) for term in get_operands(add)
        ):
            epsilon = norm.attributes["epsilon"].as_float()
            op = f"{ORT_DOMAIN}::SkipSimplifiedLayerNormalization"
            normed, *statistics, summed = builder.add_node(
                op, *add.inputs, gain, outputs=4, epsilon=epsilon
            ).outputs
            for unused in statistics:
                unused.name = ""
            _replace_uses(norm.outputs[0], set_features(normed, get_features(total)))
            _replace_uses(total, set_features(summed, get_features(total)))


def _replace_uses(old: ir.Value, new: ir.Value) -> None:
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def _are_identical(first: Sequence[ir.Value | None], second: Sequence[ir.Value | None]) -> bool:
    return list(map(id, first)) == list(map(id, second))
