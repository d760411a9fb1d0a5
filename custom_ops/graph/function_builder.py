"""GraphBuilder for the body of a model-local function."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from .builder import GraphBuilder


class FunctionBuilder(GraphBuilder):
    """A function has no initializers and needs distinct outputs: constants are nodes, and none is shared."""

    def __init__(self, input_names: Iterable[str]) -> None:
        super().__init__(ir.Graph([ir.val(name) for name in input_names], [], nodes=[]))
        self.inputs = list(self.graph.inputs)

    def add_top_k(self, values: ir.Value, k: int) -> Sequence[ir.Value]:
        """Returns the largest values along the last axis, and their indices."""
        return self.add_node("TopK", values, [k], outputs=2).outputs

    def add_full_like(self, like: ir.Value, fill_value: float) -> ir.Value:
        return self.op("Expand", self.add_constant(float(fill_value)), self.op("Shape", like))

    def add_slice(self, values: ir.Value, start: int, end: int, axis: int) -> ir.Value:
        return self.op("Slice", values, [start], [end], [axis])

    def build_function(self, call: ir.Node, outputs: Iterable[ir.Value], opset: int) -> ir.Function:
        """The definition of `call`. A call without an overload gets a hash of its attributes as one."""
        if not call.overload:
            attributes = sorted((name, attribute.value) for name, attribute in call.attributes.items())
            signature = repr((attributes, len(self.inputs)))
            call.overload = hashlib.blake2s(signature.encode(), digest_size=8).hexdigest()
        self.graph.outputs.extend(outputs)
        self.graph.opset_imports[""] = opset
        declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in call.attributes]
        return ir.Function(call.domain, call.op_type, call.overload, graph=self.graph, attributes=declared)

    def _add_array(self, array: np.ndarray) -> ir.Value:
        return self.op("Constant", value=ir.tensor(array))

    def _get_node_key(self, *fields: Hashable) -> Hashable:
        return len(self.graph)
