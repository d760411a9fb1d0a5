"""The original is what transformers loads, a layer at a time, and none of it comes through our reader."""

import json
import weakref

import pytest
import torch
from checkpoint_editing import copy_checkpoint
from qmoe.custom_ops import InputError
from qmoe.export import export_model
from qmoe.export.checkpoint import Checkpoint, conversion
from qmoe.export.graph.shrink import build_random_model
from qmoe.tools import validate, validate_all
from qmoe.tools.validation.original.loading import TransformersLoader
from qmoe.tools.validation.reporting.formatting import format_verdict
from sources.formats import to_block_fp8, to_compressed, to_mxfp4
from tiny_models import save_tiny_checkpoint, tiny_config, tiny_model
from transformers import AutoConfig, AutoModelForImageTextToText


def run_validation(directory, **options):
    return validate(directory, windows=1, threads=2, **options)


def test_a_reader_that_swaps_gate_and_up_is_caught(tiny_checkpoint, tmp_path, monkeypatch):
    joined = conversion.ConcatenatedTensor
    monkeypatch.setattr(
        conversion,
        "ConcatenatedTensor",
        lambda shape, parts: joined(
            shape, tuple(parts[i ^ (len(parts) > shape[0])] for i in range(len(parts)))
        ),
    )
    result = run_validation(export_model(tiny_checkpoint("qwen3_moe"), tmp_path).folder)
    assert not result.passed and "gate_up_proj, expert 0" in result.advice[0]


# Tied and scaled; transposed experts; latent attention; recurrences; experts of its own kind.
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "deepseek_v3", "nemotron_h", "llama4_text"])
def test_families_pass_without_the_exporters_reader(tiny_export, family, monkeypatch):
    directory = tiny_export(family)
    for method in ("read", "read_rows"):  # its list of tensors only says whether transformers can load them
        monkeypatch.setattr(Checkpoint, method, lambda *_: pytest.fail("our reader gave a value"))
    result = run_validation(directory)
    assert result.passed and result.tied_layers == ()


@pytest.mark.parametrize(
    ("family", "convert", "shares_reader"),
    [("qwen3_moe", to_block_fp8, False), ("gpt_oss", to_mxfp4, False), ("qwen3_moe", to_compressed, True)],
)
def test_a_quantized_original_says_when_our_reader_decoded_it(
    tiny_checkpoint, tmp_path, family, convert, shares_reader
):
    source = copy_checkpoint(tiny_checkpoint(family), tmp_path)
    convert(source)
    result = run_validation(export_model(source, tmp_path / "export", bits=8, dense_bits=32).folder)
    assert ("was not checked" in format_verdict([result])) == shares_reader
    assert (
        result.passed and any("read as the export reads it" in note for note in result.notes) == shares_reader
    )


def test_the_text_model_of_a_multimodal_original(tmp_path):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 128}
    text = tiny_config("qwen3_5_moe_text").to_dict()
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    build_random_model(config, factory=AutoModelForImageTextToText).save_pretrained(tmp_path / "source")
    result = run_validation(export_model(tmp_path / "source", tmp_path / "export").folder)
    assert result.passed


def test_remote_code_runs_only_when_asked(qmoe, tmp_path):
    tiny_model("qwen3_moe").save_pretrained(source := tmp_path / "source", save_original_format=False)
    classes = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    fields = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(fields | {"model_type": "far", "auto_map": classes}))
    (source / "remote.py").write_text(
        "from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM\n"
        "class Config(Qwen3MoeConfig):\n    model_type = 'far'\n"
        "class Model(Qwen3MoeForCausalLM):\n    config_class = Config\n"
    )
    directory = export_model(source, tmp_path / "export", trust_remote_code=True).folder
    refused = qmoe("validate", directory)
    assert refused.status == 2 and "--trust-remote-code" in refused.err
    assert qmoe("validate", directory, "--trust-remote-code", "--windows", 1).status == 0


def test_each_layer_is_loaded_once_for_all_exports_and_freed_before_the_next(tmp_path, monkeypatch):
    source = save_tiny_checkpoint("qwen3_moe", tmp_path / "source", num_hidden_layers=3)
    directories = [export_model(source, tmp_path / str(bits), bits=bits).folder for bits in (4, 8)]
    load, loaded, storages = TransformersLoader.load, [], []

    def spy(loader, names):
        assert all(storage() is None for storage in storages)
        values = load(loader, names)
        loaded.extend(names)
        storages.extend(weakref.ref(v.untyped_storage()) for name, v in values.items() if ".layers." in name)
        return values

    monkeypatch.setattr(TransformersLoader, "load", spy)
    assert all(result.passed for result in validate_all(directories, windows=1, threads=2))
    assert sorted(loaded) == sorted(tiny_model("qwen3_moe", num_hidden_layers=3).state_dict())


def test_an_original_that_lacks_a_tensor_is_refused(tiny_export, tmp_path):
    model = tiny_model("qwen3_moe")
    model.model.layers[1].self_attn.k_norm = torch.nn.Identity()
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"missing .* model\.layers\.1\.self_attn\.k_norm\.weight"):
        run_validation(tiny_export("qwen3_moe"), reference=tmp_path)
