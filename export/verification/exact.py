"""Removes activation rounding from a graph, so that only its structure can differ from the original."""

from collections.abc import Iterator

import onnx
from onnx import TensorProto, helper, numpy_helper


def make_exact(model: onnx.ModelProto) -> None:
    """Make `model` compute in float32 wherever it allowed int8 or used float16. Its weights stay."""
    nodes = [node for body in (model.graph, *model.functions) for node in _iterate_nodes(body)]
    uses_float16 = any(_casts_to_float16(node) for node in model.graph.node)
    for node in nodes:
        for attribute in list(node.attribute):
            if attribute.name == "accuracy_level":
                node.attribute.remove(attribute)
    if uses_float16:
        for node in nodes:
            _widen_attributes(node)
        _widen_values(model.graph)


def _iterate_nodes(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in body.node:
        yield node
        for attribute in node.attribute:
            yield from _iterate_nodes(attribute.g)


def _casts_to_float16(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and any(attribute.i == TensorProto.FLOAT16 for attribute in node.attribute)


def _widen_attributes(node: onnx.NodeProto) -> None:
    for attribute in node.attribute:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
        elif attribute.t.data_type == TensorProto.FLOAT16:
            attribute.t.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype("float32"))
            )


def _widen_values(graph: onnx.GraphProto) -> None:
    """Stored float16 values, such as scales, get a Cast under their old name."""
    casts = []
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            name, tensor.name = tensor.name, f"{tensor.name}.float16"
            casts.append(helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT))
    for cast in casts:
        graph.node.insert(0, cast)
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
