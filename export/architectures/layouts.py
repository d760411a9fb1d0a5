"""Layouts of published checkpoints for which transformers has no usable conversion."""

import re
from typing import Any

from ..checkpoint.conversion import check_shape
from ..checkpoint.layout import Layout, Tensors
from ..checkpoint.tensors import ConcatenatedTensor, SlicedTensor


def _transpose_experts(tensors: Tensors, config: Any) -> Tensors:
    """The published files have one row per input, and files saved by transformers 5 one row per output.

    A square parameter follows the layer's other one: the two cannot both be square.
    """
    hidden_size, expert_size = config.hidden_size, config.moe_intermediate_size
    matrix_shapes = {"gate_up_proj": (2 * expert_size, hidden_size), "down_proj": (hidden_size, expert_size)}
    for module in {name.rpartition(".")[0] for name in tensors if re.search(r"\.experts\.\w+_proj$", name)}:
        expected = {f"{module}.{name}": shape for name, shape in matrix_shapes.items()}
        is_different = {
            name: tensors[name].shape[1:] != shape for name, shape in expected.items() if name in tensors
        }
        for name in is_different:
            if is_different[name] or (expected[name][0] == expected[name][1] and any(is_different.values())):
                tensors[name] = tensors[name].transpose()
    return tensors


def _split_queries_keys_values(tensors: Tensors, config: Any) -> Tensors:
    heads = {
        "q": config.num_attention_heads,
        "k": config.num_key_value_heads,
        "v": config.num_key_value_heads,
    }
    for name in [name for name in tensors if name.endswith(".query_key_value.weight")]:
        fused, first = tensors.pop(name), 0
        check_shape(name, fused.shape, (sum(heads.values()) * config.head_dim, config.hidden_size))
        for letter, count in heads.items():
            shape = (count * config.head_dim, fused.columns)
            tensors[name.replace("query_key_value", f"{letter}_proj")] = SlicedTensor(shape, fused, first)
            first += shape[0]
    return tensors


def _concatenate_gate_and_up(tensors: Tensors, config: Any) -> Tensors:
    """gate_proj and up_proj are each one tensor for all experts of a layer."""
    count, rows, columns = shape = (config.n_routed_experts, config.moe_intermediate_size, config.hidden_size)
    for layer in [
        match[1] for name in tensors if (match := re.fullmatch(r"(.*)\.moe\.gate_proj\.weight", name))
    ]:
        names = [f"{layer}.moe.{half}_proj.weight" for half in ("gate", "up")]
        if names[1] in tensors:
            for name in names:
                check_shape(name, tensors[name].shape, shape)
            halves = [tensors.pop(name) for name in names]
            pieces = (
                SlicedTensor((rows, columns), half, expert * rows)
                for expert in range(count)
                for half in halves
            )
            tensors[f"{layer}.mlp.experts.gate_up_proj"] = ConcatenatedTensor(
                (count, 2 * rows, columns), tuple(pieces)
            )
    return tensors


QWEN3_VL = Layout(rearrange=_transpose_experts, has_stable_expert_axes=False)
QWEN3_OMNI = Layout({r"^thinker\.": ""}, ignored=(r"^(talker|code2wav)\.",))
LING = Layout(
    {
        r"\.word_embeddings\.": ".embed_tokens.",
        r"\.attention\.dense\.": ".self_attn.o_proj.",
        r"\.attention\.(q|k)(uery|ey)_layernorm\.": r".self_attn.\1_norm.",
        r"\.attention\.": ".self_attn.",
        r"\.expert_bias$": ".e_score_correction_bias",
    },
    rearrange=_split_queries_keys_values,
)
STEP = Layout(
    {
        r"\.moe\.gate\.": ".mlp.gate.",
        r"\.moe\.router_bias$": ".mlp.gate.e_score_correction_bias",
        r"\.moe\.down_proj\.weight$": ".mlp.experts.down_proj",
        r"\.moe\.experts\.": ".mlp.experts.",
        r"\.share_expert\.": ".mlp.shared_experts.",
    },
    rearrange=_concatenate_gate_and_up,
)
