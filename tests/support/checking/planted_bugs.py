"""Bugs to plant in a finished export, each of which the checks must catch.

They rely only on the documented inputs, standard operators, the manifest and the config, so they do not
depend on how a layer is laid out in the graph.
"""

import copy
import re

import numpy as np
import onnx
import onnx.inliner
from graph_runs import GRAPH_FILES, read_graph
from onnx import TensorProto, helper
from qmoe.export.graph import build_graphs
from qmoe.export.manifest import read_manifest
from qmoe.export.writer.graphs import save_graph

_WINDOWS = ("sliding_window", "sliding_window_size", "attention_chunk_size")


def get_state_kinds(model):
    """For each kind of state, such as `key` or `conv_state`, its last input."""
    states = (value.name for value in model.graph.input if value.name.startswith("past_key_values."))
    return {re.sub(r"_\d+$", "", name.rpartition(".")[2]): name for name in states}


def zero_state(model, name):
    """One state of one layer is zeroed at each step."""
    for node in model.graph.node:
        node.input[:] = ["zeroed" if value == name else value for value in node.input]
    model.graph.node.insert(0, helper.make_node("Sub", [name, name], ["zeroed"]))
    return model


def shift_positions(model):
    """Tokens that follow a cache are rotated for one position further."""
    model = onnx.inliner.inline_local_functions(model)
    producers = {name: node for node in model.graph.node for name in node.output}
    pending, casts = [node for node in model.graph.node if node.op_type in ("Cos", "Sin")], {}
    while pending:  # back from the angles to where integer positions become floats
        node = pending.pop()
        if node.op_type == "Cast" and node.attribute[-1].i == TensorProto.FLOAT:
            casts[node.output[0]] = node
        else:
            pending += [producers[name] for name in node.input if name in producers]
    nodes = [
        helper.make_node("Shape", ["attention_mask"], ["all_tokens"], start=1),
        helper.make_node("Shape", ["input_ids"], ["new_tokens"], start=1),
        helper.make_node("Greater", ["all_tokens", "new_tokens"], ["has_cache"]),
        helper.make_node("Cast", ["has_cache"], ["shifts"], to=TensorProto.FLOAT),
        helper.make_node("Squeeze", ["shifts"], ["shift"]),
    ]
    for node in model.graph.node:
        nodes.append(copy.deepcopy(node))
        if (name := node.output[0]) in casts:
            nodes[-1].output[0] = f"{name}.unshifted"
            nodes.append(helper.make_node("Add", [f"{name}.unshifted", "shift"], [name]))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def widen_windows(config, export, directory):
    """The export's graphs, by file, with windows one token wider. Empty if the config has no window."""
    graphs = {file: read_graph(export, file) for file in GRAPH_FILES}
    nodes = [node for model in graphs.values() for node in model.graph.node]
    if sizes := [
        attribute for node in nodes for attribute in node.attribute if attribute.name == "local_window_size"
    ]:
        for size in sizes:
            size.i += 1
        return graphs
    # Other kinds of window are spread over constants and shapes, so their graphs are traced again.
    wider = {name: size + 1 for name in _WINDOWS if (size := config.to_dict().get(name))}
    if not wider:
        return {}
    manifest, config = read_manifest(export), copy.deepcopy(config)
    config.update(wider)
    models = build_graphs(config, manifest.recipe).models
    for file, model in models.items():
        save_graph(model, manifest.plan, directory / file)
    return {file: read_graph(directory, file) for file in models}


def misplace_an_expert(export):
    """Expert 0 is written in expert 1's slot too, in the last layer."""
    for rows in _last_experts(export, (2, 3, 5, 6)):
        rows[1] = rows[0]


def swap_gate_and_up(export):
    """In the last layer."""
    for rows in _last_experts(export, (2, 3)):
        rows[:, 0::2], rows[:, 1::2] = rows[:, 1::2].copy(), rows[:, 0::2].copy()


def has_gate(export):
    return any(
        attribute.name == "swiglu_fusion" and attribute.i
        for attribute in _last_node(read_graph(export)).attribute
    )


def _last_node(model):
    return [node for node in model.graph.node if node.op_type == "QMoE"][-1]


def _last_experts(export, inputs):
    """Codes and scales among the last QMoE node's `inputs`, as writable bytes: [experts, rows, bytes]."""
    model, extents = read_graph(export), read_manifest(export).plan.extents
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    for name in (_last_node(model).input[index] for index in inputs):
        data = np.memmap(
            export / "model.onnx.data", np.uint8, "r+", extents[name].offset, extents[name].length
        )
        yield data.reshape(*shapes[name][:2], -1)
