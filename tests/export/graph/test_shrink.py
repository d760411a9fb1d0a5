"""Whatever transformers can run shrinks to something that it can run, and that passes the self-check."""

import pytest
import torch
from qmoe.export.graph import build_meta_model
from qmoe.export.graph.shrink import SMALL_MODEL_PARAMETERS, build_random_model, build_small_model
from qmoe.export.quantization.config import QuantizationConfig
from qmoe.export.verification.self_check import self_check
from tiny_models import tiny_config
from transformers import AutoConfig

HYBRID = ["linear_attention", "full_attention"]
THREE_HEADS = {"hidden_size": 240, "num_attention_heads": 3, "num_key_value_heads": 1}
ODD_CONFIGS = {
    "10 experts in 5 groups": (
        "deepseek_v3",
        {"n_routed_experts": 10, "n_group": 5, "first_k_dense_replace": 1, "num_experts_per_tok": 4},
    ),
    "one expert in each group": (
        "deepseek_v2",
        {"topk_method": "group_limited_greedy", "n_routed_experts": 6, "n_group": 6, "topk_group": 4}
        | {"num_experts_per_tok": 3},
    ),
    "every one of 3 experts": ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 3}),
    "3 heads": ("olmoe", THREE_HEADS),
    "3 linear heads": (
        "qwen3_next",
        {"linear_num_key_heads": 3, "linear_num_value_heads": 3, "layer_types": HYBRID},
    ),
    "5 Mamba heads in 5 groups": (
        "granitemoehybrid",
        THREE_HEADS | {"mamba_n_heads": 5, "mamba_n_groups": 5, "layer_types": HYBRID},
    ),
    "two fifths of a head rotated": (
        "glm4_moe",
        {"head_dim": 80, "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.4}},
    ),
    "a long group of indexed keys": (
        "qwen4_exp_text",
        {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "layer_types": HYBRID}
        | {"indexer_budget": 64, "indexer_compress_ratio": 16},
    ),
}


@pytest.mark.parametrize("case", ODD_CONFIGS)
def test_odd_sizes_pass_the_self_check(case):
    family, fields = ODD_CONFIGS[case]
    config = AutoConfig.for_model(family, num_hidden_layers=2, **fields)
    assert build_meta_model(config).num_parameters() > SMALL_MODEL_PARAMETERS
    self_check(config, QuantizationConfig())


def test_the_small_model_keeps_each_kind_of_layer_and_drops_the_repeats():
    small = build_small_model(AutoConfig.for_model("qwen3_next")).config
    assert small.layer_types == ["linear_attention"] * 3 + ["full_attention"]
    late = build_small_model(
        AutoConfig.for_model("qwen3_moe", num_hidden_layers=30, mlp_only_layers=[9])
    ).config
    assert 10 <= late.num_hidden_layers < 30


@pytest.mark.parametrize("family", ["mixtral", "qwen3_next"])
def test_a_random_model_follows_its_seed_and_never_touches_the_global_generator(family, monkeypatch):
    monkeypatch.setattr(torch, "set_rng_state", lambda _: pytest.fail("another thread may have drawn since"))
    before = torch.get_rng_state()
    first, again, other = (build_random_model(tiny_config(family), seed).state_dict() for seed in (0, 0, 1))
    assert torch.get_rng_state().equal(before)
    assert all(first[name].equal(again[name]) and not first[name].equal(other[name]) for name in first)
