"""A tiny LLaDA-MoE checkpoint in the published layout, and its forward pass in plain PyTorch."""

import json
from pathlib import Path

import torch
from graph_runs import load_rounded
from safetensors.torch import load_file, save_file
from tiny_models import VOCAB_SIZE, tiny_tokenizer

CONFIG = {
    "architectures": ["LLaDAMoEModel"],
    "auto_map": {"AutoConfig": "configuration_lladamoe.LLaDAConfig"},
    "model_type": "llada",
    "vocab_size": VOCAB_SIZE + 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "hidden_size": 128,
    "expert_intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_layer_freq": [1, 1],
    "moe_router_score_function": "softmax",
    "norm_topk_prob": None,
    "shared_expert_intermediate_size": None,
    "qk_layernorm": True,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000,
    "rope_scaling": None,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "use_cache": False,
}


def save_tiny_llada(directory, **overrides):
    config, directory = CONFIG | overrides, Path(directory)
    hidden, size = config["hidden_size"], config["expert_intermediate_size"]
    shapes = {f"{name}.weight": (config["vocab_size"], hidden) for name in ("model.embed_tokens", "lm_head")}
    shapes["model.norm.weight"] = (hidden,)
    in_layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    in_layer |= {f"self_attn.{x}_proj": (hidden, hidden) for x in "qkvo"}
    in_layer |= {f"self_attn.{x}_norm": (hidden // config["num_attention_heads"],) for x in "qk"}
    in_layer["mlp.gate"] = (config["num_experts"], hidden)
    for expert in range(config["num_experts"]):
        in_layer |= {f"mlp.experts.{expert}.{x}_proj": (size, hidden) for x in ("gate", "up")}
        in_layer[f"mlp.experts.{expert}.down_proj"] = (hidden, size)
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in in_layer.items()}

    generator = torch.Generator().manual_seed(0)
    noise = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    weights = {name: 1 + x / 10 if x.ndim == 1 else x / x.shape[1] ** 0.5 for name, x in noise.items()}
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|mask|>"], special_tokens=True)
    tokenizer.save_pretrained(directory)
    save_file(weights, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def rounded_weights(checkpoint, export):
    """The checkpoint's tensors, with the export's values for those that it quantized."""
    weights, stacks = load_file(checkpoint / "model.safetensors"), {}
    for prefix in (f"model.layers.{layer}.mlp.experts" for layer in range(CONFIG["num_hidden_layers"])):
        for stack, sides in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            names = [
                f"{prefix}.{e}.{side}_proj.weight" for e in range(CONFIG["num_experts"]) for side in sides
            ]
            stacks[f"{prefix}.{stack}"] = torch.stack([weights[name] for name in names])
            weights |= zip(names, stacks[f"{prefix}.{stack}"], strict=True)  # views, which follow the stack
    load_rounded(weights | stacks, export)
    return weights


def reference_logits(weights, ids, config=CONFIG):
    """`[tokens, vocabulary]` for one row, every token of which sees every other."""

    def weight(name):
        return weights[f"{name}.weight"].double()

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + config["rms_norm_eps"]).sqrt() * weight(name)

    def heads(x, name):
        return (x @ weight(name).T).view(len(ids), config["num_attention_heads"], -1)

    def rotated(x):
        half = x.shape[-1] // 2
        angles = torch.arange(len(ids))[:, None, None] / config["rope_theta"] ** (torch.arange(half) / half)
        rotated_pairs = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([rotated_pairs.real, rotated_pairs.imag], -1)

    def attention(x, name):
        q, k = (rotated(norm(heads(x, f"{name}.{side}_proj"), f"{name}.{side}_norm")) for side in "qk")
        shares = (torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5).softmax(-1)
        mixed = torch.einsum("hqk,khd->qhd", shares, heads(x, f"{name}.v_proj"))
        return mixed.flatten(1) @ weight(f"{name}.o_proj").T

    def expert(x, name):
        gate, up = (weight(f"{name}.{side}_proj") @ x for side in ("gate", "up"))
        return weight(f"{name}.down_proj") @ (gate * gate.sigmoid() * up)

    def experts(x, name):
        shares, expert_indices = (weight(f"{name}.gate") @ x).softmax(0).topk(config["num_experts_per_tok"])
        return sum(
            share * expert(x, f"{name}.experts.{int(i)}")
            for share, i in zip(shares, expert_indices, strict=True)
        )

    x = weight("model.embed_tokens")[ids]
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        x = x + attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
        x = x + torch.stack(
            [experts(row, f"{layer}.mlp") for row in norm(x, f"{layer}.post_attention_layernorm")]
        )
    return norm(x, "model.norm") @ weight("lm_head").T
