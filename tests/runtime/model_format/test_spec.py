"""ModelSpec: recorded, derived, and compared with what ONNX Runtime and the config report."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from checkpoint_editing import edit_json
from onnx import TensorProto, helper, numpy_helper
from qmoe.custom_ops import InputError
from qmoe.runtime.model_format.directory import ModelDirectory
from qmoe.runtime.model_format.graph_metadata import GraphMetadata
from qmoe.runtime.model_format.manifest import read_recorded_spec
from qmoe.runtime.model_format.migrations import derive_spec
from qmoe.runtime.model_format.spec import RopeSpec, StateKind
from qmoe.tools import load

FIXTURES = Path(__file__).parents[2] / "fixtures"
ORT_DTYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(int64)": "int64"}
ORIGINAL_LENGTH = "original_max_position_embeddings"


@pytest.fixture
def stored_export(tmp_path):
    """The format-2 fixture with the `specs` field that version 0.2.0 writes for it."""
    directory = shutil.copytree(FIXTURES / "format-2", tmp_path / "export")
    with edit_json(directory / "qmoe.json") as manifest:
        manifest["specs"] = json.loads((FIXTURES / "format-2-specs.json").read_text())
    return directory


def serialize_graph(inputs, outputs):
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in values.items()]
        for values in (inputs, outputs)
    )
    return helper.make_model(helper.make_graph([], "graph", inputs, outputs)).SerializeToString()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_next", "nemotron_h"])
def test_recorded_and_derived_specs_are_equal(family, tiny_export):
    directory = ModelDirectory.open(tiny_export(family))
    for graph in map(directory.get_graph_path, (False, True)):
        assert read_recorded_spec(directory.manifest, graph) == directory.derive_spec(graph)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_next"])
def test_spec_agrees_with_onnxruntime_and_the_config(family, tiny_export):
    directory = ModelDirectory.open(tiny_export(family))
    spec, config = directory.get_spec(), directory.config_files.text_config
    session = onnxruntime.InferenceSession(directory.graph)
    expected_states = [
        (
            value.name,
            ORT_DTYPES[value.type],
            [size if type(size) is int else None for size in value.shape[1:]],
        )
        for value in session.get_inputs()[2:]
    ]
    assert [(state.past, state.dtype, list(state.row_shape)) for state in spec.states] == expected_states
    assert {state.present for state in spec.states} == {value.name for value in session.get_outputs()[1:]}
    assert set(spec.inputs) == {"input_ids", "attention_mask", "logits_positions"}
    assert spec.vocabulary_size == config["vocab_size"]
    assert {layer.top_k for layer in spec.experts} == {config["num_experts_per_tok"]}
    assert {layer.is_latent for layer in spec.attention} == {"kv_lora_rank" in config}

    layer_types = config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]
    windows = {"full_attention": 0, "sliding_attention": config.get("sliding_window")}
    assert [layer.window for layer in spec.attention] == [windows[t] for t in layer_types if t in windows]
    recurrent_states = spec.get_states(StateKind.RECURRENT)
    assert len(recurrent_states) == 2 * layer_types.count("linear_attention")
    assert {state for state in spec.states if state.in_place} == set(recurrent_states)

    initializers = onnx.load(directory.graph).graph.initializer
    expert_arrays = [numpy_helper.to_array(tensor) for tensor in initializers if ".experts." in tensor.name]
    assert spec.expert_bytes == sum(array.nbytes for array in expert_arrays)


def test_stored_record_equals_the_derived_spec(stored_export):
    directory = ModelDirectory.open(stored_export)
    for gpu in (False, True):
        assert directory.get_spec(gpu) == ModelDirectory.open(FIXTURES / "format-2").get_spec(gpu)
    assert load(stored_export).generate("Hi", 4, temperature=0) == load(FIXTURES / "format-2").generate(
        "Hi", 4, temperature=0
    )


def test_loading_imports_protobuf_only_without_a_record_and_never_onnx(tiny_export):
    program = """
import sys
from qmoe.tools import load
for directory in sys.argv[1:]:
    load(directory), load(directory, provider="cpu")
    print(sorted({"google.protobuf", "onnx", "onnx_ir", "torch"} & sys.modules.keys()))
"""
    directories = [tiny_export("qwen3_moe"), FIXTURES / "format-2", FIXTURES / "format-1"]
    output = subprocess.check_output([sys.executable, "-c", program, *directories], text=True)
    assert output.splitlines() == ["[]", "['google.protobuf']", "['google.protobuf']"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda specs: specs["graphs"]["model.onnx"]["spec"].update(vocabulary_size=7),
        lambda specs: specs["graphs"]["model.onnx"]["spec"]["states"].pop(),
        lambda specs: specs["graphs"]["model.onnx"].update(specs["graphs"]["model_fp16.onnx"]),
        lambda specs: specs.update(graphs=[]),
        lambda specs: specs.pop("checksum"),
        lambda specs: specs.pop("version"),
    ],
)
def test_damaged_record_is_refused(copy, damage):
    with edit_json(copy / "qmoe.json") as manifest:
        damage(manifest["specs"])
    with pytest.raises(InputError, match=r"qmoe\.json is damaged.* export the model again"):
        load(copy)


def test_record_of_another_export_is_refused(copy, tiny_export):
    with edit_json(copy / "qmoe.json") as manifest:
        manifest["specs"] = json.loads((tiny_export("gpt_oss") / "qmoe.json").read_text())["specs"]
    with pytest.raises(InputError, match="another export's graphs"):
        load(copy)


def test_record_of_another_version_is_ignored(copy):
    expected = ModelDirectory.open(copy).get_spec()
    with edit_json(copy / "qmoe.json") as manifest:
        manifest["specs"] = {"version": manifest["specs"]["version"] + 1, "layout": "unknown"}
    assert ModelDirectory.open(copy).get_spec() == expected


def test_edited_graph_overrides_the_record(copy):
    model = onnx.load(copy / "model.onnx", load_external_data=False)
    experts = next(node for node in model.graph.node if node.op_type == "QMoE")
    next(attribute for attribute in experts.attribute if attribute.name == "k").i = 1
    onnx.save(model, copy / "model.onnx")
    assert [layer.top_k for layer in ModelDirectory.open(copy).get_spec().experts] == [1, 3]


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_truncated_graph_is_refused(copy, fraction):
    contents = (copy / "model.onnx").read_bytes()
    (copy / "model.onnx").write_bytes(contents[: int(fraction * len(contents))])
    with pytest.raises(InputError, match=r"model\.onnx: it is not a complete ONNX graph"):
        load(copy, check_files=False)


def test_states_of_a_genai_graph_get_the_head_size():
    cache_shape = ["batch", 2, "past_length", "head_size"]
    inputs = {"input_ids": ["batch", "length"], "past_key_values.0.key": cache_shape}
    outputs = {"logits": ["batch", "length", 99], "present.0.key": cache_shape}
    spec = derive_spec(serialize_graph(inputs, outputs), head_size=16)
    (state,) = spec.states
    assert (state.kind, state.get_shape(3, 5), state.get_bytes()) == (StateKind.KV_CACHE, (3, 2, 5, 16), 128)
    spec.check_is_language_model()
    with pytest.raises(InputError, match="Cannot fill the graph's input `pixels`"):
        derive_spec(serialize_graph(inputs | {"pixels": [3]}, outputs)).check_is_language_model()
    with pytest.raises(InputError, match="lacks `input_ids` or `logits`"):
        derive_spec(serialize_graph(inputs, {"scores": [3]})).check_is_language_model()


@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        ({"rope_type": "yarn", ORIGINAL_LENGTH: 16}, RopeSpec()),
        ({"rope_type": "longrope", ORIGINAL_LENGTH: 16}, RopeSpec(16)),
        ({"type": "su"}, RopeSpec(64)),
        ({"full_attention": {"rope_type": "dynamic"}}, RopeSpec(64, is_dynamic=True)),
    ],
)
def test_rope_spec_comes_from_the_config(rope, expected):
    config = {"max_position_embeddings": 64, "rope_parameters": rope}
    assert derive_spec(serialize_graph({}, {"y": [1]}), config).rope == expected


@pytest.mark.parametrize("graph", ["format-1/model.onnx", "format-2/model_fp16.onnx"])
def test_graph_metadata_agrees_with_the_onnx_package(graph):
    metadata, expected = GraphMetadata(FIXTURES / graph), onnx.load(FIXTURES / graph).graph
    for tensor in expected.initializer:
        actual = metadata.initializers[tensor.name]
        assert (actual.shape, actual.dtype) == (tuple(tensor.dims), tensor.data_type)
        if actual.external_data:
            weights = np.memmap((FIXTURES / graph).with_name("model.onnx.data"), np.uint8, "r")
            assert weights[actual.byte_range].tobytes() == tensor.raw_data
            assert actual.nbytes == len(tensor.raw_data)
    nodes = metadata.get_nodes(*{node.op_type for node in expected.node})
    assert [(node.name, node.outputs) for node in nodes] == [
        (node.name, node.output) for node in expected.node
    ]
