"""Times a pass over 1 to 16 tokens against the larger of its two limits: its bytes and its arithmetic.

python -m benchmarks.operators.short_passes DIR [DIR ...]

Bytes count at the rate of a single step, and arithmetic at that of a prompt of 256 tokens. Each pass gives
the top logit of every position, as one that checks a draft does.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
from qmoe.custom_ops.native.library import get_weight_bytes_read
from qmoe.runtime.runners.forward_batch import BatchEntry, ForwardBatch
from qmoe.tools.sample_text import SAMPLE_TEXT

from ..support.timing import interleave, load_resident, seconds

COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
PROMPT = 256


def report(directory: Path, threads: int, rounds: int) -> None:
    model, random = load_resident(directory, threads), np.random.default_rng(0)
    noise = random.integers(model.runner.spec.vocabulary_size, size=2 * PROMPT)
    text = np.resize(
        model.tokenizer.encode(SAMPLE_TEXT) if model.directory.has_tokenizer else noise, (1, 2 * PROMPT)
    )
    bytes_read: dict[int, list[int]] = {count: [] for count in (*COUNTS, PROMPT)}

    def time_pass(count: int) -> float:
        start, cache = random.integers(PROMPT), model.runner.create_cache()
        model.runner.decode_tokens([cache], [text[0, start]], 1)  # the first pass allocates the cache
        entry = BatchEntry(cache, text[0, start + 1 : start + 1 + count].tolist(), range(count), 1)
        before = get_weight_bytes_read()
        elapsed = seconds(lambda: model.runner.execute_batch(ForwardBatch([entry])))
        bytes_read[count].append(get_weight_bytes_read() - before)
        return elapsed

    times = interleave({str(count): partial(time_pass, count) for count in bytes_read}, rounds)
    step = times["1"]
    print(f"{directory.name}: a step takes {step * 1e3:.2f} ms")
    print("tokens  steps  by bytes  by arithmetic  over the larger")
    for count in COUNTS:
        cost = times[str(count)] / step
        by_bytes = mean(bytes_read[count]) / mean(bytes_read[1])
        by_arithmetic = times[str(PROMPT)] / step * count / PROMPT
        excess = cost / max(by_bytes, by_arithmetic) - 1
        print(f"{count:6}{cost:7.2f}{by_bytes:10.2f}{by_arithmetic:15.2f}{excess:17.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    for directory in options.directories:
        report(directory, options.threads, options.rounds)


if __name__ == "__main__":
    main()
