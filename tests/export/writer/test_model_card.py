"""`force=True` replaces the documents that qmoe wrote, and keeps those that the user edited."""

import shutil

import pytest
from checkpoint_editing import copy_checkpoint, edit_json
from qmoe.export import export_model


@pytest.fixture(autouse=True)
def skip_self_check(monkeypatch):
    monkeypatch.setattr("qmoe.export.pipeline.self_check", lambda *_: None)


def test_force_keeps_edited_documents_and_replaces_unedited_ones(tiny_checkpoint, tmp_path):
    source, output = copy_checkpoint(tiny_checkpoint("qwen3_moe"), tmp_path), tmp_path / "out"
    (source / "LICENSE").write_text("Terms")
    export_model(source, output)
    export_model(source, output, bits=8, force=True)
    assert "8-bit weights" in (output / "README.md").read_text()

    edited = {name: (output / name).read_text() + "Added by the user." for name in ("README.md", "LICENSE")}
    for name, text in edited.items():
        (output / name).write_text(text)
    for _ in range(2):
        notes = export_model(source, output, force=True).notes
        assert {name: (output / name).read_text() for name in edited} == edited
        assert any("README.md has been kept" in note for note in notes)


def test_force_keeps_a_card_whose_manifest_has_no_hash(tiny_checkpoint, tiny_export, tmp_path):
    output = shutil.copytree(tiny_export("qwen3_moe"), tmp_path / "out")
    with edit_json(output / "qmoe.json") as manifest:
        del manifest["document_hashes"]
    (output / "README.md").write_text("Edited")
    export_model(tiny_checkpoint("qwen3_moe"), output, force=True)
    assert (output / "README.md").read_text() == "Edited"
