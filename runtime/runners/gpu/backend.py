"""The provider-specific operations. This base class suits any GPU provider; `cuda/` specializes it."""

import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ....custom_ops.graph.single_node import serialize_model
from ...model_format.providers import FATAL_ONLY, Provider
from .graph import DeviceCapabilities


@dataclass(frozen=True)
class HostTensors:
    """The host-side inputs and output of one run."""

    for_device: Mapping[str, np.ndarray]
    for_host: Mapping[str, np.ndarray]  # inputs that kernels read on the host, such as shapes
    logits: np.ndarray
    # Identifies all other bound tensors, if the run is likely to repeat with the same shapes and addresses.
    capture_key: Hashable | None = None
    release_memory: bool = False  # shrink the activation arena after the run


class Backend:
    """One model's interface to a GPU provider."""

    capabilities = DeviceCapabilities()
    max_captured_batch_size = 0  # the largest batch whose decode step can be captured as a graph
    token_counts: tuple[int, ...] = ()  # the sizes to pad a pass to, if each new size is costly
    # Serializes loads and runs, so that a graph capture cannot record another model's kernels.
    lock = threading.RLock()

    def __init__(self, provider: Provider) -> None:
        self.provider = provider

    def get_free_bytes(self) -> int | None:
        """Free bytes on the device, or None if the provider does not report them."""

    def configure_for_graph(self, graph: ir.Graph) -> None:
        """Fix the options of all later sessions, so that the kernel check selects the model's kernels."""

    def add_provider(self, options: ort.SessionOptions) -> None:
        raise NotImplementedError

    def open_session(self, model: ir.Model) -> ort.InferenceSession:
        """A session for a graph of a few nodes."""
        options = _make_default_options()
        self.add_provider(options)
        return open_model(model, options)

    def allocate(self, session: ort.InferenceSession, shape: tuple[int, ...], dtype: type) -> ort.OrtValue:
        """An uninitialized tensor on the device."""
        return session.create_ortvalue_from_shape_and_type(shape, dtype, self.provider.device)

    def upload(self, session: ort.InferenceSession, array: np.ndarray) -> ort.OrtValue:
        value = self.allocate(session, array.shape, array.dtype.type)
        if array.size:
            ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array)], [value])
        return value

    def run(self, session: ort.InferenceSession, binding: ort.IOBinding, tensors: HostTensors) -> None:
        for name, array in (*tensors.for_device.items(), *tensors.for_host.items()):
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
        binding.bind_ortvalue_output("logits", ort.OrtValue.ortvalue_from_numpy(tensors.logits))
        session.run_with_iobinding(binding)


class WebGpuBackend(Backend):
    def __init__(self, provider: Provider) -> None:
        super().__init__(provider)
        if not self._list_devices():
            _register_webgpu()
        if not (devices := self._list_devices()):
            raise provider.make_missing_error()
        self._device = devices[0]

    def add_provider(self, options: ort.SessionOptions) -> None:
        options.add_provider_for_devices([self._device], {})

    def _list_devices(self) -> list[ort.OrtEpDevice]:
        return [device for device in ort.get_ep_devices() if device.ep_name == self.provider.ort_name]


def open_model(model: ir.Model, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
    """On the providers that `options` holds, or else on ONNX Runtime's CPU kernels."""
    session_options: ort.SessionOptions = options or _make_default_options()
    providers = None if session_options.has_providers() else ["CPUExecutionProvider"]
    return ort.InferenceSession(serialize_model(model), session_options, providers, enable_fallback=0)


def _make_default_options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL_ONLY
    return options


@cache
def _register_webgpu() -> None:
    try:
        import onnxruntime_ep_webgpu
    except ImportError:
        return
    ort.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
