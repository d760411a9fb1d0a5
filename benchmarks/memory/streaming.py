"""Time a model under limits on memory, from a cold start, beside the rate of its disk.

python -m benchmarks.memory.streaming DIR [--memory SIZE] [--entry KEY=VALUE ...]

The weight file is dropped from the page cache first. The tokens are those of `--text`, or else random ones.
"""

import argparse
import mmap
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from qmoe.runtime.engine.sequence import GenerationRequest
from qmoe.runtime.model_format.file_names import WEIGHT_FILE
from qmoe.tools import load

REQUEST_BYTES, READERS, PROBE_BYTES = 4 << 20, 4, 4 << 30


def measure_disk_rate(path: Path) -> float:
    """Bytes a second, in large direct reads at random block_indices, with nothing else to do."""
    descriptor, random = os.open(path, os.O_RDONLY | os.O_DIRECT), np.random.default_rng()
    block_indices = random.integers(path.stat().st_size // REQUEST_BYTES, size=PROBE_BYTES // REQUEST_BYTES)

    def read(indices: np.ndarray) -> int:
        buffer = mmap.mmap(-1, REQUEST_BYTES, mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        return sum(os.preadv(descriptor, [buffer], index * REQUEST_BYTES) for index in indices.tolist())

    start = time.perf_counter()
    with ThreadPoolExecutor(READERS) as threads:
        return sum(threads.map(read, np.array_split(block_indices, READERS))) / (time.perf_counter() - start)


def main(
    directory: Path,
    memory: str | None,
    entry: list[str],
    prompt_tokens: int,
    new_tokens: int,
    text: Path | None,
) -> None:
    with (directory / WEIGHT_FILE).open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    model = load(directory, memory=memory, session_config=dict(one.split("=") for one in entry))
    print(f"load {time.perf_counter() - start:.1f} s")
    tokens = np.random.default_rng(0).integers(
        model.runner.spec.vocabulary_size, size=prompt_tokens + new_tokens + 1
    )
    tokens = model.tokenizer.encode(text.read_text()[:50_000]) if text else tokens.tolist()

    marks = [(time.perf_counter(), model.experts.get_expert_cache_stats())]

    def choose(_: np.ndarray) -> int:
        marks.append((time.perf_counter(), model.experts.get_expert_cache_stats()))
        return tokens[prompt_tokens + len(marks) - 2]

    job = GenerationRequest(
        tokens[:prompt_tokens], new_tokens + 1, frozenset(), choose, speculate=False, top_logits=1
    )
    model.engine.generate_all([job])
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    rate, expert_bytes = measure_disk_rate(directory / WEIGHT_FILE), None
    print(f"disk {rate / 1e9:.2f} GB/s")
    for name, count, (start_time, before), (end_time, after) in (
        ("prefill", prompt_tokens, marks[0], marks[1]),
        ("decode", new_tokens, marks[1], marks[-1]),
    ):
        misses, uses, read = (
            getattr(after, x) - getattr(before, x) for x in ("misses", "uses", "bytes_read")
        )
        expert_bytes = expert_bytes or read / misses  # a prompt reads nothing on a guess
        print(
            f"{name}: {count / (end_time - start_time):.2f} tokens/s, "
            f"hit rate {1 - misses / max(uses, 1):.1%}, "
            f"{read / count / 1e6:.1f} MB read a token ({misses * expert_bytes / count / 1e6:.1f} needed), "
            f"{misses * expert_bytes / rate / (end_time - start_time):.0%} of the disk's rate"
        )
    print(f"peak {peak / 1e9:.3f} GB, of which experts {marks[-1][1].bytes_held / 1e9:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--memory")
    parser.add_argument("--entry", action="append", default=[], help="a session entry")
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--text", type=Path)
    main(**vars(parser.parse_args()))
