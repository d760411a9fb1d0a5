"""Small tools for rewriting a graph that was read from a file."""

import numpy as np
import onnx_ir as ir


def replace(old: ir.Value, new: ir.Value) -> None:
    """Let every user of `old` read `new`. An output of the graph keeps its name."""
    if old.is_graph_output():
        new.name, new.type, new.shape, old.name = old.name, old.type, old.shape, f"{old.name}.replaced"
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def get_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def get_producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node and node.op_type == op_type else None


def get_inline_constant(value: ir.Value | None) -> np.ndarray | None:
    """The value of a constant that is stored in the graph, unlike the weights."""
    tensor = None if value is None else value.const_value
    return None if tensor is None or isinstance(tensor, ir.ExternalTensor) else tensor.numpy()
