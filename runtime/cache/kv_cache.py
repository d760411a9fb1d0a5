"""States that grow with the sequence, as graph tensors. qmoe's kernels page the KV cache instead."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..model_format.spec import StateSpec
from .device import Binding, Device
from .tensor_cache import CacheRows, PassExtent, TensorCache

# The capacity grows geometrically, so each token is copied a bounded number of times.
GROWTH_FACTOR = 1.5
SPARE_TOKENS = 256


class TensorKvCache(TensorCache):
    """Keys and values in tensors with spare capacity, to which attention appends in place."""

    def __init__(self, specs: Sequence[StateSpec], device: Device, sources: CacheRows, length: int) -> None:
        capacity = max(source._capacity if source else 0 for source, _ in sources)
        self._capacity: int = min(capacity, length + SPARE_TOKENS)
        super().__init__(specs, device, sources, self._capacity)

    @contextmanager
    def bind_state(self, binding: Binding, extent: PassExtent) -> Iterator[None]:
        capacity = self._get_required_capacity(extent)
        for index, spec in enumerate(self._specs) if capacity != binding.kv_capacity else ():
            if capacity != self._capacity:  # binding releases the old tensor, so only one exists twice
                self.values[index] = self._gather(index, [(self, range(self._row_count))], capacity)
            binding.bind_input(spec.past, self.values[index])
            binding.bind_output(spec.present, self.values[index])
        self._capacity = binding.kv_capacity = capacity
        yield

    def get_growth_bytes(self, extent: PassExtent) -> int:
        capacity = self._get_required_capacity(extent)
        return self._get_bytes(extent.token_count if capacity == self._capacity else capacity)

    def _get_required_capacity(self, extent: PassExtent) -> int:
        end = extent.past_length + self._device.get_padded_length(extent.token_count)
        if end <= self._capacity:
            return self._capacity
        return max(end, int(self._capacity * GROWTH_FACTOR)) + SPARE_TOKENS


class IndexerCache(TensorCache):
    """Other states that grow, such as a sparse indexer's keys. Each pass returns longer tensors."""

    @contextmanager
    def bind_state(self, binding: Binding, extent: PassExtent) -> Iterator[None]:
        for spec, value in zip(self._specs, self.values, strict=True):
            binding.bind_input(spec.past, value)
            binding.request_output(spec.present, self._device.name)
        yield
        outputs = binding.get_outputs()
        self.values = [outputs[spec.present] for spec in self._specs]
