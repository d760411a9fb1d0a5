import json
import math
import re
import shutil

import numpy as np
import onnx
import pytest
import torch
from checking.planted_bugs import shift_positions
from graph_runs import read_graph
from qmoe.export import export_model
from qmoe.export.dequantized import ExportedWeights
from qmoe.export.manifest import read_manifest
from qmoe.export.writer.source_paths import find_source_location
from qmoe.runtime.runners.model_runner import PREFILL_CHUNK
from qmoe.tools import load, validate
from qmoe.tools.sample_text import SAMPLE_TEXT
from qmoe.tools.validation import windows
from tiny_models import save_tiny_checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

FAMILY = "qwen3_moe"


def run_validation(directory, **options):
    return validate(directory, windows=2, threads=1, **options)


def map_stored_matrix(directory, projection, scales=False):
    """Layer 1's codes or scales in the weight file, writable, as [experts, rows, columns]."""
    plan = read_manifest(directory).plan
    [entry] = [e for e in plan.entries if e.parts[0].name == f"model.layers.1.mlp.experts.{projection}"]
    extent = plan.extents[entry.scales_name if scales else entry.name]
    data = np.memmap(directory / "model.onnx.data", np.uint8, "r+", extent.offset, extent.length)
    return data.view(np.float16 if scales else np.uint8).reshape(entry.count, entry.rows, -1)


def swap_nibbles(directory):
    codes = map_stored_matrix(directory, "down_proj")
    codes[:] = codes >> 4 | codes << 4


def swap_two_experts(directory):
    for projection in ("gate_up_proj", "down_proj"):
        for values in (
            map_stored_matrix(directory, projection),
            map_stored_matrix(directory, projection, scales=True),
        ):
            values[[2, 5]] = values[[5, 2]]


def swap_gate_and_up(directory):
    for values in (
        map_stored_matrix(directory, "gate_up_proj"),
        map_stored_matrix(directory, "gate_up_proj", scales=True),
    ):
        values[:, 0::2], values[:, 1::2] = values[:, 1::2].copy(), values[:, 0::2].copy()


def double_scales(directory):
    map_stored_matrix(directory, "down_proj", scales=True)[:] *= 2


def compute_export_logits(directory, tokens):
    """Of positions 32 to 62 of each row."""
    runner = load(directory, threads=1).runner
    return torch.tensor(
        np.stack([runner.compute_logits(runner.create_cache(), row[:63], 31) for row in tokens.tolist()])
    )


def test_metrics_match_a_direct_computation(tiny_checkpoint, tiny_export):
    result = run_validation(tiny_export(FAMILY))
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(tiny_checkpoint(FAMILY))(SAMPLE_TEXT).input_ids[:128]
    ).view(2, 64)
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(FAMILY)).requires_grad_(False)
    original = torch.distributions.Categorical(logits=model(tokens).logits[:, 32:63])
    greedy = model.generate(tokens[:1, :24], max_new_tokens=24, min_new_tokens=24, do_sample=False)[0, 24:]
    ExportedWeights.open(tiny_export(FAMILY)).load_into(model)
    dequantized = torch.distributions.Categorical(logits=model(tokens).logits[:, 32:63])

    kl = torch.distributions.kl_divergence(original, dequantized)
    assert result.tokens == 62
    assert result.reference_perplexity == pytest.approx(
        math.exp(-original.log_prob(tokens[:, 33:]).mean()), rel=1e-4
    )
    assert result.quantization_kl == pytest.approx(kl[0].mean().item(), rel=1e-3)
    exported = torch.distributions.Categorical(logits=compute_export_logits(tiny_export(FAMILY), tokens))
    exported_kl = torch.distributions.kl_divergence(original, exported)
    assert result.mean_kl == pytest.approx(exported_kl.mean().item(), rel=1e-3)
    assert result.p99_kl == pytest.approx(exported_kl.quantile(0.99).item(), rel=1e-3)
    implementation_kl = torch.distributions.kl_divergence(dequantized, exported)[0].mean().item()
    assert result.implementation_kl == pytest.approx(implementation_kl, rel=1e-2)
    assert result.perplexity == pytest.approx(math.exp(-exported.log_prob(tokens[:, 33:]).mean()), rel=1e-4)
    actual = load(tiny_export(FAMILY), threads=1).stream_tokens(tokens[0, :24].tolist(), 24)
    first_difference = next(
        (index for index, (a, b) in enumerate(zip(actual, greedy, strict=False)) if a != b), None
    )
    assert result.continuations[0].parts_at == first_difference


@pytest.mark.parametrize("provider", ["qmoe", "cpu"])
@pytest.mark.parametrize(("options", "low", "high"), [({}, 0.08, 0.2), ({"bits": 8}, 0.004, 0.02)])
def test_correct_exports_pass_and_their_layer_error_is_quantization_error(
    tiny_export, provider, options, low, high
):
    result = run_validation(tiny_export(FAMILY, **options), provider=provider)
    assert result.passed and [layer.layer for layer in result.layers] == [0, 1]
    for layer in result.layers:
        assert low < layer.quantization_error < high
        assert layer.implementation_error < 0.02
        assert layer.route_changes < 0.1
        assert sum(layer.expert_load) == pytest.approx(1)


@pytest.mark.parametrize("corrupt", [swap_nibbles, swap_two_experts, swap_gate_and_up, double_scales])
def test_a_damaged_layer_fails_and_is_named(qmoe, copy, corrupt):
    corrupt(copy)
    outcome = qmoe("validate", copy, "--windows", 1, "--threads", 1, "--json")
    result = json.loads(outcome.out)
    assert (outcome.status, result["passed"]) == (1, False)
    assert "model.layers.1.mlp.experts" in result["advice"][0] and "layers.0" not in result["advice"][0]


@pytest.mark.parametrize("changes", [{"seed": 1}, {"num_hidden_layers": 1}, {"moe_intermediate_size": 32}])
def test_the_wrong_reference_fails(qmoe, tiny_export, tmp_path, changes):
    other = save_tiny_checkpoint(FAMILY, tmp_path, **changes)
    outcome = qmoe("validate", tiny_export(FAMILY), "--reference", other, "--windows", 1, "--threads", 1)
    assert outcome.status == 1 and "--reference" in outcome.out


def test_wrong_graph_with_correct_weights_is_an_implementation_error(copy):
    model = onnx.load(copy / "model.onnx", load_external_data=False)
    node = [node for node in model.graph.node if node.op_type == "QMoE"][1]
    next(attribute for attribute in node.attribute if attribute.name == "activation_beta").f = 0.5
    onnx.save(model, copy / "model.onnx")
    result = run_validation(copy)
    assert not result.passed and "first in layer 1" in result.advice[0]
    assert result.layers[1].implementation_error > 0.2 > result.layers[1].quantization_error


def test_nan_fails_and_still_prints_json(qmoe, copy):
    map_stored_matrix(copy, "down_proj", scales=True)[:] = np.nan
    outcome = qmoe("validate", copy, "--windows", 1, "--threads", 1, "--json")
    assert outcome.status == 1 and json.loads(outcome.out, parse_constant=pytest.fail)["mean_kl"] is None


def test_the_advice_names_the_layer_that_loses_most_and_following_it_helps(tiny_checkpoint, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(FAMILY))
    model.model.layers[0].mlp.experts.down_proj.data *= 0.1
    model.save_pretrained(shutil.copytree(tiny_checkpoint(FAMILY), tmp_path / "source"))
    before = run_validation(export_model(tmp_path / "source", tmp_path / "before").folder)
    [override] = re.findall(r"--override (\S+)`", before.advice[0])
    after = run_validation(export_model(tmp_path / "source", tmp_path / "after", overrides=[override]).folder)
    assert override == "experts:1=8" and after.quantization_kl < 0.5 * before.quantization_kl


def test_max_kl_overrides_the_default_threshold(tiny_export):
    assert not run_validation(tiny_export(FAMILY), max_kl=1e-6, layers=False).passed


@pytest.mark.parametrize("tensor", ["post_attention_layernorm", "mlp.gate."])
def test_a_float_tensor_that_is_not_the_originals_is_named(copy, tensor):
    """In a folder with no checksums, where only the original can tell."""
    manifest = json.loads((copy / "qmoe.json").read_text())
    original = find_source_location(read_manifest(copy)).model
    (copy / "qmoe.json").write_text(json.dumps(manifest | {"checksums": None, "source": original}))
    name, extent = [pair for pair in read_manifest(copy).plan.extents.items() if tensor in pair[0]][-1]
    np.memmap(copy / "model.onnx.data", np.float32, "r+", extent.offset, 1)[0] *= -1
    result = run_validation(copy)
    assert [(check.name, check.where) for check in result.checks if not check.passed] == [
        ("float tensor error", name)
    ]
    assert name in result.advice[0]


def test_one_flipped_bit_fails_without_layer_checks(copy):
    map_stored_matrix(copy, "down_proj")[3, 17, 5] ^= 1
    result = run_validation(copy, layers=False)
    assert [check.name for check in result.checks if not check.passed] == [
        "weight file differs from its hash"
    ]


def export_edited_checkpoint(checkpoint, tmp_path, edit, **options):
    model = AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False)
    edit(model.model.layers[0].mlp)
    model.save_pretrained(shutil.copytree(checkpoint, tmp_path / "source"))
    return export_model(tmp_path / "source", tmp_path / "export", **options).folder


@pytest.mark.parametrize("expert_indices", [3, slice(None)], ids=["one expert", "a whole layer"])
def test_experts_with_near_zero_weights_pass(tiny_checkpoint, tmp_path, expert_indices):
    def decay(block):
        block.experts.gate_up_proj[expert_indices] *= 1e-6
        block.experts.down_proj[expert_indices] *= 1e-6

    assert run_validation(export_edited_checkpoint(tiny_checkpoint(FAMILY), tmp_path, decay, bits=8)).passed


def test_a_router_of_zeros_is_named_and_the_provider_is_not_blamed(tiny_checkpoint, tmp_path):
    result = run_validation(
        export_edited_checkpoint(tiny_checkpoint(FAMILY), tmp_path, lambda block: block.gate.weight.zero_())
    )
    assert result.tied_layers == (0,) and "ties in layer 0" in result.advice[0]
    assert not any("provider" in advice for advice in result.advice)


def test_wrong_positions_in_cached_decode_fail(copy):
    onnx.save(shift_positions(read_graph(copy)), copy / "model.onnx")
    result = run_validation(copy)
    assert not result.passed and "decoded with the cache" in result.advice[0]


def test_the_long_run_crosses_a_window_that_the_text_does_not(tiny_checkpoint, tmp_path):
    window = PREFILL_CHUNK + 50
    checkpoint = tiny_checkpoint("mixtral", sliding_window=window)
    directory = export_model(checkpoint, tmp_path / "export", bits=8).folder
    baseline = run_validation(directory)
    assert baseline.passed and baseline.long_run_tokens == window + windows.LONG_RUN_SCORED_TOKENS

    model = read_graph(directory)
    for size in (
        attribute
        for node in model.graph.node
        for attribute in node.attribute
        if attribute.name == "local_window_size"
    ):
        size.i = 70  # still more than the short windows hold
    onnx.save(model, directory / "model.onnx")
    result = run_validation(directory)
    assert result.mean_kl == baseline.mean_kl and not result.passed and "Short texts" in result.advice[0]


def test_length_beyond_the_long_run_is_reported(tiny_checkpoint, tmp_path):
    directory = export_model(tiny_checkpoint("mixtral", sliding_window=8192), tmp_path / "export").folder
    result = run_validation(directory, layers=False)
    assert PREFILL_CHUNK < result.long_run_tokens < 8192 and "past 8,192 tokens" in result.notes[0]


@pytest.mark.parametrize("trained", [40, 600])
def test_rope_that_depends_on_the_length_passes_on_both_sides_of_its_switch(tmp_path, trained):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0}
    rope |= {
        "original_max_position_embeddings": trained,
        "short_factor": [1.0] * 16,
        "long_factor": [8.0] * 16,
    }
    # Every expert is selected, so that rounding cannot change the routing.
    fields = {"sliding_window": None, "num_local_experts": 2, "num_experts_per_tok": 2}
    source = save_tiny_checkpoint("mixtral", tmp_path / "source", rope_parameters=rope, **fields)
    result = run_validation(export_model(source, tmp_path / "export", bits=8).folder)
    assert result.passed and result.long_run_tokens > max(trained, PREFILL_CHUNK)
