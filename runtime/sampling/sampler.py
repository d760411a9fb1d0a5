"""Samples each output token from a row of logits."""

import math
from bisect import bisect, bisect_left
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Protocol

import numpy as np

from ...custom_ops.errors import InputError
from .logprobs import TokenLogprob, compute_logprob
from .params import SamplingParams
from .penalties import Penalties
from .top_k import find_top_k

# A running sum over the whole vocabulary is slow, so a block of this many tokens is drawn first.
BLOCK_SIZE = 256
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-20, 1e37  # temperatures by which float32 can divide logits


class Constraint(Protocol):
    def mask(self, logits: np.ndarray) -> np.ndarray:
        """The logits, with minus infinity for each token that may not come next."""
        ...

    def accept(self, token: int) -> None: ...


class Sampler:
    """Samples the tokens of one sequence, in order. The steps and their order are those of transformers."""

    def __init__(
        self,
        sampling: SamplingParams,
        prompt: Sequence[int] = (),
        constraint: Constraint | None = None,
        top_logprobs: int | None = None,
        top_prompt_logprobs: int | None = None,
    ) -> None:
        """Unless `top_logprobs` is None, it records each token's log-probability and that many others."""
        self._sampling = sampling
        self._random = np.random.default_rng(sampling.seed) if sampling.temperature else None
        self._penalties = Penalties(sampling, prompt) if sampling.has_penalties else None
        self._constraint = constraint
        self._top_logprobs, self._top_prompt_logprobs = top_logprobs, top_prompt_logprobs
        self.prompt_logprobs: list[TokenLogprob] = []
        self.logprobs: list[TokenLogprob] = []
        self.last_token: int | None = None

    @property
    def top_logits(self) -> int | None:
        """How many of the largest logits must be exact. None is all of them."""
        if self._penalties or self._constraint or self._top_logprobs is not None:
            return None
        return (self._sampling.top_k or None) if self._random else 1

    def __call__(self, logits: np.ndarray) -> int:
        """The model has just evicted the CPU's caches, so every scan of the logits and every call counts."""
        logits = logits.astype(np.float32, copy=False)
        with self._penalties.apply_temporarily(logits) if self._penalties else nullcontext():
            scores = self._constraint.mask(logits) if self._constraint else logits
            token = int(scores.argmax()) if self._random is None else self._sample(scores, self._random)
            _check_finite(scores[token])
        if self._penalties:
            self._penalties.record_token(token)
        if self._constraint:
            self._constraint.accept(token)
        if self._top_logprobs is not None:
            self.logprobs.append(compute_logprob(logits, token, self._top_logprobs))
        self.last_token = token
        return token

    def score_prompt_token(self, logits: np.ndarray, token: int) -> None:
        logits = logits.astype(np.float32, copy=False)
        self.prompt_logprobs.append(compute_logprob(logits, token, self._top_prompt_logprobs or 0))

    def _sample(self, scores: np.ndarray, random: "np.random.Generator") -> int:
        sampling, tokens = self._sampling, None
        if 0 < sampling.top_k < len(scores):
            tokens = find_top_k(scores, sampling.top_k)
            scores = scores[tokens]
        largest = np.maximum.reduce(scores, initial=-np.inf)
        _check_finite(largest)
        weights = scores - largest
        weights /= min(max(sampling.temperature, _MIN_TEMPERATURE), _MAX_TEMPERATURE)
        np.exp(weights, out=weights)  # the largest is 1
        if threshold := max(
            sampling.min_p, _get_top_p_threshold(weights, sampling.top_p) if sampling.top_p < 1 else 0
        ):
            weights *= weights >= threshold
        start = (
            _draw_index(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK_SIZE)), random) * BLOCK_SIZE
            if weights.size > BLOCK_SIZE
            else 0
        )
        index = start + _draw_index(weights[start : start + BLOCK_SIZE], random)
        return int(index if tokens is None else tokens[index])


def _check_finite(largest: float) -> None:
    """To numpy, a NaN is the largest of any scores."""
    if not math.isfinite(largest):
        raise InputError("The model's logits are not finite. `qmoe validate` finds the layer at fault.")


def _draw_index(weights: np.ndarray, random: "np.random.Generator") -> int:
    bounds = list(accumulate(weights.tolist()))
    return bisect(bounds, random.random() * bounds[-1])


def _get_top_p_threshold(weights: np.ndarray, top_p: float) -> float:
    """The smallest entry of the minimal set that holds the fraction `top_p` of the total."""
    if weights.size <= BLOCK_SIZE:  # lists are faster for short arrays
        ordered = sorted(weights.tolist(), reverse=True)
        sums = list(accumulate(ordered))
        return ordered[bisect_left(sums, top_p * sums[-1])]
    total = float(weights.sum())
    # All the entries below this bound together hold less than 1 - top_p, so they need no sorting.
    candidates = np.sort(weights[weights >= (1 - top_p) * total / len(weights)])[::-1]
    return float(
        candidates[min(candidates.cumsum(dtype=np.float64).searchsorted(top_p * total), len(candidates) - 1)]
    )
