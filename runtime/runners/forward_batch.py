"""The contract between a scheduler and a model runner."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ..cache.rope_scaling import DynamicRopeScaling
from ..cache.sequence_cache import SequenceCache

# A sparse indexer scores every pair of a new token and a key at once. Chunks shrink to stay within this many.
MAX_SCORED_PAIRS = 1 << 19
MIN_INDEXER_CHUNK = 32


@dataclass(slots=True)
class BatchEntry:
    """One sequence's part of a pass: a prefill chunk, or a decode token with any draft tokens."""

    cache: SequenceCache
    token_ids: list[int]  # their positions start at `cache.length`
    logits_indices: Sequence[int]  # into `token_ids`
    top_logits: int | None = None  # how many of a row's largest logits must be exact; None for all
    draft_length: int = 0  # trailing tokens that `cache.truncate` may have to remove after the pass


Entry = TypeVar("Entry", bound=BatchEntry, covariant=True)


@dataclass(slots=True)
class ForwardBatch(Generic[Entry]):
    entries: Sequence[Entry]

    @property
    def token_ids(self) -> list[int]:
        return [token for entry in self.entries for token in entry.token_ids]


@dataclass(frozen=True)
class RunnerTraits:
    """What a scheduler needs to know about a runner and its model."""

    is_ragged: bool = False  # one pass takes a different number of tokens from each sequence
    is_batch_invariant: bool = False  # a token's logits have the same bits in any chunk or batch
    is_gpu: bool = False
    is_paged: bool = False
    is_recurrent: bool = False
    has_indexer: bool = False
    rope: DynamicRopeScaling = field(default_factory=DynamicRopeScaling)
    # The context length at which a token's attention costs as much as its experts.
    attention_parity_length: int = 4096

    def get_chunk_length(self, cached_length: int, total_length: int, max_length: int) -> int:
        """The next pass's tokens, from `cached_length` to `total_length`. RoPE may exceed `max_length`."""
        if self.has_indexer:
            max_length = min(
                max_length, max(MIN_INDEXER_CHUNK, MAX_SCORED_PAIRS // (cached_length + max_length))
            )
        min_length = self.rope.get_min_chunk_length(cached_length, total_length)
        return min(max(max_length, min_length), total_length - cached_length)
