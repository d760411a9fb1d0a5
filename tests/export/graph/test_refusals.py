"""A model that would export wrongly is refused, before any weight is read."""

import dataclasses
import json

import pytest
import torch
from graph_runs import (
    PARITY_TOLERANCE,
    errors,
    load_eager_model,
    load_rounded,
    open_exact_session,
    random_ids,
    run_eager,
    run_graph,
)
from qmoe.custom_ops import InputError
from qmoe.export import export_model
from qmoe.export.architectures.configs import load_config
from qmoe.export.checkpoint import Source
from qmoe.export.graph import build_graphs, tracing
from qmoe.export.graph.hooks import attention, experts, rope
from qmoe.export.graph.shrink import build_random_model
from qmoe.export.graph.step import GraphInputs
from qmoe.export.quantization.config import QuantizationConfig
from qmoe.export.verification.self_check import self_check
from tiny_models import save_tiny_checkpoint, tiny_config, tiny_model
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.mixtral import modeling_mixtral


def _forget_the_window(monkeypatch):
    attend = attention.attend
    monkeypatch.setattr(attention, "attend", lambda *a, **k: attend(*a, **k | {"mask": attention.Mask()}))


def _swap_gate_and_up(monkeypatch):
    run = experts.run_experts
    monkeypatch.setattr(
        experts, "run_experts", lambda s, *a: run(dataclasses.replace(s, gate_above_up=False), *a)
    )


def _pair_the_wrong_dimensions(monkeypatch):
    rotate = rope.rotate
    monkeypatch.setattr(rope, "rotate", lambda x, table, interleaved: rotate(x, table, not interleaved))


def _forget_the_convolutions_past(monkeypatch):
    present = GraphInputs.declare_state_output

    def declare_stale_output(step, past, value):
        present(
            step, past, tracing.get_tracer().builder.op("Identity", past) if "conv" in past.name else value
        )

    monkeypatch.setattr(GraphInputs, "declare_state_output", declare_stale_output)


@pytest.mark.parametrize(
    ("family", "break_hook"),
    [
        ("mixtral", _forget_the_window),
        ("mixtral", _swap_gate_and_up),
        ("mixtral", _pair_the_wrong_dimensions),
        ("lfm2_moe", _forget_the_convolutions_past),
    ],
)
def test_a_broken_hook_stops_the_export(tiny_checkpoint, tmp_path, monkeypatch, family, break_hook):
    break_hook(monkeypatch)
    monkeypatch.setattr(Source, "download_weights", lambda *_: pytest.fail("the weights were fetched"))
    with pytest.raises(InputError, match="failed its self-check"):
        export_model(tiny_checkpoint(family), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_self_check_crosses_a_window_far_longer_than_its_tokens(monkeypatch):
    config = tiny_config("mixtral", sliding_window=4096)
    self_check(config, QuantizationConfig())
    _forget_the_window(monkeypatch)
    with pytest.raises(InputError, match="failed its self-check"):
        self_check(config, QuantizationConfig())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda x: x - x.mean(1, keepdim=True), "an operation across tokens"),
        (lambda x: torch.cat([x[:, :1], x[:, :-1]], 1), "an operation across tokens"),
        (lambda x: x if x.shape[1] > 1000 else -x, "failed its self-check"),
        (lambda x: torch.special.bessel_j0(x), "the operation .*bessel_j0"),
    ],
)
def test_model_code_that_no_hook_covers_is_refused_by_name(monkeypatch, change, named):
    forward = modeling_mixtral.MixtralSparseMoeBlock.forward
    monkeypatch.setattr(modeling_mixtral.MixtralSparseMoeBlock, "forward", lambda m, x: forward(m, change(x)))
    with pytest.raises(InputError, match=named):
        self_check(tiny_config("mixtral"), QuantizationConfig())


def test_a_branch_on_a_weight_is_refused(monkeypatch):
    block = modeling_mixtral.MixtralSparseMoeBlock
    monkeypatch.setattr(block, "forward", lambda m, x: x if m.gate.weight.sum() > 0 else -x)
    with pytest.raises(InputError, match="a branch on a tensor's values"):
        build_graphs(tiny_config("mixtral"), QuantizationConfig())


def test_an_activation_that_qmoe_lacks_is_refused():
    with pytest.raises(InputError, match="an activation in its experts that QMoE lacks"):
        build_graphs(tiny_config("mixtral", hidden_act="mish"), QuantizationConfig())


def test_tracing_leaves_transformers_as_it_was():
    before = dict(vars(modeling_mixtral))
    build_graphs(tiny_config("mixtral"), QuantizationConfig())
    assert vars(modeling_mixtral) == before


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "llama"}, "llama model has no experts"),
        ({"model_type": "gemma4_text"}, "gemma4_text model has no experts"),
        ({"model_type": "nllb-moe", "architectures": ["NllbMoeForTokenClassification"]}, "no token-class"),
        ({"model_type": "unheard_of"}, "does not implement the model type 'unheard_of'"),
        ({"model_type": "mixtral", "hidden_size": "wide"}, "not a valid mixtral config"),
        ({"model_type": "llada", "num_experts": 8, "clip_qkv": 8}, "differs from LLaDA-MoE in clip_qkv"),
    ],
)
def test_configs_that_cannot_export_are_refused(tmp_path, fields, message):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(InputError, match=message):
        load_config(tmp_path)


def test_a_config_cannot_name_kernels_to_fetch(tmp_path):
    fields = {
        "model_type": "mixtral",
        "_attn_implementation": "some/kernel",
        "experts_implementation": "some/other",
    }
    (tmp_path / "config.json").write_text(json.dumps(fields))
    config = load_config(tmp_path)
    assert (config._attn_implementation, config._experts_implementation) == (None, None)


def _add_remote_code(checkpoint, model_type):
    fields = json.loads((checkpoint / "config.json").read_text())
    classes = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    (checkpoint / "config.json").write_text(
        json.dumps(fields | {"model_type": model_type, "auto_map": classes})
    )
    (checkpoint / "remote.py").write_text("raise SystemExit('the remote code ran')")


def test_remote_code_does_not_run_unasked(tmp_path):
    _add_remote_code(save_tiny_checkpoint("mixtral", tmp_path / "in"), "unheard_of")
    with pytest.raises(InputError, match="--trust-remote-code"):
        export_model(tmp_path / "in", tmp_path / "out")


def test_remote_code_runs_when_asked(tmp_path):
    native, checkpoint = tiny_model("qwen3_moe"), tmp_path / "in"
    native.save_pretrained(checkpoint, save_original_format=False)
    _add_remote_code(checkpoint, "unheard_of")
    (checkpoint / "remote.py").write_text(
        "from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM\n"
        "class Config(Qwen3MoeConfig):\n    model_type = 'unheard_of'\n"
        "class Model(Qwen3MoeForCausalLM):\n    config_class = Config\n"
    )
    export_model(checkpoint, tmp_path / "out", trust_remote_code=True)
    load_rounded(native.state_dict(), tmp_path / "out")
    _assert_matches(tmp_path / "out", native)


def _assert_matches(export, model):
    ids = random_ids(1)
    logits = run_graph(open_exact_session(export, "qmoe"), ids, ends=[20, 21, 24])[0]
    assert errors(logits, run_eager(model, ids[0])).max() < PARITY_TOLERANCE


def test_kimi_k2_exports_as_deepseek_v3_without_its_code(tiny_checkpoint, tmp_path):
    _add_remote_code(save_tiny_checkpoint("deepseek_v3", tmp_path / "in"), "kimi_k2")
    export_model(tmp_path / "in", tmp_path / "out")
    _assert_matches(tmp_path / "out", load_eager_model(tiny_checkpoint("deepseek_v3"), tmp_path / "out"))


VISION = {
    "kimi_k25": {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 32},
    "gemma4": {
        "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "position_embedding_size": 8,
    },
    "llama4": {
        "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "vision_output_dim": 32,
        "projector_input_dim": 32, "projector_output_dim": 32,
    },
    "qwen3_5_moe": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 128},
}  # fmt: skip


@pytest.mark.parametrize("family", VISION)
def test_a_multimodal_checkpoint_exports_its_text_model_and_says_so(family, tmp_path):
    text = tiny_config("deepseek_v3" if family == "kimi_k25" else f"{family}_text")
    config = AutoConfig.for_model(family, text_config=text.to_dict(), vision_config=VISION[family])
    model = build_random_model(config, factory=AutoModelForImageTextToText)
    model.save_pretrained(tmp_path / "in")
    notes = export_model(tmp_path / "in", tmp_path / "out").notes
    assert f"Only the text model of this multimodal {family} checkpoint is exported." in notes

    state = {name.replace("language_model.", ""): tensor for name, tensor in model.state_dict().items()}
    load_rounded(state, tmp_path / "out")
    _assert_matches(tmp_path / "out", model)
