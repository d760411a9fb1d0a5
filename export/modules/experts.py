"""A ready-made module of experts, for a model that does its own routing."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Experts(nn.Module):
    """SwiGLU experts that export as one QMoE node. They train like any module; the routing is the caller's.

    `gate_up_proj` is `[experts, 2 * expert_size, hidden_size]`, with the gate's rows first.
    `down_proj` is `[experts, hidden_size, expert_size]`.
    """

    def __init__(self, num_experts: int, hidden_size: int, expert_size: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(
            torch.randn(num_experts, 2 * expert_size, hidden_size) / hidden_size**0.5
        )
        self.down_proj = nn.Parameter(torch.randn(num_experts, hidden_size, expert_size) / expert_size**0.5)

    def forward(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        """Sum experts `indices[..., k]` of `x[..., hidden_size]`, times `weights[..., k]`."""
        rows, indices, weights = flatten_to_rows(x, indices, weights)
        total = torch.zeros_like(rows)
        for expert in indices.unique():
            token, slot = torch.where(indices == expert)
            gate, up = functional.linear(rows[token], self.gate_up_proj[expert]).chunk(2, -1)
            output = functional.linear(functional.silu(gate) * up, self.down_proj[expert])
            total = total.index_add(0, token, output * weights[token, slot, None])
        return total.view_as(x)


def flatten_to_rows(*tensors: Tensor) -> list[Tensor]:
    return [tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors]
