"""Finds the largest of a vocabulary's scores, in one pass over them."""

import numpy as np

GROUP_COUNT = 4096  # a group holds the token ids that are congruent modulo this
_MIN_SCORE = np.finfo(np.float32).min  # above the tokens that a constraint masks


def find_top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """The tokens of the k largest scores and of any that tie with them, in the order of their ids.

    A NaN counts as large.
    """
    if k > GROUP_COUNT // 8 or len(scores) < GROUP_COUNT:
        return _find_largest(scores, k)
    aligned_length = len(scores) // GROUP_COUNT * GROUP_COUNT
    maxima = np.maximum.reduce(scores[:aligned_length].reshape(-1, GROUP_COUNT))
    tail_maxima = maxima[: len(scores) - aligned_length]
    np.maximum(tail_maxima, scores[aligned_length:], out=tail_maxima)
    # Only the k groups with the largest maxima can hold them.
    tokens = np.add.outer(np.arange(0, len(scores), GROUP_COUNT), _find_largest(maxima, k)).ravel()
    tokens = tokens[: tokens.searchsorted(len(scores))]
    return tokens[_find_largest(scores[tokens], k)]


def _find_largest(scores: np.ndarray, k: int) -> np.ndarray:
    threshold = _MIN_SCORE
    if k < len(scores):
        ordered = scores.copy()
        ordered.partition(-k)
        threshold = max(threshold, ordered[-k])
    return (~(scores < threshold)).nonzero()[0]
