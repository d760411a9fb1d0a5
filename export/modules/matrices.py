"""Finds the dense matrices in a graph from PyTorch's exporter, and leaves placeholders for them."""

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from ...custom_ops.graph.passes import get_ancestors
from ..graph.lowering import Lowering
from ..graph.lowering.dense import is_unquantized
from ..graph.specs import EMBEDDING, EXPERTS, LINEAR, PLACEHOLDER, Projection
from ..graph.values import FLOAT, get_operands
from ..plan import Part

_MATMUL_OPS = frozenset({"MatMul", "Gemm"})


def mark_matrices(lowering: Lowering, parameters: Collection[str]) -> set[str]:
    """Mark the products and lookups to quantize, and return their parameters. Routers stay float."""
    graph, marked = lowering.builder.graph, set()
    choices = [value for node in graph if node.op_type == EXPERTS for value in get_operands(node)[1:]]
    routing = get_ancestors(choices, stop=_MATMUL_OPS | {"Shape"})
    for node in [node for node in graph if node not in routing and not node.domain]:
        part = _find_matrix(node, parameters)
        if part is None or is_unquantized(lowering, Projection((part,))):
            continue
        old, inputs = node.outputs[0], get_operands(node)
        kind, x = (EMBEDDING, inputs[1]) if node.op_type == "Gather" else (LINEAR, inputs[0])
        new = lowering.op(f"{PLACEHOLDER}::{kind}", x, spec=Projection((part,)))
        new.shape, new.dtype = old.shape, FLOAT
        # Through an Identity, a graph's output keeps its node and its name.
        bias = inputs[2:]
        node.op_type = "Add" if bias else "Identity"
        node.attributes.clear()
        node.resize_inputs(1 + len(bias))
        for index, value in enumerate([new, *bias]):
            node.replace_input_with(index, value)
        marked.add(part.name)
    return marked


def _find_matrix(node: ir.Node, parameters: Collection[str]) -> Part | None:
    """The parameter that a node multiplies by or looks up, with a row for each output or token."""
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    if node.op_type == "Gather" and not settings.get("axis"):
        part = _find_parameter(get_operands(node)[0], parameters)
        return part if part and not part.transposed else None
    is_plain = not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
    if (
        node.op_type in _MATMUL_OPS
        and is_plain
        and (part := _find_parameter(get_operands(node)[1], parameters))
    ):
        return part if settings.get("transB") else replace(part, transposed=not part.transposed)
    return None


def _find_parameter(value: ir.Value, parameters: Collection[str]) -> Part | None:
    node = value.producer()
    if node and node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0):
        part = _find_parameter(get_operands(node)[0], parameters)
        return part and replace(part, transposed=not part.transposed)
    tensor = value.const_value
    if value.name in parameters and tensor is not None and tensor.dtype == FLOAT and len(tensor.shape) == 2:
        return Part(str(value.name), tuple(tensor.shape.numpy()))
    return None
