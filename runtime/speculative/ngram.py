"""Proposes draft tokens from earlier text of the same sequence. A wrong draft costs only time."""

import bisect
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# The prior probability that the token after an earlier match comes next, by the length of the match.
_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
_PRIOR_PROBABILITIES = (0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.85, 0.9, 0.95)
_PRIOR_WEIGHT = 6  # in observations


class DraftToken(NamedTuple):
    token: int
    acceptance_probability: float  # given that the earlier draft tokens are accepted


class NgramProposer:
    """Finds the latest earlier occurrence of the sequence's suffix, and proposes what followed it."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        self._token_ids = list(token_ids)
        self._text = "".join(map(_to_character, token_ids))  # a string, for its fast substring search
        self._hit_counts = [probability * _PRIOR_WEIGHT for probability in _PRIOR_PROBABILITIES]
        self._trial_counts = [_PRIOR_WEIGHT] * len(_MATCH_LENGTHS)
        self._match_length = self._match_end = 0

    def append_token(self, token: int) -> None:
        if self._match_length:
            is_hit, bucket = self._token_ids[self._match_end] == token, _get_bucket(self._match_length)
            self._hit_counts[bucket] += is_hit
            self._trial_counts[bucket] += 1
            self._match_length, self._match_end = (self._match_length + 1) * is_hit, self._match_end + 1
        self._token_ids.append(token)
        self._text += _to_character(token)
        for length in _MATCH_LENGTHS[bisect.bisect(_MATCH_LENGTHS, self._match_length) :]:
            start = self._text.rfind(self._text[-length:], 0, -1)
            if start < 0:
                break
            self._match_length, self._match_end = length, start + length

    def propose_tokens(self, max_count: int) -> Iterator[DraftToken]:
        period = len(self._token_ids) - self._match_end  # a match that reaches the end repeats
        for offset in range(max_count if self._match_length else 0):
            bucket = _get_bucket(self._match_length + offset)
            token = self._token_ids[self._match_end + offset % period]
            yield DraftToken(token, self._hit_counts[bucket] / self._trial_counts[bucket])


def _get_bucket(match_length: int) -> int:
    return bisect.bisect(_MATCH_LENGTHS, match_length) - 1


def _to_character(token: int) -> str:
    return chr(token % (sys.maxunicode + 1))
