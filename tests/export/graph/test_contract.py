"""What callers of an exported graph may rely on, and what keeps it fast."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime_genai as genai
import pytest
import torch
from graph_runs import (
    PARITY_TOLERANCE,
    count_operators,
    empty_states,
    errors,
    load_eager_model,
    open_exact_session,
    open_session,
    random_ids,
    read_graph,
    run_eager,
    run_graph,
)
from qmoe.export import export_model
from qmoe.export.graph import build_graphs
from qmoe.export.quantization.config import QuantizationConfig
from tiny_models import VOCAB_SIZE, save_tiny_checkpoint, tiny_config, tiny_model

FOLDED_AT_LOAD = {"Cast", "Transpose"}  # of weights


@pytest.fixture(scope="module")
def session(tiny_export):
    return open_exact_session(tiny_export("granitemoe"))


def _feeds(session, ids, **others):
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        **empty_states(session, len(ids)),
        **others,
    }


def _operators(family, quantization=None, **overrides):
    graph = (
        build_graphs(tiny_config(family, **overrides), quantization or QuantizationConfig())
        .models["model.onnx"]
        .graph
    )
    return [node.op_type for node in graph]


def test_inputs_and_outputs_have_their_documented_names(session):
    states = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    assert [x.name for x in session.get_inputs()] == [
        "input_ids",
        "attention_mask",
        *(f"past_key_values.{s}" for s in states),
    ]
    assert [x.name for x in session.get_outputs()] == ["logits", *(f"present.{s}" for s in states)]
    assert [x.name for x in session.get_overridable_initializers()] == ["logits_positions"]


@pytest.mark.parametrize("file", ["model.onnx", "model_fp16.onnx"])
@pytest.mark.parametrize("family", ["granitemoe", "olmoe"])
def test_the_files_are_valid_onnx(tiny_export, family, file):
    onnx.checker.check_model(tiny_export(family) / file, full_check=True)


@pytest.mark.parametrize("positions", [[9], [-1], [4, 0, 4, 7]])
@pytest.mark.parametrize("family", ["granitemoe", "olmoe", "phimoe"])
def test_logits_positions_pick_columns_of_padded_rows(tiny_export, family, positions):
    session, ids, mask = (
        open_exact_session(tiny_export(family)),
        random_ids(2, 10),
        np.ones((2, 10), np.int64),
    )
    mask[1, 1:4] = 0
    all_logits = run_graph(session, ids, mask)
    feeds = _feeds(session, ids, attention_mask=mask, logits_positions=np.array(positions))
    assert errors(session.run(["logits"], feeds)[0], all_logits[:, positions]).max() < PARITY_TOLERANCE


def test_any_id_may_stand_under_the_padding(session):
    ids, mask = random_ids(1, 6), np.array([[0, 0, 1, 1, 1, 1]])
    assert np.array_equal(run_graph(session, np.where(mask, ids, -100), mask), run_graph(session, ids, mask))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("attention_mask", [[1, 1, 2, 2]], "attention_mask must hold a 0 or 1"),
        ("attention_mask", [[1, 1, -1, 1]], "attention_mask must hold a 0 or 1"),
        ("attention_mask", [[1]], "attention_mask must hold a 0 or 1|the cache must be"),
        ("attention_mask", [[1, 1, 1, 1, 1, 1]], "the cache must be as long as attention_mask"),
        ("attention_mask", [[1, 1, 1, 1]] * 2, "batch|Batch"),
        ("input_ids", [[1, 2, VOCAB_SIZE, 3]], "input_ids must lie in the vocabulary"),
        ("input_ids", [[1, 2, -1, 3]], "input_ids must lie in the vocabulary"),
        ("logits_positions", [4], "out of data bounds"),
    ],
)
def test_input_that_cannot_be_honoured_fails_the_run(session, name, value, message):
    with pytest.raises(Exception, match=message):
        session.run(None, _feeds(session, random_ids(1, 4), **{name: np.array(value)}))


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "gpt_oss"])
def test_a_layer_is_eight_nodes(family):
    shorter, longer = (_operators(family, num_hidden_layers=layers) for layers in (2, 4))
    per_layer = {op: (longer.count(op) - shorter.count(op)) / 2 for op in set(longer) - FOLDED_AT_LOAD}
    assert {op: count for op, count in per_layer.items() if count} == {
        "MatMulNBits": 2,
        "GroupQueryAttention": 1,
        "SkipSimplifiedLayerNormalization": 2,
        "MatMul": 1,
        "Reshape": 1,
        "QMoE": 1,
    } | ({"Add": 1} if family == "gpt_oss" else {})  # its router has a bias


def test_shared_experts_have_one_product_for_gate_and_up():
    assert _operators("qwen2_moe").count("MatMulNBits") == 2 * 4 + 1


def test_tied_embeddings_and_both_graphs_share_their_bytes(tiny_export):
    directory, extents = tiny_export("granitemoe"), {}
    for file in ("model.onnx", "model_fp16.onnx"):
        tensors = [
            {e.key: e.value for e in t.external_data} for t in read_graph(directory, file).graph.initializer
        ]
        extents[file] = {(t["location"], int(t.get("offset", 0)), int(t["length"])) for t in tensors if t}
    assert extents["model.onnx"] == extents["model_fp16.onnx"]
    assert sum(length == VOCAB_SIZE * 128 for _, _, length in extents["model.onnx"]) == 1


def test_the_graph_holds_no_table_for_a_million_positions():
    graph = (
        build_graphs(tiny_config("mixtral", max_position_embeddings=2**20), QuantizationConfig())
        .models["model.onnx"]
        .graph
    )
    assert sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value) < 4096


def test_the_fp16_graph_routes_in_fp32_and_has_no_accuracy_level(tiny_export):
    graph = onnx.shape_inference.infer_shapes(read_graph(tiny_export("granitemoe"), "model_fp16.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    routers = [node for node in graph.node if node.op_type == "GroupedTopK"]
    assert [types[node.input[0]] for node in routers] == [onnx.TensorProto.FLOAT] * 2
    assert [types[node.input[0]] for node in graph.node if node.op_type == "QMoE"] == [
        onnx.TensorProto.FLOAT16
    ] * 2
    assert not any(attribute.name == "accuracy_level" for node in graph.node for attribute in node.attribute)


def test_a_residual_stream_beyond_fp16_survives_the_fp16_graph(tmp_path):
    save_tiny_checkpoint("granitemoe", tmp_path / "in", embedding_multiplier=1e6)
    export_model(tmp_path / "in", tmp_path / "out", bits=8)
    ids = random_ids(1)
    logits = run_graph(open_session(tmp_path / "out" / "model_fp16.onnx"), ids)[0]
    assert errors(logits, run_eager(load_eager_model(tmp_path / "in"), ids[0])).max() < 0.05


def test_latent_attention_caches_one_latent_head():
    graph = build_graphs(tiny_config("deepseek_v3"), QuantizationConfig()).models["model.onnx"].graph
    assert {(x.shape[1], x.shape[3]) for x in graph.inputs if x.name.startswith("past")} == {(1, 64 + 32)}


@pytest.mark.parametrize("options", [{}, {"block_size": 128, "dense_bits": 4}, {"dense_bits": 32}])
def test_sizes_that_no_block_divides_still_run(tiny_checkpoint, tmp_path, options):
    checkpoint = tiny_checkpoint("gpt_oss", hidden_size=72, intermediate_size=40, head_dim=12)
    export_model(checkpoint, tmp_path, **options)
    ids = random_ids(1)
    expected = run_eager(load_eager_model(checkpoint, tmp_path), ids[0])
    for provider in ("cpu", "qmoe"):
        assert (
            errors(run_graph(open_exact_session(tmp_path, provider), ids)[0], expected).max()
            < PARITY_TOLERANCE
        )


def test_every_expert_is_in_the_export(tmp_path):
    """Token `i` is forced to expert `i`, whatever the tracer saw."""
    model = tiny_model("mixtral", num_hidden_layers=1, num_experts_per_tok=1)
    with torch.no_grad():
        model.model.embed_tokens.weight[:8, :8] += 5 * torch.eye(8)
        model.model.layers[0].mlp.gate.weight.copy_(torch.eye(8, 128))
        model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.save_pretrained(tmp_path / "in")
    export_model(tmp_path / "in", tmp_path / "out")
    ids, reference = np.arange(8)[None], load_eager_model(tmp_path / "in", tmp_path / "out")
    assert reference(torch.tensor(ids), output_router_logits=True).router_logits[0].argmax(
        1
    ).tolist() == list(range(8))
    assert (
        errors(run_graph(open_exact_session(tmp_path / "out"), ids)[0], run_eager(reference, ids[0])).max()
        < PARITY_TOLERANCE
    )
    assert count_operators(tmp_path / "out")["QMoE"] == 1


@pytest.mark.parametrize("family", ["granitemoe", "olmoe", "gpt_oss", "deepseek_v3", "llama4_text"])
def test_genai_loads_the_directory_as_written_and_generates_the_same_tokens(tiny_export, family):
    directory, prompt = tiny_export(family), random_ids(1, 7)
    model = genai.Model(str(directory))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=20, min_length=20)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt[0].tolist())
    seen = []
    while not generator.is_done():
        seen.append(generator.get_logits()[0, -1])
        generator.generate_next_token()
    tokens = generator.get_sequence(0)[None].astype(np.int64)
    expected = run_graph(open_session(directory / "model.onnx"), tokens, ends=list(range(7, 20)))[0, 6:]
    assert tokens.shape == (1, 20)
    assert errors(np.array(seen), expected).max() < PARITY_TOLERANCE


def test_genai_stops_where_the_generation_config_says(tiny_checkpoint, tmp_path):
    checkpoint = shutil.copytree(tiny_checkpoint("granitemoe"), tmp_path / "in")
    (checkpoint / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    export_model(checkpoint, tmp_path / "out")
    assert json.loads((tmp_path / "out" / "genai_config.json").read_text())["model"]["eos_token_id"] == [2, 7]


def test_a_model_with_other_states_gets_no_genai_config():
    assert build_graphs(tiny_config("jamba"), QuantizationConfig()).genai_config is None
