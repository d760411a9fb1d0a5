"""One tiny model and its server, shared by the tests of the APIs."""

import pytest
from chatting.models import dictate
from chatting.serving import run_server
from chatting.templates import published


@pytest.fixture(scope="module")
def model(chat_model):
    return chat_model(published("qwen3"))


@pytest.fixture(scope="module")
def server(model):
    with run_server(model) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.create_client() as client:
        yield client


@pytest.fixture
def script(model, monkeypatch):
    """`script(*texts)` sets the next replies, of which the last repeats. It returns the list of prompts."""
    stream_chat = model.stream_chat
    monkeypatch.setattr(model, "engine", model.engine)  # restores it after the test

    def set_replies(*texts):
        prompts = []

        def stream_scripted_reply(prompt, **options):
            dictate(model, texts[min(len(prompts), len(texts) - 1)])
            stream = stream_chat(prompt, **options)
            prompts.append(model.tokenizer.codec.decode(model.encode(prompt, **options), False))
            return stream

        monkeypatch.setattr(model, "stream_chat", stream_scripted_reply)
        return prompts

    return set_replies
