"""Runs ragged batches on qmoe's kernels, with every state in the native library."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from .forward_batch import MAX_SCORED_PAIRS, BatchEntry
from .model_runner import ModelRunner

# A pass with an indexer is split above this many (token, key) pairs, which bounds its score tensors.
MAX_RAGGED_SCORED_PAIRS = 4 * MAX_SCORED_PAIRS


class NativeRunner(ModelRunner):
    """One pass takes all entries back to back, so it reads each weight once."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._binding, self._binding_lock = self.layout.create_binding(), threading.Lock()
        self._binding.bind_array("attention_mask", np.empty((1, 0), np.int64))  # a ragged pass ignores it

    def _execute_entries(self, entries: Sequence[BatchEntry]) -> list[np.ndarray]:
        if self.traits.has_indexer and len(entries) > 1:
            # An indexer scores each token against as many keys as the longest sequence has.
            max_length = max(entry.cache.length + len(entry.token_ids) for entry in entries)
            if max_length * sum(len(entry.token_ids) for entry in entries) > MAX_RAGGED_SCORED_PAIRS:
                half = len(entries) // 2
                return self._execute_entries(entries[:half]) + self._execute_entries(entries[half:])
        token_ids, positions, top_logits, logits_slices = [], [], [], []
        for entry in entries:
            logits_slices.append(slice(len(positions), len(positions) + len(entry.logits_indices)))
            positions += [len(token_ids) + index for index in entry.logits_indices]
            top_logits += [entry.top_logits or 0] * len(entry.logits_indices)
            token_ids += entry.token_ids
        if not positions:  # an empty input would select all
            positions, top_logits = [0], [1]
        logits = np.empty((1, len(positions), self.spec.vocabulary_size), self.spec.logits_dtype)
        self._reserve_pass(entries, logits)
        with self._binding_lock:
            self._binding.bind_array("input_ids", np.array([token_ids], np.int64))
            self._binding.bind_array("logits_positions", np.array(positions, np.int64))
            self._run_pass(self._binding, entries, logits, top_logits)
        return [logits[0, rows] for rows in logits_slices]
