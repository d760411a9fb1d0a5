"""Measures which thread count suits a model's experts on this machine."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import geometric_mean, median

from ...runtime.progress import Progress
from .search import MIN_SPEEDUP
from .table import Machine, format_table
from .workloads import Workload, WorkloadTimer

_RUNS = 5


@dataclass(frozen=True)
class ThreadSpeed:
    """Speeds are relative to those of the default count."""

    threads: int
    decode: float
    prefill: float

    @property
    def overall(self) -> float:
        return geometric_mean((self.decode, self.prefill))


def get_thread_counts(machine: Machine) -> list[int]:
    """The default comes first. Fewer threads may fill the memory bus, and more may hide its delays."""
    cores = machine.cores
    return list(dict.fromkeys((cores, max(cores * 3 // 4, 1), max(cores // 2, 1), machine.processors)))


def time_threads(workload: Workload, machine: Machine, progress: Progress) -> list[ThreadSpeed]:
    counts, rule = get_thread_counts(machine), format_table(machine, [], [])
    seconds = []
    for done, threads in enumerate(counts):
        progress("Timing thread counts", done, len(counts))
        workload_timer = WorkloadTimer(workload, threads)
        seconds.append(
            [median(workload_timer.seconds(rule, m) for _ in range(_RUNS)) for m in (1, workload.max_m)]
        )
        del workload_timer  # before the next one takes its memory
    (decode, prefill), pairs = seconds[0], zip(counts, seconds, strict=True)
    return [ThreadSpeed(threads, decode / step, prefill / prompt) for threads, (step, prompt) in pairs]


def choose_thread_count(speeds: list[ThreadSpeed]) -> int:
    """The default, unless another count is clearly faster."""
    best = max(speeds, key=lambda speed: speed.overall)
    return best.threads if best.overall >= MIN_SPEEDUP else speeds[0].threads
