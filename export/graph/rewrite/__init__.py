"""Passes over a traced graph. Precision and target are settled later, by lowering."""

import onnx_ir as ir

from ....custom_ops.graph.passes import remove_unused
from ..step import GraphInputs
from .fusions import fold_multipliers, fuse_skip_norms, merge_linears, pack_qkv
from .roles import mark_keys_and_values
from .routers import fuse_routers
from .selection import select_positions


def rewrite(graph: ir.Graph, graph_inputs: GraphInputs) -> None:
    """The graph's first output is the model's result."""
    fuse_routers(graph)
    mark_keys_and_values(graph)
    if graph_inputs.logits_indices is not None:
        select_positions(graph, graph_inputs.logits_indices)
    for fusion in (fold_multipliers, merge_linears, pack_qkv, fuse_skip_norms):
        fusion(graph)
        remove_unused(graph)
