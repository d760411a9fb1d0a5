"""Writes a checkpoint's tokenizer in one normal form, and checks that qmoe reads it as transformers does.

A checkpoint may spread its tokenizer over many files, and transformers changes it further as it loads. The
normal form holds the result: every token and rule in tokenizer.json, and the template in one place.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import AutoTokenizer

from ...custom_ops.errors import InputError
from ...runtime.model_format.config_files import ModelConfigFiles
from ...runtime.model_format.file_names import TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from ...runtime.tokenization.chat_template import read_template_sources
from ...runtime.tokenization.tokenizer import Tokenizer
from ...runtime.tokenization.vocabulary import read_tokenizer_config
from ..checkpoint.fetching.source import VOCABULARY_FILES
from .vocabularies import convert_vocabulary

_PLAIN_CLASS = "PreTrainedTokenizerFast"
_PROBE_TEXTS = (
    "Hello, world!",
    "  Two spaces,\ta tab\n\nand 1234567.89",
    "Où? 東京 🙂 e\N{COMBINING ACUTE ACCENT}",
)
_SYSTEM, _USER, _ASSISTANT = (
    {"role": role, "content": text}
    for role, text in zip(("system", "user", "assistant"), _PROBE_TEXTS, strict=True)
)
_PROBE_CONVERSATIONS = ([_USER], [_SYSTEM, _USER], [_USER, _ASSISTANT, _USER])


class UnusableTokenizerError(Exception):
    """The export continues without a tokenizer."""


@dataclass(frozen=True)
class ConvertedTokenizer:
    files: dict[str, bytes]
    stop_tokens: frozenset[int]


def convert_tokenizer(source: ModelConfigFiles, trust_remote_code: bool) -> ConvertedTokenizer:
    if not any((source.directory / name).exists() for name in (TOKENIZER_FILE, *VOCABULARY_FILES)):
        raise UnusableTokenizerError("The checkpoint has no tokenizer")
    try:
        converted = convert_vocabulary(source)
        reference = converted or AutoTokenizer.from_pretrained(
            source.directory, trust_remote_code=trust_remote_code
        )
        codec = reference.backend_tokenizer.to_str()
    except Exception as error:  # each tokenizer class raises its own exception types
        if TOKENIZER_FILE in source.files:  # the class needs remote code, but tokenizer.json suffices
            return _use_tokenizer_file(source)
        reason = " ".join(str(error).split())
        raise UnusableTokenizerError(f"The checkpoint's tokenizer cannot be converted ({reason})") from error
    settings = read_tokenizer_config(source)
    if converted:  # the converted tokenizer needs no remote code
        settings = {k: v for k, v in settings.items() if k != "auto_map"} | {"tokenizer_class": _PLAIN_CLASS}
    # transformers' tokenizers ignore chat_template.json, which its processors read.
    reference.chat_template = reference.chat_template or read_template_sources(source, settings) or None
    templates = read_template_sources(
        ModelConfigFiles(source.directory, {}), {"chat_template": reference.chat_template}
    )
    files = _build_normalized_files(codec, settings | reference.special_tokens_map, templates)
    tokenizer = Tokenizer(ModelConfigFiles(source.directory, files))
    _compare_tokenizers(tokenizer, reference)
    return ConvertedTokenizer(files, tokenizer.stop_tokens)


def _use_tokenizer_file(source: ModelConfigFiles) -> ConvertedTokenizer:
    tokenizer = Tokenizer(source)
    files = _build_normalized_files(tokenizer.codec.to_str(), tokenizer.config, tokenizer.templates)
    return ConvertedTokenizer(files, tokenizer.stop_tokens)


def _build_normalized_files(
    codec: str, settings: dict[str, Any], templates: dict[str, str]
) -> dict[str, bytes]:
    files = {TOKENIZER_FILE: codec.encode()}
    settings = {k: v for k, v in settings.items() if k not in ("chat_template", "added_tokens_decoder")}
    if settings.get("tokenizer_class") == "TokenizersBackend":  # optimum's transformers 4 lacks this name
        settings["tokenizer_class"] = _PLAIN_CLASS
    if templates.keys() == {"default"}:
        files[TEMPLATE_FILE] = templates["default"].encode()
    elif templates:  # an export has no template subdirectory
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return files | {TOKENIZER_CONFIG_FILE: json.dumps(settings, indent=2).encode()}


def _compare_tokenizers(tokenizer: Tokenizer, reference: Any) -> None:
    for text in (*_PROBE_TEXTS, " a ".join(list(tokenizer.special_tokens)[:20])):
        _check_same_tokens(partial(tokenizer.encode, text), partial(reference.encode, text), repr(text[:40]))
    for messages in _PROBE_CONVERSATIONS if tokenizer.templates else ():
        expected = partial(_encode_complete_conversation, reference, messages)
        _check_same_tokens(partial(tokenizer.encode_chat, messages), expected, "a conversation")


def _encode_complete_conversation(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    """Raises ValueError if the template omits a message, since qmoe then adapts the conversation."""
    probe = [message | {"content": f"probe{index}"} for index, message in enumerate(messages)]
    text = tokenizer.apply_chat_template(probe, add_generation_prompt=True, tokenize=False)
    if not all(message["content"] in text for message in probe):
        raise ValueError("the template omits a message")
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def _check_same_tokens(
    actual: Callable[[], list[int]], expected: Callable[[], list[int]], description: str
) -> None:
    try:
        expected_tokens = expected()
    except Exception:  # for example, the template rejects a system message
        return
    try:
        tokens = actual()
    except InputError:  # an explicit error, not a wrong result
        return
    if tokens != expected_tokens and tokens != expected():  # a template may render the current time
        raise UnusableTokenizerError(
            f"qmoe would not encode {description} as the checkpoint's tokenizer does"
        )
