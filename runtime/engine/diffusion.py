"""Generation by masked diffusion: each step runs the whole sequence and commits its most confident tokens."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Self, cast

import numpy as np

from ...custom_ops.errors import InputError
from ..cache.sequence_cache import SequenceCache
from ..runners.forward_batch import ForwardBatch
from .scheduler import Scheduler
from .sequence import GenerationRequest, ScheduledEntry, Sequence

# The length that LLaDA's instruction-tuned models are sampled with.
DEFAULT_BLOCK_LENGTH = 32


@dataclass(frozen=True)
class DenoisingSchedule:
    """The answer's blocks, filled from left to right, and how many tokens each step of a block commits."""

    blocks: tuple[tuple[int, ...], ...]

    @classmethod
    def plan(cls, length: int, steps: int | None = None, block_length: int | None = None) -> Self:
        """By default one token a step. Fewer steps are faster, and commit less confident tokens."""
        block_length = DEFAULT_BLOCK_LENGTH if block_length is None else block_length
        if block_length < 1:
            raise InputError(f"The block length is {block_length}. Use 1 or more.")
        count = math.ceil(length / block_length)
        steps = length if steps is None else min(steps, length)
        if steps < count:
            raise InputError(f"{count} blocks need at least {count} steps. Use more steps, or longer blocks.")
        sizes = [min(block_length, length - start) for start in range(0, length, block_length)]
        # Each block has one step; the others are shared out in proportion to its remaining tokens.
        bounds = np.cumsum([0, *(size - 1 for size in sizes)]) * (steps - count) // max(length - count, 1)
        shares = (np.diff(bounds) + 1).tolist()
        return cls(tuple(_split_evenly(size, share) for size, share in zip(sizes, shares, strict=True)))

    @property
    def length(self) -> int:
        return sum(map(sum, self.blocks))


class DiffusionSequence(Sequence):
    """Its outputs are the answer's tokens, each once all those before it are committed.

    `on_draft` gets the answer after each step, with None where it is still masked. With `outputs_drafts`,
    those lists are the outputs.
    """

    def __init__(
        self,
        request: GenerationRequest,
        mask_token: int,
        schedule: DenoisingSchedule,
        on_draft: Callable[[list[int | None]], None] | None = None,
        outputs_drafts: bool = False,
    ) -> None:
        super().__init__(request)
        self._mask_token, self._on_draft, self._outputs_drafts = mask_token, on_draft, outputs_drafts
        self._output_tokens: list[int | None] = [None] * schedule.length
        block_ends = accumulate(map(sum, schedule.blocks))
        # For each step, the end of its block and the number of tokens to commit.
        self._steps = deque(
            (end, n) for end, block in zip(block_ends, schedule.blocks, strict=True) for n in block
        )

    def make_entry(self, cache: SequenceCache) -> ScheduledEntry:
        """The whole sequence, with logits for the masked positions of the current block."""
        prompt, (block_end, _) = self.request.prompt, self._steps[0]
        token_ids = prompt + [self._mask_token if token is None else token for token in self._output_tokens]
        indices = [len(prompt) + index for index in range(block_end) if self._output_tokens[index] is None]
        return ScheduledEntry(cache, token_ids, indices, sequence=self)

    def process_logits(self, entry: ScheduledEntry, logits: np.ndarray) -> None:
        block_end, commit_count = self._steps.popleft()
        logits = logits.astype(np.float32, copy=False)
        logits[:, self._mask_token] = -np.inf
        tokens = [self.request.sample_token(row) for row in logits]
        for row in np.argsort(-_get_probabilities(logits, tokens), kind="stable")[:commit_count]:
            self._output_tokens[entry.logits_indices[row] - len(self.request.prompt)] = tokens[row]
        if self._outputs_drafts:
            self.emit(list(self._output_tokens))
        else:
            self._emit_committed_tokens()
        is_block_done = None not in self._output_tokens[:block_end]
        if not self._steps or (
            is_block_done and not self.request.stop_tokens.isdisjoint(self._output_tokens)
        ):
            self.is_finished = True

    def _emit_committed_tokens(self) -> None:
        if self._on_draft:
            self.emit(partial(self._on_draft, list(self._output_tokens)))
        for token in self._output_tokens[len(self.token_ids) - len(self.request.prompt) :]:
            if token is None or self.is_finished:
                break
            self._append_token(token)


class DiffusionScheduler(Scheduler):
    """Round robin, one sequence per pass: a pass is long already, and nothing is cached between passes."""

    def schedule_step(self) -> ForwardBatch[ScheduledEntry]:
        self.update_sequences()
        for sequence in self.sequences:
            if sequence.is_runnable:
                self.sequences = [*(other for other in self.sequences if other is not sequence), sequence]
                return ForwardBatch([cast(DiffusionSequence, sequence).make_entry(self._create_cache())])
        return ForwardBatch([])

    def complete_step(self, batch: ForwardBatch[ScheduledEntry], seconds: float) -> None:
        pass


def _get_probabilities(logits: np.ndarray, tokens: list[int]) -> np.ndarray:
    unnormalized_probs = np.exp(logits - logits.max(axis=1, keepdims=True))
    return unnormalized_probs[np.arange(len(tokens)), tokens] / unnormalized_probs.sum(axis=1)


def _split_evenly(total: int, part_count: int) -> tuple[int, ...]:
    quotient, remainder = divmod(total, part_count)
    return (quotient + 1,) * remainder + (quotient,) * (part_count - remainder)
