"""Blocks that loop over a list of expert modules.

Their code is unknown, so common implementations are compared with it on a probe input.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ..errors import InputError
from .grouped import ExpertLayout, StackedExperts
from .probe import (
    SHAPE_ERRORS,
    compute_max_error,
    compute_output_error,
    deduplicate_linear_rows,
    get_overflow_token_count,
    get_rounding_tolerance,
    make_probe_inputs,
    use_eval_mode,
)
from .routers import Router, generate_router_candidates, is_router

PROBE_TOKENS = 64


@dataclass(frozen=True)
class FusedForward:
    """Replaces a block's forward method. The string fields name child modules of the block."""

    block: Any
    experts: str
    router: Router
    shared: tuple[str, ...]  # modules that every token passes through
    shared_gate: str | None  # a linear layer whose sigmoid scales them
    returns_logits: bool

    def __call__(self, hidden_states: torch.Tensor) -> Any:
        return self.run(hidden_states, getattr(self.block, self.experts))

    def run(self, hidden_states: torch.Tensor, experts: Callable[..., torch.Tensor]) -> Any:
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        expert_indices, routing_weights, logits = self.router.route(self.block, hidden_states)
        output = experts(tokens, expert_indices, routing_weights).view(hidden_states.shape)
        for name in self.shared:
            shared = getattr(self.block, name)(hidden_states)
            gate = getattr(self.block, self.shared_gate)(hidden_states).sigmoid() if self.shared_gate else 1
            output = output + gate * shared
        return (output, logits) if self.returns_logits else output


@dataclass(frozen=True)
class Loop:
    """The implementation that matches a block."""

    forward: FusedForward
    layout: ExpertLayout
    top_k: int
    key_prefix: str  # of the experts' names, which end in their indices


def find_expert_list(block: nn.Module) -> str | None:
    """The name of a child that lists equal feed-forward modules, beside a router with a row for each."""
    for name, child in block.named_children():
        experts = _list_experts(child)
        if len(experts) > 1 and len(_get_linear_layers(experts[0])) in (2, 3):
            sizes = {layer.in_features for layer in _get_linear_layers(experts[0]).values()}
            if any(
                is_router(sibling, len(experts), sizes)
                for sibling in block.children()
                if sibling is not child
            ):
                return name
    return None


def stack_experts(loop: Loop) -> StackedExperts:
    """Copy the weights of a matched block's experts into 3-D parameters. The block is not modified."""
    experts = _list_experts(getattr(loop.forward.block, loop.forward.experts))
    stacked = StackedExperts(
        {f"{loop.key_prefix}{n}": expert for n, expert in enumerate(experts)}, loop.layout
    )
    stacked.top_k = loop.top_k
    return stacked


def replace_loop(loop: Loop, experts: StackedExperts) -> None:
    block = loop.forward.block
    setattr(block, loop.forward.experts, experts.train(block.training))
    block.forward = loop.forward


def match_loop(block: nn.Module) -> Loop:
    """Find the implementation that matches `block`, without modifying it."""
    name = find_expert_list(block)
    assert name
    experts = _list_experts(getattr(block, name))
    first = next(iter(_get_linear_layers(experts[0]).values()))
    rows = make_probe_inputs(PROBE_TOKENS, _find_hidden_size(block, name), first.weight)
    with use_eval_mode(block):
        layout = _match_experts(experts, rows)
        forward, probe = _match_routing(block, name, [rows[None], rows])
        top_k = forward.router.route(block, probe)[0].shape[-1]
    return Loop(forward, layout, top_k, _get_key_prefix(getattr(block, name)))


def run_unfused(forward: FusedForward, hidden_states: torch.Tensor) -> Any:
    """What `forward` computes, with the block's own expert modules."""

    def run_experts(
        tokens: torch.Tensor, expert_indices: torch.Tensor, routing_weights: torch.Tensor
    ) -> torch.Tensor:
        total = torch.zeros_like(tokens)
        for expert_index, expert in enumerate(_list_experts(getattr(forward.block, forward.experts))):
            rows, ranks = torch.where(expert_indices == expert_index)
            if len(rows):
                total.index_add_(
                    0, rows, (expert(tokens[rows]) * routing_weights[rows, ranks, None]).to(total.dtype)
                )
        return total

    return forward.run(hidden_states.clone(), run_experts)


def _match_routing(block: Any, name: str, probes: list[torch.Tensor]) -> tuple[FusedForward, torch.Tensor]:
    """The best candidate, and the first probe whose shape the block accepts."""
    failures = []
    for probe in probes:
        try:
            expected, top_k = _run_and_count_top_k(block, _list_experts(getattr(block, name)), probe)
        except SHAPE_ERRORS as error:
            failures.append(error)
            continue
        errors = {}
        for forward in _generate_forward_candidates(block, name, probe, top_k, isinstance(expected, tuple)):
            with suppress(*SHAPE_ERRORS):
                errors[forward] = compute_output_error(run_unfused(forward, probe), expected)
        matching_forwards = [
            forward for forward, error in errors.items() if error <= get_rounding_tolerance(probe.dtype)
        ]
        if matching_forwards:
            return _match_under_overflow(
                block, sorted(matching_forwards, key=errors.__getitem__), probe
            ), probe
    if len(failures) == len(probes):
        raise InputError(
            f"It needs more than hidden states as input ({failures[0]}). Run the model as it is."
        )
    raise InputError(
        "It routes or combines its experts in a way that qmoe does not know. Have its router return the "
        "chosen experts and their weights, or run the model as it is."
    )


def _match_under_overflow(block: Any, forwards: list[FusedForward], probe: torch.Tensor) -> FusedForward:
    """Random tokens spread over the experts, so only many identical tokens expose a capacity limit."""
    batch = [2] if probe.ndim == 3 else []
    identical_tokens = probe.flatten(end_dim=-2)[0].repeat(*batch, get_overflow_token_count(block), 1)
    with deduplicate_linear_rows(block):
        expected = block(identical_tokens.clone())
        for forward in forwards:
            if compute_output_error(
                run_unfused(forward, identical_tokens), expected
            ) <= get_rounding_tolerance(probe.dtype):
                return forward
    raise InputError(
        "It drops tokens past a capacity, or lets tokens affect each other, outside its router. "
        "Have its router give such tokens a weight of zero, or run the model as it is."
    )


def _list_experts(child: nn.Module) -> list[nn.Module]:
    """The modules of a list, or of a dictionary whose keys number them, as `expert_0`, `expert_1` do."""
    if isinstance(child, nn.ModuleList):
        return list(child)
    if isinstance(child, nn.ModuleDict) and list(child) == [
        f"{_get_key_prefix(child)}{n}" for n in range(len(child))
    ]:
        return list(child.values())
    return []


def _get_key_prefix(experts: nn.Module) -> str:
    return next((name for name, _ in experts.named_children()), "").removesuffix("0")


def _generate_forward_candidates(
    block: Any, name: str, probe: torch.Tensor, top_k: int, logits: bool
) -> Iterator[FusedForward]:
    expert_count, hidden_size = len(getattr(block, name)), probe.shape[-1]
    siblings = {
        key: child for key, child in block.named_children() if key != name and list(child.parameters())
    }
    routers = [key for key, child in siblings.items() if is_router(child, expert_count, {hidden_size})]
    gates = [
        key for key, child in siblings.items() if isinstance(child, nn.Linear) and child.out_features == 1
    ]
    shared = tuple(key for key, child in siblings.items() if _is_feed_forward(child, hidden_size))
    if len(siblings) == 1 + len(gates[:1]) + len(shared):  # every child must have a known role
        for router in generate_router_candidates(block, routers[0], probe, expert_count, top_k):
            yield FusedForward(block, name, router, shared, next(iter(gates), None), logits)


def _run_and_count_top_k(block: nn.Module, experts: list[nn.Module], probe: torch.Tensor) -> tuple[Any, int]:
    """The block's output, and the number of experts per token."""
    rows = []
    hooks = [
        e.register_forward_pre_hook(lambda _, args: rows.append(args[0][..., 0].numel())) for e in experts
    ]
    try:
        output = block(probe.clone())
    finally:
        for hook in hooks:
            hook.remove()
    declared = getattr(block, "top_k", None)  # a block may run every expert and mask the results
    return output, declared if isinstance(declared, int) else sum(rows) // PROBE_TOKENS


def _match_experts(experts: list[nn.Module], probe: torch.Tensor) -> ExpertLayout:
    """The layout under which every expert computes what its own code does."""
    tokens, tolerance = probe[:2], get_rounding_tolerance(probe.dtype)
    shapes = [[(key, tensor.shape) for key, tensor in expert.state_dict().items()] for expert in experts]
    layers = _get_linear_layers(experts[0]).values()
    is_linear_only = len({layer.bias is None for layer in layers}) == 1 and len(shapes[0]) == sum(
        1 + (layer.bias is not None) for layer in layers
    )
    if is_linear_only and all(shape == shapes[0] for shape in shapes):
        scored = [
            (_compute_expert_error(experts[0], layout, tokens), layout)
            for layout in _generate_layouts(experts[0], probe)
        ]
        layout = min(scored, key=lambda pair: pair[0], default=(0, None))[1]
        if layout and all(_compute_expert_error(expert, layout, tokens) <= tolerance for expert in experts):
            return layout
    raise InputError(
        "Its experts are not all the same two or three linear layers around one activation. Run the model "
        "as it is."
    )


def _generate_layouts(expert: nn.Module, probe: torch.Tensor) -> Iterator[ExpertLayout]:
    layers, hidden_size = _get_linear_layers(expert), probe.shape[-1]
    child_modules = [child for child in expert.children() if not isinstance(child, nn.Linear | nn.Dropout)]
    callable_attributes = [
        value for key, value in vars(expert).items() if callable(value) and not key.startswith("_")
    ]
    activations = [*child_modules, *callable_attributes, functional.silu, functional.gelu, functional.relu]
    for (*inputs, down), activation in product(permutations(layers), activations):
        widths = {layers[name].out_features for name in inputs}
        matches_hidden_size = (
            all(layers[name].in_features == hidden_size for name in inputs)
            and layers[down].out_features == hidden_size
        )
        if matches_hidden_size and widths == {layers[down].in_features}:
            yield ExpertLayout(tuple(inputs), down, len(inputs) == 2, activation)
        elif matches_hidden_size and len(inputs) == 1 and widths == {2 * layers[down].in_features}:
            yield ExpertLayout(tuple(inputs), down, True, activation)


def _compute_expert_error(expert: Any, layout: ExpertLayout, tokens: torch.Tensor) -> float:
    projected = torch.cat([getattr(expert, name)(tokens) for name in layout.inputs], dim=-1)
    gate, up = projected.chunk(2, dim=-1) if layout.gated else (projected, 1)
    return compute_max_error(getattr(expert, layout.down)(layout.activation(gate) * up), expert(tokens))


def _find_hidden_size(block: nn.Module, name: str) -> int:
    experts = getattr(block, name)
    sizes = [layer.in_features for layer in _get_linear_layers(_list_experts(experts)[0]).values()]
    siblings = [child for child in block.children() if child is not experts]
    return next(size for size in sizes if any(is_router(child, len(experts), {size}) for child in siblings))


def _is_feed_forward(module: nn.Module, hidden_size: int) -> bool:
    layers = _get_linear_layers(module).values()
    return any(layer.in_features == hidden_size for layer in layers) and any(
        x.out_features == hidden_size for x in layers
    )


def _get_linear_layers(module: nn.Module) -> dict[str, nn.Linear]:
    """Subclasses may hold quantized weights or adapters, so they do not count."""
    return {name: child for name, child in module.named_children() if type(child) is nn.Linear}
