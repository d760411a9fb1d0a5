"""Replacements for the `forward` methods that cannot be traced. Most architectures need none."""

from collections.abc import Callable, Mapping
from typing import Any

from . import deepseek_v4, layers, seq2seq

# By model type, then by the module's class name.
FORWARD_OVERRIDES: Mapping[str, Mapping[str, Callable[..., Any]]] = {
    "dbrx": {"DbrxExperts": layers.forward_dbrx_experts},
    "deepseek_v4": {"DeepseekV4Attention": deepseek_v4.attention},
    "inkling_text": {"InklingRelativeLogits": layers.forward_inkling_relative_logits},
    "jetmoe": {
        "JetMoeMoE": layers.forward_jetmoe_experts,
        "JetMoeAttention": layers.forward_jetmoe_attention,
    },
    "llama4_text": {"Llama4TextMoe": layers.forward_llama4_moe},
    "minimax": {"MiniMaxLightningAttention": layers.forward_minimax_lightning},
    "nllb-moe": {
        "NllbMoeAttention": seq2seq.forward_nllb_attention,
        "NllbMoeSinusoidalPositionalEmbedding": seq2seq.forward_nllb_positions,
        "NllbMoeSparseMLP": seq2seq.forward_nllb_moe,
    },
    "qwen4_exp_text": {"Qwen4ExpTextQSAIndexer": layers.forward_qwen4_indexer},
    "qwen4_moe_text": {"Qwen4MoeTextQSAIndexer": layers.forward_qwen4_indexer},
    "switch_transformers": {
        "SwitchTransformersAttention": seq2seq.forward_switch_attention,
        "SwitchTransformersSparseMLP": seq2seq.forward_switch_moe,
    },
    "zaya": {"ZayaCCAProjection": layers.forward_zaya_projection},
}
