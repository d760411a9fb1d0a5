"""A request to the engine, and its state while it runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from ..cache.sequence_cache import SequenceCache
from ..runners.forward_batch import BatchEntry
from ..speculative.ngram import NgramProposer

# A sequence pauses when this many outputs are unread, and resumes when half of them are.
MAX_UNREAD_OUTPUTS = 64
RESUME_UNREAD_OUTPUTS = MAX_UNREAD_OUTPUTS // 2


@dataclass(frozen=True)
class GenerationRequest:
    prompt: list[int]
    max_tokens: int
    stop_tokens: frozenset[int]
    sample_token: Callable[[np.ndarray], int]  # called once per output token, in order, on an engine thread
    speculate: bool = True
    on_prefill: Callable[[int, int], None] | None = None  # (cached, total); called on the reader's thread
    top_logits: int | None = None  # how many of the largest logits `sample_token` needs exact; None for all
    cache_salt: str | None = None  # the partition of the prefix cache
    cache_prompt: bool = True  # False neither reads nor writes the prefix cache
    has_slow_sampler: bool = False  # `sample_token` runs on a worker thread, so that it delays no other
    on_prompt_logits: Callable[[np.ndarray, int], None] | None = None  # (logits, next token of the prompt)


class EndOfStream(NamedTuple):
    error: BaseException | None


class Sequence:
    """The engine's thread owns it, but for `output_queue` and the flags that its reader sets."""

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.token_ids = list(request.prompt)  # the prompt, then the output
        self.is_finished = request.max_tokens < 1
        self.error: BaseException | None = None
        # Outputs, callbacks for the reader to run, and last an EndOfStream.
        self.output_queue: SimpleQueue[Any] = SimpleQueue()
        self.listener: Callable[[], object] | None = None  # called after each put; must not block or raise
        self.ignore_backpressure = False
        self.process_id = 0  # of the process that submitted it; 0 until then
        self.is_sampling = False  # a worker thread may be in `process_logits`

        self.cache: SequenceCache | None = None  # None while it waits for admission
        self.reserved_length = 0
        self.checkpoint_lengths: list[int] = []  # ascending; at each, the prefix cache gets a copy
        self.awaited_length = 0  # of a prefix that a waiting sequence shares
        self.scored_length = 0  # prompt positions whose logits went to `on_prompt_logits`
        self.proposer: NgramProposer | None = None
        self.has_draft = False  # the cache may hold rejected draft tokens
        self.is_isolated = False  # a shared pass failed, so it runs alone until its next token
        self._is_paused = False

    @cached_property
    def prompt_array(self) -> np.ndarray:
        return np.array(self.request.prompt)

    @property
    def cached_length(self) -> int:
        return self.cache.length if self.cache else 0

    @property
    def remaining_token_count(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens - len(self.token_ids)

    @property
    def is_runnable(self) -> bool:
        max_unread = RESUME_UNREAD_OUTPUTS + 1 if self._is_paused else MAX_UNREAD_OUTPUTS
        self._is_paused = self.output_queue.qsize() >= max_unread and not self.ignore_backpressure
        return not (self._is_paused or self.is_sampling or self.is_finished)

    def process_logits(self, entry: "ScheduledEntry", logits: np.ndarray) -> None:
        """Sample the next token, and one more for each draft token that turns out to be right."""
        request, draft = self.request, entry.token_ids[len(entry.token_ids) - entry.draft_length :]
        prompt_row_count = len(logits) - entry.is_complete * (1 + len(draft))
        for row in logits[:prompt_row_count] if request.on_prompt_logits else ():
            self.scored_length += 1
            request.on_prompt_logits(row, request.prompt[self.scored_length])  # pyright: ignore
        for row, draft_token in zip(logits[prompt_row_count:], [*draft, None], strict=False):
            token = request.sample_token(row)
            self._append_token(token)
            if self.is_finished or token != draft_token:
                break

    def emit(self, output: Any) -> None:
        self.output_queue.put(output)
        if listener := self.listener:
            listener()

    def report_prefill(self) -> None:
        if self.request.on_prefill and len(self.token_ids) == len(self.request.prompt):
            self.emit(partial(self.request.on_prefill, self.cached_length, len(self.token_ids)))

    def fail(self, error: BaseException) -> None:
        self.error, self.is_finished = error, True

    @contextmanager
    def contain_errors(self) -> Iterator[None]:
        """An exception ends this sequence, and reaches only its reader."""
        try:
            yield
        except BaseException as error:
            self.fail(error)

    def _append_token(self, token: int) -> None:
        self.is_isolated = False
        if token not in self.request.stop_tokens:
            self.token_ids.append(token)
            self.emit(token)
            if self.proposer:
                self.proposer.append_token(token)
        if token in self.request.stop_tokens or not self.remaining_token_count:
            self.is_finished = True


@dataclass(slots=True, kw_only=True)
class ScheduledEntry(BatchEntry):
    sequence: Sequence
    is_complete: bool = True  # the pass reaches the sequence's last token, so a token is sampled
