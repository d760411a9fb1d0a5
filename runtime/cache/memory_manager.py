"""Accounts for the memory of the running sequences and the prefix cache, for admission and preemption."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...custom_ops.native.library import trim_heap
from ...custom_ops.native.sequence_cache import PAGE_TOKENS
from ..memory_sizes import get_available_memory
from ..model_format.footprint import SHORT_CONTEXT, MemoryFootprint
from .kv_cache import GROWTH_FACTOR, SPARE_TOKENS
from .memory_budget import AUTOMATIC_FRACTION, MemoryBudget
from .prefix_cache import PrefixCache

# Fraction of the spare memory that the prefix cache may keep while no running sequence needs it.
PREFIX_CACHE_FRACTION = 0.25
_LOGITS_BYTES = 8  # per token id and sequence: a row of float32 and the sampler's copy


class Reservation(NamedTuple):
    nbytes: int  # that the sequence's cache takes now
    length: int
    target_length: int


@dataclass(frozen=True)
class MemoryLimits:
    capacity_bytes: int  # for the running sequences' caches and the prefix cache together
    prefix_cache_bytes: int
    measure_free_bytes: Callable[[], int] | None = None  # which sees other allocations in the process too


@dataclass(frozen=True)
class MemoryManager:
    limits: MemoryLimits
    prefix_cache: PrefixCache
    footprint: MemoryFootprint
    cache_type: str | None
    budget: MemoryBudget | None = None

    def check_prompt(self, length: int) -> None:
        """Raises `InputError` for a prompt that can never fit."""
        if self.budget:
            self.budget.check_prompt(length)

    def try_reserve(self, reservations: Sequence[Reservation]) -> bool:
        """Whether all these sequences can reach their targets. Evicts cached prefixes if that suffices."""
        growth, limits, prefixes = self._get_growth_bytes(reservations), self.limits, self.prefix_cache
        spare_bytes = limits.capacity_bytes - sum(reservation.nbytes for reservation in reservations) - growth
        if spare_bytes >= 0 and limits.measure_free_bytes:
            if (free_bytes := limits.measure_free_bytes()) < growth:
                trim_heap()
                free_bytes = limits.measure_free_bytes()
            spare_bytes = min(spare_bytes, free_bytes + prefixes.nbytes - growth)
        is_alone = len(reservations) == 1  # it then runs in any case, and keeps the prefix that it matched
        if spare_bytes >= 0 or is_alone:
            prefixes.evict_entries(spare_bytes, min_count=is_alone)
        return spare_bytes >= 0

    def _get_growth_bytes(self, reservations: Sequence[Reservation]) -> int:
        def get_bytes(length: int) -> int:
            return self.footprint.get_cache_bytes(length, self.cache_type) if length > 0 else 0

        if self.cache_type:  # the estimate includes one spare page, which is not allocated yet
            growth = sum(
                get_bytes(target) - get_bytes(length - PAGE_TOKENS) for _, length, target in reservations
            )
        else:  # tensors are reallocated whole, with every row as long as the longest
            max_length = max(reservation.target_length for reservation in reservations)
            growth = len(reservations) * get_bytes(int(GROWTH_FACTOR * max_length) + SPARE_TOKENS)
        return growth + len(reservations) * _LOGITS_BYTES * self.footprint.spec.vocabulary_size


def plan_memory_limits(
    budget: MemoryBudget | None, device_free_bytes: int | None, get_unloaded_bytes: Callable[[], int]
) -> MemoryLimits:
    """For a model that has just loaded. `get_unloaded_bytes` gives the experts that are still on the disk."""
    if device_free_bytes is not None:  # its allocator keeps freed memory, so later measurements would mislead
        return MemoryLimits(
            int(AUTOMATIC_FRACTION * device_free_bytes), int(PREFIX_CACHE_FRACTION * device_free_bytes)
        )
    if budget is None:
        free_bytes = get_available_memory() - get_unloaded_bytes()
        headroom = int((1 - AUTOMATIC_FRACTION) * free_bytes)
        return MemoryLimits(
            free_bytes - headroom,
            int(PREFIX_CACHE_FRACTION * free_bytes),
            lambda: get_available_memory() - get_unloaded_bytes() - headroom,
        )
    spare_bytes, expert_bytes = budget.limit_bytes - budget.min_bytes, budget.footprint.expert_bytes
    # Concurrent sequences may take half of the experts' memory. Cached prefixes displace no expert that fits.
    protected_bytes = min(expert_bytes, spare_bytes // 2)
    prefix_cache_bytes = int(PREFIX_CACHE_FRACTION * spare_bytes)
    return MemoryLimits(
        spare_bytes - protected_bytes + budget.footprint.get_cache_bytes(SHORT_CONTEXT, budget.cache_type),
        prefix_cache_bytes if budget.is_streaming else min(prefix_cache_bytes, spare_bytes - expert_bytes),
        lambda: budget.expert_cache.reserve(0) - protected_bytes,
    )
