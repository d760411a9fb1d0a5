"""ONNX Runtime's CUDA provider: one wait for each run, and one launch for a run that repeats."""

import itertools
import sys
from importlib import resources

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from .....custom_ops.errors import InputError
from .....custom_ops.schemas.versions import has_group_router
from ....model_format.providers import GPU_SIZE_MULTIPLE, OLDEST_CUDA_CAPABILITY, Provider
from ..backend import Backend, HostTensors
from ..graph import DeviceCapabilities
from . import cudart
from .graph_cache import CudaGraphCache

# A prompt is padded to one of these sizes. QMoE times some 1,000 launches for each new power of two.
TOKEN_COUNTS = (1, 16, 128, 512)
_ALIGNMENT = 256  # what cudaMalloc gives, and kernels may rely on
_LIBRARY = "libqmoe_cuda.so"

_ENTRIES = {
    # Otherwise the space of each weight stays in the arena after the weight is repacked.
    "session.use_device_allocator_for_initializers": "1",
    # It would turn slices into a `Split` that uploads its sizes at every step.
    "optimization.disable_specified_optimizers": "GatherSliceToSplitFusion",
}
# Otherwise a dense matrix is dequantized in full for a batch of 6 tokens or more.
_FUSED_GEMM_ENTRIES = {
    "ep.cuda.fpa_intb_gemm": "1",
    "ep.cuda.fpa_intb_profile_m": ",".join(map(str, TOKEN_COUNTS)),
}


def find_cuda_library() -> str | None:
    """qmoe's own CUDA kernels, which are built only where nvcc is present."""
    library = resources.files("qmoe.custom_ops") / _LIBRARY
    return str(library) if library.is_file() and ort.cuda_version.startswith("13.") else None


class CudaBackend(Backend):
    max_captured_batch_size = sys.maxsize
    token_counts = TOKEN_COUNTS

    def __init__(self, provider: Provider) -> None:
        super().__init__(provider)
        if provider.ort_name not in ort.get_available_providers():
            raise provider.make_missing_error()
        try:
            capability = cudart.get_compute_capability()
        except (OSError, cudart.CudaError) as error:
            raise provider.make_missing_error(str(error)) from error
        if capability < OLDEST_CUDA_CAPABILITY:
            actual, required = (
                ".".join(map(str, version)) for version in (capability, OLDEST_CUDA_CAPABILITY)
            )
            raise InputError(
                f"This GPU has compute capability {actual}, and the cuda provider's experts need {required} "
                "(A100, RTX 30 or newer). Use --provider webgpu or qmoe."
            )
        self._library = find_cuda_library()
        self.capabilities = DeviceCapabilities(
            cuda=True, has_group_router=has_group_router(), has_qmoe_kernels=self._library is not None
        )
        self._entries = _ENTRIES
        self._stream = cudart.get_stream()
        self._staging: ort.OrtValue | None = None
        self._graph_cache = CudaGraphCache(self._stream)

    def get_free_bytes(self) -> int:
        return cudart.get_free_memory()

    def configure_for_graph(self, graph: ir.Graph) -> None:
        """The fused GEMM is enabled for all nodes or none, and fails unless K is a multiple of its tile."""
        k_sizes = [node.attributes["K"].as_int() for node in graph if node.op_type == "MatMulNBits"]
        if not any(k % GPU_SIZE_MULTIPLE for k in k_sizes):
            self._entries = _ENTRIES | _FUSED_GEMM_ENTRIES

    def add_provider(self, options: ort.SessionOptions) -> None:
        for key, value in self._entries.items():
            try:
                options.get_session_config_entry(key)
            except RuntimeError:  # the user has not set it
                options.add_session_config_entry(key, value)
        if self._library:
            options.register_custom_ops_library(self._library)
        settings = {
            "user_compute_stream": str(self._stream.handle.value),
            "use_tf32": "0",  # router logits must be true fp32
            "arena_extend_strategy": "kSameAsRequested",
        }
        options.add_provider(self.provider.ort_name, settings)

    def allocate(self, session: ort.InferenceSession, shape: tuple[int, ...], dtype: type) -> ort.OrtValue:
        """Bypasses the session's arena, whose freed blocks a captured graph still uses."""
        return ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype, "cuda", 0)

    def upload(self, session: ort.InferenceSession, array: np.ndarray) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0)

    def run(self, session: ort.InferenceSession, binding: ort.IOBinding, tensors: HostTensors) -> None:
        arrays, logits = tensors.for_device, tensors.logits
        *addresses, logits_address = self._assign_addresses(session, [*arrays.values(), logits])

        def queue_kernels() -> None:
            for (name, array), address in zip(arrays.items(), addresses, strict=True):
                binding.bind_input(name, "cuda", 0, array.dtype.type, array.shape, address)
            for name, array in tensors.for_host.items():
                binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
            binding.bind_output("logits", "cuda", 0, logits.dtype.type, logits.shape, logits_address)
            session.run_with_iobinding(binding, _make_run_options(tensors.release_memory))

        for array, address in zip(arrays.values(), addresses, strict=True):
            self._stream.upload(address, array)
        if tensors.capture_key is None:
            queue_kernels()
        else:
            shapes = [array.shape for array in (*arrays.values(), logits)]
            on_host = [(array.shape, array.tobytes()) for array in tensors.for_host.values()]
            if not self._graph_cache.run(
                (tensors.capture_key, logits_address, *shapes, *on_host), queue_kernels
            ):
                self.max_captured_batch_size = len(logits) - 1
        self._stream.download(logits, logits_address)
        self._stream.wait()

    def _assign_addresses(self, session: ort.InferenceSession, arrays: list[np.ndarray]) -> list[int]:
        """Addresses on the device for these arrays. The same sizes get the same addresses."""
        sizes = [(array.nbytes // _ALIGNMENT + 1) * _ALIGNMENT for array in arrays]
        if self._staging is None or self._staging.tensor_size_in_bytes() < sum(sizes):
            self._staging = None
            self._staging = self.allocate(session, (1 << sum(sizes).bit_length(),), np.uint8)
        return list(itertools.accumulate(sizes[:-1], initial=self._staging.data_ptr()))


def _make_run_options(release_memory: bool) -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    if release_memory:
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    return options
