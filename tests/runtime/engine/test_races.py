"""Interleavings of the reader's, the samplers' and the engine's threads, each forced deterministically."""

import multiprocessing
import os
import threading
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from engine_requests import RecordingSampler, make_request, make_tokens
from qmoe.runtime.engine.scheduler import Scheduler
from qmoe.runtime.threads import DaemonPool
from qmoe.tools import load

EXPORT = Path(__file__).parents[2] / "fixtures" / "format-2"
TIMEOUT_SECONDS = 10


@pytest.fixture
def model():
    return load(EXPORT, threads=1)


def test_a_rejected_draft_is_removed_if_its_sampler_returns_during_scheduling(model, passes, monkeypatch):
    is_released, update_sequences = threading.Event(), Scheduler.update_sequences

    class BlockingSampler(RecordingSampler):
        def __call__(self, logits):
            assert is_released.wait(TIMEOUT_SECONDS)
            return super().__call__(logits)

    def update_then_finish_sampling(scheduler):
        update_sequences(scheduler)
        is_released.set()
        model.engine._samplers.wait_until_idle()
        is_released.clear()

    monkeypatch.setattr(Scheduler, "update_sequences", update_then_finish_sampling)
    text = make_tokens(30, 0)
    prompt, script = text + text[:20], text[20:23] + make_tokens(9, 1)
    sampler = BlockingSampler(script)
    request = make_request(prompt, len(script), sample_token=sampler, speculate=True, has_slow_sampler=True)
    assert model.engine.generate_all([request]) == [script]
    assert passes[1][0] > 3  # the draft is longer than its accepted part
    expected = model.runner.compute_logits(model.runner.create_cache(), prompt + script[:-1], len(script))
    np.testing.assert_array_equal(sampler.logits, expected)


def test_the_engine_still_runs_after_a_keyboard_interrupt_during_submission(model):
    with (
        mock.patch.object(DaemonPool, "submit", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        next(model.engine.create_stream(make_request([5, 6])))
    stream, has_output = model.engine.create_stream(make_request([5, 6])), threading.Event()
    stream.sequence.listener = has_output.set
    stream.poll()
    assert has_output.wait(TIMEOUT_SECONDS) and len(list(stream)) == 6


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_the_last_pass_of_a_closed_stream_generates(model, monkeypatch):
    expected, is_executing = list(model.stream_tokens([7, 8], 5, temperature=0)), threading.Event()
    execute_batch = model.runner.execute_batch

    def execute_slowly(batch):
        if not is_executing.is_set():
            is_executing.set()
            time.sleep(0.3)
        return execute_batch(batch)

    def generate_in_child():
        assert list(model.stream_tokens([7, 8], 5, temperature=0)) == expected

    monkeypatch.setattr(model.runner, "execute_batch", execute_slowly)
    with closing(model.stream_tokens([5, 6], 200)) as stream:
        stream.poll()
        assert is_executing.wait(TIMEOUT_SECONDS)
    (child := multiprocessing.get_context("fork").Process(target=generate_in_child)).start()
    child.join(TIMEOUT_SECONDS)
    child.kill()
    assert child.exitcode == 0 and list(model.stream_tokens([7, 8], 5, temperature=0)) == expected
