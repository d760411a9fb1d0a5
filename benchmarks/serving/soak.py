"""Sends valid, malformed and cancelled requests from eight clients, and follows the server's memory.

python -m benchmarks.serving.soak DIR
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from .servers import Server, build_qmoe_command, create_conversation, start_server

SCHEMA = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "answer", "parameters": SCHEMA}}
VALID_FIELDS = [
    {},
    {"temperature": 1, "top_k": 40, "presence_penalty": 1},
    {"logprobs": True, "top_logprobs": 5, "stop": "."},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}},
    {"tools": [TOOL], "tool_choice": "required"},
]
MALFORMED_FIELDS = [
    {"messages": [{"role": "user"}]},
    {"messages": create_conversation("word " * 400_000)},
    {"temperature": -1},
    {"unknown": 1},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "banana"}}}},
]
STAGE_COUNT = 10


def send_random_request(server: Server, index: int) -> tuple[str, bool]:
    """The request's type, and whether its outcome was the expected one."""
    generator = random.Random(index)
    body = {"messages": create_conversation(f"Is {index} a prime?"), "max_tokens": generator.randint(1, 6)}
    request_type = generator.choice(["unstreamed", "streamed", "malformed", "cancelled"])
    if request_type == "streamed":
        return request_type, server.stream(**body, **generator.choice(VALID_FIELDS)).usage[
            "completion_tokens"
        ] > 0
    if request_type == "unstreamed":
        with server.send_request(body | generator.choice(VALID_FIELDS)) as connection:
            return request_type, "choices" in json.load(connection.getresponse())
    if request_type == "malformed":
        is_truncated = generator.random() < 0.3
        with server.send_request(
            json.dumps(body).encode()[:-3] if is_truncated else body | generator.choice(MALFORMED_FIELDS)
        ) as connection:
            response = connection.getresponse()
            return request_type, response.status == 400 and "error" in json.load(response)
    with server.send_request(body | {"max_tokens": 2000, "stream": generator.random() < 0.5}):
        time.sleep(generator.random() * 0.3)
    return request_type, True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    outcomes: Counter[tuple[str, bool]] = Counter()
    with (
        start_server(build_qmoe_command(options.directory, options.threads)) as server,
        ThreadPoolExecutor(8) as clients,
    ):
        for stage in range(STAGE_COUNT):
            outcomes.update(
                clients.map(partial(send_random_request, server), range(stage, options.requests, STAGE_COUNT))
            )
            memory = psutil.Process(server.process.pid).memory_info().rss
            print(f"{outcomes.total():6} requests: {memory / 1e6:.0f} MB", flush=True)
    for (request_type, is_expected), count in sorted(outcomes.items()):
        print(f"{count:6} {request_type}{'' if is_expected else ', FAILED'}")
    sys.exit(any(not is_expected for _, is_expected in outcomes))


if __name__ == "__main__":
    main()
