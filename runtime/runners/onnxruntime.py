"""Runs a graph through its standard inputs: rectangular batches, with the states as tensors.

It serves ONNX Runtime's providers, and qmoe's kernels where standard operators keep a state.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from ..cache.device import Binding
from ..cache.sequence_cache import group_caches
from ..cache.tensor_cache import PassExtent
from .forward_batch import BatchEntry
from .model_runner import ModelRunner


class OrtRunner(ModelRunner):
    """Entries of one token share a pass, and each longer entry has its own."""

    def compute_outputs(self, token_ids: list[int], names: Sequence[str]) -> list[np.ndarray]:
        """These further outputs of the graph, from one pass over a new sequence."""
        cache = self.create_cache()
        binding = group_caches([cache]).binding
        for name in names:
            binding.request_output(name)
        self._run_rectangle([BatchEntry(cache, token_ids, range(len(token_ids)))])
        outputs = binding.get_outputs()
        return [outputs[name].numpy() for name in names]

    def _execute_entries(self, entries: Sequence[BatchEntry]) -> list[np.ndarray]:
        passes: list[list[BatchEntry]] = [[]]
        for entry in entries:
            if len(entry.token_ids) == 1:
                passes[0].append(entry)
            else:
                passes.append([entry])
        logits: dict[int, np.ndarray] = {}
        for rows in filter(None, passes):
            logits.update(zip(map(id, rows), self._run_rectangle(rows), strict=True))
        return [logits[id(entry)][: len(entry.logits_indices)] for entry in entries]

    def _run_rectangle(self, entries: Sequence[BatchEntry]) -> np.ndarray:
        """One pass over entries of equal length. Returns at least one row of logits for each."""
        group = group_caches([entry.cache for entry in entries])
        token_ids = np.array([entry.token_ids for entry in entries], np.int64)
        past_lengths = np.array([entry.cache.length for entry in entries])
        indices = np.array(entries[0].logits_indices or [0], np.int64)  # an empty input would select all
        extent = PassExtent(int(past_lengths.max()), token_ids.shape[1])
        self._bind_tokens(group.binding, token_ids, past_lengths, indices)

        selects_logits = "logits_positions" in self.spec.inputs
        shape = (len(entries), len(indices) if selects_logits else extent.token_count)
        logits = np.empty((*shape, self.spec.vocabulary_size), self.spec.logits_dtype)
        top_logits = [entry.top_logits or 0 for entry in entries for _ in range(shape[1])]
        states = group.states.values()
        host_states = states if self.budget and not self.traits.is_gpu else ()
        self._reserve_pass(entries, logits, sum(state.get_growth_bytes(extent) for state in host_states))
        with ExitStack() as stack:
            for state in states:
                stack.enter_context(state.bind_state(group.binding, extent))
            self._run_pass(group.binding, entries, logits, top_logits)
        return logits if selects_logits else logits[:, indices]

    def _bind_tokens(
        self, binding: Binding, token_ids: np.ndarray, past_lengths: np.ndarray, logits_indices: np.ndarray
    ) -> None:
        (row_count, token_count), max_length = token_ids.shape, int(past_lengths.max())
        mask = np.ones((row_count, max_length + token_count), np.int64)
        if row_count > 1:
            mask[:, :max_length] = np.arange(max_length) >= max_length - past_lengths[:, None]
        inputs = {"input_ids": token_ids, "attention_mask": mask, "logits_positions": logits_indices}
        if "position_ids" in self.spec.inputs:
            inputs["position_ids"] = past_lengths[:, None] + np.arange(token_count)
        for name in self.spec.inputs:
            binding.bind_array(name, inputs[name])
