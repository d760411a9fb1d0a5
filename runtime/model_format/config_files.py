"""An in-memory snapshot of a model's config and tokenizer files, unaffected by later changes on disk."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ...custom_ops.errors import InputError
from .file_names import CONFIG_FILE, CONFIG_FILES, GENERATION_FILE
from .json_file import parse_json, read_file

ORIGINAL_LENGTH = "original_max_position_embeddings"
_NEED_ORIGINAL = ("longrope", "llama3")  # RoPE types whose `factor` applies only to ORIGINAL_LENGTH


@dataclass(frozen=True)
class ModelConfigFiles:
    directory: Path  # for error messages
    files: Mapping[str, bytes] = field(repr=False, hash=False)

    @classmethod
    def read(cls, directory: Path) -> Self:
        present = [name for name in CONFIG_FILES if (directory / name).exists()]
        return cls(
            directory, {name: read_file(directory / name).removeprefix(codecs.BOM_UTF8) for name in present}
        )

    def json(self, name: str) -> dict[str, Any]:
        """The parsed file, or an empty dict if the model lacks it."""
        return parse_json(self.files[name], self.directory / name) if name in self.files else {}

    @property
    def text_config(self) -> dict[str, Any]:
        """The config, in which a multimodal model's `text_config` overrides the top level."""
        config = self.json(CONFIG_FILE)
        return config | (config.get("text_config") or {})

    @property
    def generation_config(self) -> dict[str, Any]:
        """Older checkpoints keep these settings in the config."""
        return self.json(GENERATION_FILE) if GENERATION_FILE in self.files else self.text_config

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The union over all configs. Gemma 4 lists its end-of-turn token at the top level only."""
        configs = (self.json(CONFIG_FILE), self.text_config, self.json(GENERATION_FILE))
        return frozenset().union(*(parse_token_ids(config.get("eos_token_id")) for config in configs))


def parse_token_ids(value: Any) -> frozenset[int]:
    """`eos_token_id` is an id, a list of ids or null."""
    tokens = [token for token in (value if isinstance(value, list) else [value]) if token is not None]
    if not all(isinstance(token, int) for token in tokens):
        raise InputError(
            f"The model's eos_token_id is {value!r}. Correct it to a token id or a list of them."
        )
    return frozenset(tokens)


def get_context_length(config: Mapping[str, Any], trained_length: int | None = None) -> int | None:
    """The model's maximum sequence length, or None if the config does not state one.

    Scaled RoPE multiplies the trained length by its `factor`. Some configs include that factor in
    `max_position_embeddings`, and others do not.
    """
    if not (stated_length := config.get("max_position_embeddings") or trained_length):
        return None
    lengths = [stated_length]
    for rope_type, rope in get_rope_configs(config):
        original_length = rope.get(ORIGINAL_LENGTH) or config.get(ORIGINAL_LENGTH)
        if rope_type in ("yarn", "linear", "dynamic") or (original_length and rope_type in _NEED_ORIGINAL):
            lengths.append(int((original_length or stated_length) * (rope.get("factor") or 1)))
    return max(lengths)


def get_rope_configs(config: Mapping[str, Any]) -> list[tuple[str | None, Mapping[str, Any]]]:
    """Each RoPE config with its type. A model may have one for each layer type."""
    outer = config.get("rope_scaling") or config.get("rope_parameters") or {}
    ropes = [outer, *(value for value in outer.values() if isinstance(value, dict))]
    return [(rope.get("rope_type") or rope.get("type"), rope) for rope in ropes]
