"""The files that `load` refuses, in exports with and without checksums."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from checkpoint_editing import copy_checkpoint, edit_json, edit_tensors
from qmoe.custom_ops import InputError
from qmoe.export import export_model
from qmoe.runtime.model_format import checksums
from qmoe.runtime.model_format.checksums import is_weight_file_intact
from qmoe.tools import load
from sources.formats import to_mxfp4

FAMILY = "qwen3_moe"
WEIGHTS = "model.onnx.data"


@pytest.fixture
def format_1_export(tmp_path):
    return shutil.copytree(Path(__file__).parents[2] / "fixtures/format-1", tmp_path / "old")


def make_zeroing(start, stop):
    def damage(path):
        data = np.memmap(path, np.uint8, "r+")
        data[int(start * len(data)) : int(stop * len(data))] = 0
        data.flush()

    return damage


def truncate_file(path):
    os.truncate(path, path.stat().st_size - 1)


@pytest.mark.parametrize("directory", ["copy", "format_1_export"])
@pytest.mark.parametrize(
    "damage", [make_zeroing(0, 1), make_zeroing(0.9, 1), make_zeroing(0.4, 0.45), truncate_file, Path.unlink]
)
def test_a_zeroed_truncated_or_missing_weight_file_is_refused(directory, damage, request):
    directory = request.getfixturevalue(directory)
    damage(directory / WEIGHTS)
    with pytest.raises(InputError, match=r"(?i)export (it|the model) again"):
        load(directory)


@pytest.mark.parametrize("name", [WEIGHTS, "model.onnx"])
def test_a_file_of_a_fine_tune_that_changed_one_norm_is_refused(name, tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "MIN_SAMPLE_COUNT", 2)  # as sparse as in a large file
    source = copy_checkpoint(tiny_checkpoint(FAMILY), tmp_path)
    base = export_model(source, tmp_path / "base").folder
    with edit_tensors(source) as tensors:
        tensors["model.layers.1.input_layernorm.weight"] *= 2
    load(base)
    shutil.copy(export_model(source, tmp_path / "tuned").folder / name, base)
    with pytest.raises(InputError, match=f"{name} .*another export"):
        load(base)
    load(base, check_files=False)


def test_an_edited_graph_still_loads(copy):
    graph = onnx.load(copy / "model.onnx", load_external_data=False)
    graph.doc_string = "mine"
    onnx.save(graph, copy / "model.onnx")
    assert load(copy).runner.spec.vocabulary_size


def test_the_full_hash_detects_one_flipped_bit(copy, format_1_export):
    assert (is_weight_file_intact(copy), is_weight_file_intact(format_1_export)) == (True, None)
    np.memmap(copy / WEIGHTS, np.uint8, "r+")[100_001] ^= 1
    assert is_weight_file_intact(copy) is False


def test_loading_samples_a_large_file_and_detects_any_missing_megabyte(tmp_path):
    path = tmp_path / WEIGHTS
    path.touch()
    os.truncate(path, 3 << 30)
    starts, samples = zip(*checksums._read_samples(path), strict=True)
    assert sum(map(len, samples)) < 4 << 20
    assert np.diff(starts).max() <= 1 << 20 and starts[-1] + len(samples[-1]) == 3 << 30


@pytest.mark.parametrize(
    ("family", "options"), [(FAMILY, {"dense_bits": 32}), ("gpt_oss", {"keep_mxfp4": True})]
)
def test_true_zeros_load_without_checksums(family, options, tiny_checkpoint, tmp_path):
    source = copy_checkpoint(tiny_checkpoint(family), tmp_path)
    with edit_tensors(source) as tensors:
        for name in tensors:
            if "layers.1" in name:
                tensors[name].zero_()
    if options.get("keep_mxfp4"):
        to_mxfp4(source)
    directory = export_model(source, tmp_path / "out", **options).folder
    with edit_json(directory / "qmoe.json") as manifest:
        del manifest["checksums"]
    assert bytes(8192) in (directory / WEIGHTS).read_bytes()
    load(directory)


def test_damaged_checksums_are_reported(copy):
    with edit_json(copy / "qmoe.json") as manifest:
        del manifest["checksums"]["sampled"]
    with pytest.raises(InputError, match=r"qmoe\.json is damaged"):
        load(copy)


def test_an_export_of_a_later_format_is_refused(copy):
    with edit_json(copy / "qmoe.json") as manifest:
        manifest["format_version"] += 1
    with pytest.raises(InputError, match=r"format version \d+, .* Upgrade qmoe"):
        load(copy)
