"""How the time of a token and the process's memory grow along one long sequence.

python benchmarks/generation/long_context.py DIR --tokens 65536
"""

import argparse
import time
from pathlib import Path

import numpy as np
import psutil
from qmoe.tools import load

FIRST_LENGTH = 2048
STEPS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tokens", type=int, default=65536)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    model = load(options.directory, threads=options.threads)
    print("KV cache type of each attention layer:", *model.runner.footprint.layer_cache_types)
    if model.experts:
        model.experts.load_all_experts(options.threads)
    tokens = (
        np.random.default_rng(0).integers(model.runner.spec.vocabulary_size, size=options.tokens).tolist()
    )
    sequence, length = model.runner.create_cache(), FIRST_LENGTH
    print("  Tokens  Prefill since the last row, ms a token  Decode, ms  Cache, MB  Process, MB")
    while length <= options.tokens:
        prompt, start = tokens[sequence.length : length - STEPS], time.perf_counter()
        model.runner.compute_logits(sequence, prompt)
        prefilled = time.perf_counter()
        for token in tokens[length - STEPS : length]:
            model.runner.decode_tokens([sequence], [token])
        prefill, decode = (prefilled - start) / len(prompt), (time.perf_counter() - prefilled) / STEPS
        cache, resident = sequence.nbytes / 1e6, psutil.Process().memory_info().rss / 1e6
        print(f"{length:8}{prefill * 1e3:40.2f}{decode * 1e3:12.1f}{cache:11.1f}{resident:13.0f}", flush=True)
        length *= 2


if __name__ == "__main__":
    main()
