"""MoE blocks that loop over a list of expert modules, in the styles that remote code uses."""

import torch
from torch import nn
from transformers import SwitchTransformersConfig, SwitchTransformersSparseMLP


class GatedExpert(nn.Module):
    """The layers' names and order do not indicate their roles."""

    def __init__(self, hidden, width, bias=False, activation=None):
        super().__init__()
        self.w3 = nn.Linear(hidden, width, bias=bias)
        self.w2 = nn.Linear(width, hidden, bias=bias)
        self.w1 = nn.Linear(hidden, width, bias=bias)
        self.activation = activation or nn.SiLU()

    def forward(self, tokens):
        return self.w2(self.activation(self.w1(tokens)) * self.w3(tokens))


class PlainExpert(nn.Module):
    def __init__(self, hidden, width):
        super().__init__()
        self.up, self.down = nn.Linear(hidden, width), nn.Linear(width, hidden)

    def forward(self, tokens):
        return self.down(self.up(tokens).relu())


class LoopingBlock(nn.Module):
    """Softmax scores that are not renormalized, as in LLaDA-MoE."""

    def __init__(self, hidden=64, width=96, count=8, top_k=3, expert=GatedExpert):
        super().__init__()
        self.gate = nn.Linear(hidden, count, bias=False)
        self.experts = nn.ModuleList(expert(hidden, width) for _ in range(count))
        self.experts_per_token = top_k

    def select_experts(self, tokens):
        return self.gate(tokens).softmax(-1, dtype=torch.float32).topk(self.experts_per_token)

    def forward(self, hidden_states):
        tokens = hidden_states.flatten(0, 1)
        routing_weights, expert_indices = self.select_experts(tokens)
        output = torch.zeros_like(tokens)
        for expert_index, expert in enumerate(self.experts):
            rows, ranks = torch.where(expert_indices == expert_index)
            output.index_add_(
                0, rows, expert(tokens[rows]) * routing_weights[rows, ranks, None].to(tokens.dtype)
            )
        return output.view_as(hidden_states)


class SharedExpertBlock(LoopingBlock):
    """Renormalized, with a gated shared expert, and returning the logits too."""

    def __init__(self, hidden=64, **sizes):
        super().__init__(hidden, **sizes)
        self.shared = GatedExpert(hidden, 80)
        self.shared_gate = nn.Linear(hidden, 1, bias=False)

    def select_experts(self, tokens):
        logits, expert_indices = self.gate(tokens).topk(self.experts_per_token)
        return logits.softmax(-1), expert_indices

    def forward(self, hidden_states):
        shared = self.shared_gate(hidden_states).sigmoid() * self.shared(hidden_states)
        return super().forward(hidden_states) + shared, self.gate(hidden_states).flatten(0, 1)


class BiasedBlock(LoopingBlock):
    """Sigmoid scores, with a bias that affects only the selection."""

    def __init__(self, count=8, **sizes):
        super().__init__(count=count, **sizes)
        self.register_buffer("correction", torch.randn(count) / 4)
        self.routed_scaling_factor = 2.5

    def select_experts(self, tokens):
        scores = self.gate(tokens).sigmoid()
        expert_indices = (scores + self.correction).topk(self.experts_per_token).indices
        routing_weights = scores.gather(1, expert_indices)
        return self.routed_scaling_factor * routing_weights / routing_weights.sum(
            -1, keepdim=True
        ), expert_indices


class TopKGate(nn.Module):
    """A router that selects the experts itself, by a nonstandard rule."""

    def __init__(self, hidden, count):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, hidden) / 8)

    def forward(self, hidden_states):
        logits = hidden_states.flatten(end_dim=-2) @ self.weight.T
        routing_weights, expert_indices = logits.tanh().topk(2, largest=False)
        return expert_indices, routing_weights, None


class TopKGateBlock(LoopingBlock):
    def __init__(self, hidden=64, count=8, **sizes):
        super().__init__(hidden, count=count, **sizes)
        self.gate = TopKGate(hidden, count)

    def select_experts(self, tokens):
        expert_indices, routing_weights, _ = self.gate(tokens)
        return routing_weights, expert_indices


class CappedBlock(LoopingBlock):
    """Its loop drops the tokens that reach a full expert. Random tokens never fill one."""

    def select_experts(self, tokens):
        routing_weights, expert_indices = super().select_experts(tokens)
        token_counts = nn.functional.one_hot(expert_indices, len(self.experts)).sum(1)
        return routing_weights * (token_counts.cumsum(0).gather(1, expert_indices) <= 500), expert_indices


def make_switch_block(capacity=5):
    """transformers' own, whose router drops the tokens of each row that reach a full expert."""
    config = SwitchTransformersConfig(d_model=64, d_ff=96, num_experts=4, expert_capacity=capacity)
    return SwitchTransformersSparseMLP(config).eval()
