"""Reads the names, shapes and attributes in an ONNX graph, with protobuf alone.

The onnx package is slow to import and absent from the small install, so this module declares the subset of
onnx.proto that it needs. The protobuf parser skips every other field.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from ...custom_ops.errors import InputError
from .json_file import read_file

# For each message, its fields as (name, number, type). A leading `*` marks a repeated field.
_SCHEMA = {
    "Model": [("graph", 7, "Graph"), ("metadata_props", 14, "*Entry")],
    "Entry": [("key", 1, "string"), ("value", 2, "string")],
    "Graph": [
        ("node", 1, "*Node"),
        ("initializer", 5, "*Tensor"),
        ("input", 11, "*ValueInfo"),
        ("output", 12, "*ValueInfo"),
        ("value_info", 13, "*ValueInfo"),
    ],
    "Node": [
        ("input", 1, "*string"),
        ("output", 2, "*string"),
        ("name", 3, "string"),
        ("op_type", 4, "string"),
        ("attribute", 5, "*Attribute"),
    ],
    "Attribute": [("name", 1, "string"), ("i", 3, "int64"), ("s", 4, "string")],
    "Tensor": [
        ("dims", 1, "*int64"),
        ("data_type", 2, "int32"),
        ("name", 8, "string"),
        ("external_data", 13, "*Entry"),
    ],
    "ValueInfo": [("name", 1, "string"), ("type", 2, "Type")],
    "Type": [("tensor_type", 1, "TensorType")],
    "TensorType": [("elem_type", 1, "int32"), ("shape", 2, "Shape")],
    "Shape": [("dim", 1, "*Dimension")],
    "Dimension": [("dim_value", 1, "int64")],
}
# Bits per element, by TensorProto.DataType. The types that are not listed have 8.
_BITS = {1: 32, 4: 16, 5: 16, 6: 32, 7: 64, 10: 16, 11: 64, 12: 32, 13: 64, 16: 16, 21: 4, 22: 4, 23: 4}


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int | None, ...] = ()  # None for a symbolic axis
    dtype: int = 0  # a TensorProto.DataType
    external_data: Mapping[str, str] = {}  # empty unless the values are in a weight file

    @property
    def nbytes(self) -> int:
        return math.prod(size for size in self.shape if size is not None) * _BITS.get(self.dtype, 8) // 8

    @property
    def byte_range(self) -> range:
        """Within the weight file."""
        offset = int(self.external_data.get("offset", 0))
        return range(offset, offset + int(self.external_data.get("length", 0)))


class Attribute(NamedTuple):
    value: int | str


class NodeInfo(NamedTuple):
    """Has the field names of `onnx_ir.Node`, so that the functions in nodes.py take either."""

    name: str
    op_type: str
    inputs: list[TensorInfo | None]
    outputs: list[str]
    attributes: dict[str, Attribute]


class GraphMetadata:
    """The main graph of a model."""

    def __init__(self, source: Path | bytes) -> None:
        try:
            model = _MODEL_MESSAGE.FromString(read_file(source) if isinstance(source, Path) else source)
            if not model.graph.output:
                raise DecodeError("it has no outputs")
        except DecodeError as error:
            name = source if isinstance(source, Path) else "the model"
            raise InputError(f"Cannot load {name}: it is not a complete ONNX graph ({error}).") from error
        self._graph = model.graph
        self.metadata = _to_dict(model.metadata_props)
        self.inputs = {value.name: _read_value_info(value) for value in model.graph.input}
        self.outputs = {value.name: _read_value_info(value) for value in model.graph.output}
        self.initializers = {
            tensor.name: TensorInfo(
                tensor.name, tuple(tensor.dims), tensor.data_type, _to_dict(tensor.external_data)
            )
            for tensor in model.graph.initializer
        }
        self._value_infos = {value.name: value for value in model.graph.value_info}

    def get_nodes(self, *op_types: str) -> list[NodeInfo]:
        return [
            NodeInfo(
                node.name,
                node.op_type,
                [self._get_tensor(name) if name else None for name in node.input],
                list(node.output),
                {attribute.name: Attribute(attribute.s or attribute.i) for attribute in node.attribute},
            )
            for node in self._graph.node
            if node.op_type in op_types
        ]

    def _get_tensor(self, name: str) -> TensorInfo:
        if tensor := self.initializers.get(name) or self.inputs.get(name) or self.outputs.get(name):
            return tensor
        return _read_value_info(self._value_infos[name]) if name in self._value_infos else TensorInfo(name)


def _read_value_info(value: Any) -> TensorInfo:
    tensor = value.type.tensor_type
    return TensorInfo(
        value.name, tuple(axis.dim_value or None for axis in tensor.shape.dim), tensor.elem_type
    )


def _to_dict(entries: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in entries}


def _build_model_message() -> Any:
    file: Any = descriptor_pb2.FileDescriptorProto(name="qmoe_onnx_subset.proto")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, number, declaration in fields:
            type_name = declaration.removeprefix("*")
            label = "LABEL_OPTIONAL" if type_name == declaration else "LABEL_REPEATED"
            kind = {"type_name": type_name} if type_name in _SCHEMA else {"type": f"TYPE_{type_name.upper()}"}
            message.field.add(name=name, number=number, label=label, **kind)
    return message_factory.GetMessages([file])["Model"]


_MODEL_MESSAGE = _build_model_message()
