"""Rules that choose elements by value or by index, as routers do."""

from collections.abc import Sequence
from typing import Any

import torch

from ..values import UnsupportedError, get_features
from .tensor import (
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


@register_rule("topk")
def _topk(
    outs: Sequence[Tensor], x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any
) -> tuple[TracedTensor, ...]:
    stored, axis = factor_shape_at(x, dim)
    node = get_tracer().builder.add_node(
        "TopK", to_onnx_value(x, stored), [k], outputs=2, axis=axis, largest=int(largest)
    )
    return tuple(
        make_result(value, out, factor_shape_at(out, dim)[0])
        for value, out in zip(node.outputs, outs, strict=True)
    )


@register_rule("max")
def _max(outs: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return x.amax()
    return tuple(top if keepdim else top.squeeze(dim) for top in x.topk(1, dim))


register_rule("argmax")(lambda out, x, dim, keepdim=False: x.max(dim, keepdim)[1])


@register_rule("gather")
def _gather(out: Tensor, x: Tensor, dim: int, index: Tensor, **_: Any) -> TracedTensor:
    stored, axis = _check_aligned(x, dim, index)
    value = get_tracer().builder.op(
        "GatherElements",
        to_onnx_value(x, factor_shape_at(x, dim)[0]),
        to_onnx_value(index, stored),
        axis=axis,
    )
    return make_result(value, out, stored)


@register_rule("scatter")
def _scatter(
    out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor | float, reduce: str = "none"
) -> TracedTensor:
    stored, axis = _check_aligned(x, dim, index)
    updates = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    inputs = (
        to_onnx_value(x, factor_shape_at(x, dim)[0]),
        to_onnx_value(index, stored),
        to_onnx_value(updates, stored, x.dtype),
    )
    value = get_tracer().builder.op("ScatterElements", *inputs, axis=axis, reduction=reduce)
    return make_result(value, out, get_features(inputs[0]))


register_rule("scatter_add")(lambda out, x, dim, index, source: _scatter(out, x, dim, index, source, "add"))


def _check_aligned(x: Tensor, dim: int, index: Tensor) -> tuple[tuple[int, ...], int]:
    if any(
        a != b for axis, (a, b) in enumerate(zip(x.shape, index.shape, strict=True)) if axis != dim % x.ndim
    ):
        raise UnsupportedError("a gather or scatter whose index covers only a part of the tensor")
    return factor_shape_at(index, dim)


@register_rule("index")
def _index(out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> TracedTensor:
    *skipped, index = indices
    if index is None or index.dtype == torch.bool or any(other is not None for other in skipped):
        raise UnsupportedError("indexing by a mask or by several tensors")
    return index_select(out, x, len(skipped), index)


@register_rule("index_select")
def index_select(out: Tensor, x: Tensor, dim: int, index: Tensor) -> TracedTensor:
    stored, axis = factor_shape_at(x, dim)
    if get_token_axis(index) is not None and (get_token_axis(x) is not None or len(stored) + axis):
        raise UnsupportedError("indexing across tokens")
    indices = to_onnx_value(index, flat=True)
    value = get_tracer().builder.op("Gather", to_onnx_value(x, stored), indices, axis=axis)
    sizes = list(stored)
    sizes[axis] = get_features(indices)[0]
    assert torch.Size(sizes).numel() == torch.Size(get_token_shape(out)).numel()
    return make_result(value, out, sizes)


register_rule("one_hot")(lambda out, x, classes: (x.unsqueeze(-1) == torch.arange(classes)).long())
