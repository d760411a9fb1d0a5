"""Decides how many draft tokens are worth verifying. Costs are in units of a pass over one token."""

import bisect
import statistics
import sys
from collections import deque
from collections.abc import Iterable

from .ngram import DraftToken

# The prior cost of each further token, in passes of up to each size.
_PASS_SIZES = (2, 4, 8, 16, sys.maxsize)
_PRIOR_TOKEN_COSTS = (0.45, 0.35, 0.28, 0.24, 0.22)
_SAMPLE_COUNT = 9
# The expected speedup that a draft needs, since probabilities and costs are estimates.
_MIN_SPEEDUP = 1.08
# On a GPU a short pass is padded to 16 tokens and is not replayed as a graph, so its cost is flat.
_GPU_PASS_COST = 2.5


class CostModel:
    """Learns the cost of short passes on this machine, as the median of the latest few."""

    max_draft_length = 23

    def __init__(self) -> None:
        self._step_seconds: deque[float] = deque(maxlen=_SAMPLE_COUNT)
        self._samples = [deque([cost] * (_SAMPLE_COUNT // 2), _SAMPLE_COUNT) for cost in _PRIOR_TOKEN_COSTS]
        self._token_costs = list(_PRIOR_TOKEN_COSTS)

    def record_pass(self, token_count: int, seconds: float) -> None:
        if token_count == 1:
            self._step_seconds.append(seconds)
        elif self._step_seconds:
            bucket = bisect.bisect_left(_PASS_SIZES, token_count)
            extra_cost = max(0, seconds / statistics.median(self._step_seconds) - 1)
            self._samples[bucket].append(extra_cost / (token_count - 1))
            self._token_costs[bucket] = statistics.median(self._samples[bucket])

    def select_draft(self, proposal: Iterable[DraftToken], known_count: int, recomputes: bool) -> list[int]:
        """The draft that maximizes tokens per second for one sequence with `known_count` uncached tokens.

        With `recomputes`, as in recurrent models, a rejection makes the next pass repeat the accepted tokens.
        """
        best_rate, best_length = _MIN_SPEEDUP / self._get_cost(known_count), 0
        probability = expected_count = 1.0
        tokens = []
        for token, acceptance_probability in proposal:
            tokens.append(token)
            probability *= acceptance_probability
            expected_count += probability
            cost = self._get_cost(known_count + len(tokens))
            cost += recomputes * (1 - probability) * (self._get_cost(known_count + round(expected_count)) - 1)
            if (rate := expected_count / cost) > best_rate:
                best_rate, best_length = rate, len(tokens)
            if probability < 0.1:
                break
        return tokens[:best_length]

    def select_batch_draft(
        self, proposal: Iterable[DraftToken], row_count: int, recomputes: bool
    ) -> list[int]:
        """The tokens whose expected yield per cost exceeds that of a pass over `row_count` sequences."""
        token_cost = self._token_costs[bisect.bisect_left(_PASS_SIZES, row_count + 1)]
        min_probability = _MIN_SPEEDUP * token_cost * row_count / self._get_cost(row_count)
        probability, tokens = 1.0, []
        for token, acceptance_probability in proposal:
            probability *= acceptance_probability
            if probability ** (1 + recomputes) < min_probability:
                break
            tokens.append(token)
        return tokens

    def _get_cost(self, token_count: int) -> float:
        return 1 + (token_count - 1) * self._token_costs[bisect.bisect_left(_PASS_SIZES, token_count)]


class GpuCostModel(CostModel):
    """Ignores timings: a GPU's rounding depends on the draft's length, and equal requests must agree."""

    max_draft_length = 15

    def _get_cost(self, token_count: int) -> float:
        return 1 if token_count == 1 else _GPU_PASS_COST
