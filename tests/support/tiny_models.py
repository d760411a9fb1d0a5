"""Tiny random checkpoints of any MoE family in transformers."""

from pathlib import Path

from qmoe.export.graph.shrink import build_random_model, shrink_config
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)

HYBRID = ["linear_attention", "full_attention"]
SLIDING = ["sliding_attention", "full_attention"]
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}

# What a family's default config leaves unset or switched off, but its published models use.
SETTINGS = {
    "cohere2_moe": {"num_shared_experts": 1, "logit_scale": 0.5},
    "dbrx": {
        "d_model": 128,
        "n_heads": 4,
        "n_layers": 2,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 8, "moe_top_k": 2},
    },
    "deepseek_v2": {
        "topk_method": "group_limited_greedy",
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
    },
    "doge": {"is_moe": True},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "layer_types": SLIDING},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "final_logit_softcapping": 30.0,
    },
    "flint": {"mlp_only_layers": [0]},
    "granitemoe": {**MULTIPLIERS, "tie_word_embeddings": True, "num_key_value_heads": 8},
    "granitemoe_swa": MULTIPLIERS,
    "granitemoehybrid": {**MULTIPLIERS, "layer_types": HYBRID},
    "granitemoeshared": {**MULTIPLIERS, "shared_intermediate_size": 64},
    "hunyuan_v1_moe": {"num_experts": 8, "moe_topk": 2, "head_dim": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kolibri1_1": {
        "index_num_heads": 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "mlp_only_layers": [],
    },
    "laguna": {"layer_types": SLIDING},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_text": {"no_rope_layers": [1, 0], "moe_layers": [0, 1]},
    "longcat_flash": {"num_layers": 1},
    "mellum": {"layer_types": SLIDING},
    "mimo_v2_flash": {"head_dim": 48, "v_head_dim": 32},
    "minimax": {"head_dim": 32},
    "mixtral": {"sliding_window": 6, "head_dim": 32},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "moe"]},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 6, "layer_types": SLIDING},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "qwen3_moe": {"norm_topk_prob": True},
}


def tiny_config(family, **overrides):
    """The family's default config, shrunk, with one layer of each kind. `overrides` are applied last."""
    defaults = AutoConfig.for_model(family).to_dict()
    settings = {**_few_layers(defaults, overrides.get("num_hidden_layers")), **SETTINGS.get(family, {})}
    fields = shrink_config(AutoConfig.for_model(family, **settings)).to_dict()
    fields.update(vocab_size=VOCAB_SIZE, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    return AutoConfig.for_model(**{**fields, **overrides})


def tiny_model(family, *, seed=0, **overrides):
    """An eager float32 model in which every weight and bias is distinct."""
    return build_random_model(tiny_config(family, **overrides), seed)


def normalize_attention_scores(model):
    """Gemma 4 leaves the softmax scale to its norms' gains. Random gains near 1 amplify upstream rounding."""
    for module in model.modules() if model.config.model_type == "gemma4_text" else ():
        if hasattr(module, "q_norm"):
            module.q_norm.weight.data *= module.head_dim**-0.5
    return model


def save_tiny_checkpoint(family, directory, *, tokenizer=False, seed=0, **overrides):
    """Write a checkpoint with `save_pretrained` and return its directory."""
    tiny_model(family, seed=seed, **overrides).save_pretrained(directory)
    if tokenizer:
        tiny_tokenizer().save_pretrained(directory)
    return Path(directory)


def tiny_tokenizer():
    """One token for each byte, so that any text round-trips, and a chat template."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    pad, bos, eos = SPECIAL_TOKENS
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=pad, bos_token=bos, eos_token=eos, chat_template=CHAT_TEMPLATE
    )


def _few_layers(defaults, layers):
    if "num_hidden_layers" not in defaults:
        return {}
    kinds = {
        name: list(dict.fromkeys(value))
        for name, value in defaults.items()
        if isinstance(value, list) and len(value) == defaults["num_hidden_layers"] and name.endswith("types")
    }
    layers = layers or max([2, *map(len, kinds.values())])
    settings = {name: (value * layers)[:layers] for name, value in kinds.items()}
    for name in ("first_k_dense_replace", "num_dense_layers"):
        if defaults.get(name):
            settings[name] = 1
    if "moe_layer_end_index" in defaults:
        settings["moe_layer_end_index"] = layers - 1
    return {"num_hidden_layers": layers, **settings}
