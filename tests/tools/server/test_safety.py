"""Access control, limits, and the isolation of clients from each other."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace

import anthropic
import openai
import pytest
from chatting.fuzzing import VALID_BODIES
from chatting.models import dictate
from chatting.serving import TIMEOUT_SECONDS, ServerHandle, create_chat_body, run_server, wait_until
from chatting.templates import published
from qmoe.runtime.runners.model_runner import ModelRunner
from qmoe.tools.server import app, service, transport
from qmoe.tools.server.apis.base import MAX_JSON_VALUES

ALLOWED_ORIGIN = "http://localhost:3000"
LETTER = 70
UNLIMITED_BODY = create_chat_body(max_tokens=None, logit_bias={str(LETTER): 100}, speculate=False)


@pytest.fixture
def model(chat_model):
    return chat_model(published("qwen3"))


@pytest.fixture(scope="module")
def restricted_server(chat_model):
    with run_server(chat_model(published("qwen3")), hosts=["Chat.test"], origins=[ALLOWED_ORIGIN]) as server:
        yield server


class BatchCounter:
    """Counts the model's batches, which wait while `allowed` is clear."""

    def __init__(self, monkeypatch):
        self.count, self.allowed, run = 0, threading.Event(), ModelRunner.execute_batch

        def count_batch(*arguments):
            self.count += 1
            assert self.allowed.wait(TIMEOUT_SECONDS)
            return run(*arguments)

        monkeypatch.setattr(ModelRunner, "execute_batch", count_batch)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "chat.test"}, 200),
        ({"Host": "other.test:8000"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": ALLOWED_ORIGIN, "Sec-Fetch-Site": "cross-site"}, 200),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_foreign_pages_and_host_names_are_refused(restricted_server, headers, status):
    assert restricted_server.request_json(create_chat_body(), headers=headers)[0] == status
    assert restricted_server.request_json(path="/health", headers=headers)[0] == status


@pytest.mark.parametrize("origin", [ALLOWED_ORIGIN, "http://other.test"])
def test_only_an_allowed_page_passes_the_browsers_preflight(restricted_server, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    with closing(restricted_server.send_request(headers=headers, method="OPTIONS")) as connection:
        allowed = connection.getresponse().getheader("Access-Control-Allow-Origin")
    assert allowed == (ALLOWED_ORIGIN if origin == ALLOWED_ORIGIN else None)


def test_a_key_is_required_for_all_but_the_health_check(model):
    with run_server(
        model, address="0.0.0.0", api_keys=["other", "secret"]
    ) as server:  # it still listens on loopback
        assert server.create_client("secret").chat.completions.create(**create_chat_body()).choices
        with pytest.raises(openai.AuthenticationError):
            server.create_client("secre").models.list()
        assert (
            server.request_json(create_chat_body())[0]
            == server.request_json(b"", headers={"Authorization": "Bearer é"})[0]
            == 401
        )
        assert server.request_json(path="/health", headers={"Host": "replica.test"})[0] == 200
        assert server.create_anthropic_client("other").messages.create(**create_chat_body()).usage
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.create_anthropic_client("secre").messages.create(**create_chat_body())
        for path in (*app.POST_ROUTES, "/metrics", "/tokenizer_info"):
            assert server.request_json({} if path in app.POST_ROUTES else None, path)[0] == 401


def test_the_prefix_cache_is_partitioned_by_key_and_by_user(model):
    identities = [("first", {}), ("second", {}), ("first", {"user": "bob"})]
    identities += [("first", {name: "ann"}) for name in ("user", "safety_identifier", "cache_salt")]
    with run_server(model, api_keys=["first", "second"]) as server:

        def count_cached_tokens(key, fields):
            _, response = server.request_json(create_chat_body(**fields), headers={"X-Api-Key": key})
            return response["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert not any(count_cached_tokens(*identity) for identity in identities)
        assert all(count_cached_tokens(*identity) for identity in identities)
        messages = server.create_anthropic_client("first").messages
        usages = [
            messages.create(**create_chat_body(metadata={"user_id": name})).usage for name in ("ann", "eve")
        ]
        assert [bool(usage.cache_read_input_tokens) for usage in usages] == [True, False]


def test_the_command_refuses_bad_settings_before_it_loads_a_model(qmoe, monkeypatch):
    monkeypatch.delenv("QMOE_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for options, expected_text in (
            (["--host", "0.0.0.0"], "needs an API key"),
            (["--api-key", ""], "empty"),
            (["--allow-origin", "*"], "not an origin"),
            (["--temperature", "-1"], "temperature"),
            (["--reasoning-effort", "huge"], "reasoning_effort"),
            (["--chat-template-kwargs", "[]"], "not a JSON object"),
            (["--chat-template", "missing.jinja"], "missing.jinja"),
            ([], "Cannot listen"),
        ):
            outcome = qmoe("serve", "./nowhere", "--port", listener.getsockname()[1], *options)
            assert outcome.status == 2 and expected_text in outcome.err


def test_no_url_is_fetched(restricted_server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a"
        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        schema = {"type": "json_schema", "json_schema": {"schema": {"$ref": url}}}
        assert restricted_server.request_json(create_chat_body(messages=image))[0] == 400
        assert restricted_server.request_json(create_chat_body(response_format=schema))[0] == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_body_has_limits_of_size_and_time(restricted_server, monkeypatch):
    assert (
        restricted_server.request_json(b"", headers={"Content-Length": str(app.MAX_BODY_BYTES + 1)})[0] == 413
    )
    assert restricted_server.request_json(iter([b" " * (1 << 20)] * 9))[0] == 413  # in chunks, with no length
    monkeypatch.setattr(app, "BODY_TIMEOUT_SECONDS", 0.01)
    assert restricted_server.request_json(b"{", headers={"Content-Length": "9"})[0] == 408


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_disconnects_frees_its_slot(model, monkeypatch, stream):
    batches = BatchCounter(monkeypatch)
    with run_server(model, max_running=1, max_waiting=1) as server:
        running = server.send_request(UNLIMITED_BODY | {"stream": stream})
        wait_until(lambda: batches.count)
        waiting = server.send_request(UNLIMITED_BODY | {"stream": stream})
        server.wait_for_sequence_count(2)
        with pytest.raises(openai.RateLimitError):
            server.create_client().chat.completions.create(**create_chat_body())
        waiting.close()
        server.wait_for_sequence_count(1)
        assert server.request_json(create_chat_body(temperature=-1))[0] == 400  # without waiting in the queue
        running.close()
        server.wait_for_sequence_count(0)
        batches.allowed.set()
        assert server.request_json(create_chat_body(max_tokens=1))[0] == 200
    assert batches.count == 2


def test_a_client_that_disconnects_ends_a_long_prefill(model, monkeypatch):
    batches = BatchCounter(monkeypatch)
    with run_server(model, max_running=1) as server:
        with closing(server.send_request({"prompt": [LETTER] * 1500}, "/v1/completions")):
            wait_until(lambda: batches.count)
        server.wait_for_sequence_count(0)
        batches.allowed.set()
        assert server.request_json(create_chat_body(max_tokens=1))[0] == 200
    assert batches.count == 2


def test_abandoned_schemas_are_not_compiled_and_block_no_other_request(model, monkeypatch):
    started, is_released, stream_chat = [], threading.Event(), model.stream_chat

    def compile_slowly(prompt, **options):
        if options.get("json_schema"):
            started.append(prompt)
            assert is_released.wait(TIMEOUT_SECONDS)
        return stream_chat(prompt, **options)

    monkeypatch.setattr(model, "stream_chat", compile_slowly)
    body = create_chat_body(response_format={"type": "json_object"})
    with run_server(model) as server:
        connections = [server.send_request(body) for _ in range(8)]
        server.wait_for_sequence_count(8)
        assert server.request_json(create_chat_body())[0] == 200
        for connection in connections:
            connection.close()
        server.wait_for_sequence_count(0)
        is_released.set()
        assert server.request_json(body)[0] == 200
    assert len(started) == service.SLOW_THREAD_COUNT + 1


def test_running_sequences_need_no_threads(model, monkeypatch):
    batches = BatchCounter(monkeypatch)
    with run_server(model, max_running=32) as server:
        initial_count = threading.active_count()
        with closing(server.send_request(create_chat_body(n=32))) as connection:
            wait_until(lambda: batches.count and server.service.sequence_count == 32)
            batches.allowed.set()
            assert len(json.load(connection.getresponse())["choices"]) == 32
            assert threading.active_count() - initial_count <= service.WORKER_THREAD_COUNT + 2


def test_the_number_of_json_values_is_limited_except_for_token_ids(restricted_server):
    count = MAX_JSON_VALUES + 1
    message = {"role": "user", "content": "a", "padding": [0] * count}
    for path, field in (("/v1/chat/completions", "messages"), ("/v1/responses", "input")):
        assert restricted_server.request_json({field: [message], "max_tokens": 1}, path)[0] == 413
    _, response = restricted_server.request_json({"prompt": [[LETTER] * count]}, "/v1/completions")
    assert response["error"]["code"] == "context_length_exceeded"


def test_every_endpoint_has_the_limits_of_size_and_queue_length(model):
    with run_server(model, max_running=1, max_waiting=0) as server:
        for path in app.POST_ROUTES:
            assert server.request_json(b"", path, {"Content-Length": str(app.MAX_BODY_BYTES + 1)})[0] == 413
        server.service.sequence_count = 2
        for path, body in VALID_BODIES.items():
            assert server.request_json(body | ({"prompt": "a"} if "prompt" in body else {}), path)[0] == 429


def test_a_silent_stream_is_kept_alive(model, monkeypatch):
    batches = BatchCounter(monkeypatch)
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.01)
    with (
        run_server(model) as server,
        closing(server.send_request(create_chat_body(stream=True))) as connection,
    ):
        response = connection.getresponse()
        assert [response.readline()[:2] for _ in range(3)] == [b"da", b"\n", b": "]
        batches.allowed.set()
        assert response.read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("falls_too_far_behind", [False, True])
def test_a_client_that_stops_reading_blocks_nobody(model, monkeypatch, falls_too_far_behind):
    monkeypatch.setattr(transport, "MAX_UNSENT_CHUNKS", 200 if falls_too_far_behind else 2000)
    with run_server(dictate(model, [LETTER] * 1000), max_running=1) as server:
        server.service.name = "x" * 20_000  # so that the chunks overfill the sockets' buffers
        with closing(server.send_request(create_chat_body(max_tokens=None, stream=True))) as stalled:
            wait_until(lambda: model.engine.requests)
            assert server.request_json(create_chat_body())[0] == 200
            *chunks, last = stalled.getresponse().read().split(b"\n\n")[:-1]
    if falls_too_far_behind:
        assert b"too far behind" in last
    else:
        assert (len(chunks), last) == (1002, b"data: [DONE]")


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_fails_leaves_the_others_alone_and_no_prompt_in_the_log(
    model, monkeypatch, capfd, stream
):
    create_stream = model.engine.create_stream

    def create_failing_stream(request):
        def raise_error(logits):
            raise RuntimeError(model.tokenizer.decode(request.prompt))

        return create_stream(
            replace(request, sample_token=raise_error) if request.max_tokens == 13 else request
        )

    monkeypatch.setattr(model.engine, "create_stream", create_failing_stream)
    with run_server(model) as server:
        expected = server.request_json(UNLIMITED_BODY | {"max_tokens": 200})[1]["choices"]
        with closing(server.send_request(UNLIMITED_BODY | {"max_tokens": 200})) as other:
            with pytest.raises(openai.APIError, match="RuntimeError"):
                list(
                    server.create_client().chat.completions.create(
                        **create_chat_body(max_tokens=13, stream=stream)
                    )
                )
            assert json.load(other.getresponse())["choices"] == expected
    log = "".join(capfd.readouterr())
    assert "RuntimeError" in log and "warm" not in log


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_the_command_serves_until_sigterm_and_tells_its_clients(model, tmp_path):
    # Each batch is slowed, so that a reply outlasts the signal.
    program = (
        "import time; from qmoe.runtime.runners.model_runner import ModelRunner as Runner\n"
        "from qmoe.tools.cli import main; run = Runner.execute_batch\n"
        "Runner.execute_batch = lambda *arguments: time.sleep(0.05) or run(*arguments); main()"
    )
    template = tmp_path / "template.jinja"
    source = "{% for message in messages %}{{ message.content }}{% endfor %}{{ ending }}"
    template.write_text(source, "utf-8-sig")  # the byte order mark must not reach the prompt
    options = ["--port", "0", "--threads", "1", "--max-context", "1000", "--chat-template", template]
    options += ["--chat-template-kwargs", '{"ending": "!"}']
    command = [sys.executable, "-c", program, "serve", model.directory.path, *options]
    environment = os.environ | {"QMOE_API_KEY": "other secret"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            port = re.fullmatch(r"Serving model at http://127\.0\.0\.1:(\d+)/v1\n", process.stderr.readline())
            server = ServerHandle(int(port[1]))
            assert server.request_json(create_chat_body())[0] == 401
            completions = server.create_client("secret").completions
            with pytest.raises(openai.BadRequestError, match="holds 1,000"):
                completions.create(model="any", prompt=[LETTER] * 1000)
            headers = {"Authorization": "Bearer secret"}
            _, response = server.request_json(create_chat_body(), headers=headers)
            assert response["usage"]["prompt_tokens"] == len("Is it warm?!")
            unstreamed, chunked = (
                server.send_request(UNLIMITED_BODY | {"stream": x}, headers=headers) for x in (False, True)
            )
            server.wait_for_sequence_count(2)
            process.send_signal(signal.SIGTERM)
            assert unstreamed.getresponse().status == 503
            assert b"shutting down" in chunked.getresponse().read()
            assert (process.wait(TIMEOUT_SECONDS), process.stderr.read()) == (0, "")
        finally:
            process.kill()
