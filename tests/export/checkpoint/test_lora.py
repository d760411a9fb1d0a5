"""Adapters are merged as peft merges them, or refused by name."""

import shutil
from contextlib import nullcontext

import pytest
import torch
from checkpoint_editing import copy_checkpoint, edit_json
from peft import PeftModel
from qmoe.custom_ops import InputError
from qmoe.export import export_model
from qmoe.export.manifest import read_manifest
from qmoe.export.source_model import SourceModel
from qmoe.tools import load, validate
from safetensors.torch import load_file, save_file
from sources.adapters import save_adapter
from sources.formats import load_with_transformers, to_mxfp4
from tiny_models import VOCAB_SIZE, tiny_tokenizer
from transformers import AutoModelForCausalLM

FAMILY = "qwen3_moe"
EXPERTS = ["experts.down_proj", "experts.gate_up_proj"]
IDS = torch.arange(3, 23)[None]


def assert_merged(source_model, expected):
    checkpoint = source_model.open_checkpoint()
    for name, tensor in expected.state_dict().items():
        torch.testing.assert_close(checkpoint.read(name), tensor, atol=1e-6, rtol=1e-5, msg=name)
        rows = tensor.reshape(-1, tensor.shape[-1])
        span = (len(rows) // 3, len(rows) - len(rows) // 5)
        torch.testing.assert_close(
            checkpoint.read_rows(name, *span), rows[slice(*span)], atol=1e-6, rtol=1e-5
        )


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (FAMILY, {"use_rslora": True, "rank_pattern": {"o_proj": 2}, "alpha_pattern": {r"1\..*q_proj": 20}}),
        (FAMILY, {"use_dora": True}),
        (FAMILY, {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["input_layernorm"]}),
        (FAMILY, {"target_parameters": [*EXPERTS, "mlp.gate.weight"], "alpha_pattern": {"down_proj": 20}}),
        (FAMILY, {"target_parameters": ["1.mlp.experts.down_proj"]}),
        ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3", "gate"]}),  # saved under other names
        ("granitemoe", {"target_parameters": EXPERTS}),
        ("gpt_oss", {"target_parameters": EXPERTS, "bias": "lora_only"}),  # a row for each input
        ("llama4_text", {"target_parameters": EXPERTS}),
    ],
)
def test_the_merge_matches_peft(family, settings, tiny_checkpoint, tmp_path):
    merged = save_adapter(tiny_checkpoint(family), tmp_path, **settings).merge_and_unload()
    assert_merged(SourceModel.open(tiny_checkpoint(family), False, adapter=tmp_path), merged)


def transpose_updates(adapter_directory, expert_count):
    """Store each expert's update with lora_A along the parameter's other axis."""
    path = adapter_directory / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name_a in [name for name in tensors if ".experts." in name and ".lora_A." in name]:
        name_b = name_a.replace(".lora_A.", ".lora_B.")
        lora_a = tensors[name_a].reshape(expert_count, -1, tensors[name_a].shape[1])
        lora_b = tensors[name_b].reshape(len(tensors[name_b]), -1, expert_count)
        tensors[name_a] = torch.einsum("ore->ero", lora_b).flatten(0, 1).contiguous()
        tensors[name_b] = torch.einsum("eri->ire", lora_a).flatten(1).contiguous()
    save_file(tensors, path)


GATE_UP = ["experts.gate_up_proj"]


@pytest.mark.parametrize(
    ("family", "targets", "peft_version", "is_transposed", "is_ambiguous"),
    [
        (FAMILY, GATE_UP, "0.18.1", True, False),
        (FAMILY, GATE_UP, "0.19.0", True, False),
        (FAMILY, GATE_UP, "0.19.1", False, False),
        (FAMILY, GATE_UP, "0.19.2.dev0@UNKNOWN", False, False),
        (FAMILY, GATE_UP, "0.18.2.dev0@UNKNOWN", True, True),
        (FAMILY, GATE_UP, None, True, True),
        (FAMILY, EXPERTS, None, True, False),  # down_proj is not square
        (FAMILY, EXPERTS, None, False, False),
        ("gpt_oss", GATE_UP, None, False, False),
        ("gpt_oss", GATE_UP, "0.18.1", False, False),
        ("gpt_oss", GATE_UP, "0.19.0", True, False),
        ("llama4_text", GATE_UP, "0.18.1", True, False),
    ],
)
def test_a_square_update_is_oriented_as_its_peft_release_wrote_it(
    family, targets, peft_version, is_transposed, is_ambiguous, tiny_checkpoint, tmp_path
):
    """`is_transposed` is relative to the installed peft."""
    merged = save_adapter(tiny_checkpoint(family), tmp_path, target_parameters=targets).merge_and_unload()
    gate_up = next(tensor for name, tensor in merged.named_parameters() if name.endswith(GATE_UP[0]))
    assert gate_up.shape[1] == gate_up.shape[2]
    if is_transposed:
        transpose_updates(tmp_path, len(gate_up))
    with edit_json(tmp_path / "adapter_config.json") as config:
        config["peft_version"] = peft_version
    with pytest.raises(InputError, match="peft_version") if is_ambiguous else nullcontext():
        assert_merged(SourceModel.open(tiny_checkpoint(family), False, adapter=tmp_path), merged)


def test_an_adapter_with_a_pair_of_matrices_for_each_expert(tiny_checkpoint, tmp_path):
    """peft saved them so while transformers had a module for each expert, and still loads them."""
    checkpoint = tiny_checkpoint("mixtral")
    save_adapter(checkpoint, tmp_path, target_modules=["q_proj"])
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    for name, weight in load_file(checkpoint / "model.safetensors").items():
        if ".experts." in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(4, weight.shape[1]) / 20
            tensors[f"{module}.lora_B.weight"] = torch.randn(len(weight), 4) / 20
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with edit_json(tmp_path / "adapter_config.json") as settings:
        settings["target_modules"] += ["w1", "w2", "w3"]
    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(checkpoint), tmp_path)
    assert_merged(SourceModel.open(checkpoint, False, adapter=tmp_path), merged.merge_and_unload())


def test_an_adapter_on_quantized_experts_overrides_their_codes(tiny_checkpoint, tmp_path):
    source = copy_checkpoint(tiny_checkpoint("gpt_oss"), tmp_path)
    base = load_with_transformers(tmp_path / "decoded", tiny_checkpoint("gpt_oss"), to_mxfp4(source))
    settings = {"target_parameters": [f"1.mlp.{name}" for name in EXPERTS]}
    merged = save_adapter(None, tmp_path / "lora", base, **settings).merge_and_unload()
    assert_merged(SourceModel.open(source, False, adapter=tmp_path / "lora"), merged)
    plan = read_manifest(export_model(source, tmp_path / "out", adapter=tmp_path / "lora").folder).plan
    assert {entry.layer for entry in plan.entries if getattr(entry, "mxfp4", False)} == {0}


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "vocab_size": VOCAB_SIZE + 5},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_a_tied_model_gives_the_logits_that_it_was_trained_to(settings, tiny_checkpoint, tmp_path):
    tuned = save_adapter(tiny_checkpoint("granitemoe"), tmp_path, **settings)
    source_model = SourceModel.open(tiny_checkpoint("granitemoe"), False, adapter=tmp_path)
    model, checkpoint = (
        AutoModelForCausalLM.from_config(source_model.config).eval(),
        source_model.open_checkpoint(),
    )
    model.load_state_dict({name: checkpoint.read(name) for name in checkpoint.names})
    torch.testing.assert_close(model(IDS).logits, tuned(IDS).logits, atol=1e-4, rtol=1e-4)


def test_every_way_to_name_an_adapter_gives_the_merged_model(tiny_checkpoint, tiny_export, tmp_path):
    base, lora = tiny_checkpoint(FAMILY), tmp_path / "private" / "lora"
    save_adapter(base, lora)
    combined_directory = shutil.copytree(lora, copy_checkpoint(base, tmp_path), dirs_exist_ok=True)
    sources = {"flag": (base, lora), "alone": (lora, None), "beside": (combined_directory, None)}
    directories = [
        export_model(model, tmp_path / way, adapter=adapter).folder
        for way, (model, adapter) in sources.items()
    ]
    weights = {(directory / "model.onnx.data").read_bytes() for directory in directories}
    assert len(weights) == 1 and (tiny_export(FAMILY) / "model.onnx.data").read_bytes() not in weights
    assert not any(b"private" in path.read_bytes() for path in directories[0].glob("*.[mj][ds]*"))
    assert validate(directories[0], windows=1, threads=1).passed


def test_new_tokens_and_their_template_come_with_the_adapter(tiny_checkpoint, tmp_path):
    save_adapter(tiny_checkpoint(FAMILY), tmp_path / "lora", vocab_size=VOCAB_SIZE + 1)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    tokenizer.chat_template = "<turn>{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path / "lora")
    model = load(export_model(tmp_path / "lora", tmp_path / "out").folder)
    assert (model.runner.spec.vocabulary_size, model.encode("hi")[0]) == (VOCAB_SIZE + 1, VOCAB_SIZE)


@pytest.fixture(scope="module")
def lora(tiny_checkpoint, tmp_path_factory):
    save_adapter(tiny_checkpoint(FAMILY), directory := tmp_path_factory.mktemp("lora"))
    return directory


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "type IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"use_dora": True}, "lora_A and lora_B for model"),
        ({"r": 8}, "r=8 .* rank 4"),
        ({"lora_alpha": None}, "no valid lora_alpha"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "/no/such/base"}, "/no/such/base.*--adapter"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_rejected_by_name(change, message, lora, tmp_path):
    with edit_json(shutil.copytree(lora, tmp_path / "lora") / "adapter_config.json") as settings:
        settings.update(change)
    with pytest.raises(InputError, match=message):
        SourceModel.open(tmp_path / "lora", False).open_checkpoint()


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"num_hidden_layers": 1}, r"changes model\.layers\.1"), ({"head_dim": 16}, "do not match")],
)
def test_an_adapter_of_another_model_is_rejected(sizes, message, lora, tiny_checkpoint):
    with pytest.raises(InputError, match=message):
        SourceModel.open(tiny_checkpoint(FAMILY, **sizes), False, adapter=lora).open_checkpoint()


def test_two_adapters_or_none_are_rejected(lora, tiny_checkpoint, tmp_path):
    with pytest.raises(InputError, match="only one"):
        SourceModel.open(lora, False, adapter=shutil.copytree(lora, tmp_path / "other"))
    with pytest.raises(InputError, match=r"no adapter_config\.json"):
        SourceModel.open(tiny_checkpoint(FAMILY), False, adapter=tmp_path)
