"""Derives from the graph which matrices need more bits than their neighbours."""

from dataclasses import replace

import onnx_ir as ir

from ....custom_ops.graph.passes import get_ancestors
from ..specs import LINEAR, Projection


def mark_keys_and_values(graph: ir.Graph) -> None:
    """Mark the last products on the way to attention's keys and values, before they are merged with Q's."""
    attentions = [node for node in graph if node.op_type in ("GroupQueryAttention", "MultiHeadAttention")]
    keys_and_values = [value for node in attentions for value in node.inputs[1:3] if value is not None]
    for node in get_ancestors(keys_and_values, stop=frozenset([LINEAR])):
        if node.op_type == LINEAR:
            spec: Projection = node.meta["spec"]
            parts = tuple(replace(part, sensitive=True) for part in spec.weights)
            node.meta["spec"] = replace(spec, weights=parts)
