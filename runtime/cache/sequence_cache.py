"""The handle to everything that the model has cached for one sequence.

A graph takes each tensor state with one row per sequence, so the sequences of a pass share a `CacheGroup`.
Rows are copied only when the set of sequences changes.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import cast

import numpy as np

from ...custom_ops.native.sequence_cache import EMPTY_STATE_LENGTH
from ...custom_ops.native.sequence_cache import SequenceCache as NativeCache
from ..model_format.spec import StateKind, StateSpec
from .device import Binding, Device
from .kv_cache import IndexerCache, TensorKvCache
from .recurrent_cache import RecurrentCache
from .tensor_cache import TensorCache

_CACHE_CLASSES: dict[StateKind, type[TensorCache]] = {
    StateKind.KV_CACHE: TensorKvCache,
    StateKind.INDEXER_CACHE: IndexerCache,
    StateKind.RECURRENT: RecurrentCache,
}


@dataclass(frozen=True)
class CacheLayout:
    device: Device
    tensor_states: dict[StateKind, tuple[StateSpec, ...]]  # those that the native library does not hold
    cache_type: str | None  # of the native library's paged KV cache; None if it holds no state
    native_states: tuple[StateSpec, ...] = ()
    reserve_bytes: Callable[[int], object] | None = None  # called before tensors are copied

    def create_binding(self) -> Binding:
        """An input with no rows tells qmoe's kernels that its state is in the sequence's native cache."""
        binding = self.device.create_binding()
        for spec in self.native_states:
            binding.bind_array(spec.past, np.empty(spec.get_shape(0, EMPTY_STATE_LENGTH), spec.dtype))
        return binding


class CacheGroup:
    """A copy of the tensor states of `caches`, in that order."""

    def __init__(self, layout: CacheLayout, caches: Sequence["SequenceCache"]) -> None:
        self._layout = layout
        self.members = [weakref.ref(cache) for cache in caches]
        runs = [(group, [cache.row for cache in run]) for group, run in groupby(caches, lambda c: c.group)]
        if layout.reserve_bytes and layout.tensor_states:
            layout.reserve_bytes(len(caches) * max(cache.tensor_bytes for cache in caches))
        length = max(cache.length for cache in caches)
        self.states: dict[StateKind, TensorCache] = {}
        for kind, specs in layout.tensor_states.items():
            sources = [(group and group.states[kind], rows) for group, rows in runs]
            self.states[kind] = _CACHE_CLASSES[kind](specs, layout.device, sources, length)

    @cached_property
    def binding(self) -> Binding:
        return self._layout.create_binding()


class SequenceCache:
    def __init__(self, layout: CacheLayout, handle: NativeCache | None = None) -> None:
        self.layout = layout
        self.handle = handle or (NativeCache(layout.cache_type) if layout.cache_type else None)
        self.group: CacheGroup | None = None  # None stands for empty tensor states
        self.row = 0
        self.length = 0
        self.snapshot_length = 0  # of the recurrent tensors' rollback snapshot; 0 if there is none

    @property
    def tensor_bytes(self) -> int:
        group = self.group
        return sum(state.nbytes for state in group.states.values()) // len(group.members) if group else 0

    @property
    def nbytes(self) -> int:
        return self.tensor_bytes + (self.handle.nbytes if self.handle else 0)

    def copy(self) -> "SequenceCache":
        """A copy without the rollback snapshot. The native library's states are copied on write."""
        copy = SequenceCache(self.layout, self.handle and self.handle.copy())
        copy.group, copy.row, copy.length = self.group, self.row, self.length
        copy._detach()
        return copy

    def compact(self) -> None:
        """Release other sequences' rows and the rollback snapshot."""
        self.handle = self.handle and self.handle.copy()
        if self.group and (len(self.group.members) > 1 or StateKind.RECURRENT in self.group.states):
            self._detach()

    def get_rollback_length(self, length: int) -> int:
        """The greatest length, up to `length`, that `truncate` accepts."""
        if length >= self.length:
            return self.length
        if StateKind.RECURRENT in self.layout.tensor_states:
            length = self.snapshot_length if self.snapshot_length <= length else 0
        return self.handle.get_rollback_length(length) if self.handle else length

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens. Later passes overwrite the rest of a KV cache."""
        if length >= self.length:
            return
        if self.handle:
            self.handle.truncate(length)
        states = self.group.states if self.group else {}
        if length and StateKind.RECURRENT in states:
            assert length == self.snapshot_length
            cast(RecurrentCache, states[StateKind.RECURRENT]).swap_snapshot()
        self.length, self.snapshot_length = length, 0
        if not length:
            self.group = None
        elif StateKind.INDEXER_CACHE in states:
            self._detach()

    def _detach(self) -> None:
        if self.group:
            self.group, self.row, self.snapshot_length = CacheGroup(self.layout, [self]), 0, 0


def group_caches(caches: Sequence[SequenceCache]) -> CacheGroup:
    """The group whose rows are exactly `caches`. It is created unless the previous pass used it too."""
    group = caches[0].group
    is_current = group and len(group.members) == len(caches)
    if group and is_current and all(c.group is group and c.row == row for row, c in enumerate(caches)):
        return group
    previous_groups = {cache.group for cache in caches if cache.group}
    group = CacheGroup(caches[0].layout, caches)
    for row, cache in enumerate(caches):
        cache.group, cache.row, cache.snapshot_length = group, row, 0
    for previous in previous_groups:  # a sequence that is left behind must not keep the others' rows alive
        for cache in (member() for member in previous.members):
            if cache and cache.group is previous:
                cache._detach()
    return group
