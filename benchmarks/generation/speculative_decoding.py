"""Decode speed with drafts from the context and without, on the prompts of speculative_prompts.toml.

python benchmarks/generation/speculative_decoding.py DIR
"""

import argparse
import time
import tomllib
from pathlib import Path
from statistics import geometric_mean, median

from qmoe.runtime.model import Model
from qmoe.tools import load


def time_generation(model: Model, prompt: str, max_tokens: int, speculate: bool) -> tuple[list[int], float]:
    """The greedy completion, and its tokens a second after the first."""
    stream = model.stream_tokens(prompt, max_tokens, temperature=0, speculate=speculate)
    first, start = next(stream), time.perf_counter()
    remaining_tokens = list(stream)
    return [first, *remaining_tokens], len(remaining_tokens) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    model = load(options.directory, threads=options.threads)
    kinds = tomllib.loads(Path(__file__).with_name("speculative_prompts.toml").read_text("utf-8"))
    for kind, prompts in kinds.items():
        ratios = []
        for name, prompt in prompts.items():
            speeds: dict[bool, list[float]] = {False: [], True: []}
            completions = set()
            for number in range(options.rounds):
                for speculate in (False, True)[:: -1 if number % 2 else 1]:
                    tokens, speed = time_generation(model, prompt, options.max_tokens, speculate)
                    completions.add(tuple(tokens))
                    speeds[speculate].append(speed)
            if len(completions) > 1:
                raise SystemExit(f"Drafts changed the answer to {name}.")
            plain, drafted = median(speeds[False]), median(speeds[True])
            ratios.append(drafted / plain)
            print(f"  {name:16}{len(tokens):4} tokens {plain:7.1f} -> {drafted:6.1f}/s {ratios[-1]:5.2f}x")
        print(f"{kind}: {geometric_mean(ratios):.2f}x", flush=True)


if __name__ == "__main__":
    main()
