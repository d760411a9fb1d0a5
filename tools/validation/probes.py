"""Records the inputs and outputs of each QMoE node while ONNX Runtime runs a sequence."""

from dataclasses import dataclass, replace

import numpy as np
import onnx
import torch

from ...export.verification.layerwise import Routing, StreamedExperts
from ...runtime.cache.memory_budget import MemoryBudget
from ...runtime.model_format.directory import ModelDirectory
from ...runtime.model_format.nodes import ROUTER_WEIGHTS, UNSCALED, ExpertsNode
from ...runtime.model_format.onnx_file import read_graph
from ...runtime.runners.onnxruntime import OrtRunner
from ...runtime.runners.opening import open_runner
from ...runtime.runners.sessions import SessionConfig


@dataclass(frozen=True)
class ExpertsProbe:
    node: ExpertsNode
    routing: Routing
    outputs: torch.Tensor

    def matches(self, experts: StreamedExperts) -> bool:
        return self.node.experts == experts.count and self.outputs.shape[-1] >= experts.hidden_size


def probe_experts(
    directory: ModelDirectory, runtime: SessionConfig, budget: MemoryBudget | None, tokens: list[int]
) -> list[ExpertsProbe]:
    """One probe for each QMoE node, in the graph's order."""
    model = read_graph(directory.get_graph_path(runtime.provider.is_gpu))
    expert_nodes = directory.get_spec(runtime.provider.is_gpu).experts
    value_names = {name for node in model.graph.node for name in node.output}
    traced_names = [
        _get_traced_names(node, value_names) for node in model.graph.node if node.op_type == "QMoE"
    ]
    names = list(dict.fromkeys(name for node in traced_names for name in node))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    if budget:
        float_count = len(tokens) * sum(2 * (node.hidden_size + node.experts) for node in expert_nodes)
        budget = replace(budget, cache_type=None, extra_bytes=4 * float_count)
    runner = open_runner(directory, runtime, budget, edited_graph=model.SerializeToString())
    assert isinstance(runner, OrtRunner)
    values = dict(zip(names, runner.compute_outputs(tokens, names), strict=True))
    del runner  # before the values are copied
    nodes = zip(expert_nodes, traced_names, strict=True)
    return [
        _create_probe(node, *(_flatten_tokens(values[name]) for name in node_names))
        for node, node_names in nodes
    ]


def _get_traced_names(node: onnx.NodeProto, value_names: set[str]) -> list[str]:
    output = unscaled if (unscaled := node.output[0] + UNSCALED) in value_names else node.output[0]
    return [output, *node.input[:2], *filter(None, node.input[ROUTER_WEIGHTS : ROUTER_WEIGHTS + 1])]


def _flatten_tokens(value: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(value.astype(np.float32)).flatten(0, -2)


def _create_probe(
    node: ExpertsNode,
    outputs: torch.Tensor,
    inputs: torch.Tensor,
    scores: torch.Tensor,
    router_weights: torch.Tensor | None = None,
) -> ExpertsProbe:
    """Routes as the operator's definition does. Of equal scores the lowest expert wins."""
    expert_indices = scores.argsort(dim=-1, descending=True, stable=True)[:, : node.top_k]
    weights = (scores.softmax(-1) if router_weights is None else router_weights).gather(-1, expert_indices)
    if node.normalizes:
        weights = weights / weights.sum(-1, keepdim=True)
    return ExpertsProbe(node, Routing(inputs, expert_indices, weights), outputs)
