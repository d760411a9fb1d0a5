"""`export_model` from end to end: what it writes, and what it refuses."""

import codecs
import errno
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from checkpoint_editing import copy_checkpoint, edit_json, edit_tensors
from qmoe.custom_ops import InputError
from qmoe.export import estimate_export, export_model, graph
from qmoe.export.manifest import read_manifest
from qmoe.export.plan import Plan
from qmoe.export.quantization.weight_file import EntryStorage
from qmoe.tools.inspection import inspect
from tiny_models import tiny_config
from tokenizers import Tokenizer
from transformers import LlamaConfig

FAMILY = "qwen3_moe"
EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


@pytest.fixture
def source(tiny_checkpoint, tmp_path):
    return copy_checkpoint(tiny_checkpoint(FAMILY), tmp_path)


@pytest.fixture
def previous_export(tiny_export, tmp_path):
    """An earlier export, with a file of the user's in it."""
    directory = shutil.copytree(tiny_export(FAMILY), tmp_path / "out")
    (directory / "notes.txt").write_text("mine")
    return directory


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def snapshot_files(directory):
    return {
        path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")
    }


def test_the_directory_is_flat_and_its_manifest_lists_it(tiny_export, tiny_checkpoint):
    directory = tiny_export(FAMILY)
    manifest = read_manifest(directory)
    assert list_names(directory) == list(manifest.files)
    assert {"model.onnx", "model_fp16.onnx", "tokenizer.json", "chat_template.jinja"} < set(manifest.files)
    assert manifest.source == tiny_checkpoint(FAMILY).name
    assert manifest.versions["onnxruntime"] == onnxruntime.__version__
    assert (directory / "model.onnx.data").stat().st_size == manifest.plan.size
    assert list_names(directory.parent) == [directory.name]


def test_an_override_changes_only_its_layer(source, tmp_path):
    directory = export_model(source, tmp_path / "out", overrides=["experts:1=8/64"]).folder
    nodes = onnx.load(directory / "model.onnx", load_external_data=False).graph.node
    experts = [{a.name: a.i for a in node.attribute} for node in nodes if node.op_type == "QMoE"]
    assert [(node["expert_weight_bits"], node["block_size"]) for node in experts] == [(4, 32), (8, 64)]
    assert [str(override) for override in read_manifest(directory).recipe.overrides] == ["experts:1=8/64"]


def test_a_directory_with_no_tokenizer_exports_with_a_note(source, tmp_path):
    for path in source.glob("tokenizer*"):
        path.unlink()
    assert "no tokenizer" in export_model(source, tmp_path / "out").notes[0]


def test_a_vocabulary_and_merges_become_a_tokenizer_file(source, tmp_path):
    vocabulary = json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]
    for path in source.glob("tokenizer*"):
        path.unlink()
    (source / "vocab.json").write_text(json.dumps(vocabulary))
    (source / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = Tokenizer.from_file(str(export_model(source, tmp_path / "out").folder / "tokenizer.json"))
    assert tokenizer.encode("hi").ids == [vocabulary["h"], vocabulary["i"]]


def test_files_saved_with_a_bom_give_the_same_export(source, tiny_export, tmp_path):
    for path in source.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    actual, expected = (
        snapshot_files(export_model(source, tmp_path / "out").folder),
        snapshot_files(tiny_export(FAMILY)),
    )
    different = {path.name for path in expected if actual[path] != expected[path]}
    assert different == {"qmoe.json", "README.md"}  # which name the source


def test_force_replaces_an_export_and_keeps_the_users_files(source, previous_export):
    (source / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match="--force"):
        export_model(source, previous_export, bits=8)

    export_model(source, previous_export, bits=8, force=True)

    manifest = read_manifest(previous_export)
    assert manifest.recipe.bits == 8 and "chat_template.jinja" not in manifest.files
    assert set(list_names(previous_export)) == {*manifest.files, "notes.txt"}
    assert (previous_export / "notes.txt").read_text() == "mine"


def test_a_mount_point_is_staged_from_inside(source, tmp_path, monkeypatch):
    output, sibling_names = tmp_path / "out", set()
    output.mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: path == output)
    export_model(source, output, progress=lambda *_: sibling_names.update(list_names(tmp_path)))
    assert sibling_names == {"out", source.name}
    assert list_names(output) == list(read_manifest(output).files)


def test_force_never_replaces_a_file_that_qmoe_did_not_write(source, tmp_path):
    before = snapshot_files(tmp_path)
    with pytest.raises(InputError, match="was not written by qmoe"):
        export_model(source, source, force=True)
    assert snapshot_files(tmp_path) == before


def test_a_manifest_cannot_make_force_delete_outside_the_directory(source, previous_export, tmp_path):
    (tmp_path / "precious").write_text("mine")
    with edit_json(previous_export / "qmoe.json") as manifest:
        manifest["files"] += ["../precious", str(tmp_path / "precious")]
    export_model(source, previous_export, force=True)
    assert (tmp_path / "precious").exists()


def insert_nan(name):
    def damage(source, monkeypatch):
        with edit_tensors(source) as tensors:
            tensors[name].view(-1)[-1] = torch.nan

    return damage


def fill_disk(source, monkeypatch):
    def write(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fail_in_staging(storage, *args, real=EntryStorage.write):
        return write() if "qmoe-partial" in str(storage.path) else real(storage, *args)

    monkeypatch.setattr(EntryStorage, "write", fail_in_staging)


def drop_experts_from_plan(source, monkeypatch):
    def build_without_experts(config, quantization, build=graph.build_graphs):
        graphs = build(config, quantization)
        entries = tuple(entry for entry in graphs.plan.entries if entry.count == 1)
        return replace(graphs, plan=Plan(entries))

    monkeypatch.setattr(graph, "build_graphs", build_without_experts)


def truncate_weight_file(source, monkeypatch):
    os.truncate(source / "model.safetensors", 50_000)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (insert_nan(EXPERT), r"layers\.1\.mlp\.experts\.gate_up_proj.*NaN"),
        (insert_nan("model.norm.weight"), r"model\.norm\.weight.*NaN"),
        (fill_disk, "disk has no space"),
        (
            lambda _, m: m.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000)),
            "1.0 kB is free",
        ),
        (drop_experts_from_plan, r"graph leaves tensors unused: model\.layers\.0\.mlp\.experts"),
        (truncate_weight_file, r"model\.safetensors is truncated"),
        (lambda source, _: (source / "config.json").unlink(), r"config\.json"),
        (lambda source, _: (source / "tokenizer.json").write_text('{"a'), r"tokenizer\.json is not valid"),
        (
            lambda source, _: tiny_config(FAMILY, hidden_act="none").save_pretrained(source),
            "No model can be built",
        ),
        (lambda source, _: (source / "model.safetensors").write_bytes(b"\2" + bytes(7) + b"[]"), "damaged"),
        (lambda source, _: LlamaConfig().save_pretrained(source), "no experts"),
        (lambda source, _: tiny_config(FAMILY, head_dim=16).save_pretrained(source), "has the shape"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(
    damage, message, source, previous_export, tmp_path, monkeypatch
):
    damage(source, monkeypatch)
    before = snapshot_files(tmp_path)
    with pytest.raises(InputError, match=message):
        export_model(source, previous_export, bits=8, force=True)
    assert snapshot_files(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "3 bits"),
        ({"block_size": 48}, "48"),
        ({"overrides": ["experts:2=8"]}, "layers 0 to 1"),
        ({"calibration": "absent.txt"}, r"absent\.txt"),
        ({"keep_mxfp4": True}, "not an MXFP4 checkpoint"),
    ],
)
def test_a_bad_option_is_rejected(options, message, source, tmp_path):
    with pytest.raises(InputError, match=message):
        export_model(source, tmp_path / "out", **options)
    assert list_names(tmp_path) == [source.name]


@pytest.mark.parametrize("output", ["config.json", "config.json/out"])
def test_an_output_that_cannot_be_a_directory_is_rejected(output, source):
    with pytest.raises(InputError, match=r"config\.json"):
        export_model(source, source / output, force=True)


def test_the_estimate_matches_the_export_without_reading_weights(source, tiny_export, monkeypatch):
    directory, config = tiny_export(FAMILY), tiny_config(FAMILY)
    with edit_tensors(source) as tensors:
        parameters = sum(tensor.numel() for tensor in tensors.values())
    monkeypatch.delattr("qmoe.export.checkpoint.files.StoredTensor.read_rows")

    estimate = estimate_export(source)

    assert (estimate.layers, estimate.experts) == (2, config.num_experts)
    assert (estimate.parameters, estimate.source_bytes) == (parameters, 4 * parameters)
    assert estimate.output_bytes == (directory / "model.onnx.data").stat().st_size
    hidden, head_size = config.hidden_size, config.hidden_size // config.num_attention_heads
    experts = config.num_experts_per_tok * 3 * config.moe_intermediate_size * 4.5
    attention = 2 * head_size * (config.num_attention_heads * 6.5 + config.num_key_value_heads * 8.5)
    router, approximate_head = config.num_experts * 16, config.vocab_size * 4.25
    norms = 32 * (5 * hidden + 4 * head_size)
    bits = hidden * (2 * (experts + attention + router) + approximate_head) + norms
    np.testing.assert_allclose(estimate.bytes_per_token, bits / 8, rtol=0.005)
    assert inspect(directory).bytes_per_token == estimate.bytes_per_token


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 3}, "version 3"), ({"plan": 3}, "damaged")]
)
def test_a_manifest_that_is_invalid_is_rejected(change, message, previous_export):
    with edit_json(previous_export / "qmoe.json") as manifest:
        manifest.update(change)
    with pytest.raises(InputError, match=message):
        read_manifest(previous_export)


def test_reading_a_manifest_imports_neither_torch_nor_transformers():
    code = "import sys, qmoe.export.manifest, qmoe.runtime.cache.memory_budget\n"
    code += "print({'torch', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_dry_run_rejects_what_fails_the_self_check(source, monkeypatch):
    monkeypatch.setattr("qmoe.export.verification.self_check.TOLERANCE", 0)
    with pytest.raises(InputError, match="failed its self-check"):
        estimate_export(source)


def test_a_dry_run_rejects_a_missing_calibration_file(source, tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent\.txt"):
        estimate_export(source, calibration=tmp_path / "absent.txt")


def test_the_users_own_readme_is_preserved(source, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("mine")
    export_model(source, tmp_path / "out", force=True)
    assert (tmp_path / "out/README.md").read_text() == "mine"


def test_onnxruntime_may_be_installed_under_another_name(tiny_checkpoint, tmp_path, monkeypatch):
    """The advice for CUDA puts onnxruntime-gpu in its place."""
    find = importlib.metadata.distribution
    monkeypatch.setattr(
        importlib.metadata, "distribution", lambda name: find("absent" if name == "onnxruntime" else name)
    )
    directory = export_model(tiny_checkpoint(), tmp_path / "export").folder
    assert read_manifest(directory).versions["onnxruntime"] == onnxruntime.__version__
