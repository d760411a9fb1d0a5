"""The base of the model runners, which are the only way to a session."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime as ort

from ...custom_ops.errors import InputError
from ...custom_ops.native.sequence_cache import get_calibration_tokens
from ...custom_ops.native.session import NativeSession, SequenceInput
from ..cache.device import Binding
from ..cache.memory_budget import MemoryBudget
from ..cache.sequence_cache import CacheLayout, SequenceCache
from ..model_format.footprint import MemoryFootprint
from ..model_format.spec import ModelSpec
from .forward_batch import BatchEntry, ForwardBatch, RunnerTraits

if TYPE_CHECKING:
    from .sessions import Session

# Long enough to give each expert many rows, short enough to bound the activations' memory.
PREFILL_CHUNK = 512
# From this many rows on, an expert's GEMM is bound by arithmetic, and a longer pass is no more efficient.
SATURATING_ROWS_PER_EXPERT = 32
MIN_MIXED_CHUNK = 128
_LOGITS_COPIES = 2  # the caller makes one


class ModelRunner(ABC):
    def __init__(
        self,
        session: "Session",
        spec: ModelSpec,
        layout: CacheLayout,
        traits: RunnerTraits,
        budget: MemoryBudget | None,
        native_session: NativeSession | None,  # None if qmoe's kernels run no part of the graph
    ) -> None:
        self.session, self.spec, self.layout, self.traits = session, spec, layout, traits
        self.budget, self.native_session = budget, native_session
        self.footprint = MemoryFootprint(spec)

    def create_cache(self) -> SequenceCache:
        return SequenceCache(self.layout)

    def execute_batch(self, batch: ForwardBatch[BatchEntry]) -> list[np.ndarray]:
        """Append each entry's tokens to its cache. Returns `[len(logits_indices), vocabulary]` per entry.

        After an exception, the entries' caches are invalid.
        """
        logits = self._execute_entries(batch.entries)
        for entry in batch.entries if self.spec.states else ():
            entry.cache.snapshot_length = entry.cache.length if entry.draft_length else 0
            entry.cache.length += len(entry.token_ids)
        return logits

    def compute_logits(
        self, cache: SequenceCache, token_ids: Sequence[int] | np.ndarray, logits_count: int = 1
    ) -> np.ndarray:
        """Append tokens to one sequence, in chunks. Returns the logits of the last `logits_count`."""
        tokens, parts, start = np.asarray(token_ids).tolist(), [], 0
        total_length = cache.length + len(tokens)
        # Without states, all positions attend to each other in one pass.
        max_length = self.get_token_budget() if self.spec.states else len(tokens)
        while start < len(tokens):
            length = self.traits.get_chunk_length(cache.length, total_length, max_length)
            indices = range(max(len(tokens) - logits_count - start, 0), length)
            parts += self.execute_batch(
                ForwardBatch([BatchEntry(cache, tokens[start : start + length], indices)])
            )
            start += length
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def decode_tokens(
        self, caches: Sequence[SequenceCache], token_ids: Iterable[int], top_logits: int | None = None
    ) -> np.ndarray:
        """Append one token to each sequence. Returns a row of logits for each."""
        pairs = zip(caches, token_ids, strict=True)
        entries = [BatchEntry(cache, [int(token)], [0], top_logits) for cache, token in pairs]
        return np.concatenate(self.execute_batch(ForwardBatch(entries)))

    def get_token_budget(self, has_decode_tokens: bool = False) -> int:
        """The prefill tokens of one pass."""
        if self.budget and self.budget.is_streaming:  # each pass reads the missing experts from the disk
            may_extend = self.traits.is_batch_invariant and not has_decode_tokens
            return self.budget.get_max_chunk_length() if may_extend else PREFILL_CHUNK
        if not (has_decode_tokens and self.traits.is_ragged):
            return PREFILL_CHUNK
        # The shortest pass that is compute bound, so that as many decode steps as possible share one.
        sparsity = max((node.experts // node.top_k for node in self.spec.experts), default=0)
        return min(PREFILL_CHUNK, max(MIN_MIXED_CHUNK, SATURATING_ROWS_PER_EXPERT * sparsity))

    def calibrate_cache(self, context_length: int) -> None:
        """Let the native library scale each layer's int8 cache, and choose its type. Call before any pass."""
        cache, cache_type = self.create_cache(), self.layout.cache_type
        if cache.handle and cache_type in ("auto", "int8") and self.spec.attention:
            token_ids = get_calibration_tokens(self.spec.vocabulary_size, context_length)
            types = cache.handle.calibrate(
                lambda: self.compute_logits(cache, token_ids), len(self.spec.attention)
            )
            if cache_type == "auto":
                self.footprint = replace(self.footprint, layer_cache_types=types)
                if self.budget:
                    self.budget.footprint = replace(self.budget.footprint, layer_cache_types=types)

    def warm_up(self, max_length: int) -> None:
        with self.layout.device.enter_warm_up() as token_counts:
            for count in (count for count in token_counts if count <= max_length):
                self.execute_batch(ForwardBatch([BatchEntry(self.create_cache(), [0] * count, [0])]))

    def check_tokens(self, token_ids: Sequence[int]) -> None:
        if len(token_ids) == 0:
            raise InputError("The prompt is empty. Give it some text.")
        if min(token_ids) < 0 or max(token_ids) >= self.spec.vocabulary_size:
            raise InputError(
                f"Token ids run from {min(token_ids)} to {max(token_ids)}, but the model has "
                f"{self.spec.vocabulary_size:,}. Use the model's own tokenizer."
            )

    @abstractmethod
    def _execute_entries(self, entries: Sequence[BatchEntry]) -> list[np.ndarray]: ...

    def _reserve_pass(self, entries: Sequence[BatchEntry], logits: np.ndarray, state_bytes: int = 0) -> None:
        if self.budget:
            length = max(entry.cache.length + len(entry.token_ids) for entry in entries)
            nbytes = self.budget.get_pass_bytes(len(entries), sum(len(entry.token_ids) for entry in entries))
            nbytes += state_bytes + _LOGITS_COPIES * logits.nbytes
            self.budget.reserve_bytes(nbytes, f"Continuing to {length:,} tokens")

    def _run_pass(
        self, binding: Binding, entries: Sequence[BatchEntry], logits: np.ndarray, top_logits: Sequence[int]
    ) -> None:
        """Run with the bound inputs, into `logits`. `top_logits` has a count per row, with 0 for all."""
        binding.bind_output("logits", ort.OrtValue.ortvalue_from_numpy(logits))
        native = self.native_session
        if native is None or self.traits.is_gpu:
            with native.translate_errors() if native else nullcontext():
                return binding.run(None)
        sequences = [
            SequenceInput(entry.cache.handle, len(entry.token_ids), entry.draft_length > 0)
            for entry in entries
            if entry.cache.handle
        ]
        with native.prepare_run(sequences, top_logits) as options:
            if self.budget and sum(len(entry.token_ids) - 1 for entry in entries) > PREFILL_CHUNK:
                options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
            binding.run(options)
