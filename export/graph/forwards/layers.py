"""Replacements for single modules whose own code cannot be traced. Each computes the same function."""

from typing import Any

import torch

from ....custom_ops.torch.activation import identify_gate
from ..hooks.attention import attention_hook
from ..hooks.experts import make_projection, require_activation, run_each_choice, run_experts
from ..hooks.groups import TokenGroups
from ..hooks.history import MASKED, get_key_positions, get_positions, get_previous_tokens, make_top_k_bias
from ..hooks.recurrent import run_linear_attention
from ..hooks.rope import rotate
from ..specs import ExpertSpec

Tensor = torch.Tensor


def forward_dbrx_experts(module: Any, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Each matrix holds all experts' rows, and the last one is transposed."""
    mlp = module.mlp
    gate, up, down = (w.view(module.num_experts, -1, module.hidden_size) for w in (mlp.w1, mlp.v1, mlp.w2))
    activation = require_activation(identify_gate(lambda g, u: mlp.activation_fn(g) * u))
    spec = ExpertSpec(
        make_projection([gate, up]), make_projection([down], True), activation, indices.shape[-1], True
    )
    return run_experts(spec, x, indices, weights)


def forward_llama4_moe(module: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The routing weight multiplies each expert's input, not its output."""
    experts, x = module.experts, x.reshape(-1, module.hidden_dim)
    logits = torch.nn.functional.linear(x, module.router.weight)
    top_scores, indices = logits.topk(module.top_k)
    up, down = (make_projection([weight], True) for weight in (experts.gate_up_proj, experts.down_proj))
    activation = require_activation(identify_gate(lambda g, u: experts.act_fn(g) * u))
    spec = ExpertSpec(up, down, activation, module.top_k, True)
    routed = run_each_choice(spec, x.unsqueeze(1) * top_scores.sigmoid().unsqueeze(-1), indices)
    return module.shared_expert(x) + routed.sum(1), logits


def forward_minimax_lightning(module: Any, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
    """Linear attention with a fixed decay for each head, which the model computes block by block."""
    heads = module.act_fn(module.qkv_proj(hidden_states)).unflatten(2, (module.num_attention_heads, -1))
    decay = -module.slope_rate.flatten().expand(heads.shape[:3])
    scanned = module.norm(run_linear_attention(*heads.chunk(3, -1), decay).flatten(2))  # pyright: ignore
    return module.out_proj(module.output_gate(hidden_states).sigmoid() * scanned), None


def forward_zaya_projection(module: Any, x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Queries and keys pass through two short convolutions, and half of the values lag by a token."""
    size, layer = module.head_dim, module.layer_idx
    q, k = module.q_proj(x), module.k_proj(x)
    taps = [
        *get_previous_tokens(torch.cat([q, k], -1), layer, "conv_state", module.conv_kernel_size),
        torch.cat([q, k], -1),
    ]
    first, second = module.conv_qk_depthwise, module.conv_qk_grouped
    windows = [
        torch.stack(taps[i : i + module.depthwise_kernel_size], -1) for i in range(module.grouped_kernel_size)
    ]
    smoothed = torch.stack(
        [(window * first.weight.squeeze(1)).sum(-1) + first.bias for window in windows], -1
    )
    by_head = (
        smoothed.view(*x.shape[:2], second.groups, 1, -1) @ second.weight.view(second.groups, size, -1).mT
    )
    mixed = (by_head.flatten(2) + second.bias).unflatten(2, (-1, size))

    k = k.unflatten(2, (-1, 1, size))
    mean = (q.unflatten(2, (k.shape[2], -1, size)) + k) * 0.5
    query, key = mixed.split([module.num_attention_heads, module.num_key_value_heads], 2)
    delayed = module.v_proj_delayed
    (delayed_values,) = get_previous_tokens(
        torch.nn.functional.linear(x, delayed.weight), layer, "recurrent_state", 1
    )
    value = torch.cat(
        [module.v_proj_current(x), delayed_values if delayed.bias is None else delayed_values + delayed.bias],
        -1,
    )
    return query + mean.flatten(2, 3), key + mean.mean(3), value.unflatten(2, (-1, size))


def forward_inkling_relative_logits(
    module: Any, states: Tensor, query_positions: Tensor, _: Tensor
) -> Tensor:
    """The keys are the cached ones too."""
    return type(module).forward(module, states, query_positions, get_key_positions())


def forward_qwen4_indexer(module: Any, hidden_states: Tensor, position_embeddings: Any, **_: Any) -> Tensor:
    """A bias over keys that selects the top complete groups of tokens, and the group that is still open."""
    size, rate, rope = module.index_head_dim, module.compress_ratio, position_embeddings[0].rope
    q, k = module.index_qk_proj(hidden_states).split([module.index_n_heads * size, size], -1)
    groups = TokenGroups.from_tokens(k, rate, rate, "index")
    keys = groups.append_keys(
        rotate(module.k_layernorm(groups.members.mean(2)), rope, False, groups.number * rate)
    )
    scores = (rotate(module.q_layernorm(q.unflatten(2, (-1, size))), rope, False) @ keys.mT).relu().sum(2)
    by_group = make_top_k_bias(scores, groups.get_complete_mask(), module.token_budget // rate)
    group, query_positions = get_key_positions() // rate, get_positions().unsqueeze(-1)
    bias = torch.where(group == (query_positions + 1) // rate, 0.0, by_group.index_select(2, group))
    return torch.where(get_key_positions() <= query_positions, bias, MASKED)


def forward_jetmoe_experts(module: Any, x: Tensor) -> Tensor:
    up, down = (make_projection([layer.weight]) for layer in (module.input_linear, module.output_linear))
    activation = require_activation(identify_gate(lambda g, u: module.activation(g) * u))
    top_scores, indices = module.router.layer(x).topk(module.router.top_k)
    spec = ExpertSpec(up, down, activation, module.router.top_k, True)
    return run_experts(spec, x, indices, top_scores.softmax(-1)) + module.bias


def forward_jetmoe_attention(
    module: Any, hidden_states: Tensor, attention_mask: Any, position_embeddings: Any, **_: Any
) -> tuple[Tensor, None, None]:
    """Attention's own experts are single matrices, which QMoE cannot run: all of them are computed."""
    mixture, size, x = module.experts, module.head_dim, hidden_states
    top_scores, indices = mixture.router.layer(x).topk(module.top_k)
    one_hot = torch.nn.functional.one_hot(indices, mixture.num_experts).float()
    all_queries = torch.nn.functional.linear(x, mixture.input_linear.weight.flatten(0, 1))
    # The queries of one key head must be neighbours.
    q = (
        (one_hot @ all_queries.unflatten(2, (mixture.num_experts, -1)))
        .unflatten(3, (-1, size))
        .transpose(2, 3)
    )
    k, v = module.kv_proj(x).unflatten(2, (-1, size)).chunk(2, 2)
    q, k = (rotate(heads, position_embeddings[0].rope, False) for heads in (q.flatten(2, 3), k))
    mixed, _weights = attention_hook(module, *(heads.transpose(1, 2) for heads in (q, k, v)), attention_mask)  # pyright: ignore
    mixed = mixed.unflatten(2, (-1, module.top_k)).transpose(2, 3).flatten(3)
    by_expert = ((one_hot * top_scores.softmax(-1).unsqueeze(-1)).mT @ mixed)[0].transpose(0, 1)
    return (by_expert @ mixture.output_linear.weight.mT).sum(0, keepdim=True) + mixture.bias, None, None
