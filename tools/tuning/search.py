"""Finds rows that beat the rule, and bounds each where it stops winning."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from statistics import median

from .table import Row, Tiling

Timer = Callable[[Tiling, int], float]
"""Seconds for one run with that tiling at that M."""

_CANDIDATES = (
    *(Tiling(slices=slices) for slices in (1, 4)),
    *(Tiling(columns=columns) for columns in (64, 128)),
    *(Tiling(rows=rows) for rows in (48, 192)),
    *(Tiling(direct_rows=rows) for rows in (0, 192)),
    *(Tiling(expand_kb=size) for size in (16, 64)),
)
# The best of many noisy timings is biased upwards, so it must reach this speedup in a second measurement.
MIN_SPEEDUP = 1.04
_SCREENING_PAIRS = 2
_CONFIRMING_PAIRS = 9
_RANGE_PAIRS = 5


def get_anchors(max_m: int) -> list[int]:
    """Powers of two: a row serves the M up to its own, back to the row before it at most."""
    return [1 << power for power in range((max_m - 1).bit_length() + 1)]


def find_rows(timer: Timer, max_m: int) -> Iterator[Row | None]:
    """For each anchor, its row, or `None` where the rule is as good."""
    for anchor in get_anchors(max_m):
        candidates = [tiling for tiling in _CANDIDATES if (tiling.rows or 0) < anchor]
        best = max(
            candidates, key=lambda tiling, m=anchor: measure_speedup(timer, tiling, m, _SCREENING_PAIRS)
        )
        if measure_speedup(timer, best, anchor, _CONFIRMING_PAIRS) < MIN_SPEEDUP:
            yield None
            continue
        # Every M that the row would capture is measured: a size can win at 128 rows and lose at 70.
        min_m = anchor
        while min_m - 1 > anchor // 2 and measure_speedup(timer, best, min_m - 1, _RANGE_PAIRS) > 1:
            min_m -= 1
        yield Row(min_m, anchor, best)


def measure_speedup(timer: Timer, tiling: Tiling, m: int, pairs: int) -> float:
    """How many times faster than the rule, from pairs of runs in alternating order."""
    ratios = []
    for pair in range(pairs):
        seconds = {side: timer(side, m) for side in (Tiling(), tiling)[:: -1 if pair % 2 else 1]}
        ratios.append(seconds[Tiling()] / seconds[tiling])
    return median(ratios)
