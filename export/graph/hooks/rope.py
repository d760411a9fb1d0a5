"""Rotary position embeddings, recognised by what they do to numbers.

A rotary module yields tables that hold no values, only a `Rope`. The function that applies them is then tried
on samples, and becomes one RotaryEmbedding node, which attention absorbs where it can.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ....custom_ops.graph.domains import DOMAIN
from ....custom_ops.schemas.rotary_tables import ROTARY_TABLES
from ....custom_ops.torch.internals import tree_leaves, tree_map
from ..tracing import TOKEN_COUNT, TracedTensor, get_tracer, to_onnx_value
from ..tracing.tensor import get_token_axis, get_token_shape
from ..values import UnsupportedError, set_features

Tensor = torch.Tensor
SAMPLE_POSITIONS = (0, 1, 2, 5, 11)
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Frequencies:
    """The angle of each pair per position, and what multiplies the cosines and sines."""

    rates: tuple[float, ...]
    scale: float


@dataclass(frozen=True)
class Rope:
    """Rows longer than `threshold` use `long`, which dynamic NTK scaling slows further as they grow."""

    short: Frequencies
    long: Frequencies | None = None
    threshold: int = 0
    growth: float = 0.0

    @property
    def size(self) -> int:
        return 2 * len(self.short.rates)

    def compute_tables(self, positions: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, `[tokens, size / 2]`, for real or traced positions and row lengths."""
        rates, scale = torch.tensor(self.short.rates), self.short.scale
        if self.long:
            length, long_rates = length[:, None].float(), torch.tensor(self.long.rates)
            if self.growth:
                stretch = self.growth * length.clamp(min=self.threshold) / self.threshold - (self.growth - 1)
                long_rates = long_rates * stretch ** (torch.arange(0, self.size, 2) / (2 - self.size))
            rates = torch.where(length > self.threshold, long_rates, rates)
            scale = torch.where(length > self.threshold, self.long.scale, scale)
        angles = positions[:, None].float() * rates
        return angles.cos() * scale, angles.sin() * scale


class RotaryTable(TracedTensor):
    """An output of a rotary module, with a sample of what it would hold at `SAMPLE_POSITIONS`."""

    rope: Rope
    sample: Tensor
    unreadable = "rotary tables for more than rotating queries and keys"


def is_rotary(module: torch.nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))


def hook_rotary(module: torch.nn.Module) -> None:
    pristine = copy.deepcopy(module)

    def forward(x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        def run(positions: Tensor, rotary: torch.nn.Module) -> Any:
            positions = positions.expand(*position_ids.shape[:-1], -1)
            return rotary(torch.zeros(1), positions, *([layer_type] if layer_type else []))

        def make_table(sample: Tensor) -> RotaryTable:
            traced = RotaryTable(None, (*sample.shape[:-2], TOKEN_COUNT, sample.shape[-1]), sample.dtype)
            traced.rope, traced.sample = rope, sample
            return traced

        rope = _probe_rope(pristine, layer_type, run)
        return tree_map(make_table, run(torch.tensor(SAMPLE_POSITIONS), copy.deepcopy(pristine)))

    module.forward = forward


def _probe_rope(module: Any, layer_type: str | None, run: Callable[[Tensor, Any], Any]) -> Rope:
    def probe_frequencies(length: int, growth: float = 0.0) -> Frequencies:
        """Those that the module uses for a row of this length, which it may change its buffers for."""
        rotary, positions = copy.deepcopy(module), torch.tensor([0, 1, length - 1])
        first = tree_leaves(run(positions, rotary))[0]
        cosines = (first.real if first.is_complex() else first).reshape(-1, 3, first.shape[-1])[0]
        prefix = f"{layer_type}_" if layer_type else ""
        for name in ("inv_freq", "original_inv_freq"):
            rates = getattr(rotary, prefix + name).float()
            expected = (positions[:, None] * rates).cos() * cosines[0, 0]
            if any(
                _is_close(cosines, x)
                for x in (expected, expected.repeat(1, 2), expected.repeat_interleave(2, 1))
            ):
                if growth:  # undo the stretch at this length, which `Rope.compute_tables` applies for any
                    stretch = growth * length / threshold - (growth - 1)
                    rates = rates * stretch ** (torch.arange(len(rates)) / (len(rates) - 1))
                return Frequencies(tuple(rates.tolist()), float(cosines[0, 0]))
        raise UnsupportedError(f"the rotary embedding {type(module).__name__}")

    settings = module.config.rope_parameters
    settings = settings.get(layer_type) or settings
    kind = module.rope_type[layer_type] if layer_type else module.rope_type
    short = probe_frequencies(max(SAMPLE_POSITIONS) + 1)
    if kind == "longrope":
        threshold = settings["original_max_position_embeddings"]
        return Rope(short, probe_frequencies(threshold + 1), threshold)
    if kind == "dynamic":
        threshold, growth = module.config.max_position_embeddings, settings.get("factor", 1.0)
        return Rope(short, probe_frequencies(2 * threshold, growth), threshold, growth)
    return Rope(short)


def hook_rotation(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that takes one or two tensors and then rotary tables, and returns them rotated."""

    def rotation(*args: Any, **kwargs: Any) -> Any:
        arguments = [*args, *kwargs.values()]
        tables = [argument for argument in arguments if isinstance(argument, RotaryTable)]
        if not tables:
            return function(*args, **kwargs)
        samples = tree_map(_make_sample, (args, kwargs))
        expected = function(*samples[0], **samples[1])
        rotated = [
            _rotate_like(x, sample, expected_output, tables[0].rope, name)
            for x, sample, expected_output in zip(
                arguments, tree_leaves(samples), tree_leaves(expected), strict=False
            )
        ]
        return rotated[0] if isinstance(expected, Tensor) else tuple(rotated)

    return rotation


def _make_sample(argument: Any) -> Any:
    if isinstance(argument, RotaryTable):
        return argument.sample
    if not isinstance(argument, TracedTensor):
        return argument
    shape = [len(SAMPLE_POSITIONS) if size == TOKEN_COUNT else size for size in argument.shape]
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _rotate_like(x: Tensor, sample: Tensor, expected_output: Tensor, rope: Rope, name: str) -> Tensor:
    positions, axis = torch.tensor(SAMPLE_POSITIONS), get_token_axis(x) or 0
    cos, sin = rope.compute_tables(positions, positions * 0)
    sample, expected_output = sample.movedim(axis, -2), expected_output.movedim(axis, -2)
    head, rest = sample[..., : rope.size], sample[..., rope.size :]
    for interleaved in (False, True):
        a, b = (head[..., 0::2], head[..., 1::2]) if interleaved else head.chunk(2, -1)
        pair = [a * cos - b * sin, b * cos + a * sin]
        # Some models leave interleaved pairs sorted into halves. They sort queries and keys alike, so no
        # score changes if the pairs stay where they are.
        layouts = [torch.cat(pair, -1), torch.stack(pair, -1).flatten(-2)][: 1 + interleaved]
        if any(_is_close(expected_output, torch.cat([layout, rest], -1)) for layout in layouts):
            return rotate(x, rope, interleaved)
    raise UnsupportedError(f"the rotation {name}")


def rotate(x: Tensor, rope: Rope, interleaved: bool, at: Tensor | None = None) -> Tensor:
    """Rotate the first `rope.size` values of each head, by default to the token's own position."""
    graph_inputs, flat = get_tracer().graph_inputs, to_onnx_value(x, flat=True)
    size = torch.Size(get_token_shape(x)).numel()
    token_positions, length = (
        TracedTensor(value, [TOKEN_COUNT], torch.int64)
        for value in (graph_inputs.positions, graph_inputs.row_length)
    )
    tables = rope.compute_tables(token_positions if at is None else at.flatten(), length)
    node = get_tracer().builder.add_node(
        "RotaryEmbedding",
        flat,
        *(to_onnx_value(make_table, flat=True) for make_table in tables),
        spec=rope,
        interleaved=int(interleaved),
        num_heads=size // x.shape[-1],
        rotary_embedding_dim=rope.size,
    )
    node.meta["head_size"] = x.shape[-1]
    return TracedTensor(set_features(node.outputs[0], [size]), x.shape, x.dtype)


def build_rotary_tables(rope: Rope) -> tuple[ir.Value, ir.Value]:
    """Cosines and sines by position. Only the new tokens' rows are defined: attention reads no others."""
    graph_inputs, rates = get_tracer().graph_inputs, np.array(rope.short.rates, np.float32)
    name = f"{DOMAIN}::{ROTARY_TABLES}"
    node = get_tracer().builder.add_node(
        name, graph_inputs.positions, graph_inputs.total, rates, outputs=2, scale=rope.short.scale
    )
    return node.outputs[0], node.outputs[1]


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, TOLERANCE, TOLERANCE)
