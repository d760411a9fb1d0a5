"""The GPU as a `Device`: states stay in its memory, even while they grow or are regrouped."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ....custom_ops.graph.builder import GraphBuilder
from ...cache.device import Binding, Device, TensorRows
from ...model_format.spec import TOKEN_INPUTS
from .backend import HostTensors
from .session import GpuSession

_OPSET, _IR_VERSION = 21, 10
_ASSUMED_FREE_MEMORY = 2 << 30  # for a provider that does not report it


class GpuDevice(Device):
    def __init__(self, session: GpuSession) -> None:
        self._gpu_session, self._backend, self.name = (
            session,
            session.backend,
            session.backend.provider.device,
        )
        self._get_gather_session = functools.lru_cache(maxsize=8)(self._open_gather_session)

    def create_binding(self) -> Binding:
        return GpuBinding(self._gpu_session)

    def get_free_bytes(self) -> int:
        free = self._backend.get_free_bytes()
        return _ASSUMED_FREE_MEMORY if free is None else free

    def get_padded_length(self, token_count: int) -> int:
        return _get_padded_length(self._gpu_session, token_count)

    @contextmanager
    def enter_warm_up(self) -> Iterator[Sequence[int]]:
        self._gpu_session.is_warming_up = True
        yield self._gpu_session.token_counts
        self._gpu_session.is_warming_up = False

    def gather_rows(self, shape: Sequence[int], dtype: str, sources: Sequence[TensorRows]) -> ort.OrtValue:
        with self._backend.lock:
            result = self._backend.allocate(self._gpu_session.session, tuple(shape), np.dtype(dtype).type)
            if 0 in shape:
                return result
            session = self._get_gather_session(dtype, len(sources))
            binding, zero = (
                session.io_binding(),
                ort.OrtValue.ortvalue_from_numpy(np.zeros([1] * len(shape), dtype)),
            )
            for index, (value, rows) in enumerate(sources):
                if value is None or 0 in value.shape():  # padding a single zero gives all the others
                    value, rows = zero, [0] * len(rows)
                growth = np.subtract(shape, value.shape())
                binding.bind_ortvalue_input(f"source{index}", value)
                binding.bind_cpu_input(f"rows{index}", np.array(rows, np.int64))
                binding.bind_cpu_input(
                    f"pads{index}", np.array([0] * (len(shape) + 1) + [*growth[1:]], np.int64)
                )
            binding.bind_ortvalue_output("result", result)
            session.run_with_iobinding(binding)
            return result

    def _open_gather_session(self, dtype: str, count: int) -> ort.InferenceSession:
        """A graph that takes rows of `count` tensors, pads or truncates them, and concatenates them."""
        graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name="gather")
        op, parts = GraphBuilder(graph).op, []
        for index in range(count):
            source = ir.val(f"source{index}", ir.DataType.from_numpy(np.dtype(dtype)))
            rows, pads = (ir.val(f"{name}{index}", ir.DataType.INT64, [None]) for name in ("rows", "pads"))
            graph.inputs.extend([source, rows, pads])
            parts.append(op("Pad", op("Gather", source, rows), pads))
        graph.outputs.append(op("Concat", *parts, axis=0) if count > 1 else parts[0])
        graph.outputs[0].name = "result"
        return self._backend.open_session(ir.Model(graph, ir_version=_IR_VERSION))


class GpuBinding(Binding):
    """The states are bound to the device's session. The token inputs go through the host's first."""

    def __init__(self, session: GpuSession) -> None:
        super().__init__(session.session)
        self._gpu_session = session
        self._tokens: dict[str, np.ndarray] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}  # of what is bound on the device
        self._addresses: dict[str, int] = {}  # of the outputs too
        self._logits = np.empty(0)
        self._allows_padding, self._allocates_outputs = True, False

    def bind_input(self, name: str, value: ort.OrtValue) -> None:
        if name in TOKEN_INPUTS:
            self._tokens[name] = value.numpy().copy()  # a view would not keep its memory alive
        else:
            self._shapes[name], self._addresses[name] = tuple(value.shape()), value.data_ptr()
            super().bind_input(name, value)

    def bind_output(self, name: str, value: ort.OrtValue) -> None:
        if name == "logits":
            self._logits = value.numpy()
        else:
            self._addresses[name] = value.data_ptr()
            super().bind_output(name, value)

    def request_output(self, name: str, device: str = "cpu") -> None:
        self._allocates_outputs = True
        self._allows_padding &= (
            device != "cpu"
        )  # an intermediate value that the host reads must have no padding rows
        super().request_output(name, device)

    def run(self, options: ort.RunOptions | None) -> None:
        """The backend has its own run options, so `options` is ignored."""
        session, backend = self._gpu_session, self._gpu_session.backend
        capacity = self._get_capture_capacity()
        tokens = self._widen_mask(capacity) if capacity else self._pad_tokens()
        with backend.lock:
            tables = session.get_rotary_tables(tokens["attention_mask"].shape[1])
            for name, table in tables.items():
                self.bind_input(name, table)
            capture_key = (*self._addresses.values(), *self._shapes.values()) if capacity else None
            self._outputs["logits"] = None
            tensors = HostTensors(
                *session.run_host_graph(tokens, self._shapes),
                self._logits,
                capture_key,
                session.is_warming_up,
            )
            backend.run(session.session, self._binding, tensors)

    def _get_capture_capacity(self) -> int:
        """The KV cache's capacity if this is a decode step whose shapes and addresses can repeat, else 0."""
        (row_count, token_count), length = (
            self._tokens["input_ids"].shape,
            self._tokens["attention_mask"].shape[1],
        )
        can_replay = (
            self._gpu_session.has_all_experts
            and row_count <= self._gpu_session.backend.max_captured_batch_size
        )
        if not (can_replay and token_count == 1 < length) or self._allocates_outputs:
            return 0
        return self.kv_capacity

    def _widen_mask(self, capacity: int) -> dict[str, np.ndarray]:
        """Padding on the left makes the mask as wide as the cache, so every step has the same shapes."""
        mask = self._tokens["attention_mask"]
        wide = np.zeros((len(mask), capacity), np.int64)
        wide[:, -mask.shape[1] :] = mask
        return self._tokens | {"attention_mask": wide}

    def _pad_tokens(self) -> dict[str, np.ndarray]:
        count = self._tokens["input_ids"].shape[1]
        padding = [
            (0, 0),
            (0, _get_padded_length(self._gpu_session, count) - count if self._allows_padding else 0),
        ]
        return self._tokens | {
            name: np.pad(self._tokens[name], padding) for name in ("input_ids", "attention_mask")
        }


def _get_padded_length(session: GpuSession, count: int) -> int:
    return next((size for size in session.token_counts if size >= count), count)
