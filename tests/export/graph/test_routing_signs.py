"""Routing weights of a transformers model that may be negative."""

import pytest
from checkpoint_editing import copy_checkpoint, edit_tensors
from qmoe.custom_ops import InputError
from qmoe.export import estimate_export, export_model
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter


def test_a_router_with_negative_weights_passes_the_self_check(tiny_checkpoint, monkeypatch):
    original_forward = Qwen3MoeTopKRouter.forward

    def forward(router, hidden_states):
        logits, weights, indices = original_forward(router, hidden_states)
        return logits, weights - 0.7, indices

    monkeypatch.setattr(Qwen3MoeTopKRouter, "forward", forward)
    assert estimate_export(tiny_checkpoint("qwen3_moe")).top_k == 1  # one row per selected expert


def test_a_negative_learned_routing_scale_is_rejected(tiny_checkpoint, tmp_path):
    source = copy_checkpoint(tiny_checkpoint("gemma4_text"), tmp_path)
    with edit_tensors(source) as tensors:
        tensors["model.layers.1.router.per_expert_scale"][3] = -0.5
    with pytest.raises(InputError, match=r"layers\.1\.router\.per_expert_scale has a negative value"):
        export_model(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
