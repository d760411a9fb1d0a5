"""Float experts as a grouped GEMM: sort the tokens by expert, multiply once, scatter back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from .internals import grouped_mm_experts_forward

ROW_ALIGNMENT = 16  # bytes, as torch's grouped GEMM requires


def has_experts_interface(module: nn.Module) -> bool:
    """Whether a module holds all experts' weights in 3-D parameters, as transformers' experts do."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed") and hasattr(module, "down_proj")


def get_first_projection_name(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


@dataclass(frozen=True)
class GroupedForward:
    """Replaces the forward method of transformers' experts, whichever implementation their config names."""

    experts: Any

    def __post_init__(self) -> None:
        weight = self.experts.down_proj
        if weight.dtype == torch.float64 or any(
            n * weight.element_size() % ROW_ALIGNMENT for n in weight.shape[1:]
        ):
            raise InputError(
                f"torch's grouped GEMM cannot take {weight.dtype} experts of shape {list(weight.shape)}. "
                f"It needs at most 32 bits, and rows of a multiple of {ROW_ALIGNMENT} bytes."
            )

    def __call__(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
        return grouped_mm_experts_forward(self.experts, *args, **kwargs)

    def install(self, experts: nn.Module) -> None:
        experts.forward = self


@dataclass(frozen=True)
class ExpertLayout:
    """The names of an expert module's linear layers, and its activation."""

    inputs: tuple[str, ...]  # (gate, up), or one layer: gate and up fused, or up alone
    down: str
    gated: bool
    activation: Callable[[torch.Tensor], torch.Tensor]


class StackedExperts(nn.Module):
    """A list of expert modules behind transformers' experts interface.

    Its state dict keeps the list's names, so a saved model still loads without qmoe.
    """

    is_transposed = has_post_expert_norm = _is_expert_parallel = False
    is_concatenated = True
    top_k: int  # set once the block's router is known

    def __init__(self, experts_by_name: Mapping[str, Any], layout: ExpertLayout) -> None:
        super().__init__()
        self._names, experts = list(experts_by_name), list(experts_by_name.values())
        self.num_experts, self.has_gate, self.act_fn = len(experts), layout.gated, layout.activation
        self.has_bias = getattr(experts[0], layout.down).bias is not None
        # For each stacked parameter, the names of an expert's tensors that it concatenates.
        self._sources = {
            stacked + suffix: [f"{layer}.{kind}" for layer in layers]
            for stacked, layers in (
                (get_first_projection_name(self), layout.inputs),
                ("down_proj", (layout.down,)),
            )
            for kind, suffix in (("weight", ""), ("bias", "_bias"))[: 1 + self.has_bias]
        }
        for stacked, names in self._sources.items():
            tensors = [expert.get_parameter(name) for expert in experts for name in names]
            self.register_parameter(
                stacked, nn.Parameter(self._stack_tensors(tensors), tensors[0].requires_grad)
            )
        GroupedForward(self)

    def forward(
        self, hidden_states: torch.Tensor, expert_indices: torch.Tensor, routing_weights: torch.Tensor
    ) -> torch.Tensor:
        return grouped_mm_experts_forward(self, hidden_states, expert_indices, routing_weights)

    def _apply_gate(self, projected: torch.Tensor) -> torch.Tensor:
        gate, up = projected.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def _stack_tensors(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(tensors)).unflatten(0, (self.num_experts, -1))

    def _get_state_keys(self, stacked: str, prefix: str) -> list[str]:
        return [f"{prefix}{expert}.{name}" for expert in self._names for name in self._sources[stacked]]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for stacked, parameter in self.named_parameters(recurse=False):
            keys = self._get_state_keys(stacked, prefix)
            destination.update(zip(keys, parameter.detach().flatten(0, 1).chunk(len(keys)), strict=True))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for stacked in self._sources:
            keys = self._get_state_keys(stacked, prefix)
            if all(key in state_dict for key in keys):
                state_dict[prefix + stacked] = self._stack_tensors([state_dict.pop(key) for key in keys])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
