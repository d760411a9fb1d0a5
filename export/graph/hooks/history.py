"""States that hold earlier tokens, for layers that read them outside standard attention.

A row's keys appear to the tracer as an axis of `KEY_COUNT` features, which the graph sizes at run time.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch

from ..step import PAST_TOKENS
from ..tracing import TOKEN_COUNT, TracedTensor, get_tracer, to_onnx_value
from ..values import INT64, KEY_COUNT, get_features, mark_sequence_wide, set_features

Tensor = torch.Tensor
MASKED = -1e4  # added to the scores of hidden keys; finite in fp16


def wrap_integers(value: ir.Value) -> Tensor:
    """`[1, tokens]`, from an integer for each token that was computed from the full sequence."""
    return TracedTensor(mark_sequence_wide(value, [], INT64), (1, TOKEN_COUNT), torch.int64)


def get_positions() -> Tensor:
    """Each token's position in its sequence."""
    return wrap_integers(get_tracer().graph_inputs.positions)


def get_key_positions(count: ir.Value | None = None) -> Tensor:
    """`[keys]`: 0, 1, ... up to `count`, which by default no row's length exceeds."""
    value = get_tracer().builder.op("Range", 0, count or get_tracer().graph_inputs.total, 1)
    return TracedTensor(set_features(value, [KEY_COUNT], False, INT64), [KEY_COUNT], torch.int64)


def append_to_window(x: Tensor, layer: int, kind: str, count: int) -> ir.Value:
    """Keep `x` for the last `count` real tokens as a state, and return it followed by the new tokens."""
    op, graph_inputs, source = get_tracer().builder.op, get_tracer().graph_inputs, to_onnx_value(x, flat=True)
    past = graph_inputs.declare_state_input(layer, kind, [count, *get_features(source)])
    window = op("Concat", op("Mul", past, graph_inputs.has_past), source, axis=1)
    last_real = op("Add", op("Unsqueeze", graph_inputs.real_count, [2]), np.arange(count)[:, None])
    graph_inputs.declare_state_output(past, op("GatherND", window, last_real, batch_dims=1))
    return window


def get_previous_tokens(x: Tensor, layer: int, kind: str, count: int) -> Sequence[Tensor]:
    """`x` as it was `count`, ..., 2, 1 tokens before; zeros before the first."""
    window = append_to_window(x, layer, kind, count)
    shifted = [
        get_tracer().builder.op("Slice", window, [start], [start - count], [1]) for start in range(count)
    ]
    return [
        TracedTensor(mark_sequence_wide(value, [x.numel() // TOKEN_COUNT]), x.shape, x.dtype)
        for value in shifted
    ]


def append_to_cache(
    x: Tensor, slots: Tensor, layer: int, kind: str, length: ir.Value | None = None
) -> Tensor:
    """Write `x` at `slots` of a state that grows to `length` (by default a slot a token), and return it."""
    op, graph_inputs, source = get_tracer().builder.op, get_tracer().graph_inputs, to_onnx_value(x, flat=True)
    past = graph_inputs.declare_state_input(
        layer, kind, [PAST_TOKENS if length is None else f"past_{kind}_{layer}", x.shape[-1]]
    )
    growth = op("Sub", length or graph_inputs.total, op("Shape", past, start=1, end=2))
    grown = op("Pad", past, op("Mul", growth, [0, 1]), None, [1])
    indices = op("Expand", to_onnx_value(slots, [1]), op("Shape", source))
    present = op("ScatterElements", grown, indices, source, axis=1)
    graph_inputs.declare_state_output(past, present)
    return broadcast_keys(present, x.shape[-1])


def broadcast_keys(rows: ir.Value, size: int) -> Tensor:
    """From `[batch, keys, size]` to `[1, tokens, keys, size]`, by broadcasting and not by copying."""
    value = mark_sequence_wide(get_tracer().builder.op("Unsqueeze", rows, [1]), [KEY_COUNT, size])
    return TracedTensor(value, (1, TOKEN_COUNT, KEY_COUNT, size), torch.float32)


def attend_with_sinks(scores: Tensor, sinks: Tensor, values: Tensor) -> Tensor:
    """`softmax(scores) @ values`, with one more score in each softmax that has no value."""
    max_score = torch.maximum(scores.amax(-1, keepdim=True), sinks)
    weights = (scores - max_score).exp()
    output = weights @ values / (weights.sum(-1, keepdim=True) + (sinks - max_score).exp())
    mark_sequence_wide(to_onnx_value(output), get_features(to_onnx_value(output)))
    return output


def make_top_k_bias(scores: Tensor, visible: Tensor, count: int) -> Tensor:
    """A bias `[1, tokens, keys]` that hides all but each token's `count` best visible keys."""
    op, visibility_bias = get_tracer().builder.op, torch.where(visible, 0.0, MASKED)
    ranked = to_onnx_value(scores.masked_fill(~visible, -torch.inf), flat=True)
    k = op("Min", op("Shape", ranked, start=2), count)
    _, top_indices = get_tracer().builder.add_node("TopK", ranked, k, outputs=2, sorted=0).outputs
    all_masked = op("Expand", MASKED, op("Shape", ranked))
    bias = op("ScatterElements", all_masked, top_indices, op("Expand", 0.0, op("Shape", top_indices)), axis=2)
    return torch.minimum(
        TracedTensor(mark_sequence_wide(bias, [KEY_COUNT]), scores.shape, scores.dtype), visibility_bias
    )
