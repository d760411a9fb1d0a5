"""Quantized experts: a one-node ONNX model on the native kernel, called from PyTorch."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from torch import nn
from torch.nn import functional

from ..errors import InputError
from ..formats.quantize import quantize
from ..formats.quantized_matrix import DEFAULT_BLOCK_SIZE
from ..graph.single_node import GraphInput, build_single_node_model
from ..native.provider import create_session
from ..schemas.experts import make_qmoe_attributes
from .activation import identify_activation
from .grouped import get_first_projection_name

SIZE_MULTIPLE = 64  # of hidden and expert sizes, in QMoE's portable form
_ROUTER_WEIGHTS_INPUT = 14
_ERROR_LOG_LEVEL = 3


@dataclass(frozen=True)
class QuantizedForward:
    """Replaces the forward method of experts. It holds the only copy of their weights."""

    session: onnxruntime.InferenceSession
    expert_count: int
    padded_hidden_size: int
    top_k: int

    def __call__(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> Any:
        return _InferenceOnlyFunction.apply(self, hidden_states, top_k_index, top_k_weights)

    def run(
        self, tokens: torch.Tensor, expert_indices: torch.Tensor, routing_weights: torch.Tensor
    ) -> torch.Tensor:
        if expert_indices.shape[-1] > self.top_k:
            raise InputError(
                f"These experts were quantized for {self.top_k} a token. Load and optimize again."
            )
        hidden_size, expert_indices = tokens.shape[-1], expert_indices.long().cpu()
        zeros = torch.zeros(len(tokens), self.expert_count)
        feeds = {
            "tokens": functional.pad(tokens.float().cpu(), (0, self.padded_hidden_size - hidden_size)),
            "selection_mask": zeros.scatter(1, expert_indices, 1.0),
            "routing_weights": zeros.scatter_add(1, expert_indices, routing_weights.float().cpu()),
        }
        (output,) = self.session.run(None, {name: feed.detach().numpy() for name, feed in feeds.items()})
        return torch.from_numpy(output)[:, :hidden_size].to(tokens).contiguous()

    def install(self, experts: nn.Module) -> None:
        for name, _ in list(experts.named_parameters(recurse=False)):
            delattr(experts, name)
        experts.forward = self
        experts.register_state_dict_pre_hook(_refuse_saving)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        _refuse_saving()


class _InferenceOnlyFunction(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, and fails only if a gradient is requested."""

    @staticmethod
    def forward(ctx: Any, experts: QuantizedForward, *inputs: torch.Tensor) -> torch.Tensor:
        return experts.run(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise InputError(
            "Gradients cannot pass through quantized experts. To train, call optimize with no bits."
        )


def quantize_experts(experts: Any, bits: int, block_size: int | None, top_k: int) -> QuantizedForward:
    """Quantize a module that has transformers' experts interface, without modifying it."""
    activation = identify_activation(experts, any_gelu=True)
    if activation is None or experts.has_post_expert_norm:
        raise InputError("The quantized kernel lacks its activation or its norm. Leave out bits.")
    block_size = block_size or DEFAULT_BLOCK_SIZE[bits]
    sizes = experts.down_proj.shape[:0:-1] if experts.is_transposed else experts.down_proj.shape[1:]
    hidden_size, width = (size + -size % max(SIZE_MULTIPLE, block_size) for size in sizes)
    shapes = {
        get_first_projection_name(experts): (width * (1 + experts.has_gate), hidden_size),
        "down_proj": (hidden_size, width),
    }
    inputs: list[Any] = [GraphInput("tokens"), GraphInput("selection_mask")]
    for name, shape in shapes.items():
        inputs += _quantize_projection(experts, name, shape, bits, block_size)
    inputs += [None] * (_ROUTER_WEIGHTS_INPUT - len(inputs)) + [GraphInput("routing_weights")]
    attributes = make_qmoe_attributes(k=top_k, bits=bits, block_size=block_size, activation=activation)
    model = build_single_node_model("QMoE", inputs, attributes | {"normalize_routing_weights": 0})
    return QuantizedForward(_create_session(model), len(experts.down_proj), hidden_size, top_k)


def _quantize_projection(
    experts: Any, name: str, shape: tuple[int, int], bits: int, block_size: int
) -> list[Any]:
    """The codes, scales and bias of one projection, padded to `shape`."""
    interleave = name == "gate_up_proj" and experts.is_concatenated

    def pad_and_interleave(matrix: torch.Tensor, columns: int) -> np.ndarray:
        values, padded = matrix.detach().float().numpy(), np.zeros((shape[0], columns), np.float32)
        target = padded[: len(values), : values.shape[1]]
        if interleave:
            target[0::2], target[1::2] = np.split(values, 2)
        else:
            target[:] = values
        return padded

    stack = getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        matrices = list(
            executor.map(
                lambda matrix: quantize(pad_and_interleave(matrix, shape[1]), bits, block_size), stack
            )
        )
    biases = getattr(experts, f"{name}_bias") if experts.has_bias else None
    return [
        np.stack([matrix.packed for matrix in matrices]),
        np.stack([matrix.scales for matrix in matrices]),
        None if biases is None else np.stack([pad_and_interleave(bias[:, None], 1)[:, 0] for bias in biases]),
    ]


def _create_session(model: ir.Model) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERROR_LOG_LEVEL
    options.intra_op_num_threads = torch.get_num_threads()
    # Between calls, torch's threads and the next layer's session need the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_cpu_mem_arena = False  # or every layer would keep its largest buffers
    # Through a file, since a session keeps a copy of a model that it is given as bytes.
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "experts.onnx")
        ir.save(model, path, external_data="experts.data")
        return create_session(path, options)


def _refuse_saving(*_: object) -> NoReturn:
    raise InputError(
        "A model with quantized experts has no float weights to save. Use `qmoe export` to keep a "
        "quantized model."
    )
