"""Routers are told apart by what they compute."""

import pytest
import torch
from qmoe.custom_ops.schemas.router import RouterSpec
from qmoe.export.graph import build_graphs
from qmoe.export.graph.forward_pass import trace_model
from qmoe.export.plan import FloatEntry
from qmoe.export.quantization.config import QuantizationConfig
from tiny_models import tiny_config
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter


def _routers(family, **overrides):
    return {
        node.meta["spec"].router
        for node in trace_model(tiny_config(family, **overrides))
        if node.op_type == "Experts"
    }


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("mixtral", RouterSpec(2)),
        ("granitemoe", RouterSpec(2)),  # takes the top k first, and the softmax after
        ("olmoe", RouterSpec(3, normalize=False)),
        ("deepseek_v2", RouterSpec(3, "softmax", 4, 2, 1, normalize=False)),
        ("deepseek_v3", RouterSpec(3, "sigmoid", 4, 2, 2, scale=2.5)),
        ("lfm2_moe", RouterSpec(3, "sigmoid")),
        ("phimoe", None),
        ("gemma4_text", None),
    ],
)
def test_routers_are_recognised(family, expected):
    assert _routers(family) == {expected}


def test_a_router_of_deepseek_v3s_real_size_is_recognised():
    routers = _routers("deepseek_v3", n_routed_experts=256, n_group=8, topk_group=4, num_experts_per_tok=8)
    assert routers == {RouterSpec(8, "sigmoid", 8, 4, 2, scale=2.5)}


def test_a_router_that_masks_groups_with_zero_stays_as_traced(monkeypatch):
    fill = torch.Tensor.masked_fill
    monkeypatch.setattr(torch.Tensor, "masked_fill", lambda x, mask, value: fill(x, mask, 0.0))
    assert _routers("deepseek_v3") == {None}


@pytest.mark.parametrize(
    "change", [lambda x: x * 1.01, lambda x: x.clamp(max=50), lambda x: 300 * (x / 300).tanh()]
)
def test_a_router_that_differs_a_little_or_rarely_stays_as_traced(monkeypatch, change):
    def forward(router, x):
        logits = change(torch.nn.functional.linear(x, router.weight))
        best, indices = logits.topk(router.top_k)
        return logits, best.softmax(-1), indices

    monkeypatch.setattr(MixtralTopKRouter, "forward", forward)
    assert _routers("mixtral") == {None}


def test_a_wide_routers_matrix_stays_float():
    plan = build_graphs(
        tiny_config("qwen3_moe", num_local_experts=128, num_experts=128), QuantizationConfig()
    ).plan
    assert [type(entry) for entry in plan.entries if entry.name.endswith("mlp.gate.weight")] == [
        FloatEntry
    ] * 2
