"""A server on loopback, in a thread of the test's own process."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

import anthropic
import openai
from qmoe.tools.server.access import AccessPolicy
from qmoe.tools.server.server import Server, create_listener
from qmoe.tools.server.service import Service

from .models import QUESTION

CHAT_PATH = "/v1/chat/completions"
# Qwen3's output for reasoning, text and two calls.
TOOL_TURN = (
    "<think>\nHm.\n</think>\n\nOù?\n"
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "東京"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)
# Long enough to be streamed before its error.
MALFORMED_CALL = (
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "'
    + "Oslo" * 40
    + '", "days": ?}}\n</tool_call>'
)
TIMEOUT_SECONDS = 120  # after which a test counts as hung


@dataclass
class ServerHandle:
    port: int
    service: Service | None = None

    def create_client(self, key="none"):
        url = f"http://127.0.0.1:{self.port}/v1"
        http_client = openai.DefaultHttpxClient(
            trust_env=False, verify=False
        )  # no proxy, and no TLS to set up
        # Strict validation holds each response and chunk to the package's types.
        return openai.OpenAI(
            base_url=url,
            api_key=key,
            max_retries=0,
            timeout=TIMEOUT_SECONDS,
            http_client=http_client,
            _strict_response_validation=True,
        )

    def create_anthropic_client(self, key="none"):
        return anthropic.Anthropic(
            base_url=f"http://127.0.0.1:{self.port}",
            api_key=key,
            max_retries=0,
            timeout=TIMEOUT_SECONDS,
            http_client=anthropic.DefaultHttpxClient(trust_env=False, verify=False),
            _strict_response_validation=True,
        )

    def send_request(self, body=None, path=CHAT_PATH, headers=None, method=None):
        """The connection, with its response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def request_json(self, *arguments, **options):
        """The response's status and its JSON."""
        with closing(self.send_request(*arguments, **options)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def wait_for_sequence_count(self, count):
        wait_until(lambda: self.request_json(path="/health")[1]["answers"] == count)


def create_chat_body(**fields):
    return {"model": "any", "messages": QUESTION, "max_tokens": 4, **fields}


def wait_until(condition):
    end = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


@contextmanager
def run_server(model, max_running=8, max_waiting=8, defaults=None, **access):
    service = Service(model, "owner/tiny", max_running, max_waiting, defaults)
    server = Server(service, AccessPolicy(**access))
    with create_listener("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield ServerHandle(listener.getsockname()[1], service)
        finally:
            server.should_exit = True
            thread.join(TIMEOUT_SECONDS)


def read_events(server, path, body):
    """The data of each server-sent event, after checking that the event is named after its `type`."""
    with closing(server.send_request(body | {"stream": True}, path)) as connection:
        events = [event.split("\n") for event in connection.getresponse().read().decode().split("\n\n")[:-1]]
    decoded = [json.loads(data.removeprefix("data: ")) for _, data in events]
    assert [name for name, _ in events] == [f"event: {data['type']}" for data in decoded]
    return decoded
