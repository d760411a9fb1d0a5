"""Opens a graph on a GPU: find the provider, rewrite the graph, check its kernels, and load the weights."""

from collections.abc import Callable

import onnx_ir as ir
import onnxruntime as ort

from ...model_format.providers import Provider
from .backend import Backend, WebGpuBackend
from .cuda.backend import CudaBackend
from .graph import rewrite_for_device
from .kernel_check import check_device
from .memory_check import check_weights_fit
from .session import GpuSession

_BACKENDS = {"cuda": CudaBackend, "webgpu": WebGpuBackend}


def open_backend(provider: Provider) -> Backend:
    """Raises `InputError` if the provider or a suitable GPU is missing."""
    return _BACKENDS[provider.name](provider)


def open_on_gpu(
    model: ir.Model,
    provider: Provider,
    make_options: Callable[[bool], ort.SessionOptions],
    cpu_expert_layers: int,
    checks_device: bool,
) -> GpuSession:
    backend = open_backend(provider)
    rewrite_for_device(model, backend.capabilities)
    backend.configure_for_graph(model.graph)
    with backend.lock:
        if (free_bytes := backend.get_free_bytes()) is not None:
            check_weights_fit(model.graph, cpu_expert_layers, free_bytes)
        if checks_device:
            cpu_nodes = [node for node in model.graph if node.op_type == "QMoE"][:cpu_expert_layers]
            check_device(backend, [node for node in model.graph if node not in cpu_nodes])
        return GpuSession(model, backend, make_options, has_all_experts=not cpu_expert_layers)
