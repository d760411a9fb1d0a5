"""Fixed-size states as the graph's own tensors. They cannot be truncated, only restored from a snapshot."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnxruntime as ort

from .device import Binding
from .tensor_cache import PassExtent, TensorCache


class RecurrentCache(TensorCache):
    """Each state alternates between two buffers, so the idle one holds the state before the last pass."""

    _snapshot: tuple[ort.OrtValue, ...] = ()

    @contextmanager
    def bind_state(self, binding: Binding, extent: PassExtent) -> Iterator[None]:
        zeros = [(None, range(self._row_count))]
        self._snapshot = self._snapshot or tuple(self._gather(i, zeros, 0) for i in range(len(self._specs)))
        for spec, past, present in zip(self._specs, self.values, self._snapshot, strict=True):
            binding.bind_input(spec.past, past)
            binding.bind_output(spec.present, present)
        yield
        self.swap_snapshot()

    def swap_snapshot(self) -> None:
        """After a pass, this undoes it."""
        self.values, self._snapshot = list(self._snapshot), tuple(self.values)

    @property
    def nbytes(self) -> int:
        return super().nbytes * (2 if self._snapshot else 1)
