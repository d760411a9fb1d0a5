"""Compares each QMoE node with the original's experts, and finds routers with tied scores."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....export.checkpoint.parameters import Weights
from ....export.verification.layerwise import Routing, StreamedExperts
from ..probes import ExpertsProbe
from ..results import LayerResult
from ..workers import WorkerPool
from .resident_weights import DequantizedWeights

# A node's error is a mean over this many tokens, evenly spaced. Routes and loads count every token.
COMPARED_TOKEN_COUNT = 128
# An output counts as at least this fraction of its input, since the error of a smaller one has no effect.
MIN_OUTPUT_RATIO = 1e-3
# A layer is named if its router ties for this fraction of the tokens. Chance alone ties almost none.
MAX_TIE_FRACTION = 0.02
_EPSILON = 1e-30


class LayerComparison:
    """Observes the original's forward pass, whose first sequence starts with the tokens that were probed."""

    def __init__(
        self, probes: dict[str, ExpertsProbe], dequantized: DequantizedWeights | None, workers: WorkerPool
    ) -> None:
        self._probes, self._dequantized, self._workers = probes, dequantized, workers
        # A constant that follows the experts in the original may be folded into their weights.
        entries = dequantized.plan.entries if dequantized else ()
        self._gains = {part.name: part.scale for entry in entries for part in entry.parts}
        self._results: list[LayerResult] = []
        self._pending: list[tuple[LayerResult, slice, Tensor]] = []

    def compare_experts(self, experts: StreamedExperts, weights: Weights, original: Routing) -> None:
        probe, device = self._probes[experts.name], original.inputs.device
        tokens, width = len(probe.outputs), original.inputs.shape[-1]  # the node may be padded wider
        probed, sample = probe.routing, slice(0, tokens, -(-tokens // COMPARED_TOKEN_COUNT))
        inputs, expert_indices = probed.inputs[:, :width].to(device), probed.expert_indices.to(device)
        routing = Routing(inputs[sample], expert_indices[sample], probed.weights[sample].to(device))
        outputs = probe.outputs[sample, :width].to(device) / self._gains.get(experts.down_name, 1)
        expected = experts.run(weights, routing, self._workers.map)
        dequantized = (
            experts.run(self._dequantized, routing, self._workers.map) if self._dequantized else None
        )

        def compute_mean_error(values: Tensor, expected: Tensor) -> float:
            """Token by token: in a sum of squares, a few huge activations would hide the rest."""
            return float(
                _compute_relative_errors(
                    values, expected, MIN_OUTPUT_RATIO * routing.inputs.norm(dim=-1)
                ).mean()
            )

        is_shared = (expert_indices[:, :, None] == original.expert_indices[:tokens, None, :]).any(-1)
        load = torch.bincount(expert_indices.flatten(), minlength=experts.count) / expert_indices.numel()
        result = LayerResult(
            layer=experts.layer,
            bits=probe.node.bits,
            output_error=compute_mean_error(outputs, expected),
            quantization_error=None if dequantized is None else compute_mean_error(dequantized, expected),
            implementation_error=None if dequantized is None else compute_mean_error(outputs, dequantized),
            loss_share=0,
            drift=float(_compute_relative_errors(inputs, original.inputs[:tokens]).median()),
            route_changes=1 - float(is_shared.float().mean()),
            expert_load=tuple(load.tolist()),
        )
        self._pending.append((result, sample, (outputs - expected).square().sum(-1)))

    def finish_layer(self, layer: int, hidden: Tensor) -> None:
        for result, sample, squared_errors in self._pending:
            energy = hidden[0, sample].flatten(1).square().sum(-1).clamp(min=_EPSILON)
            self._results.append(replace(result, loss_share=float((squared_errors / energy).mean())))
        self._pending.clear()

    def get_results(self) -> tuple[LayerResult, ...]:
        total = sum(result.loss_share for result in self._results) or 1
        return tuple(replace(result, loss_share=result.loss_share / total) for result in self._results)


class TieCounter(TorchFunctionMode):
    """Detects ties for the k-th score in this thread's top-k calls over experts."""

    def __init__(self, expert_counts: Collection[int]) -> None:
        super().__init__()
        self._expert_counts, self._tie_fraction, self._layers = expert_counts, 0.0, []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.__name__ == "topk" and args[0].shape[-1] in self._expert_counts:
            top_scores = result.values
            candidate_counts = (args[0] >= top_scores.amin(-1, keepdim=True)).sum(-1)
            self._tie_fraction = max(
                self._tie_fraction, float((candidate_counts > top_scores.shape[-1]).float().mean())
            )
        return result

    def finish_layer(self, layer: int, hidden: Tensor) -> None:
        if self._tie_fraction > MAX_TIE_FRACTION:
            self._layers.append(layer)
        self._tie_fraction = 0.0

    def get_layers(self) -> tuple[int, ...]:
        return tuple(self._layers)


def _compute_relative_errors(values: Tensor, expected: Tensor, min_norm: Tensor | float = 0.0) -> Tensor:
    return (values - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=min_norm + _EPSILON)
