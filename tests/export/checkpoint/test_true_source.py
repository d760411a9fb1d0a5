"""An export is of one model, the one that transformers would load, or it is refused."""

import os
import shutil

import pytest
import torch
from checkpoint_editing import copy_checkpoint, edit_json, edit_tensors
from qmoe.custom_ops import InputError
from qmoe.export import export_model
from qmoe.export.source_model import SourceModel
from tiny_models import tiny_model

WEIGHTS = "model.safetensors"


def replace_by_rename(source):
    shutil.copy2(source / WEIGHTS, source / "next")
    (source / "next").replace(source / WEIGHTS)


def rewrite_and_reset_mtime(source):
    before = (source / WEIGHTS).stat()
    with (source / WEIGHTS).open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(source / WEIGHTS, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_config(source):
    with edit_json(source / "config.json") as config:
        config["rms_norm_eps"] = 0.1


@pytest.mark.parametrize(
    ("change", "stage"),
    [
        (replace_by_rename, "Quantizing"),
        (replace_by_rename, "Self-check"),
        (rewrite_and_reset_mtime, "Calibrating"),
        (lambda source: os.truncate(source / WEIGHTS, 100), "Quantizing"),
        (edit_config, "Quantizing"),
    ],
)
def test_a_checkpoint_that_is_saved_during_the_export_is_rejected(change, stage, tiny_checkpoint, tmp_path):
    source, changes = copy_checkpoint(tiny_checkpoint("qwen3_moe"), tmp_path), [change]
    (tmp_path / "text.txt").write_text("The quick brown fox. " * 5)

    def save_once(name, done, total):
        if name == stage and changes:
            changes.pop()(source)

    with pytest.raises(InputError, match="changed while it was being read"):
        export_model(source, tmp_path / "out", calibration=tmp_path / "text.txt", progress=save_once)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("table", ["query_decay", "key_decay", "diagonal_decay", "slope_rate"])
def test_decay_tables_that_disagree_are_rejected(table, tiny_checkpoint, tmp_path):
    source = copy_checkpoint(tiny_checkpoint("minimax"), tmp_path)
    with edit_tensors(source) as tensors:
        tensors[next(name for name in tensors if name.endswith(table))] *= 0.9 if "decay" in table else 1000
    with pytest.raises(InputError, match=r"table model\.layers\.\d\.self_attn\.\w+_decay"):
        export_model(source, tmp_path / "out")


def test_decay_tables_may_be_rounded(tmp_path):
    tiny_model("minimax", num_hidden_layers=4, block_size=256).to(torch.bfloat16).save_pretrained(tmp_path)
    source_model = SourceModel.open(tmp_path, trust_remote_code=False)
    assert [check.run() for check in source_model.open_checkpoint().checks] == [None, None]


def test_calibration_text_may_come_through_a_pipe(tiny_checkpoint, tmp_path):
    read, write = os.pipe()
    os.write(write, b"The quick brown fox. " * 5)
    os.close(write)
    result = export_model(tiny_checkpoint("qwen3_moe"), tmp_path / "out", calibration=f"/dev/fd/{read}")
    os.close(read)
    assert any(note.startswith("Calibrated on 10") for note in result.notes)
