"""Fuses the nodes between a lowered graph's MatMuls, attention and recurrences for qmoe's CPU kernels.

Any run of operations that treat each token alone becomes one `qmoe::RowProgram` node, whatever it computes:
`regions` finds the runs, `formulas` and `assembler` write each one's program, and `outlining` moves its
nodes into a function, which is what plain ONNX Runtime runs.
"""

import onnx_ir as ir

from ....custom_ops.graph.passes import remove_unused
from ..values import get_features, get_operands, set_features
from .columns import read_columns_in_place
from .indexer import fuse_index_scores
from .outlining import outline_regions
from .regions import find_regions

__all__ = ["fuse"]


def fuse(graph: ir.Graph) -> list[ir.Function]:
    """Returns the functions that the new nodes call. The graph's values must still have their shapes."""
    _describe_transposed_weights(graph)
    read_columns_in_place(graph)
    fuse_index_scores(graph)
    remove_unused(graph)
    functions = outline_regions(graph, find_regions(graph))
    remove_unused(graph)
    return functions


def _describe_transposed_weights(graph: ir.Graph) -> None:
    """A float matrix of one row, such as a shared expert's gate, is a dot product that a program can take."""
    for node in graph:
        if node.op_type == "Transpose" and not node.attributes and get_operands(node)[0].is_initializer():
            set_features(node.outputs[0], get_features(get_operands(node)[0])[::-1], tokens=False)
