"""Decode speed through the server with one client and with eight, and what a second turn prefills.

python -m benchmarks.serving.throughput DIR [--llama LLAMA_SERVER FILE.gguf]
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from qmoe.runtime.model import Model
from qmoe.tools import load

from ..support.timing import interleave
from .servers import Server, StreamedReply, build_qmoe_command, create_conversation, start_server

# Each client has its own subject, since equal completions would share their experts.
PROMPTS = [
    "Write a long essay on the history of the Roman Empire.",
    "Explain in detail how vaccines train the immune system.",
    "Write a long story about a lighthouse keeper.",
    "Write a Python class for a priority queue, and explain each method.",
    "Give a detailed recipe for a vegetable curry.",
    "Explain at length how central banks fight inflation.",
    "Plan a week in Japan, day by day.",
    "Erkläre ausführlich, wie Vulkane entstehen.",
]


def compute_rate(times: list[list[float]]) -> float:
    """Tokens a second of all the completions, while every one of them is decoding."""
    start, end = max(item[0] for item in times), min(item[-1] for item in times)
    return sum(start < timestamp <= end for item in times for timestamp in item) / (end - start)


def request_replies(server: Server, clients: int, tokens: int) -> list[StreamedReply]:
    with ThreadPoolExecutor(clients) as pool:
        send = partial(server.stream, max_tokens=tokens, temperature=0)
        return list(pool.map(send, map(create_conversation, PROMPTS[:clients])))


def measure_server_rate(server: Server, clients: int, tokens: int) -> float:
    return compute_rate([reply.times for reply in request_replies(server, clients, tokens)])


def measure_direct_rate(model: Model, clients: int, tokens: int) -> float:
    streams = [model.stream(prompt, tokens, temperature=0) for prompt in PROMPTS[:clients]]
    times = [time.perf_counter() for _ in zip(*streams, strict=False)]
    return compute_rate(
        [times[:-clients]] * clients
    )  # the first streams are a few tokens ahead, and end sooner


def check_same_replies(server: Server, model: Model, tokens: int) -> None:
    unbatched = [list(model.stream(prompt, tokens, temperature=0)) for prompt in PROMPTS]
    loaded = request_replies(server, len(PROMPTS), tokens)
    same = sum(item.fragments == other for item, other in zip(loaded, unbatched, strict=True))
    print(f"Answers under load that equal those given alone: {same} of {len(PROMPTS)}")


def check_second_turn(server: Server) -> None:
    def create_first_turn(index: int) -> list[dict[str, str]]:
        return create_conversation(
            f"Notes of user {index}. {' '.join(PROMPTS[:7]) * 3} Which of these is the hardest?"
        )

    first, *_ = [server.stream(create_first_turn(index), max_tokens=16, temperature=0) for index in range(8)]
    timed_calls = [
        *create_first_turn(0),
        {"role": "assistant", "content": "".join(first.fragments)},
        *create_conversation("Why?"),
    ]
    usage = server.stream(timed_calls, max_tokens=1).usage
    total, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    new = total - first.usage["total_tokens"]
    print(f"A second turn after seven other users: {total} tokens, {new} new, {total - cached} prefilled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--llama", nargs=2, metavar=("LLAMA_SERVER", "GGUF"))
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--speed-only", action="store_true")
    options = parser.parse_args()
    model, clients = load(options.directory, threads=options.threads), len(PROMPTS)
    with ExitStack() as stack:
        servers = {
            "qmoe serve": stack.enter_context(
                start_server(build_qmoe_command(options.directory, options.threads))
            )
        }
        if options.llama:
            program, gguf = options.llama
            command = [program, "-m", gguf, "-t", options.threads, "-np", clients, "-c", 1024 * clients]
            servers["llama-server"] = stack.enter_context(start_server(command, is_quiet=True))
        if not options.speed_only:
            check_same_replies(servers["qmoe serve"], model, options.tokens)
            check_second_turn(servers["qmoe serve"])
        benchmarks: dict[str, Callable[[], float]] = {}
        for count in (1, clients):
            benchmarks[f"load().stream, {count} at once"] = partial(
                measure_direct_rate, model, count, options.tokens
            )
            for name, server in servers.items():
                benchmarks[f"{name}, {count} at once"] = partial(
                    measure_server_rate, server, count, options.tokens
                )
        for name, speed in interleave(benchmarks, options.rounds).items():
            print(f"{name:28}{speed:7.1f} tokens/s")


if __name__ == "__main__":
    main()
