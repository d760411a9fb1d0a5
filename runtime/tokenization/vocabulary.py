"""Builds the tokenizer that a model's files describe. Importing transformers for this would take seconds."""

from typing import Any

import tokenizers
from tokenizers import AddedToken

from ...custom_ops.errors import InputError
from ..model_format.config_files import ModelConfigFiles
from ..model_format.file_names import (
    OLD_ADDED_TOKENS_FILE,
    OLD_SPECIAL_TOKENS_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
)

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer_config(config_files: ModelConfigFiles) -> dict[str, Any]:
    """tokenizer_config.json. As in transformers, the legacy files apply unless it lists the added tokens."""
    config = config_files.json(TOKENIZER_CONFIG_FILE)
    if "added_tokens_decoder" in config:
        return config
    return config | config_files.json(OLD_SPECIAL_TOKENS_FILE)


def get_named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """The text of `eos_token`, `bos_token` and so on."""
    extra = config.get("extra_special_tokens")
    return {
        name: _get_token_text(token)
        for name, token in (config | (extra if isinstance(extra, dict) else {})).items()
        if name.endswith("_token") and token and isinstance(token, str | dict)
    }


def build_codec(config_files: ModelConfigFiles, config: dict[str, Any]) -> tokenizers.Tokenizer:
    """tokenizer.json, with the tokens that only the other files list."""
    directory = config_files.directory
    if TOKENIZER_FILE not in config_files.files:
        raise InputError(
            f"{directory} has no {TOKENIZER_FILE}, so it cannot read text. Copy the model's tokenizer files "
            "into it."
        )
    try:
        codec = tokenizers.Tokenizer.from_buffer(config_files.files[TOKENIZER_FILE])
        present = {token.content: token for token in codec.get_added_tokens_decoder().values()}
        listed = _get_listed_tokens(config_files, config, set(present))
        codec.add_tokens([token for token in listed if repr(present.get(token.content)) != repr(token)])
    except InputError:
        raise
    except Exception as error:  # the library raises no narrower type
        raise InputError(
            f"Cannot read {directory / TOKENIZER_FILE} ({error}). Copy it from the model again."
        ) from error
    codec.no_truncation()
    codec.no_padding()
    return codec


def _get_listed_tokens(
    config_files: ModelConfigFiles, config: dict[str, Any], present: set[str]
) -> list[AddedToken]:
    """The tokens that the config files list, in id order."""
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    special = [
        *get_named_tokens(config).values(),
        *map(_get_token_text, extra if isinstance(extra, list) else []),
    ]
    if "added_tokens_decoder" in config:
        by_id = {int(token_id): token for token_id, token in config["added_tokens_decoder"].items()}
    else:
        legacy_tokens = config_files.json(OLD_ADDED_TOKENS_FILE)
        by_id = {
            token_id: {"content": text} for text, token_id in legacy_tokens.items() if text not in present
        }
    tokens = [by_id[token_id] for token_id in sorted(by_id)]
    known = present | {token["content"] for token in tokens}
    tokens += [{"content": text} for text in dict.fromkeys(special) if text not in known]
    return [_create_added_token(token, token["content"] in special) for token in tokens]


def _create_added_token(fields: dict[str, Any], is_special: bool) -> AddedToken:
    flags = {flag: fields[flag] for flag in _TOKEN_FLAGS if flag in fields}
    return AddedToken(fields["content"], **{"special": is_special} | flags)


def _get_token_text(token: str | dict[str, Any]) -> str:
    return token["content"] if isinstance(token, dict) else token
