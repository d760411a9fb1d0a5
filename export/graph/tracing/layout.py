"""Rules that make tensors, or move their elements without changing them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from ..specs import PLACEHOLDER, TOKEN_ZEROS
from ..values import UnsupportedError, find_producer, get_features, get_operands, set_features, skip_reshapes
from .tensor import (
    TOKEN_COUNT,
    Storage,
    TracedTensor,
    factor_shape_at,
    get_token_axis,
    get_token_shape,
    get_tracer,
    make_result,
    register_rule,
    to_onnx_value,
)

Tensor = torch.Tensor
_ACROSS_TOKENS = "a reshape or slice across tokens"


@register_rule(
    "view", "reshape", "_unsafe_view", "unsqueeze", "squeeze", "flatten", "unflatten", "alias", "detach"
)
def _reshape(out: Tensor, x: TracedTensor, *_: Any) -> TracedTensor:
    if _get_size_before_tokens(out) != _get_size_before_tokens(x):
        raise UnsupportedError(_ACROSS_TOKENS)
    return TracedTensor(x.storage_ref, out.shape, x.dtype)


def _get_size_before_tokens(x: Tensor) -> int | None:
    axis = get_token_axis(x)
    return None if axis is None else math.prod(x.shape[:axis])


@register_rule("permute")
def _permute(out: Tensor, x: TracedTensor, dims: Sequence[int]) -> TracedTensor:
    sizes = get_token_shape(x)
    moved = [dim % x.ndim for dim in dims if sizes[dim] > 1]
    if moved == sorted(moved):
        return TracedTensor(x.storage_ref, out.shape, x.dtype)
    lead = 0 if get_token_axis(x) is None else 2
    order = [*range(lead), *(lead + sorted(moved).index(dim) for dim in moved)]
    value = get_tracer().builder.op(
        "Transpose", to_onnx_value(x, [size for size in sizes if size > 1]), perm=order
    )
    return _link_read_only_view(make_result(value, out, [sizes[dim] for dim in moved]), x)


@register_rule("transpose", "t")
def _transpose(out: Tensor, x: TracedTensor, first: int = 0, second: int = -1) -> TracedTensor:
    dims = list(range(x.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(out, x, dims)


@register_rule("expand")
def _expand(out: Tensor, x: Tensor, *_: Any, **__: Any) -> TracedTensor:
    if get_token_axis(x) is None and get_token_axis(out) is not None:
        return _broadcast_over_tokens(out, x)
    assert isinstance(x, TracedTensor)
    if x.numel() == out.numel():
        return TracedTensor(x.storage_ref, out.shape, x.dtype)
    padded = (1,) * (out.ndim - x.ndim) + get_token_shape(x)
    pairs = [pair for pair in zip(padded, get_token_shape(out), strict=True) if pair[1] > 1]
    source, target = zip(*pairs, strict=True)
    value = get_tracer().builder.op(
        "Expand", to_onnx_value(x, source), [after // before for before, after in pairs]
    )
    return _link_read_only_view(make_result(value, out, target), x)


def _broadcast_over_tokens(out: Tensor, x: Tensor) -> TracedTensor:
    """Adding a zero for each token gives the run-time shape with no shape arithmetic."""
    value = set_features(
        get_tracer().builder.op(f"{PLACEHOLDER}::{TOKEN_ZEROS}", get_tracer().graph_inputs.input_ids), []
    )
    shape = [size // count for size, count in zip(out.shape, get_token_shape(out), strict=True)]
    return (TracedTensor(value, shape, torch.float32) + x.expand(get_token_shape(out))).to(out.dtype)  # pyright: ignore


def _make_filled(out: Tensor, value: float) -> Tensor:
    constant = torch.full(get_token_shape(out), value, dtype=out.dtype)
    return constant if get_token_axis(out) is None else _broadcast_over_tokens(out, constant)


for _name, _value in {"zeros": 0, "empty": 0, "ones": 1}.items():
    register_rule(_name, f"new_{_name}", f"{_name}_like")(
        lambda out, *_, value=_value, **__: _make_filled(out, value)
    )
register_rule("full", "new_full", "full_like", "fill")(
    lambda out, *arguments, **_: _make_filled(out, arguments[-1])
)
register_rule("zero")(lambda out, x: _make_filled(out, 0))
register_rule("copy")(lambda out, x, source, *_: source.to(out.dtype).expand(out.shape))


@register_rule("arange")
def _arange(out: Tensor, *bounds: int, **_: Any) -> Tensor:
    """A model with no cache counts its tokens from zero; the graph counts on from the cached ones."""
    if bounds not in ((TOKEN_COUNT,), (0, TOKEN_COUNT), (0, TOKEN_COUNT, 1)):
        raise UnsupportedError(_ACROSS_TOKENS)
    return TracedTensor(get_tracer().graph_inputs.positions, out.shape, torch.int64).to(out.dtype)


@register_rule("slice")
def _slice(
    out: Tensor,
    x: TracedTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> TracedTensor:
    if not isinstance(x, TracedTensor):
        raise UnsupportedError(_ACROSS_TOKENS)
    if out.shape == x.shape:
        return TracedTensor(x.storage_ref, out.shape, x.dtype)
    indices = range(x.shape[dim])[start:end:step]
    stored, axis = factor_shape_at(x, dim)
    value = _find_concat_input(to_onnx_value(x, stored), axis, indices) or get_tracer().builder.op(
        "Slice", to_onnx_value(x, stored), [indices.start], [indices.stop], [axis], [step]
    )
    return _link_slice(make_result(value, out, factor_shape_at(out, dim)[0]), x, dim, indices)


def _find_concat_input(value: ir.Value, axis: int, indices: range) -> ir.Value | None:
    """The input of a Concat that a slice takes back out, if it does."""
    concat = find_producer(value, "Concat")
    if not concat or skip_reshapes(value) is not value or concat.attributes["axis"].as_int() != axis:
        return None
    ends = [0, *itertools.accumulate(get_features(piece)[axis] for piece in get_operands(concat))]
    return dict(
        zip(itertools.starmap(range, itertools.pairwise(ends)), get_operands(concat), strict=True)
    ).get(indices)


@register_rule("select")
def _select(out: Tensor, x: TracedTensor, dim: int, index: int) -> Tensor:
    return x.narrow(dim, index, 1).squeeze(dim)


@register_rule("split", "split_with_sizes", "chunk")
def _split(outs: Sequence[Tensor], x: TracedTensor, sizes: Any, dim: int = 0) -> list[TracedTensor]:
    stored, axis = factor_shape_at(x, dim)
    sizes = [out.shape[dim] for out in outs]
    node = get_tracer().builder.add_node(
        "Split", to_onnx_value(x, stored), sizes, outputs=len(outs), axis=axis
    )
    spans = itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)]))
    return [
        _link_slice(make_result(value, out, factor_shape_at(out, dim)[0]), x, dim, span)
        for value, out, span in zip(node.outputs, outs, spans, strict=True)
    ]


@register_rule("cat")
def _cat(out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    tensors = [tensor for tensor in tensors if tensor.numel()]
    if len(tensors) == 1:
        return tensors[0].clone()
    stored, axis = factor_shape_at(out, dim)
    values = [to_onnx_value(tensor, factor_shape_at(tensor, dim)[0], out.dtype) for tensor in tensors]
    return make_result(get_tracer().builder.op("Concat", *values, axis=axis), out, stored)


register_rule("stack")(
    lambda out, tensors, dim=0: torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
)
register_rule("unbind")(lambda outs, x, dim=0: [x.select(dim, index) for index in range(len(outs))])


@register_rule("tensor_split")
def _tensor_split(outs: Sequence[Tensor], x: TracedTensor, sections: Any, dim: int = 0) -> list[Tensor]:
    """Recurrent layers split off the tokens that they would step through one by one: with no cache, none."""
    if outs[0].shape == x.shape:
        return [x, *(torch.empty(out.shape, dtype=x.dtype) for out in outs[1:])]
    return list(x.split([out.shape[dim] for out in outs], dim))


@register_rule("repeat")
def _repeat(out: Tensor, x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x.view((1,) * (out.ndim - x.ndim) + x.shape)
    for dim, count in enumerate(repeats):
        x = x.unsqueeze(dim).expand(*x.shape[:dim], count, *x.shape[dim:]).flatten(dim, dim + 1)
    return x.clone()


@register_rule("constant_pad_nd")
def _pad(out: Tensor, x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    for index in range(len(widths) // 2):
        before, after = widths[2 * index : 2 * index + 2]
        if before or after:
            stored, axis = factor_shape_at(x, -1 - index)
            sizes = list(x.shape)
            sizes[-1 - index] += before + after
            like = TracedTensor(None, sizes, x.dtype)
            filler = to_onnx_value(torch.tensor(value, dtype=x.dtype))
            padded = get_tracer().builder.op("Pad", to_onnx_value(x, stored), [before, after], filler, [axis])
            x = make_result(padded, like, factor_shape_at(like, -1 - index)[0])
    return x


def _link_slice(part: TracedTensor, source_tensor: TracedTensor, dim: int, indices: range) -> TracedTensor:
    def write_back(value: ir.Value) -> None:
        if indices.step != 1:
            raise UnsupportedError("a change in place to a strided slice")
        changed = TracedTensor(value, part.shape, part.dtype)
        before, after = (
            source_tensor.narrow(dim, 0, indices.start),
            source_tensor.narrow(dim, indices.stop, source_tensor.shape[dim] - indices.stop),
        )
        source_tensor.storage_ref.assign(to_onnx_value(torch.cat([before, changed, after], dim)))

    part.storage_ref = Storage(part.storage_ref.value, write_back)
    source_tensor.storage_ref.parts.append(part.storage_ref)
    return part


def _link_read_only_view(part: TracedTensor, source_tensor: TracedTensor) -> TracedTensor:
    """PyTorch may have copied this, so a change in place cannot propagate: it invalidates the source."""

    def write_back(_: ir.Value) -> None:
        source_tensor.storage_ref.value = None

    part.storage_ref.write_back = write_back
    source_tensor.storage_ref.parts.append(part.storage_ref)
    return part
