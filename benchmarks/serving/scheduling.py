"""Measures the engine's scheduling through the public API, so that an earlier release can be the baseline.

python benchmarks/serving/scheduling.py SCENARIO DIR [--baseline PYTHON] [--rounds N]

  single    prefill, decode and the first token of one sequence
  clients   8 clients, each alternating 1,500-token prompts and 100-token answers
  fairness  a 700-token prompt that arrives during an unrelated long one
  memory    64 concurrent requests under --memory, and their peak resident memory

Every measurement has its own process. With --baseline the two Pythons alternate.
"""

import argparse
import hashlib
import json
import resource
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from qmoe.tools import Model, load
from qmoe.tools.sample_text import SAMPLE_TEXT

CLIENT_COUNT, TURN_COUNT = 8, 2
SHORT_PROMPT_LENGTH = 700


def make_prompt(model: Model, length: int, seed: int) -> list[int]:
    """Real text in shuffled spans: experts are loaded as text loads them, and prompts share no prefix."""
    random = np.random.default_rng(seed)
    text = model.tokenizer.encode(SAMPLE_TEXT, add_special_tokens=False)
    starts = random.integers(len(text) - 24, size=length // 24 + 1)
    return [token for start in starts for token in text[start : start + 24]][:length]


def generate(model: Model, prompt: list[int], max_tokens: int, **options: Any) -> list[int]:
    """Without drafts: their gain depends on the text, and generation/speculative_decoding.py measures it."""
    return list(model.stream_tokens(prompt, max_tokens, temperature=0, speculate=False, **options))


def time_generation(model: Model, prompt: list[int], max_tokens: int) -> float:
    start_time = time.perf_counter()
    generate(model, prompt, max_tokens)
    return time.perf_counter() - start_time


def hash_tokens(tokens: Any) -> str:
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:12]


def measure_single(model: Model, _: argparse.Namespace) -> dict[str, Any]:
    first_token = statistics.median(time_generation(model, make_prompt(model, 16, i), 1) for i in range(9))
    prefill = statistics.median(time_generation(model, make_prompt(model, 1024, i), 1) for i in range(10, 13))
    stream = model.stream_chat(make_prompt(model, 16, 20), 256, temperature=0, speculate=False)
    times = [time.perf_counter() for delta in stream if delta.tokens]
    return {
        "first_tokens_per_s": 1 / first_token,
        "prefill_tokens_per_s": 1024 / prefill,
        "decode_tokens_per_s": (len(times) - 1) / (times[-1] - times[0]),
        "tokens": hash_tokens(stream.reply().tokens),
    }


def measure_clients(model: Model, _: argparse.Namespace) -> dict[str, Any]:
    prompts = [
        [make_prompt(model, 1500, 10 * i + turn) for turn in range(TURN_COUNT)] for i in range(CLIENT_COUNT)
    ]
    start_time = time.perf_counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        tokens = list(
            pool.map(lambda timed_calls: [generate(model, prompt, 100) for prompt in timed_calls], prompts)
        )
    seconds = time.perf_counter() - start_time
    return {"answer_tokens_per_s": CLIENT_COUNT * TURN_COUNT * 100 / seconds, "tokens": hash_tokens(tokens)}


def measure_fairness(model: Model, options: argparse.Namespace) -> dict[str, Any]:
    """The short prompt arrives just after a chunk has begun, which is the worst moment."""
    prompts = [make_prompt(model, SHORT_PROMPT_LENGTH, seed) for seed in range(4)]
    alone_seconds = statistics.median(time_generation(model, prompt, 1) for prompt in prompts[1:])
    chunk_times, has_arrived, is_answered = [], threading.Event(), threading.Event()

    def on_prefill(cached_length: int, _total: int) -> None:
        if is_answered.is_set():
            raise InterruptedError  # the rest of the long prompt is of no interest
        if not has_arrived.is_set():
            chunk_times.append(time.perf_counter())
        if cached_length >= options.arrival_length:
            has_arrived.set()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(
            generate, model, make_prompt(model, options.long_length, 9), 1, on_prefill=on_prefill
        )
        future.add_done_callback(lambda _: has_arrived.set())
        has_arrived.wait()
        if future.done():
            future.result()
        time.sleep(0.01)
        seconds = time_generation(model, prompts[0], 1)
        is_answered.set()
    chunk_seconds = chunk_times[-1] - chunk_times[-2]
    return {
        "alone_s": alone_seconds,
        "chunk_s": chunk_seconds,
        "during_s": seconds,
        "allowed_s": 3 * alone_seconds + chunk_seconds,
    }


def measure_memory(model: Model, options: argparse.Namespace) -> dict[str, Any]:
    prompts = [make_prompt(model, options.prompt_length, seed) for seed in range(64)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        tokens = list(pool.map(lambda prompt: generate(model, prompt, options.new_tokens), prompts))
    return {
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
        "tokens": hash_tokens(tokens),
    }


SCENARIOS = {
    "single": measure_single,
    "clients": measure_clients,
    "fairness": measure_fairness,
    "memory": measure_memory,
}


def run_worker(options: argparse.Namespace) -> None:
    model = load(options.directory, threads=options.threads, memory=options.memory, cache=options.cache)
    model.stop_tokens = frozenset()
    generate(model, make_prompt(model, 512, 1000), 4)  # loads the experts
    time.sleep(1)
    print(json.dumps(SCENARIOS[options.scenario](model, options)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("directory")
    parser.add_argument("--baseline", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--memory")
    parser.add_argument("--cache")
    parser.add_argument("--prompt-length", type=int, default=2048, help="of the memory scenario")
    parser.add_argument("--new-tokens", type=int, default=32, help="of the memory scenario")
    parser.add_argument("--long-length", type=int, default=60_000)
    parser.add_argument(
        "--arrival-length", type=int, default=8192, help="tokens of the long prompt done by then"
    )
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return run_worker(options)
    pythons = {"current": sys.executable} | ({"baseline": options.baseline} if options.baseline else {})
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in pythons}
    for _ in range(options.rounds):
        for name, python in pythons.items():
            results[name].append(json.loads(subprocess.check_output([python, *sys.argv, "--worker"])))
            print(name, results[name][-1], flush=True)
    for key in results["current"][0] if options.baseline else ():
        current, baseline = ([result[key] for result in results[name]] for name in pythons)
        if key == "tokens":
            print("same tokens:", len({*current, *baseline}) == 1)
        else:
            print(f"{key}: {statistics.median(current) / statistics.median(baseline):.3f} of the baseline")


if __name__ == "__main__":
    main()
