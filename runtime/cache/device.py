"""Tensors on the provider's device, and their binding to a run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import onnxruntime as ort

TensorRows = tuple[ort.OrtValue | None, Sequence[int]]
"""A tensor and indices along its batch axis. With None as the tensor, the rows are zeros."""


class Binding:
    """An IOBinding whose outputs are read by name. A bound value stays bound for later runs."""

    kv_capacity = 0  # the length of the bound KV cache tensors

    def __init__(self, session: ort.InferenceSession) -> None:
        self._session = session
        self._binding = session.io_binding()
        self._outputs: dict[str, None] = {}  # ONNX Runtime lists them in the order of their first binding

    def bind_input(self, name: str, value: ort.OrtValue) -> None:
        self._binding.bind_ortvalue_input(name, value)

    def bind_array(self, name: str, array: np.ndarray) -> None:
        self.bind_input(name, ort.OrtValue.ortvalue_from_numpy(array))

    def bind_output(self, name: str, value: ort.OrtValue) -> None:
        self._outputs[name] = None
        self._binding.bind_ortvalue_output(name, value)

    def request_output(self, name: str, device: str = "cpu") -> None:
        """Let the next run allocate this output."""
        self._outputs[name] = None
        self._binding.bind_output(name, device)

    def run(self, options: ort.RunOptions | None) -> None:
        self._session.run_with_iobinding(self._binding, options)

    def get_outputs(self) -> dict[str, ort.OrtValue]:
        return dict(zip(self._outputs, self._binding.get_outputs(), strict=True))


class Device:
    """The CPU. `runners.gpu.device` subclasses it for a GPU."""

    name = "cpu"

    def __init__(self, session: ort.InferenceSession) -> None:
        self._session = session

    def create_binding(self) -> Binding:
        return Binding(self._session)

    def get_free_bytes(self) -> int | None:
        """Free memory of the device, or None if its tensors are in host memory."""

    def get_padded_length(self, token_count: int) -> int:
        """The number of cache positions that a pass over `token_count` tokens writes."""
        return token_count

    def enter_warm_up(self) -> AbstractContextManager[Sequence[int]]:
        """Yields the token counts whose first pass is slow, to be run inside the block."""
        return nullcontext(())

    def gather_rows(self, shape: Sequence[int], dtype: str, sources: Sequence[TensorRows]) -> ort.OrtValue:
        """A new tensor of the sources' rows, each truncated or zero-padded at its end to fit `shape`."""
        result = np.zeros(shape, dtype)
        targets = iter(result)
        for value, rows in sources:
            array = None if value is None else value.numpy()
            for row, target in zip(rows, targets, strict=False):
                if array is not None:
                    overlap = tuple(map(slice, map(min, target.shape, array.shape[1:])))
                    target[overlap] = array[row][overlap]
        return ort.OrtValue.ortvalue_from_numpy(result)
