"""Reject a config with out-of-range sizes before a model is built from it."""

import re
from collections.abc import Mapping
from typing import Any

from ...custom_ops.errors import InputError
from ...runtime.model_format.file_names import CONFIG_FILE

# Each limit is at least eight times the largest published value. Families name these sizes in many ways.
LIMITS = {
    r"(num|n)_\w*layers?": 1024,
    r"\w*(num|n)_\w*experts(_per_tok(en)?)?|\w*top_?k": 1 << 17,
    r"(num|n)_\w*heads|\w*head_dim": 1 << 16,
    r"\w*hidden_size|d_model|\w*intermediate_size\w*": 1 << 20,
    r"vocab_size": 1 << 22,
    r"max_position_embeddings|max_seq_len": 1 << 30,
}
_MUST_BE_POSITIVE = ("num_hidden_layers", "hidden_size", "vocab_size", "num_attention_heads")


def check_limits(config: Mapping[str, Any]) -> None:
    for key, value in config.items():
        if isinstance(value, dict):
            check_limits(value)
        limit = next((limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, key)), None)
        for size in value if isinstance(value, list) else [value]:
            if not limit or not isinstance(size, int | float):
                continue
            if size > limit or (size < 1 and key in _MUST_BE_POSITIVE):
                raise InputError(
                    f"{CONFIG_FILE} has {key} = {size}, outside the range 1 to {limit:,}. Correct the config."
                )
