"""However a checkpoint stores its tokenizer, we encode as transformers does: in new exports, and in old ones,
which hold copies of the checkpoint's files."""

import json

import pytest
from qmoe.export.writer.auxiliary_files import collect_auxiliary_files
from qmoe.runtime.model_format.config_files import ModelConfigFiles
from qmoe.runtime.tokenization.tokenizer import Tokenizer
from tiny_models import VOCAB_SIZE, tiny_tokenizer
from transformers import AutoTokenizer

TEMPLATE = "{% for m in messages %}<|turn|>{{ m.content }}<|done|>{% endfor %}{{ eos_token }}"
MESSAGES = [{"role": "user", "content": "b c"}]
ADDED = {"<|turn|>": VOCAB_SIZE, "<|done|>": VOCAB_SIZE + 1}
LISTED = {index: {"content": text, "special": True, "normalized": False} for text, index in ADDED.items()}
NAMED = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": TEMPLATE}]

LAYOUTS = {
    "added tokens in the config": {
        "tokenizer_config.json": {"added_tokens_decoder": LISTED, "eos_token": "<|done|>"}
    },
    "added_tokens.json": {"added_tokens.json": ADDED},
    "special tokens in the config": {"tokenizer_config.json": {"additional_special_tokens": list(ADDED)}},
    "special_tokens_map.json": {"special_tokens_map.json": {"eos_token": {"content": "<|done|>"}}},
    "a token that is only named": {"tokenizer_config.json": {"eos_token": "<|done|>"}},
    "the template in the config": {"tokenizer_config.json": {"chat_template": TEMPLATE}},
    "named templates": {"tokenizer_config.json": {"chat_template": NAMED}},
    "chat_template.json": {"chat_template.json": {"chat_template": TEMPLATE}},
}


def save_tokenizer(directory, changes):
    tiny_tokenizer().save_pretrained(directory)
    (directory / "chat_template.jinja").unlink()
    if not any("chat_template" in fields for fields in changes.values()):
        (directory / "chat_template.jinja").write_text(TEMPLATE)
    for name, fields in changes.items():
        old = json.loads((directory / name).read_text()) if (directory / name).exists() else {}
        (directory / name).write_text(json.dumps(old | fields))


def load_exported_tokenizer(directory):
    return Tokenizer(ModelConfigFiles(directory, collect_auxiliary_files(directory, None, False).files))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_tokens_of_transformers(tmp_path, layout):
    save_tokenizer(tmp_path, LAYOUTS[layout])
    reference = AutoTokenizer.from_pretrained(tmp_path)
    expected = reference.apply_chat_template(MESSAGES, chat_template=TEMPLATE, return_dict=False)
    for tokenizer in (load_exported_tokenizer(tmp_path), Tokenizer(tmp_path)):
        assert tokenizer.encode_chat(MESSAGES) == expected
        assert tokenizer.stop_tokens == {reference.eos_token_id}
        assert tokenizer.decode(expected) == reference.decode(expected, skip_special_tokens=True)


def test_the_export_holds_the_rules_that_a_tokenizer_class_adds(tmp_path):
    save_tokenizer(tmp_path, {"tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer"}})
    text = "e\N{COMBINING ACUTE ACCENT}"  # which that class composes
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert load_exported_tokenizer(tmp_path).encode(text) == expected != Tokenizer(tmp_path).encode(text)


def test_a_directory_of_named_templates_is_kept(tmp_path):
    save_tokenizer(tmp_path, {})
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(
        "{{ tools[0].name }} {{ messages[0].content }}"
    )
    tokenizer = load_exported_tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.encode_chat(MESSAGES, tools=[{"name": "add"}])) == tokenizer.decode(
        tokenizer.encode("add b c")
    )


def test_a_tokenizer_that_we_would_read_differently_is_omitted_with_a_note(tmp_path):
    save_tokenizer(tmp_path, {"tokenizer_config.json": {"split_special_tokens": True}})
    auxiliary_files = collect_auxiliary_files(tmp_path, None, False)
    assert "tokenizer.json" not in auxiliary_files.files
    assert "would not encode" in auxiliary_files.notes[0]
