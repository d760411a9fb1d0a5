"""Traversal and clean-up of a graph under construction."""

from collections.abc import Collection, Iterable

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from .domains import IR_VERSION


def remove_unused(graph: ir.Graph) -> None:
    """Sort the nodes topologically, and remove the nodes and initializers that no output depends on."""
    graph.sort()  # the pass makes one backward sweep
    RemoveUnusedNodesPass()(ir.Model(graph, ir_version=IR_VERSION))


def get_ancestors(values: Iterable[ir.Value], stop: Collection[str] = ()) -> set[ir.Node]:
    """The nodes that `values` depend on. The search includes nodes of a type in `stop`, and ends at them."""
    ancestors: set[ir.Node] = set()
    pending = list(values)
    while pending:
        if (node := pending.pop().producer()) and node not in ancestors:
            ancestors.add(node)
            pending += [] if node.op_type in stop else get_used_values(node)
    return ancestors


def get_used_values(node: ir.Node) -> list[ir.Value]:
    """The inputs of `node`, and those of the nodes in its subgraphs."""
    subgraphs = [attr.as_graph() for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH]
    inner_values = [value for graph in subgraphs for child in graph for value in get_used_values(child)]
    return [value for value in (*node.inputs, *inner_values) if value is not None]
