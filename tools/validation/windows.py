"""The token sequences that are scored: windows of the text, and one long run."""

import hashlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...custom_ops.errors import InputError
from ...export.corpus import Document, split_into_windows
from ...runtime.memory_sizes import get_available_memory
from ...runtime.model import Model
from ...runtime.runners import model_runner
from ..sample_text import SAMPLE_TEXT

NamedText = tuple[str, list[Document]]
MIN_TOKENS = 8
LONG_RUN_SCORED_TOKENS = 64  # tokens, which all lie past the lengths that the run crosses
# The config's fields for lengths past which a model computes in another way.
_LENGTH_FIELDS = (
    "sliding_window",
    "sliding_window_size",
    "attention_chunk_size",
    "index_topk",
    "indexer_budget",
    "original_max_position_embeddings",
)
_BYTES_PER_SCORE = 16  # eager attention holds about four float32 copies of its scores


@dataclass(frozen=True, eq=False)
class Window:
    tokens: list[int]  # the model's input
    positions: np.ndarray  # whose logits are scored; for a causal model, the last ones
    targets: np.ndarray  # the right token for each of them

    @classmethod
    def causal(cls, tokens: list[int], scored: int) -> Self:
        """The last `scored` tokens are predicted."""
        positions = np.arange(len(tokens) - 1)[-scored:]
        return cls(tokens[:-1], positions, np.array(tokens[-scored:]))

    @classmethod
    def masked(cls, tokens: list[int], mask_token: int) -> Self:
        """Every other token of the second half is hidden, as in the middle of a diffusion."""
        positions, masked_tokens = np.arange(len(tokens) // 2, len(tokens), 2), np.array(tokens)
        targets = masked_tokens[positions]
        masked_tokens[positions] = mask_token
        return cls(masked_tokens.tolist(), positions, targets)


@dataclass(frozen=True)
class EvaluationText:
    name: str
    rows: list[list[int]]  # the tokens of each short window
    short: list[Window]
    long: Window | None = None  # longer than a prefill chunk
    unreached_lengths: tuple[int, ...] = ()  # the model's own lengths that exceed the long run

    @classmethod
    def prepare(cls, model: Model, user_text: NamedText | None, count: int, length: int) -> Self:
        """At most `count` windows of `length` tokens, from a file or else from the built-in sample."""
        name, rows = _read_token_rows(model, user_text, count, min(length, model.directory.context_length))
        if model.is_diffusion:
            return cls(name, rows, [Window.masked(row, model.mask_token) for row in rows])
        # The second half, where every token has context, as `llama-perplexity` scores it.
        short = [Window.causal(row, len(row) - len(row) // 2 - 1) for row in rows]
        total, unreached_lengths = _plan_long_run(
            model, max(count, 2) * max(length, model_runner.PREFILL_CHUNK)
        )
        if total <= len(rows[0]):
            return cls(name, rows, short, None, unreached_lengths)
        tokens = list(itertools.islice(itertools.cycle(itertools.chain(*rows)), total))
        return cls(
            name,
            rows,
            short,
            Window.causal(tokens, min(LONG_RUN_SCORED_TOKENS, total // 2)),
            unreached_lengths,
        )

    @property
    def windows(self) -> list[Window]:
        return [*self.short, *filter(None, [self.long])]

    @property
    def dequantized_windows(self) -> list[Window]:
        """Windows that also run with the dequantized weights. One short window detects a wrong kernel."""
        return [self.short[0], *filter(None, [self.long])]

    @property
    def digest(self) -> str:
        """A hash of the scored tokens."""
        return hashlib.sha256(np.array(self.rows, "<i8").tobytes()).hexdigest()[:16]


def _read_token_rows(
    model: Model, user_text: NamedText | None, count: int, length: int
) -> tuple[str, list[list[int]]]:
    if user_text is None and not model.directory.has_tokenizer:
        shape = (min(count, 2), length)
        return "random tokens", np.random.default_rng(0).integers(
            model.runner.spec.vocabulary_size, size=shape
        ).tolist()
    name, documents = user_text or ("the built-in sample", [SAMPLE_TEXT])
    rows = split_into_windows(list(documents), model.tokenizer, count, length)
    if len(rows[0]) < MIN_TOKENS:
        raise InputError(f"{name} holds only {len(rows[0])} tokens. Use a text of {MIN_TOKENS} or more.")
    for row in rows:
        model.runner.check_tokens(row)
    return name, rows


def _plan_long_run(model: Model, token_budget: int) -> tuple[int, tuple[int, ...]]:
    """The long run's token count, and the config's lengths within the context that it does not reach.

    It crosses none above `token_budget`, so that it costs about as much as the windows that were asked for.
    """
    config = model.directory.config_files.text_config
    context, heads = model.directory.context_length, config.get("num_attention_heads") or 1
    memory = model.runner.budget.limit_bytes if model.runner.budget else get_available_memory()
    max_length = min(token_budget, (memory / 2 / _BYTES_PER_SCORE / heads) ** 0.5)
    lengths = {
        length
        for length in {*_get_config_lengths(config), model.runner.traits.rope.switch_length}
        if length < context
    }
    crossed = max([model_runner.PREFILL_CHUNK, *(length for length in lengths if length <= max_length)])
    return min(crossed + 1 + LONG_RUN_SCORED_TOKENS, context), tuple(
        sorted(n for n in lengths if n > crossed)
    )


def _get_config_lengths(config: Mapping[str, Any]) -> list[int]:
    unused = ["sliding_window"] if config.get("use_sliding_window") is False else []
    lengths = [
        config[name] for name in _LENGTH_FIELDS if name not in unused and type(config.get(name)) is int
    ]
    return lengths + [
        n for value in config.values() if isinstance(value, dict) for n in _get_config_lengths(value)
    ]
