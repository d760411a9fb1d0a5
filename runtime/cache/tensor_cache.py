"""The interface of graph states that are stored as tensors, with one row per sequence."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import onnxruntime as ort

from ..model_format.spec import StateSpec
from .device import Binding, Device

CacheRows = Sequence[tuple[Any, Sequence[int]]]
"""Caches of one class, each with row indices. None stands for empty sequences."""


class PassExtent(NamedTuple):
    past_length: int  # of the longest sequence, before the pass
    token_count: int  # that the pass adds to it


class TensorCache(ABC):
    """All the states of one `StateKind`."""

    def __init__(self, specs: Sequence[StateSpec], device: Device, sources: CacheRows, length: int) -> None:
        """Copy the rows of `sources`, none of which is longer than `length`."""
        self._specs, self._device = specs, device
        self._row_count = sum(len(rows) for _, rows in sources)
        self.values = [self._gather(index, sources, length) for index in range(len(specs))]

    @abstractmethod
    def bind_state(self, binding: Binding, extent: PassExtent) -> AbstractContextManager[None]:
        """Bind the tensors for one pass, and adopt its results. Every call passes the same `binding`."""

    def get_growth_bytes(self, extent: PassExtent) -> int:
        """The bytes that `bind_state` and the pass will allocate."""
        return self._get_bytes(extent.past_length + extent.token_count)

    @property
    def nbytes(self) -> int:
        return sum(value.tensor_size_in_bytes() for value in self.values)

    def _get_bytes(self, length: int) -> int:
        return sum(spec.get_bytes(self._row_count, length) for spec in self._specs)

    def _gather(self, index: int, sources: CacheRows, length: int) -> ort.OrtValue:
        spec = self._specs[index]
        tensors = [(source and source.values[index], rows) for source, rows in sources]
        return self._device.gather_rows(spec.get_shape(self._row_count, length), spec.dtype, tensors)
