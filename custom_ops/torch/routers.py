"""The common router implementations of blocks that loop over their experts."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product
from typing import Any

import torch
from torch import nn

from .probe import SHAPE_ERRORS

Routing = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # expert indices, their weights, logits


@dataclass(frozen=True)
class TopKRouter:
    """A child module that itself returns the chosen experts and their weights, as DeepSeek's does."""

    child: str
    takes_flat_input: bool  # it is given all tokens as one matrix, which matters to a router with a capacity
    indices_output: int  # indices into the tuple that it returns
    weights_output: int

    def route(self, block: Any, hidden_states: torch.Tensor) -> Routing:
        outputs = _call_router(block, self.child, hidden_states, self.takes_flat_input)
        return (
            outputs[self.indices_output].flatten(end_dim=-2),
            outputs[self.weights_output].flatten(end_dim=-2),
            None,
        )


@dataclass(frozen=True)
class MaskingRouter:
    """A child module that returns a 0 or 1 for each expert, and weights to go with them, as Switch's does."""

    child: str
    takes_flat_input: bool
    mask_output: int
    weights_output: int
    top_k: int

    def route(self, block: Any, hidden_states: torch.Tensor) -> Routing:
        outputs = _call_router(block, self.child, hidden_states, self.takes_flat_input)
        mask = outputs[self.mask_output].to(hidden_states.dtype).flatten(end_dim=-2)
        expert_indices = mask.topk(self.top_k).indices
        return (
            expert_indices,
            (mask * outputs[self.weights_output].flatten(end_dim=-2)).gather(1, expert_indices),
            None,
        )


@dataclass(frozen=True)
class ScoringRouter:
    """A child module that returns logits, from whose scores the block selects the top k."""

    child: str
    top_k: int
    sigmoid: bool  # or else softmax
    normalize: bool
    bias: str | None  # the block's tensor that is added to the scores
    bias_in_weights: bool  # or else it affects only the selection
    scale: float

    def route(self, block: Any, hidden_states: torch.Tensor) -> Routing:
        logits = getattr(block, self.child)(hidden_states.reshape(-1, hidden_states.shape[-1]))
        scores = logits.float().sigmoid() if self.sigmoid else logits.softmax(-1, dtype=torch.float32)
        biased = scores + getattr(block, self.bias) if self.bias else scores
        expert_indices = biased.topk(self.top_k).indices
        routing_weights = (biased if self.bias_in_weights else scores).gather(1, expert_indices)
        if self.normalize:
            routing_weights = routing_weights / routing_weights.sum(-1, keepdim=True)
        return expert_indices, (routing_weights * self.scale).to(hidden_states.dtype), logits


Router = TopKRouter | MaskingRouter | ScoringRouter


def is_router(module: nn.Module, expert_count: int, hidden_sizes: Collection[int]) -> bool:
    """Whether a module has one matrix, with a row for each expert."""
    shapes = [tuple(parameter.shape) for parameter in module.parameters() if parameter.ndim > 1]
    return any(shapes == [(expert_count, hidden_size)] for hidden_size in hidden_sizes)


def generate_router_candidates(
    block: Any, child: str, probe: torch.Tensor, expert_count: int, top_k: int
) -> Iterator[Router]:
    for takes_flat_input in (False, True):
        with suppress(*SHAPE_ERRORS):
            outputs = _call_router(block, child, probe.clone(), takes_flat_input)
            if isinstance(outputs, tuple):
                yield from _generate_selecting_routers(child, takes_flat_input, outputs, expert_count)
            elif takes_flat_input and outputs.shape[-1] == expert_count and 0 < top_k <= expert_count:
                yield from _generate_scoring_routers(block, child, expert_count, top_k)


def _call_router(block: Any, child: str, hidden_states: torch.Tensor, takes_flat_input: bool) -> Any:
    return getattr(block, child)(hidden_states.flatten(end_dim=-2) if takes_flat_input else hidden_states)


def _generate_selecting_routers(
    child: str, takes_flat_input: bool, outputs: tuple[Any, ...], expert_count: int
) -> Iterator[Router]:
    tensors = {
        index: value for index, value in enumerate(outputs) if torch.is_tensor(value) and value.ndim > 1
    }
    for (indices_output, expert_indices), (weights_output, routing_weights) in product(
        tensors.items(), repeat=2
    ):
        if expert_indices.is_floating_point() or not routing_weights.is_floating_point():
            continue
        if (
            expert_indices.shape[-1] == expert_count
            and expert_indices.min() == 0
            and expert_indices.max() == 1
        ):
            if routing_weights.shape in (expert_indices.shape, (*expert_indices.shape[:-1], 1)):
                yield MaskingRouter(
                    child, takes_flat_input, indices_output, weights_output, int(expert_indices.sum(-1).max())
                )
        elif expert_indices.shape == routing_weights.shape:
            yield TopKRouter(child, takes_flat_input, indices_output, weights_output)


def _generate_scoring_routers(block: Any, child: str, expert_count: int, top_k: int) -> Iterator[Router]:
    block_tensors = chain(block.named_parameters(recurse=False), block.named_buffers(recurse=False))
    biases = [name for name, tensor in block_tensors if tensor.shape == (expert_count,)]
    scales = {1.0, *(value for key, value in vars(block).items() if "scal" in key and type(value) is float)}
    bias_uses = [*product(biases, (False, True)), (None, False)]
    for sigmoid, normalize, (bias, in_weights), scale in product(
        (False, True), (False, True), bias_uses, scales
    ):
        yield ScoringRouter(child, top_k, sigmoid, normalize, bias, in_weights, scale)
