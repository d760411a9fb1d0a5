"""A family counts when its checkpoint, exported by the command line, matches eager transformers."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from checking import planted_bugs
from checking.forced_routes import ForcedRoutes
from family_sweep import EXPORTED, PAGE, REFUSED, TABLE, table
from graph_runs import (
    GRAPH_FILES,
    LENGTH,
    PARITY_TOLERANCE,
    ROUNDING_TOLERANCE,
    count_operators,
    errors,
    expected_logits,
    load_eager_model,
    measure_parity_error,
    measure_parity_errors,
    open_exact_session,
    open_session,
    random_ids,
    read_graph,
    run_eager,
)
from qmoe.custom_ops import InputError
from qmoe.export.checkpoint.parameters import ModuleWeights
from qmoe.export.graph import build_graphs
from qmoe.export.manifest import read_manifest
from qmoe.export.quantization.config import QuantizationConfig
from qmoe.export.verification.exact import make_exact
from qmoe.export.verification.self_check import ParityCheck, open_exact_runner
from qmoe.export.verification.weights import compute_weight_errors
from qmoe.tools.cli import main
from tiny_models import normalize_attention_scores, save_tiny_checkpoint, tiny_config, tiny_model

# One of each kind of router, activation and state; the others run with the slow tests.
REPRESENTATIVE = {
    "deepseek_v3", "gemma4_text", "gpt_oss", "granitemoe", "jamba", "lfm2_moe", "llama4_text", "mixtral",
    "nemotron_h", "olmoe", "phimoe", "qwen3_moe", "qwen3_next",
}  # fmt: skip
UNSUPPORTED_ON_ORT_CPU = {"ergo", "gemma4_text", "nemotron_h"}
# A random recurrence normalizes outputs that are nearly zero, which multiplies the error of int8 activations.
RECURRENT_INT8_TOLERANCE = 0.3
DEFAULT_CACHE_TOLERANCE = 0.05  # rounding gives up to 0.02, and the routing that it changes up to 0.04
PROMPT = 12  # tokens that are prefilled; the rest are decoded

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LONGROPE = {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 16}
LONGROPE |= {"short_factor": np.linspace(1, 2, 16).tolist(), "long_factor": np.linspace(2, 9, 16).tolist()}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "longrope": LONGROPE,
    "yarn": YARN,
}
# The long-context scaling of a family's published models, where it is not plain YaRN.
PUBLISHED_SCALINGS = {
    "deepseek_v2": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    "deepseek_v3": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "gemma4_text": SCALINGS["linear"] | {"partial_rotary_factor": 1.0},
    "hunyuan_v1_moe": SCALINGS["dynamic"] | {"alpha": 1000.0},
    "llama4_text": SCALINGS["llama3"],
    "phimoe": LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.3},
}


def _marked(families):
    return [pytest.param(f, marks=[] if f in REPRESENTATIVE else [pytest.mark.slow]) for f in families]


def _export(checkpoint, directory, *options):
    """The exit status of `qmoe export`."""
    command = ["qmoe", "export", str(checkpoint), "-o", str(directory), *options]
    with mock.patch("sys.argv", command), pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code


def _exported(family, directory, *options, **overrides):
    checkpoint = save_tiny_checkpoint(family, directory / "checkpoint", **overrides)
    assert _export(checkpoint, directory / "export", *options) == 0
    return checkpoint, directory / "export"


def _providers(family):
    return ["qmoe"] if family in UNSUPPORTED_ON_ORT_CPU else ["qmoe", "cpu"]


def _assert_parity(family, checkpoint, export, cached_reference=False):
    model = load_eager_model(checkpoint, export)
    sessions = {provider: open_exact_session(export, provider) for provider in _providers(family)}
    sessions["fp16"] = open_exact_session(export, "qmoe", "model_fp16.onnx")
    measured_errors = measure_parity_errors(sessions, model, cached_reference)
    assert {case: error for case, error in measured_errors.items() if not error < PARITY_TOLERANCE} == {}


def _assert_scaling_works(family, scaling, directory):
    rope = tiny_config(family).rope_parameters
    by_layer = "rope_type" not in rope
    rope = {kind: each and each | scaling for kind, each in rope.items()} if by_layer else rope | scaling
    length = 16 if scaling["rope_type"] == "dynamic" else 64
    exported = _exported(family, directory, rope_parameters=rope, max_position_embeddings=length)
    _assert_parity(family, *exported, cached_reference=scaling["rope_type"] in ("dynamic", "longrope"))


def _assert_rounding_is_small(family, checkpoint, export):
    ids, model = random_ids(2), load_eager_model(checkpoint, export)
    expected = np.stack([run_eager(model, row) for row in ids])
    recurrent = "recurrent_state" in planted_bugs.get_state_kinds(read_graph(export))
    for file in GRAPH_FILES:
        tolerance = RECURRENT_INT8_TOLERANCE if recurrent and file == "model.onnx" else ROUNDING_TOLERANCE
        routes = ForcedRoutes(export, file, ids, range(PROMPT, LENGTH + 1))
        for provider in _providers(family):
            measured_errors = errors(routes.logits(provider), expected)
            assert measured_errors[:, :PROMPT].max() < tolerance, f"prefill of {file} on {provider}"
            assert measured_errors[:, PROMPT:].max() < tolerance, f"decode of {file} on {provider}"


@dataclass(frozen=True)
class Exported:
    family: str
    checkpoint: Path
    directory: Path


@pytest.fixture(scope="module", params=_marked(EXPORTED))
def exported(request, tmp_path_factory):
    return Exported(request.param, *_exported(request.param, tmp_path_factory.mktemp(request.param)))


def test_both_graphs_match_transformers_with_the_dequantized_weights(exported):
    assert count_operators(exported.directory)["QMoE"] > 0
    _assert_parity(exported.family, exported.checkpoint, exported.directory)


def test_default_cache_matches_transformers(exported):
    """Past one page, since a page's first key is exact. Activations are float32, so only the cache rounds."""
    ids = np.random.default_rng(0).integers(3, 128, 80)
    runner = open_exact_runner(exported.directory / "model.onnx")
    has_large_scores = exported.family == "gemma4_text"  # its softmax scale is 1
    assert set(runner.footprint.layer_cache_types) <= {"float16" if has_large_scores else "int8"}
    assert len(runner.footprint.layer_cache_types) == len(runner.spec.attention)
    actual = runner.compute_logits(runner.create_cache(), ids, len(ids))
    expected = run_eager(load_eager_model(exported.checkpoint, exported.directory), ids)
    assert np.median(errors(actual, expected)) < DEFAULT_CACHE_TOLERANCE


@pytest.mark.parametrize("family", _marked(EXPORTED))
def test_eight_bit_graphs_as_written_stay_close_at_every_position(family, tmp_path):
    checkpoint, directory = tmp_path / "checkpoint", tmp_path / "export"
    normalize_attention_scores(tiny_model(family)).save_pretrained(checkpoint)
    assert _export(checkpoint, directory, "--bits", "8") == 0
    _assert_rounding_is_small(family, checkpoint, directory)


def _graphs_with_bugs(exported, model, scratch):
    """For each bug in a graph that applies to the family: its name, its file, and the graph."""
    wider = planted_bugs.widen_windows(model.config, exported.directory, scratch)
    rotates = any(name.endswith("inv_freq") for name, _ in model.named_buffers())
    for file in GRAPH_FILES:
        for kind, name in planted_bugs.get_state_kinds(read_graph(exported.directory, file)).items():
            yield f"{kind} zeroed", file, planted_bugs.zero_state(read_graph(exported.directory, file), name)
        if rotates:
            yield (
                "position off by one",
                file,
                planted_bugs.shift_positions(read_graph(exported.directory, file)),
            )
        if wider:
            yield "window off by one", file, wider[file]


def test_this_test_and_the_self_check_each_catch_bugs_planted_in_either_graph(exported, tmp_path):
    model, scenario = load_eager_model(exported.checkpoint, exported.directory), "left padding"
    expected, self_check, missed = expected_logits(model, scenario), ParityCheck(model), []
    assert self_check.find_mismatch(open_exact_session(exported.directory, "qmoe")) is None
    for bug, file, graph in _graphs_with_bugs(exported, model, tmp_path):
        make_exact(graph)
        session = open_session(exported.directory / file, "qmoe", graph)
        if measure_parity_error(session, scenario, expected) < PARITY_TOLERANCE:
            missed.append((bug, file, "family test"))
        if self_check.find_mismatch(session) is None:
            missed.append((bug, file, "self-check"))
    assert missed == []


def test_this_test_and_the_self_check_each_catch_bugs_planted_in_the_weights(exported, tmp_path):
    original, plan = (
        ModuleWeights(load_eager_model(exported.checkpoint)),
        read_manifest(exported.directory).plan,
    )
    gated = planted_bugs.has_gate(exported.directory)
    for plant in [planted_bugs.misplace_an_expert, *[planted_bugs.swap_gate_and_up] * gated]:
        directory = shutil.copytree(exported.directory, tmp_path / plant.__name__)
        plant(directory)
        with pytest.raises(AssertionError, match="is not the original's"):
            _assert_parity(exported.family, exported.checkpoint, directory)
        assert any(
            weight.is_wrong for weight in compute_weight_errors(original, plan, directory / "model.onnx.data")
        )


@pytest.mark.parametrize("family", _marked(EXPORTED))
def test_long_context_rope_scaling(family, tmp_path):
    if not getattr(tiny_config(family), "rope_parameters", None):
        pytest.skip("the family has no rotary embedding")
    _assert_scaling_works(family, PUBLISHED_SCALINGS.get(family, YARN), tmp_path)


@pytest.mark.parametrize("kind", ["linear", "dynamic", "llama3", "longrope"])
def test_each_kind_of_rope_scaling(kind, tmp_path):
    _assert_scaling_works("mixtral", SCALINGS[kind], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        (
            "gemma4_text",
            {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32},
        ),
        ("llama4_text", {"num_experts_per_tok": 2}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("nemotron_h", {"moe_latent_size": 64, "mlp_bias": True, "use_bias": True}),
        ("olmoe", {"clip_qkv": 1.0, "attention_bias": True}),
        ("phimoe", {"lm_head_bias": True, "attention_bias": True, "tie_word_embeddings": True}),
        ("cohere2_moe", {"expert_selection_fn": "sigmoid", "norm_topk_prob": False}),
        ("granitemoehybrid", {"position_embedding_type": "rope", "mamba_n_groups": 2}),
    ],
)
def test_options_that_the_defaults_leave_off(family, overrides, tmp_path):
    _assert_parity(family, *_exported(family, tmp_path, **overrides))


@pytest.mark.parametrize("family", sorted(REFUSED))
def test_other_families_are_refused_by_name(family, tmp_path, capsys):
    assert _export(save_tiny_checkpoint(family, tmp_path / "checkpoint"), tmp_path / "export") == 2
    assert f"Cannot export this {family} model: it uses" in capsys.readouterr().err
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("minimax_m3_vl_text", {"layer_types": ["full_attention", "indexed_attention"]}),
        ("qwen4_moe_text", {"ple_layer_ids": [1], "ngram_vocab_size_base": 128}),
    ],
)
def test_optional_parts_that_cannot_be_traced_are_refused(family, overrides):
    with pytest.raises(InputError, match=f"Cannot export this {family} model: it uses"):
        build_graphs(tiny_config(family, **overrides), QuantizationConfig())


@pytest.mark.slow
def test_the_docs_table_is_the_sweeps():
    assert TABLE.search(PAGE.read_text())[0] == table(), "run tests/support/family_sweep.py"
