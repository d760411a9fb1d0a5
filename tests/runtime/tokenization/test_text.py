import json
import random

import jinja2
import pytest
from qmoe.custom_ops import InputError
from qmoe.export import corpus
from qmoe.runtime.tokenization.detokenizer import Detokenizer
from qmoe.runtime.tokenization.tokenizer import Tokenizer
from tiny_models import tiny_tokenizer
from tokenizers import processors
from transformers import LlamaTokenizer

MESSAGES = [
    {"role": "system", "content": "Be <brief> & vocabulary_type."},
    {"role": "user", "content": "Où est {{ 7 * 7 }}?"},
    {"role": "assistant", "content": "東京"},
    {"role": "user", "content": "Why?"},
]
TEMPLATE = """{{ bos_token }}{{ strftime_now('%Y') }}
{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
  {% if loop.index > 9 %}{% break %}{% endif %}
  {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is not none %}tools{% endif %}
{% if add_generation_prompt %}go{% endif %}"""


def create_tokenizers(directory, template=TEMPLATE, bos=False):
    reference = tiny_tokenizer()
    reference.chat_template = template
    if bos:
        reference.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )
    reference.save_pretrained(directory)
    return Tokenizer(directory), reference


@pytest.mark.parametrize("bos", [False, True])
def test_chat_template_gives_the_tokens_that_transformers_gives(tmp_path, bos):
    tokenizer, reference = create_tokenizers(tmp_path, bos=bos)
    assert (
        tokenizer.encode_chat(MESSAGES)
        == reference.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    )


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ dict.update(messages[0], role='x') }}",
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n._hidden = 1 %}",
        "{{ messages.append(1) }}",
        "{{ messages[0].content + 1 }}",
        "{{ 1 / 0 }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{% for %}",
        "{{ raise_exception('no') }}",
    ],
)
def test_a_template_that_escapes_breaks_or_refuses_is_bad_input(tmp_path, template):
    with pytest.raises(InputError, match="chat template"):
        create_tokenizers(tmp_path, template)[0].encode_chat(MESSAGES[-1:])


def test_a_template_receives_json_data_only(tmp_path):
    tokenizer, _ = create_tokenizers(tmp_path, "{{ file.write_text('x') }}")
    with pytest.raises(InputError, match="PosixPath"):
        tokenizer.encode_chat(MESSAGES[-1:], file=tmp_path / "written")
    assert not (tmp_path / "written").exists()


def test_a_jinja_with_a_weak_sandbox_is_refused(tmp_path, monkeypatch):
    tokenizer, _ = create_tokenizers(tmp_path)
    monkeypatch.setattr(jinja2, "__version__", "3.1.5")
    with pytest.raises(InputError, match="pip install -U jinja2"):
        tokenizer.encode_chat(MESSAGES)


@pytest.mark.parametrize("vocabulary_type", ["byte level", "byte fallback"])
def test_any_tokens_stream_as_the_text_that_they_decode_to(tmp_path, vocabulary_type):
    reference = tiny_tokenizer()
    choices = [1, 999, *reference.encode("a \n東🙂")]
    if vocabulary_type == "byte fallback":
        words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in "\n東🙂".encode()), "▁", "a", "▁a"]
        reference = LlamaTokenizer(
            vocab={word: index for index, word in enumerate(words)}, merges=[("▁", "a")]
        )
        choices = [999, *range(len(words))]
    reference.save_pretrained(tmp_path)
    tokenizer, generator = Tokenizer(tmp_path), random.Random(0)
    for _ in range(2000):
        tokens = generator.choices(choices, k=generator.randrange(9))
        assert "".join(decode_incrementally(tokenizer, tokens)) == reference.decode(
            tokens, skip_special_tokens=True
        ), tokens
    text = " a\n東🙂"
    tokens = tokenizer.encode(
        text.lstrip() if vocabulary_type == "byte fallback" else text, add_special_tokens=False
    )
    assert b"".join(map(tokenizer.get_token_bytes, tokens)) == text.encode()


def decode_incrementally(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer.codec)
    pieces = [detokenizer.add(token) for token in tokens if token not in tokenizer.special_ids]
    return list(filter(None, [*pieces, detokenizer.flush()]))


def test_streamed_pieces_are_complete_characters(tmp_path):
    tokenizer, _ = create_tokenizers(tmp_path)
    assert decode_incrementally(tokenizer, tokenizer.encode("a東🙂")) == ["a", "東", "🙂"]
    assert (
        "".join(decode_incrementally(tokenizer, tokenizer.encode("a東")[:-1])) == "a\N{REPLACEMENT CHARACTER}"
    )


def test_windows_are_whole_and_each_starts_with_the_start_token(tmp_path):
    tokenizer, _ = create_tokenizers(tmp_path, bos=True)
    windows = corpus.split_into_windows(["abcdefghij"], tokenizer, 5, 4)
    assert [(window[0], tokenizer.decode(window)) for window in windows] == [(1, "abc"), (1, "efg")]
    assert len(corpus.split_into_windows(["abcdefghij"], tokenizer, 1, 4)) == 1
    assert [
        tokenizer.decode(window) for window in corpus.split_into_windows(["ab", "c"], tokenizer, 5, 9)
    ] == ["ab\n\nc"]


@pytest.mark.parametrize("name", ["text.txt", "rows.JSONL"])
def test_files_with_a_bom_and_crlf_are_read(tmp_path, name):
    rows = [json.dumps({"text": "un\u2028été"}, ensure_ascii=False), json.dumps({"messages": MESSAGES})]
    is_rows = name.startswith("rows")
    text = ("\r\n \r\n" if is_rows else "\r\n").join(rows)
    (tmp_path / name).write_text(f"\ufeff{text}\r\n\r\n", encoding="utf-8")
    assert corpus.read_documents(tmp_path / name) == (
        ["un\u2028été", MESSAGES] if is_rows else ["\n".join(rows)]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "no text"),
        (b"caf\xe9", "not UTF-8"),
        (b'{"text": "a"}\n\n{"text": ', "Line 3"),
        (b'{"messages": [{"role": "user"}]}', "Line 1"),
        (b"x" * 100, "larger than"),
    ],
)
def test_bad_files_are_named_with_their_error(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(corpus, "MAX_FILE_BYTES", 99)
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        corpus.read_documents(tmp_path / "rows.jsonl")
