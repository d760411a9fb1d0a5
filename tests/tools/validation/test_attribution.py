"""A failed validation names the component that was made lossy, and no other."""

import shutil

import pytest
import torch
from qmoe.export import export_model
from qmoe.export.dequantized import ExportedWeights
from qmoe.tools import validate
from qmoe.tools.sample_text import SAMPLE_TEXT
from qmoe.tools.validation import attribution
from qmoe.tools.validation.reporting.formatting import format_metadata
from transformers import AutoModelForCausalLM, AutoTokenizer

FAMILY = "qwen3_moe"
OPTIONS = {"windows": 1, "threads": 1}


@pytest.mark.parametrize(
    ("role", "family", "remedy", "parameter_names"),
    [
        ("experts", FAMILY, "expert", ("experts",)),
        ("dense", FAMILY, "--override dense=8", ("q_proj", "o_proj")),
        ("kv", FAMILY, "--override kv=8", ("k_proj", "v_proj")),
        ("kv", "deepseek_v3", "--override kv=8", ("kv_a_proj", "kv_b_proj")),
        ("head", "granitemoe", "--override head=8", ("embed_tokens", "lm_head")),  # tied
    ],
)
def test_lossy_role_is_named_with_the_kl_that_it_causes(
    tiny_checkpoint, tmp_path, role, family, remedy, parameter_names
):
    checkpoint = tiny_checkpoint(family)
    overrides = ["dense=8", "kv=8", "head=8", f"{role}=4/32"]
    export_model(checkpoint, tmp_path, bits=8, overrides=overrides)
    result = validate(tmp_path, max_kl=1e-9, **OPTIONS)
    assert len(result.advice) == 1 and remedy in result.advice[0]

    model = AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False)
    tokens = torch.tensor([AutoTokenizer.from_pretrained(checkpoint)(SAMPLE_TEXT).input_ids[:63]])
    original = torch.distributions.Categorical(logits=model(tokens).logits[0, 32:])
    exported_weights = ExportedWeights.open(tmp_path)
    for name, parameter in model.state_dict().items():
        if name in exported_weights and any(part in name for part in parameter_names):
            parameter.copy_(exported_weights.read(name).reshape(parameter.shape))
    quantized = torch.distributions.Categorical(logits=model(tokens).logits[0, 32:])
    expected_kl = torch.distributions.kl_divergence(original, quantized).mean().item()
    assert result.attribution.component_kl[role] == pytest.approx(expected_kl, rel=0.02)


def test_large_scores_fail_with_an_int8_cache_and_pass_with_the_default(tiny_checkpoint, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(FAMILY)).requires_grad_(False)
    model.model.layers[1].self_attn.k_norm.weight *= 32
    model.model.layers[0].self_attn.o_proj.weight /= 64  # keeps layer 0's rounding out of those scores
    for layer in model.model.layers:
        layer.mlp.experts.down_proj /= 64
    model.save_pretrained(shutil.copytree(tiny_checkpoint(FAMILY), tmp_path / "source"))
    export_model(tmp_path / "source", tmp_path / "export", bits=8, dense_bits=32)
    default_result = validate(tmp_path / "export", **OPTIONS)
    assert default_result.passed
    assert "auto (int8; float16 in attention layer 1)" in format_metadata(default_result)["Provider"]
    for layers in (True, False):
        max_kl = 3 * default_result.mean_kl
        [advice] = validate(tmp_path / "export", cache="int8", layers=layers, max_kl=max_kl, **OPTIONS).advice
        assert "--cache auto" in advice and "provider" not in advice


def test_passing_validation_measures_no_component(tiny_export, monkeypatch):
    monkeypatch.setattr(attribution, "rerun_window", pytest.fail)
    result = validate(tiny_export(FAMILY), **OPTIONS)
    assert result.passed and result.attribution is None
