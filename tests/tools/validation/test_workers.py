"""`--threads` limits PyTorch too, and no pool spins."""

import threading
import time

import pytest
import torch
from qmoe.export.verification.layerwise import StreamedExperts
from qmoe.tools import validate
from qmoe.tools.validation import pipeline, runs
from qmoe.tools.validation.workers import WorkerPool


@pytest.mark.parametrize(("asked", "used"), [(1, 1), (2, 2), (None, 3)])
def test_no_more_experts_are_computed_at_once_than_threads_allow(tiny_export, monkeypatch, asked, used):
    directory, project_up, load = tiny_export("qwen3_moe"), StreamedExperts.project_up, runs.load
    active, counts, inner_threads, models = set(), set(), set(), []

    def spy(*arguments):
        active.add(threading.get_ident())
        time.sleep(0.001)  # lets any other thread that may start do so
        counts.add(len(active))
        inner_threads.add(torch.get_num_threads())
        active.remove(threading.get_ident())
        return project_up(*arguments)

    monkeypatch.setattr(StreamedExperts, "project_up", spy)
    monkeypatch.setattr(pipeline, "get_default_thread_count", lambda: 3)
    monkeypatch.setattr(runs, "load", lambda *a, **k: models.append(load(*a, **k)) or models[-1])
    before = torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        validate(directory, windows=1, threads=asked)
        assert (max(counts), inner_threads, torch.get_num_threads()) == (used, {1}, 5)
    finally:
        torch.set_num_threads(before)
    options = models[0].runner.session.get_session_options()
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


@pytest.mark.parametrize("failing", ["a pass", "between"])
def test_an_error_ends_all_the_passes_and_reaches_the_caller(failing):
    def step(where):
        if where == failing:
            raise KeyError(where)

    passes = [lambda wait: (wait(), wait()), lambda wait: (wait(), step("a pass"), wait())]
    with WorkerPool.start(1) as workers, pytest.raises(KeyError, match=failing):
        workers.run_in_lockstep(passes, lambda: step("between"))
