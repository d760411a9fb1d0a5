"""Starts a server on loopback, and talks to it with a client that takes little of the CPU that they share."""

import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class StreamedReply:
    fragments: list[str]
    times: list[float]  # at which each piece arrived
    usage: dict[str, Any]


@dataclass(frozen=True)
class Server:
    port: int
    process: subprocess.Popen[bytes]

    @contextmanager
    def send_request(self, body: dict[str, Any] | bytes) -> Iterator[http.client.HTTPConnection]:
        with closing(http.client.HTTPConnection(LOOPBACK, self.port)) as connection:
            data = body if isinstance(body, bytes) else json.dumps(body)
            connection.request("POST", "/v1/chat/completions", data, {"Content-Type": "application/json"})
            yield connection

    def stream(self, messages: list[dict[str, str]], **fields: Any) -> StreamedReply:
        body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}, **fields}
        with self.send_request(body) as connection:
            lines = [(time.perf_counter(), line) for line in connection.getresponse()]
        chunks = [
            (timestamp, json.loads(line[6:])) for timestamp, line in lines if line.startswith(b"data: {")
        ]
        fragments = [
            (timestamp, text)
            for timestamp, chunk in chunks
            for item in chunk["choices"]
            if (text := item["delta"].get("content"))
        ]
        return StreamedReply(
            [text for _, text in fragments], [timestamp for timestamp, _ in fragments], chunks[-1][1]["usage"]
        )

    def is_healthy(self) -> bool:
        with (
            suppress(ConnectionError),
            closing(http.client.HTTPConnection(LOOPBACK, self.port)) as connection,
        ):
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False


def build_qmoe_command(directory: Path, threads: int) -> list[object]:
    return [Path(sys.executable).with_name("qmoe"), "serve", directory, "--threads", threads]


@contextmanager
def start_server(command: list[object], is_quiet: bool = False) -> Iterator[Server]:
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    arguments = [str(part) for part in (*command, "--host", LOOPBACK, "--port", port)]
    output = subprocess.DEVNULL if is_quiet else None
    with subprocess.Popen(arguments, stdout=output, stderr=output) as process:
        try:
            server = Server(port, process)
            while not server.is_healthy():
                if process.poll() is not None:
                    sys.exit(f"{command[0]} ended with status {process.returncode}.")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def create_conversation(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]
