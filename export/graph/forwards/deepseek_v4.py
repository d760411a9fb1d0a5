"""DeepSeek-V4's attention: a sliding window of tokens, and one pooled key for each earlier group of tokens.

Its states are the window, the tokens of the groups that are still open, and the pooled keys.
"""

from dataclasses import dataclass
from typing import Any

import torch

from ..hooks.groups import TokenGroups
from ..hooks.history import (
    MASKED,
    append_to_window,
    attend_with_sinks,
    broadcast_keys,
    get_key_positions,
    get_positions,
    make_top_k_bias,
    wrap_integers,
)
from ..hooks.rope import Rope, rotate
from ..tracing import get_tracer

Tensor = torch.Tensor


@dataclass(frozen=True)
class _Pooled:
    keys: Tensor  # [1, tokens, groups, size]
    visible: Tensor  # [1, tokens, groups]: whether the group is complete at that token


def attention(module: Any, hidden_states: Tensor, position_embeddings: Any, **_: Any) -> tuple[Tensor, None]:
    x, rope = hidden_states, position_embeddings[module.rope_layer_type][0].rope
    low_rank = module.q_a_norm(module.q_a_proj(x))
    queries = _rotate_tail(
        module.q_b_norm(module.q_b_proj(low_rank).unflatten(2, (-1, module.head_dim))), rope
    )
    keys, bias = _attend_window(module, _rotate_tail(module.kv_norm(module.kv_proj(x)), rope))
    if compressor := module.compressor:
        pooled, pooled_rope = _pool(compressor, x, "compressed"), position_embeddings["compress"][0].rope
        indexer = compressor.indexer
        if indexer is None:
            pooled_bias = torch.where(pooled.visible, 0.0, MASKED)
        else:
            index_queries = _rotate_tail(
                indexer.q_b_proj(low_rank).unflatten(2, (-1, indexer.head_dim)), pooled_rope
            )
            scores = (
                index_queries @ _pool(indexer, x, "index").keys.mT
            ).relu() * indexer.scorer.softmax_scale
            weights = indexer.scorer.weights_proj(x) * indexer.scorer.weights_scaling
            pooled_bias = make_top_k_bias(
                (weights.unsqueeze(2) @ scores).squeeze(2), pooled.visible, indexer.index_topk
            )
        keys, bias = torch.cat([keys, pooled.keys], 2), torch.cat([bias, pooled_bias], 2)

    scores = (queries * module.scaling) @ keys.mT + bias.unsqueeze(2)
    output = _rotate_tail(attend_with_sinks(scores, module.sinks.unsqueeze(-1), keys), rope, -get_positions())
    return module.o_b_proj(
        module.o_a_proj(output.view(*x.shape[:2], module.config.o_groups, -1)).flatten(2)
    ), None


def _attend_window(module: Any, key: Tensor) -> tuple[Tensor, Tensor]:
    op, past_count = get_tracer().builder.op, module.sliding_window - 1
    window = append_to_window(key, module.layer_idx, "window", past_count)
    slots = get_key_positions(op("Squeeze", op("Shape", window, start=1, end=2)))
    cached = wrap_integers(
        op("Expand", get_tracer().graph_inputs.cached_count, op("Shape", get_tracer().graph_inputs.positions))
    )
    token_positions, query_positions = (
        cached.unsqueeze(-1) + (slots - past_count),
        get_positions().unsqueeze(-1),
    )
    visible = (
        (token_positions >= 0)
        & (token_positions <= query_positions)
        & (token_positions >= query_positions - past_count)
    )
    return broadcast_keys(window, module.head_dim), torch.where(visible, 0.0, MASKED)


def _pool(module: Any, x: Tensor, kind: str) -> _Pooled:
    """Each channel of a key is a softmax-weighted mean over its group, and perhaps the group before."""
    rate, size = module.compress_rate, module.head_dim
    spans = module.position_bias.shape[1] // size
    groups = TokenGroups.from_tokens(
        torch.cat([module.kv_proj(x), module.gate_proj(x)], -1), rate, spans * rate, kind
    )
    values, gates = groups.members.chunk(2, -1)
    gates = gates + module.position_bias.repeat(spans, 1)
    if spans == 2:
        before = gates[:, :, :rate, :size].masked_fill((groups.number == 0)[..., None, None], -torch.inf)
        gates = torch.cat([before, gates[:, :, rate:, size:]], 2)
        values = torch.cat([values[:, :, :rate, :size], values[:, :, rate:, size:]], 2)
    rope = module.rotary_emb(x, position_ids=groups.number, layer_type="compress")[0].rope
    keys = _rotate_tail(module.kv_norm((values * gates.softmax(2)).sum(2)), rope, groups.number * rate)
    return _Pooled(groups.append_keys(keys), groups.get_complete_mask())


def _rotate_tail(x: Tensor, rope: Rope, token_positions: Tensor | None = None) -> Tensor:
    return torch.cat([x[..., : -rope.size], rotate(x[..., -rope.size :], rope, True, token_positions)], -1)
