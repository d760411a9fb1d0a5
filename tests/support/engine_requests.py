"""Requests that record their logits, and a record of the passes that a runner executes."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from qmoe.runtime.engine.sequence import GenerationRequest
from qmoe.runtime.runners.model_runner import ModelRunner


def make_tokens(length, seed):
    return np.random.default_rng(seed).integers(3, 259, length).tolist()


class RecordingSampler:
    """Samples greedily, or follows a script, and keeps the logits that it was given."""

    def __init__(self, script=None):
        self.script, self.logits = script, []

    def __call__(self, logits):
        self.logits.append(logits.copy())
        return self.script[len(self.logits) - 1] if self.script else int(logits.argmax())


def make_request(prompt, max_tokens=6, script=None, **options):
    defaults = {"stop_tokens": frozenset(), "sample_token": RecordingSampler(script), "speculate": False}
    return GenerationRequest(prompt, max_tokens, **defaults | options)


@contextmanager
def record_passes():
    """Yields a list that gets, for each batch, the token count of each entry."""
    passes, execute_batch = [], ModelRunner.execute_batch

    def record(runner, batch):
        passes.append([len(entry.token_ids) for entry in batch.entries])
        return execute_batch(runner, batch)

    with mock.patch.object(ModelRunner, "execute_batch", record):
        yield passes
