"""A token's log-probability, before any temperature, penalty or constraint."""

from dataclasses import dataclass

import numpy as np

from .top_k import find_top_k


@dataclass(frozen=True)
class TokenLogprob:
    token: int
    logprob: float
    top: dict[int, float]  # the most probable tokens at this position, in descending order


def compute_logprob(logits: np.ndarray, token: int, top_count: int) -> TokenLogprob:
    largest = logits.max()
    log_sum = float(largest) + float(np.log(np.exp(logits - largest).sum()))
    top_tokens = find_top_k(logits, top_count) if top_count else np.zeros(0, np.int64)
    top_tokens = top_tokens[np.argsort(-logits[top_tokens], kind="stable")[:top_count]].tolist()
    return TokenLogprob(
        token, float(logits[token]) - log_sum, {index: float(logits[index]) - log_sum for index in top_tokens}
    )
