"""The time to the first token of a long prompt, before and after a restart with a prefix cache directory.

python benchmarks/generation/restart.py DIR [--tokens 8000] [--threads N] [--load-experts]

Each row is a new process, and excludes loading the model. The last row evicts the cache's files from the
operating system's page cache first, where that is possible. Exits with 1 if any logit differs.
"""

import argparse
import hashlib
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from qmoe.runtime.engine.sequence import GenerationRequest
from qmoe.runtime.loading import load

OUTPUT_TOKEN_COUNT = 16


class Measurement(NamedTuple):
    seconds: float
    cached_length: int
    logits_hash: str


def measure_first_token(options: argparse.Namespace, cache_directory: str | None) -> Measurement:
    model = load(options.directory, threads=options.threads, prefix_cache_directory=cache_directory)
    if model.experts and options.load_experts:
        model.experts.load_all_experts(options.threads or 1)
    prompt = np.random.default_rng(0).integers(model.runner.spec.vocabulary_size // 2, size=options.tokens)
    digest, token_times, cached_lengths = hashlib.sha256(), [], []

    def sample_token(logits: np.ndarray) -> int:
        token_times.append(time.perf_counter())
        digest.update(logits.tobytes())
        return int(logits.argmax())

    request = GenerationRequest(
        prompt.tolist(),
        OUTPUT_TOKEN_COUNT,
        frozenset(),
        sample_token,
        on_prefill=lambda cached_length, _: cached_lengths.append(cached_length),
    )
    start_time = time.perf_counter()
    model.engine.generate_all([request])
    return Measurement(token_times[0] - start_time, cached_lengths[0], digest.hexdigest())


def measure_in_new_process(options: argparse.Namespace, cache_directory: str | None) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_first_token, options, cache_directory).result()


def evict_page_cache(paths: list[Path]) -> None:
    for path in paths if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--load-experts", action="store_true", help="first, as an idle server does")
    parser.add_argument("--parent", type=Path, help="of the temporary cache directory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.parent) as cache_directory:
        rows = {"no directory": measure_in_new_process(options, None)}
        for name in ("empty directory", "restart"):
            rows[name] = measure_in_new_process(options, cache_directory)
        paths = [path for path in Path(cache_directory).rglob("*") if path.is_file()]
        evict_page_cache(paths)
        rows["restart, cold files"] = measure_in_new_process(options, cache_directory)
        print(f"{len(paths)} files, {sum(path.stat().st_size for path in paths) / 1e6:.0f} MB")
    baseline = rows["no directory"]
    for name, row in rows.items():
        speedup = baseline.seconds / row.seconds
        bits = "same" if row.logits_hash == baseline.logits_hash else "DIFFERENT"
        print(f"{name:20}{row.seconds:8.2f} s{speedup:7.1f}x{row.cached_length:8,} cached, {bits} bits")
    raise SystemExit(any(row.logits_hash != baseline.logits_hash for row in rows.values()))


if __name__ == "__main__":
    main()
