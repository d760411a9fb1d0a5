"""Times a large LM head against ORT CPU, and checks every M that a tuning row captures against the rule."""

from __future__ import annotations

import argparse

import numpy as np
from qmoe.tools.tuning.command import make_timer, tune_workload
from qmoe.tools.tuning.search import measure_speedup
from qmoe.tools.tuning.table import Machine, Row
from qmoe.tools.tuning.workloads import DenseWorkload

from ..support import probes
from ..support.timing import interleave, open_contender_sessions, seconds

HEAD = DenseWorkload(bits=8, block=128, n=129280, k=7168)


def compare_with_ort_cpu(counts: list[int], threads: int) -> None:
    rng = np.random.default_rng(0)
    sessions = open_contender_sessions(HEAD.model(rng), 1, threads)
    size = HEAD.n * HEAD.k * (HEAD.bits / 8 + 2 / HEAD.block)
    print("    M   qmoe ms  stock ms  ratio  bandwidth")
    for m in counts:
        feeds = HEAD.feeds(rng, m)
        timed_calls = {
            name: lambda s=session, f=feeds: seconds(lambda: s.run(None, f))
            for name, session in sessions.items()
        }
        timed_calls["bandwidth"] = lambda: size / probes.measure_bandwidth(threads)
        qmoe_seconds, ort_seconds, limit = interleave(timed_calls, 15 if m <= 4 else 3).values()
        print(
            f"{m:5}{qmoe_seconds * 1e3:10.1f}{ort_seconds * 1e3:10.1f}"
            f"{ort_seconds / qmoe_seconds:7.2f}{limit / qmoe_seconds:11.0%}",
            flush=True,
        )


def compare_with_default_tiling(rows: list[Row], machine: Machine) -> None:
    """On the full head, not the part that the tuner timed. Any other M runs the rule itself."""
    timer = make_timer(HEAD, machine)
    for row in rows:
        gains = {m: measure_speedup(timer, row.tiling, m, 7) for m in range(row.m_min, min(row.m, 256) + 1)}
        print(row, *(f"M={m}: {value:.3f}" for m, value in gains.items()), flush=True)
    print(f"{len(rows)} rows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="*", type=int, default=[1, 4, 16, 32, 75, 256], help="values of M")
    parser.add_argument(
        "--tune", action="store_true", help="then tune the shape, save its rows and check them"
    )
    options = parser.parse_args()
    machine = Machine.detect()
    if options.rows:
        compare_with_ort_cpu(options.rows, machine.cores)
    if options.tune:
        compare_with_default_tiling(tune_workload(HEAD, machine).rows, machine)


if __name__ == "__main__":
    main()
