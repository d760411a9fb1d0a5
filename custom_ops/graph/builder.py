"""The node builder of the exporter, the operator definitions and the GPU rewrites."""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from .domains import DOMAIN, IR_VERSION, OPSET, ORT_DOMAIN
from .passes import remove_unused

Constant = np.ndarray | np.generic | Sequence[int] | float
"""Python integers become int64 constants, and Python floats float32 ones."""
Operand = ir.Value | Constant | None


class GraphBuilder:
    """Appends to a new or existing graph. A request for an identical node returns the earlier one."""

    def __init__(self, graph: ir.Graph | None = None) -> None:
        opsets = {"": OPSET, ORT_DOMAIN: 1, DOMAIN: 1}
        self.graph = ir.Graph([], [], nodes=[], opset_imports=opsets, name="main") if graph is None else graph
        self._nodes: dict[Hashable, ir.Node] = {}

    def add_input(self, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> ir.Value:
        self.graph.inputs.append(ir.val(name, dtype, shape))
        return self.graph.inputs[-1]

    def add_output(self, value: ir.Value, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> None:
        value.name, value.dtype, value.shape = name, dtype, ir.Shape(shape)
        self.graph.outputs.append(value)

    def add_constant(self, data: Constant) -> ir.Value:
        return self._add_array(np.asarray(data, np.float32 if isinstance(data, float) else None))

    def add_node(
        self, operator: str, *inputs: Operand, outputs: int = 1, spec: Any = None, **attributes: Any
    ) -> ir.Node:
        """`operator` is `Type` or `domain::Type`. `spec` is stored in the node's `meta`, for later passes."""
        values = [x if x is None or isinstance(x, ir.Value) else self.add_constant(x) for x in inputs]
        key = self._get_node_key(operator, *values, outputs, spec, repr(attributes))
        if key not in self._nodes:
            domain, _, op_type = operator.rpartition("::")
            self._nodes[key] = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs)
            self._nodes[key].meta["spec"] = spec
            self.graph.opset_imports.setdefault(domain, 1)
            self.graph.append(self._nodes[key])
        return self._nodes[key]

    def op(self, operator: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """`add_node`, for nested expressions: it returns the node's first output."""
        return self.add_node(operator, *inputs, **attributes).outputs[0]

    def build_model(self, *functions: ir.Function) -> ir.Model:
        """The graph as a model, without unused nodes, initializers or opset imports."""
        remove_unused(self.graph)
        model = ir.Model(self.graph, ir_version=IR_VERSION, producer_name="qmoe", functions=functions)
        RemoveUnusedOpsetsPass(process_functions=False)(model)
        return model

    def _add_array(self, array: np.ndarray) -> ir.Value:
        content = f"{array.dtype}{array.shape}".encode() + array.tobytes()
        name = f"constant_{hashlib.blake2s(content, digest_size=8).hexdigest()}"
        if name not in self.graph.initializers:
            tensor = ir.tensor(array, name=name)
            self.graph.register_initializer(ir.val(name, tensor.dtype, array.shape, const_value=tensor))
        return self.graph.initializers[name]

    def _get_node_key(self, *fields: Hashable) -> Hashable:
        return fields
