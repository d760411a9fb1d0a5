"""`qmoe run`: what goes to which stream, and the chat in a terminal."""

import io
import json
import os
import select
import signal
import subprocess
import sys

import pytest
from chatting.models import dictate
from chatting.templates import published
from qmoe.runtime import loading

TURN = "<think>\nHm.\n</think>\n\nYes.\n\nAnd so."


@pytest.fixture
def model(chat_model, monkeypatch):
    """The model that the command loads."""
    model = dictate(chat_model(published("qwen3")), TURN)
    monkeypatch.setattr(loading, "load", lambda *arguments, **options: model)
    return model


def prompts(model):
    return [model.tokenizer.codec.decode(job.prompt, False) for job in model.engine.requests]


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_the_completion_goes_to_stdout_and_the_reasoning_to_stderr(qmoe, model, monkeypatch):
    outcome = qmoe("run", "DIR", "Hi")
    assert (outcome.status, outcome.out, outcome.err) == (0, "Yes.\n\nAnd so.\n", "Hm.\n\n")
    summary = json.loads(qmoe("run", "DIR", "Hi", "--json", "--stop", "so", "--stop", "\n\n").out)
    assert (summary["text"], summary["reasoning"], summary["finish_reason"]) == ("Yes.", "Hm.", "stop")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert qmoe("run", "DIR", "Hi").err.startswith("\x1b[2mH\x1b[22m")


def test_options_reach_the_model(qmoe, model):
    qmoe("run", "DIR", "Hi", "--think")
    qmoe("run", "DIR", "Hi", "--no-think", "--no-speculate")
    assert [prompt.endswith("</think>\n\n") for prompt in prompts(model)] == [False, True]
    assert [job.speculate for job in model.engine.requests] == [True, False]


def test_only_the_context_cuts_a_completion_by_default_and_that_is_said(qmoe, model):
    dictate(model, "a" * 300)
    outcome = qmoe("run", "DIR", "Hi")
    assert (outcome.out, outcome.err) == ("a" * 300 + "\n", "")
    outcome = qmoe("run", "DIR", "b" * (model.directory.context_length - 100), "--raw")
    assert outcome.out == "a" * 100 + "\n" and "cut where the model's context" in outcome.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_dash_is_the_whole_standard_input(qmoe, model, monkeypatch, encoding):
    pipe_in(monkeypatch, "Où\r\n\r\ndeux".encode(encoding))
    assert qmoe("run", "DIR", "-").status == 0
    assert prompts(model) == ["<|im_start|>user\nOù\n\ndeux<|im_end|>\n<|im_start|>assistant\n"]


def test_the_history_holds_the_completion_as_the_template_expects_it(qmoe, model, monkeypatch):
    pipe_in(monkeypatch, b"One\nTwo\n")
    qmoe("run", "DIR")
    assert "<|im_start|>assistant\nYes.\n\nAnd so.<|im_end|>\n<|im_start|>user\nTwo" in prompts(model)[1]


def test_a_long_prompt_shows_its_progress_on_a_terminal(qmoe, tiny_export, monkeypatch):
    arguments = ("run", tiny_export("qwen3_moe"), "--max-tokens", 1)
    assert "Reading" not in qmoe(*arguments, "a" * 1100).err
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "Reading the prompt" in qmoe(*arguments, "a" * 1100).err
    assert "Reading" not in qmoe(*arguments, "a").err


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_in_a_terminal_ctrl_c_ends_the_completion_and_the_up_arrow_recalls_a_message(tiny_export):
    # The model's stop tokens are taken away, so that only Ctrl-C ends a reply.
    program = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from qmoe.runtime.model import Model; from qmoe.tools.cli import main\n"
        "Model.stop_tokens, start = frozenset(), Model.stream_chat\n"
        "def told(model, turns, **options):\n"
        "    print('ASKED', [turn['content'] for turn in turns[::2]], file=sys.stderr, flush=True)\n"
        "    return start(model, turns, **options)\n"
        "Model.stream_chat = told; main()"
    )
    master_fd, slave_fd = os.openpty()
    command = [sys.executable, "-c", program, "run", tiny_export("qwen3_moe"), "--threads", "1"]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    chat = subprocess.Popen(command, stdin=slave_fd, stderr=slave_fd, stdout=subprocess.PIPE, env=environment)

    def wait_for(text):
        received = b""
        while text not in received:
            assert select.select([master_fd], [], [], 120)[0], received
            received += os.read(master_fd, 4096)

    try:
        for keys, expected_output in ((b"Hi!\x7f\r", b"ASKED ['Hi']"), (b"\x1b[A\r", b"ASKED ['Hi', 'Hi']")):
            wait_for(b"\x1b[?25h")  # the cursor is shown once the line is ready
            os.write(master_fd, keys)
            wait_for(expected_output)
            os.read(chat.stdout.fileno(), 1 << 16)
            chat.send_signal(signal.SIGINT)
        wait_for(b"\x1b[?25h")
        os.write(master_fd, b"\x04")
        assert chat.wait(120) == 0
    finally:
        chat.kill()
        chat.communicate()
        os.close(master_fd)
        os.close(slave_fd)


def test_a_gguf_model_gets_advice_that_works(qmoe, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for path in (tmp_path / "model.gguf", tmp_path):
        outcome = qmoe("run", path, "Hi")
        assert outcome.status == 2
        assert "GGUF model, which qmoe does not read. Export the safetensors" in " ".join(outcome.err.split())
