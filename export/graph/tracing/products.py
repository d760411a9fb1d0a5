"""Rules for matrix products and embeddings. Those with a checkpoint's matrix leave a placeholder."""

import math
from dataclasses import replace
from typing import Any

import torch

from ...plan import Part
from ..specs import EMBEDDING, LINEAR, PARAMETER, PLACEHOLDER, Projection
from ..values import UnsupportedError, find_producer, get_features, get_operands
from .indexing import index_select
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
MAX_GROUP_COUNT = 16
"""A stack of up to this many matrices becomes a quantized product each. A deeper one stays float."""


def find_parameter_part(tensor: Tensor | None, *shape: int) -> Part | None:
    """The parameter that `tensor` is a plain reshape of, viewed as `shape`."""
    node = find_producer(to_onnx_value(tensor), PARAMETER) if isinstance(tensor, TracedTensor) else None
    return node and replace(node.meta["spec"], shape=shape)


def _find_matrix(weight: Tensor) -> Part | None:
    """The parameter that `weight` is, reshaped and perhaps with its last two axes swapped."""
    if get_token_axis(weight) is not None:
        return None
    *stack, rows, columns = weight.shape
    stack = [size for size in stack if size > 1]
    transpose = find_producer(to_onnx_value(weight), "Transpose")
    if transpose and transpose.attributes["perm"].as_ints() == (
        *range(len(stack)),
        len(stack) + 1,
        len(stack),
    ):
        source, swapped = get_operands(transpose)[0], (*stack, columns, rows)
        part = (
            _find_matrix(TracedTensor(source, swapped, weight.dtype))
            if get_features(source) == swapped
            else None
        )
        return part and replace(part, transposed=not part.transposed)
    return find_parameter_part(weight, *stack, rows, columns)


def _project(x: Tensor, matrix: Part, bias: Part | None = None) -> TracedTensor:
    spec = Projection((matrix,), (bias,) if bias else ())
    like = TracedTensor(None, (*x.shape[:-1], spec.rows), x.dtype)
    value = get_tracer().builder.op(
        f"{PLACEHOLDER}::{LINEAR}", to_onnx_value(x, factor_shape_at(x, -1)[0]), spec=spec
    )
    return make_result(value, like, factor_shape_at(like, -1)[0])


@register_rule("linear")
def _linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    matrix, offsets = _find_matrix(weight), find_parameter_part(bias, out.shape[-1], 1)
    if matrix and get_token_axis(x) is not None:
        product = _project(x, matrix, offsets)
        return product if bias is None or offsets else product + bias
    product = _emit_float_matmul(out, x, weight.t())
    return product if bias is None else product + bias


@register_rule("matmul", "mm", "bmm")
def _matmul(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if min(a.ndim, b.ndim) < 2:
        return (a * b).sum(-1) if b.ndim == 1 else (a.unsqueeze(-1) * b).sum(-2)
    if get_token_axis(b) == b.ndim - 1:
        return (b.mT @ a.mT).mT
    matrix = _find_matrix(b.mT) if get_token_axis(a) is not None else None
    if matrix and b.ndim == 2:
        return _project(a, matrix)
    if matrix and not matrix.transposed and a.ndim == b.ndim == 3 and len(a) == len(b) <= MAX_GROUP_COUNT:
        count, _, rows = b.shape
        stacked = replace(matrix, shape=(count * rows, matrix.columns))
        return torch.stack(
            [_project(a[i], replace(stacked, rows=range(i * rows, (i + 1) * rows))) for i in range(count)]
        )
    return _emit_float_matmul(out, a, b)


def _emit_float_matmul(out: Tensor, a: Tensor, b: Tensor) -> TracedTensor:
    factor_shape_at(a, -1)  # refuses a sum over tokens
    padded = [(1,) * (out.ndim - x.ndim) + get_token_shape(x) for x in (a, b, out)]
    batch_axes = [axis for axis, size in enumerate(padded[2][:-2]) if size > 1]
    left, right, stored = ([*(sizes[axis] for axis in batch_axes), *sizes[-2:]] for sizes in padded)
    op = get_tracer().builder.op
    if get_token_axis(b) is None and get_token_axis(a) is not None and len(left) == 3 and left[1] == 1:
        # With a matrix for each head, all tokens together make one product's rows, not one product each.
        by_head = op("Transpose", to_onnx_value(a, [left[0], left[2]]), perm=[0, 2, 1, 3])
        product = op("Transpose", op("MatMul", by_head, to_onnx_value(b, right)), perm=[0, 2, 1, 3])
        return make_result(product, out, [stored[0], stored[2]])
    return make_result(op("MatMul", to_onnx_value(a, left), to_onnx_value(b, right)), out, stored)


@register_rule("embedding")
def _embedding(out: Tensor, weight: Tensor, ids: Tensor, *_: Any) -> TracedTensor:
    matrix = find_parameter_part(weight, *weight.shape)
    if not matrix or not weight.is_floating_point() or get_token_axis(ids) is None:
        return index_select(out, weight, 0, ids)
    if math.prod(ids.shape[: get_token_axis(ids)]) > 1:
        raise UnsupportedError("an embedding of several sequences at once")
    stored = [size for size in get_token_shape(ids) if size > 1]
    value = get_tracer().builder.op(
        f"{PLACEHOLDER}::{EMBEDDING}", to_onnx_value(ids, stored), spec=Projection((matrix,))
    )
    return make_result(value, out, [*stored, weight.shape[1]])
