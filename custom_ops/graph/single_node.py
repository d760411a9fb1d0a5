"""Models of a single node, for running one kernel in isolation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from .domains import DOMAIN, IR_VERSION, OPSET, ORT_DOMAIN


@dataclass(frozen=True)
class GraphInput:
    """An input that the caller feeds, of any shape."""

    name: str
    dtype: DTypeLike = np.float32


def build_single_node_model(
    operator: str,
    inputs: Sequence[GraphInput | NDArray[Any] | None],
    attributes: Mapping[str, int | float | str],
    outputs: int = 1,
    domain: str = ORT_DOMAIN,
) -> ir.Model:
    """Arrays in `inputs` become initializers, and `None` omits an optional input."""
    values = [_make_value(index, source) for index, source in enumerate(inputs)]
    return wrap_node(ir.node(operator, values, attributes, domain=domain, num_outputs=outputs))


def wrap_node(node: ir.Node, functions: Sequence[ir.Function] = ()) -> ir.Model:
    """A model of `node`. Its outputs are named `output0` and so on, and have its first input's type."""
    values = [value for value in node.inputs if value is not None]
    for index, output in enumerate(node.outputs):
        output.name, output.type = f"output{index}", values[0].type
    graph = ir.Graph(
        [value for value in values if value.const_value is None],
        node.outputs,
        nodes=[node],
        initializers=[value for value in values if value.const_value is not None],
        opset_imports={"": OPSET, ORT_DOMAIN: 1, DOMAIN: 1},
        name=node.op_type,
    )
    return ir.Model(graph, ir_version=IR_VERSION, functions=functions)


def serialize_model(model: ir.Model) -> bytes:
    """For models under protobuf's limit of 2 GiB."""
    return ir.to_proto(model).SerializeToString()


def _make_value(index: int, source: GraphInput | NDArray[Any] | None) -> ir.Value | None:
    if isinstance(source, GraphInput):
        return ir.val(source.name, ir.DataType.from_numpy(np.dtype(source.dtype)))
    return None if source is None else ir.val(f"constant{index}", const_value=ir.tensor(source))
