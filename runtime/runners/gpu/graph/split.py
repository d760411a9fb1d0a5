"""Partitions a graph: nodes that depend only on the token inputs run on the host, the others on the device.

A graph opens by checking its inputs and working out lengths, positions and embeddings. On a GPU that takes
dozens of tiny launches, and waits for values that later nodes need on the host. On the host it takes
microseconds, and leaves a device graph that can be captured.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from .....custom_ops.graph.builder import GraphBuilder
from .....custom_ops.graph.passes import get_ancestors, get_used_values, remove_unused
from ....model_format.nodes import COSINES, SINES
from .editing import replace

SHAPE_SUFFIX = ".shape"  # the host's input that stands for a state, of which it needs only the shape

_DEVICE_WORK = frozenset(
    {
        "MatMul",
        "Gemm",
        "Einsum",
        "Conv",
        "RMSNormalization",
        "LayerNormalization",
        "SimplifiedLayerNormalization",
    }
)


@dataclass(frozen=True)
class GraphPartition:
    host: ir.Model  # from the token inputs to the device's inputs, besides states and tables
    tables: ir.Model | None  # from the token inputs to attention's cosines and sines for each position
    device: ir.Model
    sources: dict[str, str]  # for each input of `device` that the others compute, the output that feeds it


def partition_graph(model: ir.Model, states: Collection[str]) -> GraphPartition:
    """`states` names the inputs that stay on the device. `model` becomes the device's part.

    The new inputs of that part have no types yet: a session on the host's part knows them.
    """
    graph = model.graph
    _add_shape_inputs(graph, states)
    on_host = {value for value in graph.inputs if value.name not in states}
    constant = {value for value in graph.initializers.values() if value not in on_host}
    for node in graph:
        used_values = set(get_used_values(node))
        if used_values <= constant:
            constant.update(node.outputs)
        elif used_values - constant <= on_host and _can_run_on_host(node):
            on_host.update(node.outputs)

    # A value gets an input for each kind of use, as kernels differ in whether they read it on the host.
    crossings: dict[tuple[ir.Value, str, int], list[ir.Node]] = {}
    for node in (node for node in graph if on_host.isdisjoint(node.outputs)):
        for index, value in enumerate(node.inputs):
            if value is not None and value in on_host:
                crossings.setdefault((value, node.op_type, index), []).append(node)
    tables = [x for x, op, index in crossings if op == "GroupQueryAttention" and index in (COSINES, SINES)]
    host = _extract_model(model, [value for value, _, _ in crossings if value not in tables])
    table_model = _extract_model(model, tables) if tables else None

    sources = {}
    for (value, op_type, index), users in crossings.items():
        new_input = ir.val(f"{value.name}:{op_type}.{index}")
        sources[str(new_input.name)] = str(value.name)
        graph.inputs.append(new_input)
        for user in users:
            user.replace_input_with(index, new_input)
    _drop_unused_inputs(graph, states)
    return GraphPartition(host, table_model, model, sources)


def _can_run_on_host(node: ir.Node) -> bool:
    is_cheap = node.op_type == "GatherBlockQuantized" or not (node.domain or node.op_type in _DEVICE_WORK)
    return is_cheap and not any(output.is_graph_output() for output in node.outputs)


def _add_shape_inputs(graph: ir.Graph, states: Collection[str]) -> None:
    builder = GraphBuilder(graph)
    for state in [value for value in graph.inputs if value.name in states]:
        if readers := [node for node in state.consumers() if node.op_type == "Shape"]:
            assert state.shape is not None
            shape = ir.val(f"{state.name}{SHAPE_SUFFIX}", ir.DataType.INT64, [len(state.shape)])
            graph.inputs.append(shape)
            for node in readers:
                start, end = (
                    node.attributes.get_int("start", 0),
                    node.attributes.get_int("end", len(state.shape)),
                )
                replace(node.outputs[0], builder.op("Slice", shape, [start], [end]))
    remove_unused(graph)


def _extract_model(model: ir.Model, outputs: Sequence[ir.Value]) -> ir.Model:
    """A model of its own that computes `outputs`."""
    graph, needed = model.graph, get_ancestors(outputs)
    used_values = {*outputs, *(value for node in needed for value in get_used_values(node))}
    view = ir.GraphView(
        [value for value in graph.inputs if value in used_values],
        list(dict.fromkeys(outputs)),
        nodes=[node for node in graph if node in needed],
        initializers=[value for value in graph.initializers.values() if value in used_values],
        opset_imports=graph.opset_imports,
        name="host",
    )
    return ir.from_proto(ir.to_proto(ir.Model(view, ir_version=model.ir_version)))  # pyright: ignore


def _drop_unused_inputs(graph: ir.Graph, states: Collection[str]) -> None:
    remove_unused(graph)
    for value in [value for value in graph.inputs if not value.uses() and value.name not in states]:
        graph.inputs.remove(value)
    remove_unused(graph)  # the defaults of those inputs
