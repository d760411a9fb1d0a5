"""Lets recurrences read their columns of a merged projection in place, with no Split in between."""

import onnx_ir as ir

from ....custom_ops.schemas.recurrent import OPERATORS, SHARED_INPUTS
from ..values import get_features, get_operands, skip_reshapes
from .views import get_axis_slice


def read_columns_in_place(graph: ir.Graph) -> None:
    for node in graph:
        if node.op_type not in OPERATORS:
            continue
        names = OPERATORS[node.op_type].by_token
        for index, name in enumerate(names[: len(node.inputs) - len(SHARED_INPUTS)], len(SHARED_INPUTS)):
            value = get_operands(node)[index]
            source, offset = _find_source_columns(value)
            if source is not value:
                node.replace_input_with(index, source)
                node.attributes.add(ir.AttrInt64(f"{name}_offset", offset))


def _find_source_columns(value: ir.Value) -> tuple[ir.Value, int]:
    """The rows that `value` is a run of columns of, and the column at which it starts."""
    part = skip_reshapes(value)
    node, axis_slice = part.producer(), get_axis_slice(part)
    if not node or not axis_slice or axis_slice.indices.step != 1 or len(get_features(part)) != 1:
        return value, 0
    source, offset = _find_source_columns(get_operands(node)[0])
    return source, offset + axis_slice.indices.start
