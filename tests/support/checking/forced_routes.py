"""Runs a graph that rounds its activations on the routes that it would take without rounding.

Rounding tips a few near ties between experts, or between the keys of sparse attention, and each moves a
token's logits as far as a bug would. With those choices forced, every position can be held to a tolerance.
"""

import onnx
from graph_runs import make_exact_graph, open_session, read_graph, run_graph, run_steps
from onnx import helper

_CHOOSERS = ("TopK", "ArgMax", "GroupedTopK", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


class ForcedRoutes:
    """The choices that one graph of an export makes on `ids`, fed up to each of `ends` in turn."""

    def __init__(self, directory, file, ids, ends=None):
        self._path, self._ids, self._ends = directory / file, ids, ends
        exact = make_exact_graph(directory, file)
        names = _choices(exact.graph)
        exact.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        self._steps = run_steps(open_session(self._path, "qmoe", exact), ids, ends=ends, outputs=names)

        self.graph = read_graph(directory, file)
        """The graph as written, but with an input in place of each choice."""
        for name, value in self._steps[0].items():
            kind = helper.np_dtype_to_tensor_dtype(value.dtype)
            self.graph.graph.input.append(helper.make_tensor_value_info(_forced(name), kind, None))
        for node in self.graph.graph.node:
            node.input[:] = [_forced(name) if name in names else name for name in node.input]

    def logits(self, provider):
        return self.logits_of(open_session(self._path, provider, self.graph))

    def logits_of(self, session):
        """For a session on `self.graph` that the caller opened."""
        feeds = [{_forced(name): value for name, value in step.items()} for step in self._steps]
        return run_graph(session, self._ids, ends=self._ends, more_inputs=feeds)


def _forced(name):
    return f"forced.{name}"


def _choices(graph):
    """The results of choosing and comparing, and the float32 scores among which QMoE chooses."""
    casts = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Cast"}
    names = [name for node in graph.node if node.op_type in _CHOOSERS for name in node.output]
    names += [casts.get(node.input[1], node.input[1]) for node in graph.node if node.op_type == "QMoE"]
    return list(dict.fromkeys(names))
