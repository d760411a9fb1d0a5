"""MiniMax's lightning attention saves tables that follow from its decay rate."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def compute_minimax_decay_tables(module: Any, saved: Callable[[str], Tensor]) -> dict[str, Tensor]:
    """The model reads prompts with these tables, and decodes with the rate, which is all that we use."""
    names = ("query_decay", "key_decay", "diagonal_decay")
    return dict(zip(names, module.decay_factors(saved("slope_rate")), strict=True))
