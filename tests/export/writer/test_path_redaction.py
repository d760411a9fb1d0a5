"""An export can be handed on: it tells nothing of the machine or the source code that made it."""

import json
import os
import shutil

import pytest
import torch
from checkpoint_editing import edit_json
from qmoe.custom_ops import InputError
from qmoe.export import Experts, export_model, export_module
from qmoe.export.manifest import read_manifest
from qmoe.export.writer.path_redaction import redact_file_paths, redact_text_paths
from qmoe.export.writer.source_paths import find_source_location
from qmoe.tools import load

SECRET = "private account"


@pytest.fixture
def source(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint("qwen3_moe"), tmp_path / SECRET / "tuned")


def find_files_containing(text, directory):
    return [path.name for path in directory.iterdir() if text.encode() in path.read_bytes()]


def test_no_file_holds_a_path(source, tmp_path):
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        with edit_json(source / name) as fields:
            fields |= {"_name_or_path": f"{SECRET}/base", "trainer": {"data": [str(source), f"C:\\{SECRET}"]}}
    (text := tmp_path / f"{SECRET}.txt").write_text("The quick brown fox. " * 20)
    directory = export_model(source, tmp_path / "out", calibration=text).folder
    assert find_files_containing(SECRET, directory) == find_files_containing(str(tmp_path), directory) == []
    assert load(directory).generate("Hello", 2) is not None


def test_tokens_and_templates_that_look_like_paths_are_preserved():
    fields = {"eos_token": "/end", "extra_special_tokens": ["/think"], "chat_template": "/user {{ x }}"}
    contents = json.dumps(fields | {"tokenizer_file": "a/tokenizer.json"}).encode()
    assert json.loads(redact_file_paths("tokenizer_config.json", contents)) == fields


def test_paths_are_redacted_from_a_library_message():
    message = "Cannot parse /a/b/tokenizer.model (see '/home/me/lib/x.py', https://a.org/b/c or and/or)."
    expected = "Cannot parse tokenizer.model (see 'x.py', https://a.org/b/c or and/or)."
    assert redact_text_paths(message) == expected


def test_a_local_source_is_found_on_this_machine_only(source, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    moved = export_model(source, tmp_path / "out").folder.rename(tmp_path / "moved")
    for copy_name in ("twin", "tuned"):
        export_model(shutil.copytree(source, tmp_path / copy_name), tmp_path / f"{copy_name}-out")
    shutil.rmtree(tmp_path / "tuned")
    assert find_source_location(read_manifest(moved)).model == str(source)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.chdir(source.parent)  # a directory that merely has the same name is not the original
    with pytest.raises(InputError, match="another machine"):
        find_source_location(read_manifest(moved))


def test_a_cache_that_cannot_be_written_does_not_stop_an_export(source, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert "--reference" in export_model(source, tmp_path / "out").notes[-1]


class Mixture(torch.nn.Module):
    """A confidential description."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = torch.nn.Linear(64, 4), Experts(4, 64, 64)

    def forward(self, x):
        weights, indices = self.router(x).softmax(-1).topk(2)  # a confidential remark
        x = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))  # confidential too
        return self.experts(x, indices, weights)


def test_a_module_export_contains_no_source_code(tmp_path):
    directory = export_module(Mixture(), (torch.randn(2, 64),), tmp_path / "out").parent
    for text in ("confidential", "self.router(x)", __file__, os.path.dirname(torch.__file__)):  # noqa: PTH120
        assert find_files_containing(text, directory) == []
