"""The execution providers: how to install each, and which nodes it rejects or computes incorrectly."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

from ...custom_ops.errors import InputError
from ...custom_ops.native.provider import PROVIDER
from ...custom_ops.schemas.versions import LATE_CLAMP_ADVICE, has_late_clamp
from .nodes import AttentionNode, ExpertsNode, LinearAttentionNode, NodeFacts

# ONNX Runtime warns about intended properties (nodes on two providers, an input with a default), and
# logs each error that it also raises.
FATAL_ONLY = 4
DEVICE_CHECK = "qmoe.device_check"  # the session entry that, set to 0, skips a GPU's start-up check

# CUDA's kernels read weights in tiles of this many columns.
GPU_SIZE_MULTIPLE = 64
OLDEST_CUDA_CAPABILITY = (8, 0)  # below it a model loads, and then fails in the experts' GEMM
_CUDA_MAX_HEAD_SIZE = 512
_CUDA_SHARED_MEMORY_BYTES = 99 << 10  # per thread block; the minimum over the supported GPUs


@dataclass(frozen=True)
class OpConstraint:
    """`reason` completes the sentence "The provider ..." for a node that violates it."""

    operator: str
    reason: str
    is_violated_by: Callable[[Any], bool]


@dataclass(frozen=True)
class Provider:
    name: str
    ort_name: str
    device: str  # the OrtValue device type
    install: str = ""
    constraints: tuple[OpConstraint, ...] = ()

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"

    def find_violated_constraint(self, nodes: Iterable[NodeFacts]) -> OpConstraint | None:
        for node, constraint in product(nodes, self.active_constraints):
            if constraint.operator == node.operator and constraint.is_violated_by(node):
                return constraint
        return None

    def get_unsupported_reason(self, nodes: Iterable[NodeFacts]) -> str | None:
        constraint = self.find_violated_constraint(nodes)
        return constraint.reason if constraint else None

    def make_missing_error(self, cause: str = "") -> InputError:
        detail = f" ({cause})" if cause else ""
        return InputError(
            f"The {self.name} provider is not installed, or finds no GPU{detail}. {self.install}"
        )

    @property
    def active_constraints(self) -> tuple[OpConstraint, ...]:
        """`constraints`, and those of the installed ONNX Runtime."""
        return self.constraints if has_late_clamp() else (*self.constraints, OLD_RUNTIME)


def needs_plain_attention(node: AttentionNode) -> bool:
    """CUDA's attention kernels reject such a node, so it is decomposed into MatMuls at load time."""
    return node.head_size > _CUDA_MAX_HEAD_SIZE or (node.has_bias and node.has_sinks)


def _overflows_shared_memory(node: LinearAttentionNode) -> bool:
    """One CUDA kernel tiles the common sizes by columns. The other holds a head's whole fp32 state."""
    is_common = node.key_size in (64, 128) and node.value_size % 32 == 0
    float_count = node.key_size * node.value_size + node.key_size + max(node.key_size, node.value_size)
    return not is_common and 4 * float_count > _CUDA_SHARED_MEMORY_BYTES


def _constrain_experts(reason: str, predicate: Callable[[ExpertsNode], bool]) -> OpConstraint:
    return OpConstraint("QMoE", reason, predicate)


OLD_RUNTIME = _constrain_experts(LATE_CLAMP_ADVICE, lambda node: node.limit_after_activation)
_NO_RELU2_OR_GEGLU = _constrain_experts(
    "has no ReLU² or GeGLU experts", lambda node: node.activation in ("relu2", "geglu")
)
_NO_LATE_CLAMP = _constrain_experts(
    "cannot clamp after the activation", lambda node: node.limit_after_activation
)
_DENSE_BITS = OpConstraint(
    "MatMulNBits", "has only 2, 4 and 8 bits for dense matrices", lambda node: node.bits not in (2, 4, 8)
)
_NO_FC3 = _constrain_experts("does not take a separate up projection (fc3)", lambda node: node.has_fc3)

PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider("qmoe", PROVIDER, "cpu"),
        Provider(
            "cpu",
            "CPUExecutionProvider",
            "cpu",
            constraints=(
                _NO_RELU2_OR_GEGLU,
                _NO_LATE_CLAMP,
                _NO_FC3,
                _constrain_experts(
                    "needs gate and up rows interleaved",
                    lambda node: node.activation == "swiglu" and node.swiglu_fusion != 1,
                ),
                _constrain_experts(
                    "renormalizes routing weights even when told not to",
                    lambda node: not node.normalizes and not node.has_router_weights,
                ),
                _constrain_experts("ignores the sparse mixer", lambda node: node.sparse_mixer),
                _constrain_experts(
                    "reads MXFP4 in its own layout only",
                    lambda node: node.quant_type == "fp4" and node.prepacked != 1,
                ),
            ),
        ),
        Provider(
            "cuda",
            "CUDAExecutionProvider",
            "cuda",
            install="Run `pip uninstall onnxruntime onnxruntime-gpu`, since the two overwrite each other, "
            'then `pip install "onnxruntime-gpu[cuda,cudnn]"`. '
            "It needs an NVIDIA driver for CUDA 13 (580 or newer).",
            constraints=(
                _NO_FC3,
                _constrain_experts("takes only 16-bit activations", lambda node: node.is_float32),
                _constrain_experts("ignores `router_weights`", lambda node: node.has_router_weights),
                _constrain_experts(
                    "reads MXFP4 in another layout than CPUs",
                    lambda node: node.quant_type == "fp4" and node.prepacked == 1,
                ),
                _constrain_experts(
                    f"needs sizes that divide by {GPU_SIZE_MULTIPLE}",
                    lambda node: bool(
                        node.hidden_size % GPU_SIZE_MULTIPLE or node.expert_size % GPU_SIZE_MULTIPLE
                    ),
                ),
                _constrain_experts(
                    "needs experts in blocks of 32 or more",
                    lambda node: node.quant_type == "int" and 0 < node.block_size < 32,
                ),
                _DENSE_BITS,
                OpConstraint(
                    "MatMulNBits",
                    "has no 4-bit blocks above 128",
                    lambda node: node.bits == 4 and node.block_size > 128,
                ),
                OpConstraint(
                    "GroupQueryAttention",
                    f"cannot unpack or rotate heads above {_CUDA_MAX_HEAD_SIZE}, or with a bias and sinks",
                    lambda node: needs_plain_attention(node) and (node.is_packed or node.rotates),
                ),
                OpConstraint(
                    "LinearAttention",
                    "has too little shared memory for such large recurrent states",
                    _overflows_shared_memory,
                ),
            ),
        ),
        Provider(
            "webgpu",
            "WebGpuExecutionProvider",
            "webgpu",
            install="Run `pip install onnxruntime-ep-webgpu`; on Linux it needs a Vulkan driver too.",
            constraints=(
                _NO_RELU2_OR_GEGLU,
                _NO_LATE_CLAMP,
                _NO_FC3,
                _constrain_experts("has no MXFP4 experts", lambda node: node.quant_type == "fp4"),
                _constrain_experts("refuses zero points when it decodes", lambda node: node.has_zero_points),
                _DENSE_BITS,
            ),
        ),
    )
}


def find_provider(name: str) -> Provider:
    if name not in PROVIDERS:
        raise InputError(f"There is no provider {name!r}. Choose one of {', '.join(PROVIDERS)}.")
    return PROVIDERS[name]
