"""Checks and times single operators on a GPU: the QMoE node, the fused router and `optimize()`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.passes.common import InlinePass
from pytorch import LLADA_WIDTH, LoopingBlock, copy_with_shared_weights
from qmoe.custom_ops.formats.quantized_matrix import QuantizedMatrix
from qmoe.custom_ops.graph.single_node import GraphInput, build_single_node_model
from qmoe.custom_ops.schemas import reference
from qmoe.custom_ops.schemas.experts import Activation, make_qmoe_attributes
from qmoe.custom_ops.schemas.router import RouterSpec, build_router_model
from qmoe.custom_ops.torch import optimize
from qmoe.runtime.model_format.providers import PROVIDERS
from qmoe.runtime.runners.gpu.backend import Backend
from qmoe.runtime.runners.gpu.opening import open_backend
from support.shapes import SHAPES, Shape
from support.timing import interleave, seconds
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

BITS, BLOCK = 4, 32
MAX_NODE_ERROR = 0.03  # WebGPU sums in fp16, and reaches 0.02
CALL_COUNT, ROUND_COUNT = 16, 5
GATED_SHAPES = [name for name, shape in SHAPES.items() if shape.gated]
COPIED_BYTES = 1 << 27  # more than any card's cache
ROUTER, ROUTER_EXPERTS = RouterSpec(8, "sigmoid", 8, 4, 2, scale=2.5), 256  # DeepSeek-V3's

Arrays = dict[str, np.ndarray]
Timer = Callable[[], float]  # gives the seconds of one call


@dataclass(frozen=True)
class Layer:
    shape: Shape
    up: list[QuantizedMatrix]  # gate and up rows interleaved
    down: list[QuantizedMatrix]

    def build_model(self) -> ir.Model:
        inputs: list[Any] = [GraphInput("tokens", np.float16), GraphInput("logits", np.float16)]
        for matrices in (self.up, self.down):
            inputs += [np.stack([m.packed for m in matrices]), np.stack([m.scales for m in matrices]), None]
        attributes = make_qmoe_attributes(
            k=self.shape.k, bits=BITS, block_size=BLOCK, activation=Activation(), int8_activations=False
        )
        return build_single_node_model("QMoE", inputs, attributes)

    def draw_inputs(self, random: np.random.Generator, token_count: int) -> Arrays:
        return {
            "tokens": random.normal(size=(token_count, self.shape.hidden)).astype(np.float16),
            "logits": self.shape.logits(random, token_count, skewed=False).astype(np.float16),
        }

    def count_bytes_read(self, logits: np.ndarray) -> int:
        expert_count = np.unique(reference.get_top_indices(logits, self.shape.k)).size
        return expert_count * sum(
            matrix.packed.nbytes + matrix.scales.nbytes for matrix in (self.up[0], self.down[0])
        )

    def compute_reference(self, tokens: np.ndarray, logits: np.ndarray) -> np.ndarray:
        def run_expert(index: int, rows: np.ndarray) -> np.ndarray:
            gate_up = rows @ self.up[index].dequantize().T
            return (
                reference.activate(Activation(), gate_up[:, 0::2], gate_up[:, 1::2])
                @ self.down[index].dequantize().T
            )

        return reference.mix_experts(tokens, *reference.route(logits, self.shape.k), run_expert)


def draw_layer(shape: Shape, random: np.random.Generator) -> Layer:
    def draw_matrix(rows: int, columns: int) -> QuantizedMatrix:
        codes = random.integers(256, size=(rows, columns * BITS // 8), dtype=np.uint8)
        scales = random.normal(0, 0.2 / columns**0.5, (rows, columns // BLOCK)).astype(np.float16)
        return QuantizedMatrix(codes, scales, BITS, BLOCK)

    up = [draw_matrix(2 * shape.inner, shape.hidden) for _ in range(shape.experts)]
    return Layer(shape, up, [draw_matrix(shape.hidden, shape.inner) for _ in range(shape.experts)])


def make_session_timer(
    backend: Backend, session: onnxruntime.InferenceSession, calls: Sequence[Arrays]
) -> Timer:
    """Queues all the calls, with inputs and outputs on the device, and waits once."""
    names, bindings = [output.name for output in session.get_outputs()], []
    outputs = [backend.upload(session, np.asarray(result)) for result in session.run(None, calls[0])]
    for feeds in calls:
        bindings.append(binding := session.io_binding())
        for name, array in feeds.items():
            binding.bind_ortvalue_input(name, backend.upload(session, array))
        for name, value in zip(names, outputs, strict=True):
            binding.bind_ortvalue_output(name, value)
    queue_only = onnxruntime.RunOptions()
    queue_only.add_run_config_entry("disable_synchronize_execution_providers", "1")
    # A run that brings one number to the host ends only when everything before it has.
    fence = backend.open_session(build_single_node_model("Neg", [GraphInput("x")], {}, domain=""))

    def run_all() -> None:
        for binding in bindings:
            session.run_with_iobinding(binding, queue_only)
        fence.run(None, {"x": np.zeros(1, np.float32)})

    return lambda: seconds(run_all) / len(calls)


def make_pytorch_timer(
    shape: Shape, implementation: str, calls: Sequence[Arrays], device: torch.device
) -> Timer:
    """transformers' own experts in bf16. Routing is left out, in their favour."""
    config = Qwen3MoeConfig(
        hidden_size=shape.hidden, moe_intermediate_size=shape.inner, num_experts=shape.experts
    )
    config._experts_implementation = implementation
    with device:
        experts = Qwen3MoeExperts(config).bfloat16().requires_grad_(False)
    for parameter in experts.parameters():
        parameter.normal_(0, 0.02)

    def make_arguments(feeds: Arrays) -> tuple[torch.Tensor, ...]:
        tokens, logits = (torch.from_numpy(array).to(device, torch.bfloat16) for array in feeds.values())
        scores, expert_indices = logits.topk(shape.k)
        return tokens, expert_indices, scores.softmax(-1)

    prepared = list(map(make_arguments, calls))
    return lambda: seconds(lambda: [experts(*call) for call in prepared][-1][0, 0].item()) / len(calls)


def measure_bandwidth(backend: Backend) -> float:
    """Bytes a second, read and written, as the same provider negates a large tensor."""
    session = backend.open_session(build_single_node_model("Neg", [GraphInput("x")], {}, domain=""))
    timer = make_session_timer(backend, session, [{"x": np.zeros(COPIED_BYTES // 4, np.float32)}] * 4)
    return 2 * COPIED_BYTES / min(timer() for _ in range(ROUND_COUNT))


def time_operators(provider: str, shape_name: str, token_counts: Sequence[int]) -> dict[str, Any]:
    """Times are in milliseconds for one call."""
    backend, random = open_backend(PROVIDERS[provider]), np.random.default_rng(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    layer, bandwidth = draw_layer(SHAPES[shape_name], random), measure_bandwidth(backend)
    session = backend.open_session(layer.build_model())
    result: dict[str, Any] = {"bandwidth_gb_per_s": bandwidth / 1e9, "passed": True}
    for token_count in token_counts:
        # Each call selects other experts, so that their weights come from memory and not from the cache.
        calls = [layer.draw_inputs(random, token_count) for _ in range(CALL_COUNT)]
        expected, actual = layer.compute_reference(**calls[0]), np.asarray(session.run(None, calls[0])[0])
        error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
        timers = {
            name: make_pytorch_timer(layer.shape, name, calls, device) for name in ("eager", "grouped_mm")
        }
        times = _time_contenders({"QMoE": make_session_timer(backend, session, calls)} | timers)
        byte_count = float(np.mean([layer.count_bytes_read(feeds["logits"]) for feeds in calls]))
        result["passed"] &= error <= MAX_NODE_ERROR
        result[f"{token_count} tokens"] = {
            "qmoe_error": error,
            "qmoe_share_of_bandwidth": 1e3 * byte_count / times["QMoE"] / bandwidth,
            "experts": times,
            "router": _time_router(backend, token_count) if backend.capabilities.has_qmoe_kernels else None,
            "optimize": _time_optimize(device, token_count),
        }
    return result


def _time_router(backend: Backend, token_count: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    bias = random.normal(0, 0.1, ROUTER_EXPERTS).astype(np.float32)
    calls = [{"logits": random.standard_normal((token_count, ROUTER_EXPERTS), np.float32)}] * 4 * CALL_COUNT
    models = {
        "fused": build_router_model(ROUTER, bias),
        "body": InlinePass()(build_router_model(ROUTER, bias)).model,
    }
    sessions = {name: backend.open_session(model) for name, model in models.items()}
    return _time_contenders({name: make_session_timer(backend, sessions[name], calls) for name in models})


@torch.no_grad()
def _time_optimize(device: torch.device, token_count: int) -> dict[str, float]:
    with device:
        loop = LoopingBlock(Qwen3MoeConfig(**LLADA_WIDTH)).bfloat16()
        tokens = torch.randn(1, token_count, LLADA_WIDTH["hidden_size"]).bfloat16()

    def make_timer(block: torch.nn.Module) -> Timer:
        return lambda: seconds(lambda: block(tokens)[0, 0, 0].item())

    return _time_contenders(
        {"optimize": make_timer(optimize(copy_with_shared_weights(loop))), "loop": make_timer(loop)}
    )


def _time_contenders(timers: dict[str, Timer]) -> dict[str, float]:
    interleave(timers, 1)  # the first call selects kernels
    return {name: 1e3 * duration for name, duration in interleave(timers, ROUND_COUNT).items()}
