"""Makes tokens that have appeared less likely to appear again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from .params import SamplingParams

_GROWTH_COUNT = 256  # entries that the tables grow by


class Penalties:
    """A logit bias, transformers' repetition penalty, and OpenAI's presence and frequency penalties."""

    def __init__(self, sampling: SamplingParams, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        seen = dict.fromkeys(prompt if sampling.repetition_penalty != 1 else ())
        self._indices = {
            token: index for index, token in enumerate([*sampling.logit_bias.keys() - seen, *seen])
        }
        self._tokens: np.ndarray = np.array(list(self._indices), np.int64)
        # A token's logit gets its bias added, is scaled by its factor, and has its offset subtracted.
        self._biases = np.array([sampling.logit_bias.get(token, 0) for token in self._indices], np.float32)
        self._factors = np.ones(len(self._indices), np.float32)
        self._factors[len(self._indices) - len(seen) :] = sampling.repetition_penalty
        self._offsets = np.zeros(len(self._indices), np.float32)
        self._output_tokens: set[int] = set()

    @contextmanager
    def apply_temporarily(self, logits: np.ndarray) -> Iterator[None]:
        """Modify the logits inside the block, which is faster than copying them."""
        count = len(self._indices)
        tokens, factors = self._tokens[:count], self._factors[:count]
        original = logits[tokens]
        scores = original + self._biases[:count]
        logits[tokens] = np.where(scores < 0, scores * factors, scores / factors) - self._offsets[:count]
        try:
            yield
        finally:
            logits[tokens] = original

    def record_token(self, token: int) -> None:
        """Count an output token."""
        index = self._indices.setdefault(token, len(self._indices))
        if index == len(self._tokens):
            self._tokens, self._biases, self._factors, self._offsets = (
                np.pad(table, (0, _GROWTH_COUNT))
                for table in (self._tokens, self._biases, self._factors, self._offsets)
            )
        presence = 0 if token in self._output_tokens else self._sampling.presence_penalty
        self._tokens[index], self._factors[index] = token, self._sampling.repetition_penalty
        self._offsets[index] += presence + self._sampling.frequency_penalty
        self._output_tokens.add(token)
