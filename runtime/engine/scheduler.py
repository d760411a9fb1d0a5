"""Decides what each forward pass computes. It runs no model and samples nothing."""

import bisect
from collections.abc import Callable
from contextlib import suppress

from ...custom_ops.errors import InputError
from ..cache.memory_manager import MemoryManager, Reservation
from ..cache.prefix_cache import MAX_ENTRIES, PrefixMatch, get_common_length
from ..cache.sequence_cache import SequenceCache
from ..runners.forward_batch import ForwardBatch, RunnerTraits
from ..speculative.cost_model import CostModel, GpuCostModel
from ..speculative.ngram import NgramProposer
from .sequence import EndOfStream, ScheduledEntry, Sequence

MAX_RUNNING = 64
# Memory is reserved this many tokens ahead of a sequence, since most end long before `max_tokens`.
RESERVATION_STEP = 256
# A prompt waits for a running prompt with which it shares at least this many tokens.
MIN_SHARED_LENGTH = 64
# A chat template may rewrite the end of its own prompt at the next turn, as thinking models' do. A recurrent
# state cannot be truncated, so it is checkpointed this many tokens before the end, and at an interval.
REWRITTEN_TAIL = 8
CHECKPOINT_INTERVAL = 4096
# Bounds the logits of a pass for a request that scores its prompt.
MAX_SCORED_CHUNK = 64


class Scheduler:
    """Continuous batching for autoregressive models. Only the engine's thread calls it."""

    def __init__(
        self,
        traits: RunnerTraits,
        memory: MemoryManager,
        create_cache: Callable[[], SequenceCache],
        get_token_budget: Callable[[bool], int],
    ) -> None:
        self._traits, self._memory, self.prefix_cache = traits, memory, memory.prefix_cache
        self._create_cache, self._get_token_budget = create_cache, get_token_budget
        self._cost_model = GpuCostModel() if traits.is_gpu else CostModel()
        self.sequences: list[Sequence] = []  # in order of arrival; those with a cache are running
        self.preemption_count = 0
        self._refused_admission: list[Sequence] = []  # the last refusal: the candidate and who was running
        # Without batch invariance, a repeated prompt repeats its last pass, so that it gets the same bits.
        self._last_pass_starts: dict[int, int] = {}

    def schedule_step(self) -> ForwardBatch[ScheduledEntry]:
        """Every decoding sequence's next token, and prefill chunks. It is empty if nothing can run."""
        while True:
            self.update_sequences()
            runnable = [sequence for sequence in self.sequences if sequence.is_runnable]
            runnable = next(([sequence] for sequence in runnable if sequence.is_isolated), runnable)
            self._extend_reservations(runnable)
            self._admit_sequences(runnable)
            if not any(sequence.error for sequence in runnable):  # a failed admission frees its slot
                break
        decoding, prefilling = [], []
        for sequence in [sequence for sequence in runnable if sequence.cache][:MAX_RUNNING]:
            (decoding if self._is_decoding(sequence) else prefilling).append(sequence)
        entries = [self._make_decode_entry(x, 0 if prefilling else len(decoding)) for x in decoding]
        if prefilling:
            entries += self._schedule_prefill(prefilling, self._get_token_budget(bool(decoding)))
        return ForwardBatch(entries)

    def update_sequences(self) -> None:
        """Remove rejected draft tokens from the caches, and free the sequences that have finished."""
        for sequence in [sequence for sequence in self.sequences if not sequence.is_sampling]:
            self._update_cache(sequence)

    def complete_step(self, batch: ForwardBatch[ScheduledEntry], seconds: float) -> None:
        """Call after the pass, before its logits are processed."""
        for entry in batch.entries:
            sequence = entry.sequence
            if entry.cache.length <= len(sequence.request.prompt):
                with sequence.contain_errors():
                    self._record_prefill(entry)
            elif len(batch.entries) == 1 and len(entry.token_ids) <= 2 * self._cost_model.max_draft_length:
                self._cost_model.record_pass(len(entry.token_ids), seconds)

    def abort_step(self, batch: ForwardBatch[ScheduledEntry], error: Exception) -> None:
        """A failed pass invalidates its caches. Its sequences run again alone, to find the one at fault."""
        for entry in batch.entries:
            entry.sequence.cache, entry.sequence.is_isolated = None, True
            if len(batch.entries) == 1:
                entry.sequence.fail(error)

    def _update_cache(self, sequence: Sequence) -> None:
        cache, length = sequence.cache, len(sequence.token_ids)
        if cache and sequence.has_draft:
            with sequence.contain_errors():
                cache.truncate(cache.get_rollback_length(length - 1))
        sequence.has_draft = False
        if sequence.is_finished:
            self._free_sequence(sequence)
            self.sequences.remove(sequence)
            sequence.emit(EndOfStream(sequence.error))
        elif cache and length > len(sequence.request.prompt) and self._traits.rope.needs_recompute(length):
            sequence.cache = None

    def _free_sequence(self, sequence: Sequence) -> None:
        """Move the sequence's cache to the prefix cache."""
        cache, sequence.cache, request = sequence.cache, None, sequence.request
        self._refused_admission = []
        if cache and cache.length and request.cache_prompt and not sequence.error:
            with suppress(MemoryError, InputError):  # the output is complete, and caching is optional
                cache.compact()
                self.prefix_cache.insert_prefix(request.cache_salt, sequence.token_ids, cache)

    def _extend_reservations(self, runnable: list[Sequence]) -> None:
        """Reserve more for the sequences that have used up their memory. Preempt the newest if that fails."""
        for sequence in runnable:
            if sequence.cache and len(sequence.token_ids) > sequence.reserved_length:
                sequence.reserved_length = _get_target_length(sequence)
                while not self._try_reserve() and len(running := self._get_running()) > 1:
                    if not self._preempt_paused(runnable) and not self._preempt(running[-1]):
                        break

    def _admit_sequences(self, runnable: list[Sequence]) -> None:
        """Start waiting sequences in order of arrival, while they fit."""
        waiting = [sequence for sequence in runnable if not sequence.cache]
        for sequence in waiting[: max(0, MAX_RUNNING - len(runnable) + len(waiting))]:
            with sequence.contain_errors():
                if not self._wait_for_shared_prefix(sequence) and not self._try_admit(sequence, runnable):
                    return

    def _try_admit(self, sequence: Sequence, runnable: list[Sequence]) -> bool:
        attempt = [sequence, *(other for other in runnable if other.cache)]
        if attempt == self._refused_admission and len(attempt) > 1:
            return False
        self._memory.check_prompt(len(sequence.token_ids))
        sequence.reserved_length = _get_target_length(sequence)
        while True:
            cached_length = self._match_prefix(sequence).cached_length
            candidate = Reservation(0, cached_length, sequence.reserved_length)
            if self._try_reserve(candidate) or not self._get_running():
                if (match := self._match_prefix(sequence)).cached_length == cached_length:  # not evicted
                    self._start_sequence(sequence, match)
                    return True
            elif not self._preempt_paused(runnable):
                self._refused_admission = attempt
                return False

    def _start_sequence(self, sequence: Sequence, match: PrefixMatch) -> None:
        sequence.cache = self.prefix_cache.acquire_cache(match) or self._create_cache()
        length, lengths = len(sequence.request.prompt), set()
        if disk_cache := self.prefix_cache.disk_cache:
            sequence.cache, lengths = disk_cache.restore_prefix(
                sequence.request.cache_salt,
                sequence.token_ids,
                self._get_max_match_length(sequence),
                sequence.cache,
            )
            lengths.update(range(0, length, CHECKPOINT_INTERVAL))
        cached_length = sequence.cache.length
        if match.common_length > cached_length + REWRITTEN_TAIL:
            lengths.add(match.common_length)
        if self._traits.is_recurrent:
            lengths |= {length - REWRITTEN_TAIL, *range(0, length, CHECKPOINT_INTERVAL)}
        elif self._traits.is_paged:  # pages are shared and not copied, so others can use the prompt at once
            lengths.add(length)
        is_cached = sequence.request.cache_prompt and len(sequence.token_ids) == length
        sequence.checkpoint_lengths = sorted(x for x in lengths if is_cached and x > cached_length)
        sequence.report_prefill()

    def _match_prefix(self, sequence: Sequence) -> PrefixMatch:
        max_length = self._get_max_match_length(sequence)
        return self.prefix_cache.match_prefix(sequence.request.cache_salt, sequence.token_ids, max_length)

    def _get_max_match_length(self, sequence: Sequence) -> int:
        request, token_ids = sequence.request, sequence.token_ids
        max_length = len(token_ids) - 1
        if not self._traits.is_batch_invariant:
            max_length = self._last_pass_starts.get(_hash_prompt(sequence), max_length)
        if request.on_prompt_logits and sequence.scored_length < len(request.prompt) - 1:
            max_length = min(max_length, sequence.scored_length)
        return max_length * request.cache_prompt

    def _wait_for_shared_prefix(self, sequence: Sequence) -> bool:
        """Whether a running prompt will soon put a prefix of this one in the prefix cache."""
        request = sequence.request
        for leader in self._get_running() if request.cache_prompt and not sequence.is_isolated else ():
            cache, salt, prompt = leader.cache, leader.request.cache_salt, leader.request.prompt
            if not (cache and cache.length < len(prompt) == len(leader.token_ids) and leader.is_runnable):
                continue
            is_shared = leader.request.cache_prompt and salt == request.cache_salt
            length = get_common_length(leader.prompt_array, sequence.prompt_array) if is_shared else 0
            if length < MIN_SHARED_LENGTH or not self._traits.rope.has_same_frequencies(length, len(prompt)):
                continue
            if cache.length < length:
                if length not in leader.checkpoint_lengths:
                    bisect.insort(leader.checkpoint_lengths, length)
                leader.awaited_length = max(leader.awaited_length, length)
                return True
            if cache.get_rollback_length(length) > self._match_prefix(sequence).cached_length + 1:
                self.prefix_cache.insert_prefix(salt, prompt, cache.copy())
        return False

    def _get_running(self) -> list[Sequence]:
        return [sequence for sequence in self.sequences if sequence.cache]

    def _try_reserve(self, *candidates: Reservation) -> bool:
        running = [
            Reservation(x.cache.nbytes, x.cache.length, x.reserved_length) for x in self.sequences if x.cache
        ]
        return self._memory.try_reserve([*running, *candidates])

    def _preempt_paused(self, runnable: list[Sequence]) -> bool:
        return any(self._preempt(x) for x in reversed(self._get_running()) if x not in runnable)

    def _preempt(self, sequence: Sequence) -> bool:
        """The sequence waits again. It resumes from the prefix cache, or recomputes its tokens."""
        if sequence.is_sampling:
            return False
        self._free_sequence(sequence)
        self.preemption_count += 1
        return True

    def _is_decoding(self, sequence: Sequence) -> bool:
        """A rejected draft can leave a recurrent model several tokens behind."""
        length = len(sequence.token_ids)
        max_lag = min(
            2 * self._cost_model.max_draft_length, 1 + self._traits.rope.get_max_draft_length(length)
        )
        return sequence.cached_length >= max(len(sequence.request.prompt), length - max_lag)

    def _make_decode_entry(self, sequence: Sequence, row_count: int) -> ScheduledEntry:
        """`row_count` is the size of a pass that only decodes, and 0 for one that is full of prefill."""
        assert sequence.cache
        token_ids = sequence.token_ids[sequence.cache.length :]
        draft = self._select_draft(sequence, len(token_ids), row_count) if sequence.request.speculate else []
        sequence.has_draft = bool(draft)
        indices = range(len(token_ids) - 1, len(token_ids) + len(draft))
        top_logits = sequence.request.top_logits
        return ScheduledEntry(
            sequence.cache, token_ids + draft, indices, top_logits, len(draft), sequence=sequence
        )

    def _select_draft(self, sequence: Sequence, known_count: int, row_count: int) -> list[int]:
        traits, costs = self._traits, self._cost_model
        is_supported = (traits.is_batch_invariant or traits.is_gpu) and (row_count == 1 or traits.is_ragged)
        if not (is_supported and row_count) or known_count > costs.max_draft_length:
            return []
        if sequence.proposer is None:
            sequence.proposer = NgramProposer(sequence.token_ids[:-1])
            sequence.proposer.append_token(sequence.token_ids[-1])
        max_length = min(costs.max_draft_length, traits.rope.get_max_draft_length(len(sequence.token_ids)))
        proposal = sequence.proposer.propose_tokens(min(max_length, sequence.remaining_token_count - 1))
        if row_count == 1:
            return costs.select_draft(proposal, known_count, traits.is_recurrent)
        return costs.select_batch_draft(proposal, row_count, traits.is_recurrent)

    def _schedule_prefill(self, sequences: list[Sequence], budget: int) -> list[ScheduledEntry]:
        """The oldest prompt gets half of the budget, and the rest goes to those with the least work left.

        The budget measures time: a token counts for more the longer its context is.
        """
        parity_length, oldest = self._traits.attention_parity_length, sequences[0]

        def get_token_cost(sequence: Sequence) -> int:
            return parity_length + sequence.cached_length

        def get_remaining_cost(sequence: Sequence) -> int:
            start = sequence.cached_length
            end = sequence.awaited_length if sequence.awaited_length > start else len(sequence.token_ids)
            return (end - start) * (parity_length + (start + end) // 2)

        order = sorted(sequences, key=get_remaining_cost)
        unit_cost, entries = get_token_cost(order[0]), []
        reserved = 0 if order[0] is oldest else budget // 2
        for sequence in order:
            reserved *= sequence is not oldest
            weight = max(1, get_token_cost(sequence) / unit_cost)
            max_length = max(int((budget - reserved) / weight), int(sequence is oldest))
            if max_length < 1:
                continue
            entry = self._make_prefill_entry(sequence, max_length)
            # Without ragged passes, each further chunk reads the weights again.
            if self._traits.is_ragged or entry.is_complete or sequence is oldest or not entries:
                entries.append(entry)
                budget -= round(len(entry.token_ids) * weight)
        return entries

    def _make_prefill_entry(self, sequence: Sequence, max_length: int) -> ScheduledEntry:
        assert sequence.cache
        request, start, total = sequence.request, sequence.cache.length, len(sequence.token_ids)
        is_scored = request.on_prompt_logits and sequence.scored_length < len(request.prompt) - 1
        if sequence.checkpoint_lengths:
            max_length = min(max_length, sequence.checkpoint_lengths[0] - start)
        if is_scored:
            max_length = min(max_length, MAX_SCORED_CHUNK)
        target_length = self._traits.rope.get_recompute_target(start, len(request.prompt), total)
        length = self._traits.get_chunk_length(start, target_length, max_length)
        is_complete = start + length == total
        indices = range(sequence.scored_length - start if is_scored else length - is_complete, length)
        return ScheduledEntry(
            sequence.cache,
            sequence.token_ids[start : start + length],
            indices,
            None if is_scored else request.top_logits,
            sequence=sequence,
            is_complete=is_complete,
        )

    def _record_prefill(self, entry: ScheduledEntry) -> None:
        sequence, cache = entry.sequence, entry.cache
        sequence.report_prefill()
        if due_count := bisect.bisect(sequence.checkpoint_lengths, cache.length):
            del sequence.checkpoint_lengths[:due_count]
            self.prefix_cache.insert_prefix(sequence.request.cache_salt, sequence.token_ids, cache.copy())
        if entry.is_complete and not self._traits.is_batch_invariant:
            self._last_pass_starts[_hash_prompt(sequence)] = cache.length - len(entry.token_ids)
            if len(self._last_pass_starts) > MAX_ENTRIES:
                del self._last_pass_starts[next(iter(self._last_pass_starts))]


def _get_target_length(sequence: Sequence) -> int:
    return len(sequence.token_ids) + min(RESERVATION_STEP, sequence.remaining_token_count)


def _hash_prompt(sequence: Sequence) -> int:
    return hash((sequence.request.cache_salt, *sequence.token_ids))
