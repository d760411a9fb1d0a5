"""Removes uploads from the middle of a run. They cost time, and a run that has one cannot be replayed."""

import itertools

import onnx_ir as ir

from .....custom_ops.graph.builder import GraphBuilder
from .editing import get_inline_constant, get_input, replace


def slice_uneven_splits(graph: ir.Graph) -> None:
    """`Split` uploads the sizes of its parts, unless they are equal, or three along the last axis."""
    builder = GraphBuilder(graph)
    for node in [node for node in graph if node.op_type == "Split"]:
        sizes, axis = get_inline_constant(get_input(node, 1)), node.attributes.get_int("axis", 0)
        if sizes is not None and len(set(sizes)) > 1 and (len(sizes), axis) != (3, -1):
            for output, (start, end) in zip(
                node.outputs, itertools.pairwise([0, *sizes.cumsum()]), strict=True
            ):
                replace(output, builder.op("Slice", node.inputs[0], [start], [end], [axis]))
