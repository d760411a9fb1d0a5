"""Computes, from the library's real task lists, how busy 8, 32 and 96 threads would be on one MoE layer.

It covers the two products, whose costs it takes from the planner's own model. It measures nothing:
memory bandwidth and the cost of waking threads are left out.
"""

from __future__ import annotations

import argparse
import itertools
import subprocess

import numpy as np

from ..support import probes
from ..support.shapes import SHAPES, Shape

# Multiply-adds a core does in a microsecond at 4 bits, by panel width: AVX2, and AVX-512 VNNI.
RATES = {16: 100e3, 64: 300e3}
MIN_MICROSECONDS = 20


def measure_efficiency(shape: Shape, rows: np.ndarray, bits: int, panel: int, threads: int) -> float | None:
    """`None` where a thread has too little work for the figure to matter."""
    sizes = [shape.hidden, shape.inner, shape.experts, shape.k, int(shape.gated)]
    block = 32 if bits == 4 else 128 if shape.hidden % 128 == shape.inner % 128 == 0 else 64
    command = [probes.build_target("balance") / "balance", *map(str, [*sizes, bits, block, panel, threads])]
    process = subprocess.run(
        command, input=" ".join(map(str, rows)), capture_output=True, text=True, check=True
    )
    work, share = map(float, process.stdout.split())
    return share if work / RATES[panel] >= MIN_MICROSECONDS else None


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rng = np.random.default_rng(0)
    print("The lowest over 4 and 8 bits, narrow and wide panels, and uniform and skewed routing.")
    print("shape    tokens       8      32      96 threads")
    for (name, shape), tokens in itertools.product(SHAPES.items(), (1, 32, 512)):
        loads = [shape.rows_per_expert(shape.logits(rng, tokens, skewed=skewed)) for skewed in (False, True)]
        line = f"{name:9}{tokens:6}"
        for threads in (8, 32, 96):
            shares = [
                measure_efficiency(shape, *case, threads) for case in itertools.product(loads, (4, 8), RATES)
            ]
            line += f"{min(filter(None, shares)):8.0%}" if any(shares) else "       -"
        print(line)


if __name__ == "__main__":
    main()
