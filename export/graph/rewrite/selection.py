"""Compute logits only for the positions that the caller asks for."""

import onnx_ir as ir

from ....custom_ops.graph.builder import GraphBuilder
from ....custom_ops.graph.passes import get_ancestors, remove_unused
from ..values import SEQUENCE_WIDE, get_features, is_per_token, set_features


def select_positions(graph: ir.Graph, logits_indices: ir.Value) -> None:
    """Gather the tokens at `logits_indices` right after the last node that mixes tokens.

    All later nodes treat each token independently, so the last layer's experts skip the other tokens too.
    The gather also undoes the left-alignment of each row.
    """
    logits, *states = graph.outputs
    builder, needed = GraphBuilder(graph), get_ancestors([logits])
    sequence_wide = [node.outputs[0] for node in needed if node.meta.get(SEQUENCE_WIDE)]
    for_all_tokens = get_ancestors([*sequence_wide, *states, logits_indices])
    for node in [node for node in graph if node in needed and node not in for_all_tokens]:
        node.meta["logits_indices"] = logits_indices
        for index, value in enumerate(node.inputs):
            if value is not None and is_per_token(value) and value.producer() in for_all_tokens:
                gathered = builder.op("GatherND", value, logits_indices, batch_dims=1)
                node.replace_input_with(index, set_features(gathered, get_features(value), dtype=value.dtype))
    remove_unused(graph)
