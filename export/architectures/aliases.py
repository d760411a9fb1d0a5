"""Models that transformers cannot build as language models, but that one of its families computes exactly.

Each function turns the fields of a published config into those of that family.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from ...custom_ops.errors import InputError

Fields = dict[str, Any]


def convert_kimi_k2_config(fields: Fields) -> Fields:
    return fields | {"model_type": "deepseek_v3"}


def convert_qwen3_vl_config(fields: Fields) -> Fields:
    """Its router always renormalizes, whatever the config says."""
    return convert_qwen3_omni_config(fields) | {"norm_topk_prob": True}


def convert_qwen3_omni_config(fields: Fields) -> Fields:
    """RoPE has three positions for each token, for time, height and width. In text they are all equal."""
    rope = {key: value for key, value in fields["rope_parameters"].items() if "mrope" not in key}
    rope.pop("interleaved", None)
    return fields | {"model_type": "qwen3_moe", "rope_parameters": rope, "use_sliding_window": False}


def convert_ling_config(fields: Fields) -> Fields:
    """Ling 2.0 is GLM-4.5 under other names, with a norm on its queries and keys."""
    required = {"score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    usual = {"norm_topk_prob": True, "use_rmsnorm": True}
    unset = ("use_bias", "use_qkv_bias", "norm_head", "norm_softmax", "use_sliding_window")
    _check_same("Ling 2.0", dict.fromkeys(required) | fields, required | usual, unset)
    head_size = fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
    rotated = fields["rotary_dim"] / head_size if fields.get("rotary_dim") else 0.5
    return {name: value for name, value in fields.items() if name not in ("num_experts", "rotary_dim")} | {
        "model_type": "glm4_moe",
        "head_dim": head_size,
        "partial_rotary_factor": fields.get("partial_rotary_factor", rotated),
        "n_routed_experts": fields["num_experts"],
        "n_shared_experts": fields["num_shared_experts"],
        "use_qk_norm": fields.get("use_qk_norm", True),
        "num_nextn_predict_layers": fields.get("num_nextn_predict_layers", 0),
    }


def convert_llada_config(fields: Fields) -> Fields:
    """LLaDA-MoE is Qwen3-MoE with attention both ways, and routing weights that are not renormalized."""
    if not fields.get("num_experts"):
        raise InputError("This LLaDA model has no experts. qmoe exports Mixture-of-Experts models only.")
    implied = {
        "routed_scaling_factor": fields.get("routed_scaling_factor") or 1,
        "moe_layer_freq": all(fields.get("moe_layer_freq") or ()),
    }
    usual = {"qk_layernorm": True, "moe_router_score_function": "softmax"} | dict.fromkeys(implied, 1)
    unset = ("shared_expert_intermediate_size", "moe_router_enable_expert_bias", "clip_qkv")
    _check_same("LLaDA-MoE", fields | implied, usual, unset)
    return fields | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": fields["expert_intermediate_size"],
        "norm_topk_prob": bool(fields.get("norm_topk_prob")),
        "is_causal": False,
    }


def reject_llada2_config(fields: Fields) -> NoReturn:
    """Its layers are Ling's, so that alias would export it, and give wrong logits."""
    raise InputError(
        "LLaDA2.0 attends both ways inside a block of tokens and causally between blocks, which no family in "
        "transformers does. Run it with its own code."
    )


def _check_same(family: str, fields: Fields, usual: Mapping[str, Any], unset: tuple[str, ...]) -> None:
    other = [name for name, value in usual.items() if fields.get(name, value) != value]
    if other := other + [name for name in unset if fields.get(name)]:
        raise InputError(
            f"This model differs from {family} in {', '.join(other)}, which qmoe does not support. Run it "
            "with its own code."
        )
