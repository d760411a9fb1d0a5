"""Small checkpoints in published layouts, exported and compared with transformers' loading of them."""

import json
import re

import pytest
import torch
import transformers
from checkpoint_editing import copy_checkpoint, edit_tensors
from graph_runs import PARITY_TOLERANCE, errors, load_rounded, open_exact_session, random_ids, run_graph
from qmoe.custom_ops import InputError
from qmoe.export import export_model
from qmoe.export.architectures.configs import load_config
from qmoe.export.graph.shrink import build_random_model
from qmoe.export.source_model import SourceModel
from qmoe.tools import validate
from safetensors.torch import load_file, save_file
from sources.formats import from_fixture
from tiny_models import tiny_config
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TEXT = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts_per_tok": 2,
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
QWEN = TEXT | {"num_experts": 8, "rope_parameters": MROPE}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
QWEN_VISION |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 4}


def assert_export_matches(source, reference, tmp_path):
    """`reference` takes the export's rounded weights, once each is seen to be near its own."""
    export = export_model(source, tmp_path / "out").folder
    state = {re.sub(r"^model\.language_model\.", "model.", k): v for k, v in reference.state_dict().items()}
    load_rounded(state, export)
    ids = random_ids(1)
    with torch.no_grad():
        expected = reference.eval()(torch.from_numpy(ids), use_cache=False).logits.numpy()
    actual = run_graph(open_exact_session(export, "qmoe"), ids, ends=[15, *range(16, ids.shape[1] + 1)])
    assert errors(actual, expected).max() < PARITY_TOLERANCE
    assert validate(export, windows=1, threads=1).passed


def save_multimodal(directory, family, **fields):
    build_random_model(
        AutoConfig.for_model(family, **fields), factory=AutoModelForImageTextToText
    ).save_pretrained(directory)
    return directory


def load_multimodal(directory):
    return AutoModelForImageTextToText.from_pretrained(directory, experts_implementation="eager")


@pytest.mark.parametrize("has_row_per_input", [True, False])
@pytest.mark.parametrize("expert_size", [64, 128], ids=["square gate_up_proj", "square down_proj"])
def test_square_qwen3_vl_experts_follow_the_other_parameter(expert_size, has_row_per_input, tmp_path):
    text_config = QWEN | {"moe_intermediate_size": expert_size}
    source = save_multimodal(tmp_path, "qwen3_vl_moe", text_config=text_config, vision_config=QWEN_VISION)
    with edit_tensors(source) as tensors:
        expected = {name: tensor for name, tensor in tensors.items() if ".experts." in name}
        assert {tensor.shape[1:] for tensor in expected.values()} == {
            (2 * expert_size, 128),
            (128, expert_size),
        }
        tensors |= {name: tensor.mT for name, tensor in expected.items() if has_row_per_input}
    checkpoint = SourceModel.open(source, False).open_checkpoint()
    for name, tensor in expected.items():
        assert checkpoint.read(name.replace("language_model.", "")).equal(tensor), name


@pytest.mark.parametrize("has_row_per_input", [True, False])
def test_qwen3_vl(has_row_per_input, tmp_path):
    source = save_multimodal(tmp_path / "in", "qwen3_vl_moe", text_config=QWEN, vision_config=QWEN_VISION)
    with edit_tensors(source) as tensors:
        for name in [name for name in tensors if ".experts." in name]:
            inputs = 128 if "gate_up" in name else 32
            if (tensors[name].shape[1] == inputs) != has_row_per_input:
                tensors[name] = tensors[name].mT
    assert_export_matches(source, load_multimodal(source), tmp_path)


def test_qwen3_omni(tmp_path):
    audio = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
    audio |= {"downsample_hidden_size": 8, "output_dim": 128}
    thinker = {"text_config": QWEN, "vision_config": QWEN_VISION, "audio_config": audio}
    config = AutoConfig.for_model("qwen3_omni_moe", thinker_config=thinker, enable_audio_output=False)
    source, factory = tmp_path / "in", transformers.AutoModelForMultimodalLM
    build_random_model(config, factory=factory).save_pretrained(source)
    reference = factory.from_pretrained(source, experts_implementation="eager").thinker
    with edit_tensors(source) as tensors:
        tensors |= {f"{part}.model.norm.weight": torch.ones(4) for part in ("talker", "code2wav")}
    assert_export_matches(source, reference, tmp_path)


def test_mistral_small_4(tmp_path):
    text = tiny_config("mistral4").to_dict()
    text["rope_parameters"]["original_max_position_embeddings"] = 8  # past which it scales its queries
    source = save_multimodal(
        tmp_path / "in", "mistral3", text_config=text, vision_config=VISION, tie_word_embeddings=False
    )
    assert_export_matches(source, load_multimodal(source), tmp_path)


@pytest.mark.parametrize("text_only", [True, False])
def test_step(text_only, tmp_path):
    """Step-3.5 is the text part of Step-3.7, which is all that transformers can load."""
    text = TEXT | {
        "model_type": "step3p5",
        "moe_num_experts": 8,
        "share_expert_dim": 32,
        "moe_layers_enum": "1",
        "moe_router_scaling_factor": 3.0,
        "layer_types": ["full_attention", "sliding_attention"],
        "sliding_window": 6,
        "attention_other_setting": {"num_attention_heads": 6},
        "rope_theta": [5e6, 1e4],
        "partial_rotary_factors": [0.5, 1.0],
        "swiglu_limits": [0, 0.7],
        "swiglu_limits_shared": [0, 1.6],
    }
    vision = VISION | {"image_size": 28, "patch_size": 14}
    source = save_multimodal(tmp_path / "in", "step3p7", text_config=dict(text), vision_config=vision)
    reference = load_multimodal(source)
    with edit_tensors(source) as tensors:
        assert "model.layers.1.moe.up_proj.weight" in tensors
        for name in [name for name in tensors if text_only and name.startswith("vi")]:
            del tensors[name]
    if text_only:
        (source / "config.json").write_text(json.dumps(text))
    assert_export_matches(source, reference, tmp_path)


@pytest.mark.parametrize("family", ["llama4_text", "gemma4_text"])
def test_a_matrix_for_each_expert_where_the_family_has_one_tensor(family, tiny_checkpoint, tmp_path):
    """Quantizers write these, and transformers cannot load them, so the reference is the original."""
    source = copy_checkpoint(tiny_checkpoint(family), tmp_path)
    with edit_tensors(source) as tensors:
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            module, _, parameter = name.rpartition(".")
            stack, parts = tensors.pop(name), parameter.split("_")[:-1]
            for expert, matrix in enumerate(stack.mT if family == "llama4_text" else stack):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    tensors[f"{module}.{expert}.{part}_proj.weight"] = rows.clone()
    assert_export_matches(source, AutoModelForCausalLM.from_pretrained(tiny_checkpoint(family)), tmp_path)


LING = TEXT | {
    "model_type": "bailing_moe",
    "num_experts": 8,
    "num_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "use_qk_norm": True,
    "rotary_dim": 8,
    "rope_theta": 600000,
    "rope_scaling": None,
    "rms_norm_eps": 1e-6,
}


def test_ling(tmp_path):
    """transformers cannot load it. Its reference is the GLM-4.5 whose tensors it was given."""
    shared_fields = {
        name: LING[name] for name in LING if name not in ("model_type", "rotary_dim", "num_experts")
    }
    reference = build_random_model(
        AutoConfig.for_model("glm4_moe", **shared_fields, n_routed_experts=8, partial_rotary_factor=0.25)
    )
    reference.save_pretrained(source := tmp_path / "in")
    tensors = load_file(source / "model.safetensors")
    for layer in (f"model.layers.{index}" for index in range(2)):
        fused = [tensors.pop(f"{layer}.self_attn.{letter}_proj.weight") for letter in "qkv"]
        tensors[f"{layer}.attention.query_key_value.weight"] = torch.cat(fused)
        for model_name, published_name in (
            ("o_proj", "dense"),
            ("q_norm", "query_layernorm"),
            ("k_norm", "key_layernorm"),
        ):
            tensors[f"{layer}.attention.{published_name}.weight"] = tensors.pop(
                f"{layer}.self_attn.{model_name}.weight"
            )
    tensors["model.word_embeddings.weight"] = tensors.pop("model.embed_tokens.weight")
    tensors[f"{layer}.mlp.gate.expert_bias"] = tensors.pop(f"{layer}.mlp.gate.e_score_correction_bias")
    save_file(tensors, source / "model.safetensors")
    (source / "config.json").write_text(json.dumps(LING))
    assert_export_matches(source, reference, tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (LING | {"score_function": "softmax", "norm_head": True}, "Ling 2.0 in score_function, norm_head"),
        ({name: LING[name] for name in LING if name != "score_function"}, "Ling 2.0 in score_function"),
        ({"model_type": "llada2_moe"}, "causally between blocks"),
        ({"model_type": "llada", "num_experts": 8}, "lacks 'expert_intermediate_size'"),
    ],
)
def test_an_alias_that_would_compute_something_else_is_rejected(fields, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(InputError, match=message):
        load_config(tmp_path)


def test_autogptqs_placeholder_biases_must_be_zero(tiny_checkpoint, tmp_path):
    decoded = from_fixture(source := copy_checkpoint(tiny_checkpoint("qwen3_moe"), tmp_path), "gptq")
    biases = {name.replace(".weight", ".bias"): torch.zeros(len(value)) for name, value in decoded.items()}
    with edit_tensors(source) as tensors:
        tensors |= biases
    export_model(source, tmp_path / "out")
    with edit_tensors(source) as tensors:
        tensors[min(biases)][3] = 1
    with pytest.raises(InputError, match=f"unused .*{min(biases)}"):
        export_model(source, tmp_path / "other")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.Q4_K_M.gguf": "GGUF"}, "holds a GGUF model"),
        ({"config.json": "{}", "model.gguf": "GGUF"}, "holds a GGUF model"),
        ({"config.json": "{}", "pytorch_model.bin": ""}, "pickled weights"),
        ({"params.json": "{}", "consolidated.safetensors": ""}, "Mistral's own layout"),
        ({"config.json": "{}", "qmoe.json": "{}", "model.onnx": ""}, "exported model already"),
        ({"checkpoint-500/config.json": "{}"}, "directories of their own"),
        ({"config.json": '{"quantization": {"bits": 4}}', "model.safetensors": ""}, "MLX"),
        ({"adapter_config.json": '{"peft_type": "LORA"}', "adapter_model.bin": ""}, "pickle"),
    ],
)
def test_what_is_not_a_checkpoint_is_named_in_the_error(files, message, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        SourceModel.open(tmp_path, False)


def test_a_clone_without_its_large_files_is_named_in_the_error(tiny_checkpoint, tmp_path):
    source = copy_checkpoint(tiny_checkpoint("qwen3_moe"), tmp_path)
    (source / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        SourceModel.open(source, False).open_checkpoint()


@pytest.mark.parametrize("kind", ["gptq", "other"])
def test_codes_that_the_config_does_not_describe_are_reported_as_such(kind, tiny_checkpoint, tmp_path):
    source = copy_checkpoint(tiny_checkpoint("qwen3_moe"), tmp_path)
    from_fixture(source, "gptq" if kind == "gptq" else "modelopt-fp8")
    with edit_tensors(source, quantization_config=None) as tensors:
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name.replace("weight_scale", "scale_weight")] = tensors.pop(name)
    with pytest.raises(InputError, match=r"in a format that config\.json does not describe"):
        SourceModel.open(source, False).open_checkpoint()
