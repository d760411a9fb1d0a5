"""The caches of earlier sequences, from which a prompt with the same prefix continues."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .disk_cache import DiskPrefixCache
from .rope_scaling import DynamicRopeScaling
from .sequence_cache import SequenceCache

MAX_ENTRIES = 64


@dataclass(frozen=True, eq=False)
class PrefixEntry:
    salt: str | None
    token_ids: np.ndarray
    cache: SequenceCache


@dataclass(frozen=True)
class PrefixMatch:
    entry: PrefixEntry | None = None
    cached_length: int = 0  # the tokens that `entry` can supply
    common_length: int = 0  # the longest common prefix with any entry, which may exceed `cached_length`


class PrefixCache:
    """Keeps the most recently used sequences that fit in `limit_bytes`, and always the last one.

    An entry serves only prompts with the same `salt`.
    """

    def __init__(
        self,
        limit_bytes: int,
        rope: DynamicRopeScaling,
        is_cheap_to_copy: bool = True,
        disk_cache: DiskPrefixCache | None = None,
    ) -> None:
        self.disk_cache = disk_cache
        self.limit_bytes, self._rope, self._is_cheap_to_copy = limit_bytes, rope, is_cheap_to_copy
        self._entries: list[PrefixEntry] = []  # the least recently used first
        self.nbytes = 0

    def match_prefix(self, salt: str | None, token_ids: Sequence[int], max_length: int) -> PrefixMatch:
        """Find the entry that supplies the most of `token_ids[:max_length]`, and mark it as used."""
        prefix = np.array(token_ids[:max_length])
        common_lengths = {
            entry: get_common_length(entry.token_ids, prefix)
            for entry in reversed(self._entries)
            if entry.salt == salt and self._rope.has_same_frequencies(len(entry.token_ids), len(token_ids))
        }
        lengths = {entry: entry.cache.get_rollback_length(length) for entry, length in common_lengths.items()}
        common_length = max(common_lengths.values(), default=0)
        if not any(lengths.values()):
            return PrefixMatch(None, 0, common_length)
        best = max(lengths, key=lengths.__getitem__)
        self._entries = [*(entry for entry in self._entries if entry is not best), best]
        return PrefixMatch(best, lengths[best], common_length)

    def acquire_cache(self, match: PrefixMatch) -> SequenceCache | None:
        """A cache that holds the matched tokens, for the caller to extend."""
        if match.entry is None:
            return None
        if match.cached_length == match.entry.cache.length and not self._is_cheap_to_copy:
            self._set_entries([entry for entry in self._entries if entry is not match.entry])
            return match.entry.cache
        cache = match.entry.cache.copy()
        cache.truncate(match.cached_length)
        return cache

    def insert_prefix(self, salt: str | None, token_ids: Sequence[int], cache: SequenceCache) -> None:
        """Take ownership of `cache`, which holds a prefix of `token_ids`."""
        if not self._rope.has_same_frequencies(cache.length, len(token_ids)):
            return
        if self.disk_cache:
            self.disk_cache.store_prefix(salt, token_ids, cache)
        new = PrefixEntry(salt, np.array(token_ids[: cache.length]), cache)
        entries = [*(old for old in self._entries if not self._supersedes(new, old)), new]
        self._set_entries(entries[-MAX_ENTRIES:])
        self.evict_entries(self.limit_bytes, min_count=1)

    def evict_entries(self, max_bytes: int, min_count: int = 0) -> None:
        """Drop the least recently used entries, down to `max_bytes` or `min_count`."""
        while len(self._entries) > min_count and self.nbytes > max_bytes:
            self._set_entries(self._entries[1:])

    def clear(self) -> None:
        """Release all memory, including that of queued writes. Files stay."""
        self._set_entries([])
        if self.disk_cache:
            self.disk_cache.flush_writes()

    def _set_entries(self, entries: list[PrefixEntry]) -> None:
        self._entries = entries  # first, since a dropped entry's share of a page passes to the others
        self.nbytes = sum(entry.cache.nbytes for entry in entries)

    def _supersedes(self, new: PrefixEntry, old: PrefixEntry) -> bool:
        """Whether `new` can serve every prompt that `old` can."""
        length = len(old.token_ids)
        return (
            new.salt == old.salt
            and get_common_length(old.token_ids, new.token_ids) == length
            and self._rope.has_same_frequencies(length, len(new.token_ids))
            and (length == len(new.token_ids) or new.cache.get_rollback_length(1) == 1)
        )


def get_common_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the longest common prefix."""
    length = min(len(first), len(second))
    mismatches = np.flatnonzero(first[:length] != second[:length])
    return int(mismatches[0]) if mismatches.size else length
