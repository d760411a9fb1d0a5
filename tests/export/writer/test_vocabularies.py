"""Checkpoints with no tokenizer.json, against the libraries that their tokenizer files are made for."""

import base64
import json

import pytest
import sentencepiece
import tiktoken
from qmoe.export.writer.auxiliary_files import collect_auxiliary_files
from qmoe.runtime.model_format.config_files import ModelConfigFiles
from qmoe.runtime.tokenization.tokenizer import Tokenizer
from tiktoken._educational import bpe_train

TEXT = "HelloWorld, it'S 東京Tokyo東京のabc naïve 1234567 a/b!\n/c  \n\n  🙂 JSONParser's\tend "
# Written out, and not as the source composes it.
KIMI_RULE = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture(scope="module")
def ranks():
    """Merges that cross every boundary, so that a wrong rule for words gives other tokens."""
    return bpe_train(TEXT, 320, r"[\s\S]+", visualise=None)


def load_exported_tokenizer(directory):
    auxiliary_files = collect_auxiliary_files(directory, None, False)
    assert auxiliary_files.notes == ()
    return Tokenizer(ModelConfigFiles(directory, auxiliary_files.files))


def test_kimis_tiktoken_file(ranks, tmp_path):
    first = len(ranks)
    named = {first: "[BOS]", first + 1: "[EOS]", first + 7: "<|im_end|>", first + 9: "<think>"}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            i: {"content": text, "special": text != "<think>"} for i, text in named.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": "{{ messages[0].content }}<|im_end|><think>",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    rows = (f"{base64.b64encode(token).decode()} {rank}\r\n" for token, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_text("".join(rows) + "\n")
    expected = tiktoken.Encoding("kimi", pat_str=KIMI_RULE, mergeable_ranks=ranks, special_tokens={}).encode(
        TEXT
    )

    tokenizer = load_exported_tokenizer(tmp_path)

    assert tokenizer.encode(TEXT) == expected and tokenizer.decode(expected) == TEXT
    assert tokenizer.encode_chat([{"role": "user", "content": TEXT}]) == [*expected, first + 7, first + 9]
    assert first + 1 in tokenizer.stop_tokens


def test_mistrals_tekken_file(ranks, tmp_path):
    rule, special = r" ?\p{L}+|\p{N}|[^\p{L}\p{N}]", ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    config = {"pattern": rule, "default_vocab_size": 310, "default_num_special_tokens": 10, "version": "v13"}
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode()} for token, rank in ranks.items()
    ]
    special_tokens = [
        {"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(special)
    ]
    fields = {"config": config, "vocab": vocabulary, "special_tokens": special_tokens}
    (tmp_path / "tekken.json").write_text(json.dumps(fields))
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}[/INST]")
    used = {token: rank for token, rank in ranks.items() if rank < 300}
    plain = tiktoken.Encoding("tekken", pat_str=rule, mergeable_ranks=used, special_tokens={}).encode(TEXT)
    expected = [token + 10 for token in plain]

    tokenizer = load_exported_tokenizer(tmp_path)

    assert tokenizer.encode(TEXT) == [1, *expected]
    assert tokenizer.encode_chat([{"role": "user", "content": TEXT}]) == [1, 3, *expected, 4]
    assert tokenizer.stop_tokens == {2}


def test_a_sentencepiece_model(tmp_path):
    llama_options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT]), model_writer=file, vocab_size=330, minloglevel=2, **llama_options
        )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    text = "HelloWorld, naïve Tokyo ☂"
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(text)

    assert load_exported_tokenizer(tmp_path).encode(text)[-len(expected) :] == expected
