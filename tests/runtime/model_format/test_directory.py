"""ModelDirectory: stop tokens, context length, and the snapshot of the config files."""

import json
import shutil

import pytest
from qmoe.custom_ops import InputError
from qmoe.export import export_model
from qmoe.runtime import loading
from qmoe.runtime.model_format.config_files import get_context_length
from qmoe.runtime.model_format.directory import ModelDirectory
from qmoe.tools import load


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def read_genai_model(directory):
    return json.loads((directory / "genai_config.json").read_text())["model"]


YARN = {"rope_type": "yarn", "factor": 4.0}
ORIGINAL = "original_max_position_embeddings"


@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        (None, 256),
        ({"rope_type": "default"}, 256),
        (YARN | {ORIGINAL: 256}, 1024),
        (YARN | {ORIGINAL: 64}, 256),  # the factor is included already
        (YARN | {ORIGINAL: 32}, 256),
        (YARN, 1024),
        ({"type": "linear", "factor": 2}, 512),
        ({"type": "dynamic", "factor": 2.5}, 640),
        ({"type": "longrope", ORIGINAL: 64}, 256),
        ({"type": "longrope", "factor": 8, ORIGINAL: 64}, 512),
        ({"rope_type": "llama3", "factor": 8, ORIGINAL: 16}, 256),
        ({"full_attention": YARN | {ORIGINAL: 128}, "sliding_attention": {"rope_type": "default"}}, 512),
    ],
)
@pytest.mark.parametrize("field", ["rope_scaling", "rope_parameters"])
def test_scaled_rope_lengthens_the_context(field, rope, expected):
    assert get_context_length({"max_position_embeddings": 256, field: rope}) == expected


def test_an_export_takes_yarns_context_and_has_one_set_of_stop_tokens(tiny_checkpoint, tmp_path):
    source, directory = shutil.copytree(tiny_checkpoint("qwen3_moe"), tmp_path / "source"), tmp_path / "out"
    rope = YARN | {ORIGINAL: 16, "rope_theta": 1e4}
    update_json(source / "config.json", max_position_embeddings=16, rope_parameters=rope, eos_token_id=7)
    update_json(
        source / "generation_config.json", eos_token_id=None, do_sample=True, top_p=0.5, typical_p=0.2
    )
    notes = export_model(source, directory).notes
    model = load(directory, threads=1)
    assert model.directory.context_length == read_genai_model(directory)["context_length"] == 64
    assert len(model.encode([5] * 63)) == 63
    assert (
        sorted(model.stop_tokens) == read_genai_model(directory)["eos_token_id"] == [2, 7]
    )  # 2 is the tokenizer's
    search = json.loads((directory / "genai_config.json").read_text())["search"]
    assert search.items() >= {"do_sample": True, "temperature": 1, "top_k": 50, "top_p": 0.5}.items()
    assert any("typical_p" in note for note in notes)

    # As version 0.1 wrote it.
    update_json(
        directory / "genai_config.json",
        model=read_genai_model(directory) | {"context_length": 16, "eos_token_id": [0]},
    )
    model = load(directory, threads=1)
    assert (model.directory.context_length, model.stop_tokens) == (64, {2, 7})


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"eos_token_id": [1, 106], "text_config": {"eos_token_id": 1}}, {1, 106}),
        ({"eos_token_id": 5, "text_config": {"eos_token_id": None}}, {5}),
        ({"eos_token_id": 0}, {0}),
        ({}, set()),
    ],
)
def test_stop_tokens_come_from_every_level_of_the_config(copy, config, expected):
    (copy / "generation_config.json").unlink()
    (copy / "config.json").write_text(json.dumps(config))
    update_json(copy / "genai_config.json", model=read_genai_model(copy) | {"eos_token_id": [0]})
    assert ModelDirectory.open(copy).stop_tokens == expected


def test_a_model_keeps_the_files_that_it_was_opened_with(copy, tiny_export, monkeypatch):
    expected = load(tiny_export("qwen3_moe"), threads=1).generate("Hi", 6)
    monkeypatch.chdir(copy.parent)
    model = load(copy.name, threads=1)
    monkeypatch.chdir(copy)
    (copy / "chat_template.jinja").write_text("another {{ messages[0].content }}")
    (copy / "tokenizer.json").unlink()
    assert model.generate("Hi", 6) == expected


def test_a_directory_that_is_replaced_while_it_opens_is_refused(copy, tiny_export, monkeypatch):
    open_runner = loading.open_runner

    def replace_first(*arguments, **options):
        copy.rename(copy.with_name("old"))
        shutil.copytree(tiny_export("qwen3_moe"), copy)
        return open_runner(*arguments, **options)

    monkeypatch.setattr(loading, "open_runner", replace_first)
    with pytest.raises(InputError, match="replaced"):
        load(copy, threads=1)


@pytest.mark.parametrize("prompt", [b"hello", bytearray(b"hello"), memoryview(b"hello")])
def test_bytes_are_not_accepted_as_token_ids(tiny_export, prompt):
    with pytest.raises(InputError, match="bytes"):
        load(tiny_export("qwen3_moe"), threads=1).encode(prompt)
