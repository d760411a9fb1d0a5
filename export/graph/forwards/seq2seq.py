"""Switch Transformers and NLLB-MoE: their attention, their positions and their routers."""

import math
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch

from ....custom_ops.torch.activation import identify_ungated
from ....custom_ops.torch.internals import compute_relative_position_buckets
from ...plan import EACH_EXPERT, Part
from ..hooks.experts import require_activation, run_experts
from ..hooks.seq2seq import compute_cumulative_sum, get_cached_count, get_seq2seq_inputs
from ..specs import ExpertSpec, Projection
from ..tracing import get_tracer, to_onnx_value
from ..tracing.products import find_parameter_part
from ..values import UnsupportedError

Tensor = torch.Tensor
_SINUSOID_BASE = 10000


def forward_switch_attention(
    module: Any, x: Tensor, key_value_states: Tensor | None = None, position_bias: Any = None, **_: Any
) -> tuple[Tensor, ir.Value | None, None]:
    """The first layer's position bias is passed on to the others."""
    graph_inputs, arguments = (
        get_seq2seq_inputs(),
        (module.layer_idx, x, (module.q, module.k, module.v), module.n_heads, module.scaling),
    )
    if key_value_states is not None:
        return module.o(graph_inputs.attend_to_source(*arguments)), None, None
    bias = _compute_relative_bias(module) if module.has_relative_attention_bias else position_bias
    return module.o(graph_inputs.attend_to_self(*arguments, bias)), bias, None


def _compute_relative_bias(module: Any) -> ir.Value:
    """Every distance beyond the largest that the model tells apart falls into that one's bucket."""
    op, max_distance = get_tracer().builder.op, module.relative_attention_max_distance
    buckets = compute_relative_position_buckets(module, torch.arange(-max_distance, max_distance + 1))
    by_distance = op("Gather", to_onnx_value(module.relative_attention_bias.weight), buckets.numpy())
    bucket_indices = op(
        "Add", op("Clip", get_seq2seq_inputs().distances, -max_distance, max_distance), max_distance
    )
    return op(
        "Unsqueeze", op("Gather", op("Transpose", by_distance, perm=[1, 0]), bucket_indices, axis=1), [0]
    )


def forward_switch_moe(module: Any, x: Tensor) -> Tensor:
    """In each row, an expert takes the tokens that choose it until it is full, and drops the rest."""
    router = module.router
    weight, index = router.classifier(x).softmax(-1).topk(1)
    assignments = get_seq2seq_inputs().mask_padding((index == torch.arange(router.num_experts)).float())
    slot_index = compute_cumulative_sum(assignments).gather(-1, index)
    spec = _describe_expert_list(module.experts, "wi", "wo", k=1)
    return run_experts(spec, x, index, weight * (slot_index <= router.expert_capacity))


def forward_nllb_attention(
    module: Any, hidden_states: Tensor, key_value_states: Tensor | None = None, **_: Any
) -> tuple[Tensor, None]:
    attend = (
        get_seq2seq_inputs().attend_to_self
        if key_value_states is None
        else get_seq2seq_inputs().attend_to_source
    )
    qkv = (module.q_proj, module.k_proj, module.v_proj)
    return module.out_proj(
        attend(module.layer_idx, hidden_states, qkv, module.num_heads, module.scaling)
    ), None


def forward_nllb_positions(module: Any, input_ids: Tensor, *_: Any) -> Tensor:
    """Sinusoids, computed and not looked up, so that no length is too long. Padding takes no position."""
    is_real, half = (input_ids != module.padding_idx).unsqueeze(-1).float(), module.embedding_dim // 2
    rates = torch.exp(torch.arange(half) * -(math.log(_SINUSOID_BASE) / (half - 1)))
    angles = (compute_cumulative_sum(is_real) + get_cached_count() + module.padding_idx) * rates
    return torch.cat([angles.sin(), angles.cos()], -1) * is_real


def forward_nllb_moe(module: Any, x: Tensor, *_: Any) -> Tensor:
    """Top-2 routing. In the published models each expert has capacity for every token."""
    router = module.router
    if router.second_expert_policy != "all":
        raise UnsupportedError("a second expert that is drawn at random (second_expert_policy is not 'all')")
    if router.moe_eval_capacity_token_fraction < 1:
        raise UnsupportedError(
            "a capacity that a whole batch shares (moe_eval_capacity_token_fraction is below 1)"
        )
    top_scores, indices = router.classifier(x).topk(2)
    spec = _describe_expert_list(module.experts, "fc1", "fc2", k=2)
    return run_experts(spec, x, indices, top_scores.softmax(-1)) * (1 - module.experts.moe_token_dropout)


def _describe_expert_list(experts: Any, up: str, down: str, k: int) -> ExpertSpec:
    """Describe modules that are named `expert_0`, `expert_1` and so on."""

    def find_expert_part(parameter: Tensor, *shape: int) -> Part:
        part = find_parameter_part(parameter, experts.num_experts, *shape)
        assert part
        return replace(part, name=part.name.replace(".expert_0.", f".expert_{EACH_EXPERT}."))

    def describe_layer(layer: Any) -> Projection:
        biases = () if layer.bias is None else (find_expert_part(layer.bias, layer.out_features, 1),)
        return Projection((find_expert_part(layer.weight, *layer.weight.shape),), biases)

    first = experts["expert_0"]
    activation = require_activation(identify_ungated(first.act))
    return ExpertSpec(
        describe_layer(getattr(first, up)), describe_layer(getattr(first, down)), activation, k, False
    )
