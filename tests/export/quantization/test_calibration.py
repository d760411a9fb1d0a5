import json

import pytest
import torch
from qmoe.custom_ops import InputError
from qmoe.custom_ops.formats.quantize import pack_levels, quantize
from qmoe.export import export_model
from qmoe.export.dequantized import ExportedWeights
from qmoe.export.quantization.calibration import text
from qmoe.export.quantization.calibration.gptq import round_with_feedback
from qmoe.export.quantization.calibration.hessians import UP_DAMPING, Damping, estimate_hessian
from qmoe.tools import validate
from qmoe.tools.sample_text import SAMPLE_TEXT
from transformers import AutoModelForCausalLM, AutoTokenizer


def make_problem(seed, columns=128):
    """Weights, and inputs that are correlated and uneven as a layer's are."""
    random = torch.Generator().manual_seed(seed)
    mixing = torch.randn(columns, columns, generator=random) / torch.arange(1, columns + 1)[:, None] ** 0.7
    inputs = torch.randn(4000, columns, generator=random) @ (mixing * torch.rand(columns, generator=random))
    return torch.randn(48, columns, generator=random), inputs


def round_weights(weights, hessians, bits=4, block_size=32):
    levels, scales = round_with_feedback(torch.stack(weights), torch.stack(hessians), bits, block_size)
    pairs = zip(levels.contiguous().numpy(), scales.numpy(), strict=True)
    return [torch.from_numpy(pack_levels(*pair, bits).dequantize()) for pair in pairs]


@pytest.mark.parametrize(("bits", "block_size"), [(4, 32), (4, 128), (8, 64)])
def test_feedback_halves_the_error_on_held_out_inputs(bits, block_size):
    problems = [make_problem(seed) for seed in range(2)]
    hessians = [estimate_hessian(inputs[:2000], 128, UP_DAMPING) for _, inputs in problems]
    results = round_weights([weights for weights, _ in problems], hessians, bits, block_size)
    for (weights, inputs), result in zip(problems, results, strict=True):
        plain = torch.from_numpy(quantize(weights.numpy(), bits, block_size).dequantize())
        calibrated_error, baseline_error = (
            (inputs[2000:] @ (matrix - weights).T).square().sum() for matrix in (result, plain)
        )
        assert calibrated_error < 0.5 * baseline_error


def test_the_hessian_is_the_inputs_second_moment():
    inputs = make_problem(0, 50)[1]
    exact = inputs.T @ inputs
    hessian = estimate_hessian(inputs, 64, Damping(0, 0))
    torch.testing.assert_close(hessian[:50, :50] / hessian[0, 0], exact / exact[0, 0], atol=1e-4, rtol=1e-4)
    assert not hessian[50:].any()


@pytest.mark.parametrize("kind", ["zero", "one token", "massive"])
def test_degenerate_inputs_still_give_weights_near_the_original(kind):
    weights, inputs = make_problem(0)
    weights[:, 96:] = 0  # as padding is
    inputs = {"zero": inputs * 0, "one token": inputs[:1].repeat(64, 1), "massive": inputs}[kind]
    inputs[0, :4] *= 1e6 if kind == "massive" else 1
    [result] = round_weights([weights], [estimate_hessian(inputs, 128, UP_DAMPING)])
    assert torch.dist(result, weights) < 0.3 * weights.norm()


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    directory = tmp_path_factory.mktemp("texts")
    (directory / "fit.txt").write_text(SAMPLE_TEXT[1100:], encoding="utf-8")
    (directory / "score.txt").write_text(SAMPLE_TEXT[:1100], encoding="utf-8")
    return directory


# Plain experts with a folded multiplier; transposed and interleaved with biases; no gate, and padded.
@pytest.mark.parametrize(
    ("family", "sizes"), [("granitemoe", {}), ("gpt_oss", {}), ("nemotron_h", {"moe_intermediate_size": 40})]
)
def test_calibration_lowers_every_layers_error_on_held_out_text(
    tiny_checkpoint, texts, tmp_path, family, sizes
):
    results = []
    for name, calibration in (("plain", None), ("fitted", texts / "fit.txt")):
        export_model(tiny_checkpoint(family, **sizes), tmp_path / name, calibration=calibration)
        results.append(validate(tmp_path / name, text=texts / "score.txt", windows=1, threads=1))
    plain, fitted = results
    assert fitted.passed and fitted.layers
    for before, after in zip(plain.layers, fitted.layers, strict=True):
        assert after.quantization_error < 0.9 * before.quantization_error


@pytest.mark.parametrize("tied", [False, True])
def test_narrow_dense_matrices_and_an_untied_head_have_lower_error_on_held_out_text(
    tiny_checkpoint, texts, tmp_path, tied
):
    source = tiny_checkpoint("qwen3_moe", tie_word_embeddings=tied)
    export_model(source, tmp_path / "out", dense_bits=5, overrides=["head=5"], calibration=texts / "fit.txt")
    exported = ExportedWeights.open(tmp_path / "out")
    model, inputs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), {}
    names = ["model.layers.0.self_attn.q_proj", "model.layers.1.self_attn.o_proj", *["lm_head"] * (not tied)]
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(lambda _, x, n=name: inputs.update({n: x[0]}))
    model(torch.tensor([AutoTokenizer.from_pretrained(source).encode(SAMPLE_TEXT[:1100])[:200]]))

    def get_errors(name, bits):
        """Of plain rounding, and of the export."""
        weight = model.get_submodule(name).weight.detach()
        plain = torch.from_numpy(quantize(weight.numpy(), bits, 32).dequantize())
        return plain - weight, exported.read(f"{name}.weight") - weight

    for name in names:
        plain, fitted = ((inputs[name] @ error.T).norm() for error in get_errors(name, 5))
        assert 0.3 * plain < fitted < 0.9 * plain, name
    assert torch.equal(*get_errors("model.embed_tokens", 5))
    assert torch.equal(*get_errors("model.layers.0.self_attn.k_proj", 8))


def test_an_expert_with_few_tokens_falls_back_alone_and_is_named_in_the_error(
    tiny_checkpoint, tiny_export, tmp_path
):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "a" * 100}]}))
    result = export_model(tiny_checkpoint(), tmp_path / "out", calibration=tmp_path / "rows.jsonl")
    name = "model.layers.0.block_sparse_moe.experts.down_proj"
    plain, fitted = (
        ExportedWeights.open(directory).read(name) for directory in (tiny_export(), result.folder)
    )
    uncalibrated_experts = [expert for expert in range(len(plain)) if plain[expert].equal(fitted[expert])]
    assert 0 < len(uncalibrated_experts) < len(plain)
    assert f"layer:expert 0:{uncalibrated_experts[0]}, 0:{uncalibrated_experts[1]}," in result.notes[-1]


def test_self_calibration_samples_from_the_model(tiny_checkpoint, tiny_export, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "SAMPLES", 8)
    monkeypatch.setattr(text, "SAMPLE_TOKENS", 64)
    tokens = torch.from_numpy(
        text.get_calibration_tokens(None, tiny_export("qwen3_moe"), None, None, lambda *_: None)
    )
    logprobs = (
        AutoModelForCausalLM.from_pretrained(tiny_checkpoint("qwen3_moe"))(tokens)
        .logits[:, :-1]
        .log_softmax(-1)
    )
    negative_logprob, entropy = (
        -logprobs.gather(2, tokens[:, 1:, None]).mean(),
        -(logprobs.exp() * logprobs).sum(-1).mean(),
    )
    assert negative_logprob.item() == pytest.approx(entropy.item(), abs=0.15)
    assert "512 tokens" in " ".join(
        export_model(tiny_checkpoint(), tmp_path / "out", calibration="self").notes
    )


@pytest.mark.parametrize(
    ("family", "memory", "message"),
    [("llama4_text", 1e12, "does not cover"), ("granitemoe", 1e6, "of memory")],
)
def test_calibration_rejects_before_quantizing(
    family, memory, message, tiny_checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr("qmoe.runtime.cache.memory_budget.get_available_memory", lambda: int(memory))
    stages = set()
    with pytest.raises(InputError, match=message):
        export_model(
            tiny_checkpoint(family),
            tmp_path / "out",
            calibration="self",
            progress=lambda stage, *_: stages.add(stage),
        )
    assert stages and "Quantizing" not in stages


def test_a_missing_calibration_file_leaves_no_output(tiny_checkpoint, tmp_path):
    with pytest.raises(InputError, match="absent"):
        export_model(tiny_checkpoint(), tmp_path / "out", calibration=tmp_path / "absent.txt")
    assert not (tmp_path / "out").exists()
