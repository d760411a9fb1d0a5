"""Rules for element-wise operations, reductions and norms."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ..values import (
    UnsupportedError,
    find_producer,
    get_constant,
    get_features,
    get_operands,
    get_scalar,
    skip_reshapes,
)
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
Operand = Tensor | float

_SAME_TYPE = {
    "abs": "Abs", "ceil": "Ceil", "cos": "Cos", "erf": "Erf", "exp": "Exp", "floor": "Floor", "log": "Log",
    "maximum": "Max", "minimum": "Min", "clamp_min": "Max", "clamp_max": "Min", "neg": "Neg", "pow": "Pow",
    "reciprocal": "Reciprocal", "relu": "Relu", "sigmoid": "Sigmoid", "sign": "Sign", "sin": "Sin",
    "sqrt": "Sqrt", "tanh": "Tanh", "logical_and": "And", "logical_or": "Or", "logical_not": "Not",
}  # fmt: skip
_COMPARISONS = {"eq": "Equal", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual"}
_BITWISE = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "bitwise_not": "Not"}
_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}


def apply_elementwise(
    op: str, out: Tensor, *inputs: Operand, dtype: torch.dtype | None = None, **attributes: Any
) -> TracedTensor:
    """Apply `op` with PyTorch's broadcasting, to inputs cast to `dtype` (by default the result's)."""
    types = [dtype or out.dtype] * len(inputs)
    if op == "Where":
        types[0] = torch.bool
    tensors = [
        x if isinstance(x, Tensor) else torch.tensor(x, dtype=t) for x, t in zip(inputs, types, strict=True)
    ]
    stored, shapes = _broadcast_shapes(out, tensors)
    values = [to_onnx_value(*arguments) for arguments in zip(tensors, shapes, types, strict=True)]
    return make_result(get_tracer().builder.op(op, *values, **attributes), out, stored)


def _broadcast_shapes(out: Tensor, tensors: Sequence[Tensor]) -> tuple[Sequence[int], list[Sequence[int]]]:
    """Feature dimensions for the result and for each input, chosen so as to need the fewest reshapes."""
    is_scalar = [tensor.numel() == 1 for tensor in tensors]
    full = [
        t
        for t in tensors
        if math.prod(get_token_shape(t)) == math.prod(get_token_shape(out)) and t.numel() > 1
    ]
    if full and len(full) + sum(is_scalar) == len(tensors):
        stored = get_features(to_onnx_value(max(full, key=Tensor.numel)))
        return stored, [() if scalar else stored for scalar in is_scalar]

    padded = [(1,) * (out.ndim - tensor.ndim) + get_token_shape(tensor) for tensor in tensors]
    columns = [sizes for sizes in zip(*padded, strict=True) if max(sizes) > 1] or [(1,) * len(tensors)]
    runs = [list(run) for _, run in itertools.groupby(columns, lambda sizes: [size > 1 for size in sizes])]
    shapes = [[math.prod(sizes[index] for sizes in run) for run in runs] for index in range(len(tensors))]
    stored = [max(sizes) for sizes in zip(*shapes, strict=True)]
    return stored, [() if scalar else shape for scalar, shape in zip(is_scalar, shapes, strict=True)]


def _register_tables() -> None:
    for name, op in _SAME_TYPE.items():
        register_rule(name)(lambda out, *inputs, op=op: apply_elementwise(op, out, *inputs))
    for name, op in _COMPARISONS.items():
        register_rule(name)(
            lambda out, a, b, op=op: apply_elementwise(op, out, a, b, dtype=torch.result_type(a, b))
        )
    for name, op in _BITWISE.items():
        register_rule(name)(
            lambda out, *xs, op=op: apply_elementwise("Bitwise" * (out.dtype != torch.bool) + op, out, *xs)
        )
    for name, op in _REDUCTIONS.items():
        register_rule(name)(lambda out, x, dim=None, *_, op=op, **__: _reduce(op, out, x, dim))


_register_tables()
register_rule("ne")(lambda out, a, b: ~(a == b))
register_rule("rsqrt")(lambda out, x: apply_elementwise("Pow", out, x, -0.5))
register_rule("log1p")(lambda out, x: (x + 1).log())
register_rule("silu")(lambda out, x: x * x.sigmoid())
register_rule("gelu")(
    lambda out, x, approximate="none": apply_elementwise("Gelu", out, x, approximate=approximate)
)
register_rule("softplus")(
    lambda out, x, beta=1, threshold=20: apply_elementwise("Softplus", out, x * beta) / beta
)
register_rule("log_sigmoid")(lambda out, x: -torch.nn.functional.softplus(-x))
register_rule("where")(lambda out, condition, a, b: apply_elementwise("Where", out, condition, a, b))
register_rule("masked_fill")(lambda out, x, mask, value: apply_elementwise("Where", out, mask, value, x))
register_rule("rsub")(lambda out, a, b, alpha=1: apply_elementwise("Sub", out, b, a * alpha))
register_rule("sub")(lambda out, a, b, alpha=1: apply_elementwise("Sub", out, a, b * alpha))
register_rule("floor_divide")(lambda out, a, b: torch.div(a, b, rounding_mode="floor"))
register_rule("remainder")(lambda out, a, b: apply_elementwise("Mod", out, a, b))


@register_rule("add")
def _add(out: Tensor, a: Tensor, b: Operand, alpha: float = 1) -> TracedTensor:
    return (
        _copy(out, a)
        if _is_number(b, 0)
        else apply_elementwise("Add", out, a, b if alpha == 1 else b * alpha)
    )


@register_rule("mul")
def _mul(out: Tensor, a: Tensor, b: Operand) -> TracedTensor:
    if _is_number(b, 1) and a.shape == out.shape:
        return _copy(out, a)
    if isinstance(b, Tensor):
        for x, factor in ((a, b), (b, a)):
            if (
                isinstance(x, TracedTensor)
                and x.shape == out.shape
                and (norm := _match_rms_norm(x, factor)) is not None
            ):
                return norm
    return apply_elementwise("Mul", out, a, b)


@register_rule("div")
def _div(out: Tensor, a: Tensor, b: Operand, rounding_mode: str | None = None) -> TracedTensor:
    if rounding_mode is None:
        return apply_elementwise("Div", out, a, b) if isinstance(b, Tensor) else _mul(out, a, 1 / b)
    if rounding_mode != "floor" or out.dtype.is_floating_point:
        raise UnsupportedError(f"division with {rounding_mode} rounding")
    return apply_elementwise("Div", out, a - a % b, b)


@register_rule("clamp")
def _clamp(out: Tensor, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = x if min is None else apply_elementwise("Max", out, x, min)
    return x if max is None or _is_number(max, math.inf) else apply_elementwise("Min", out, x, max)


@register_rule("clone", "_to_copy")
def _copy(out: Tensor, x: Tensor, **_: Any) -> TracedTensor:
    return TracedTensor(to_onnx_value(x, dtype=out.dtype), out.shape, out.dtype)


@register_rule("_softmax")
def _softmax(out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> TracedTensor:
    stored, axis = factor_shape_at(x, dim)
    return make_result(get_tracer().builder.op("Softmax", to_onnx_value(x, stored), axis=axis), out, stored)


@register_rule("linalg_vector_norm")
def _vector_norm(
    out: Tensor, x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any
) -> Tensor:
    return x.abs().pow(order).sum(dim, keepdim).pow(1 / order)


def _reduce(op: str, out: Tensor, x: Tensor, dims: Sequence[int] | None) -> TracedTensor:
    first, *others = dims or range(x.ndim)
    if x.shape[first] == 1 and not others:
        return _copy(out, x)
    if others:
        sizes = [1 if axis == first % x.ndim else size for axis, size in enumerate(x.shape)]
        return _reduce(op, out, _reduce(op, torch.empty(sizes, dtype=out.dtype), x, [first]), others)
    stored, axis = factor_shape_at(x, first)
    value = get_tracer().builder.op(op, to_onnx_value(x, stored, out.dtype), [axis])
    return make_result(value, out, [1 if i == len(stored) + axis else size for i, size in enumerate(stored)])


@register_rule("rms_norm")
def _rms_norm(
    out: Tensor, x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return _emit_norm("RMSNormalization", x, shape, torch.finfo(x.dtype).eps if eps is None else eps, weight)


@register_rule("layer_norm")
def _layer_norm(
    out: Tensor,
    x: Tensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    return _emit_norm("LayerNormalization", x, shape, eps, weight, *([] if bias is None else [bias]))


def _emit_norm(
    op: str, x: Tensor, shape: Sequence[int], eps: float, gain: Tensor | None, *bias: Tensor
) -> TracedTensor:
    size = math.prod(shape)
    stored, _ = factor_shape_at(x.flatten(-len(shape)), -1)
    weights = [to_onnx_value(w, [size]) for w in (torch.ones(size) if gain is None else gain, *bias)]
    return make_result(
        get_tracer().builder.op(op, to_onnx_value(x, stored), *weights, epsilon=eps), x, stored
    )


def _match_rms_norm(x: TracedTensor, factor: Tensor) -> TracedTensor | None:
    """Recognise `x * factor` as the last step of an RMS norm, or as its gain, however the model spells it."""
    if not x.ndim or get_token_axis(x) == x.ndim - 1:
        return None
    size, value = x.shape[-1], to_onnx_value(x)
    if factor.shape == (*x.shape[:-1], 1) and (eps := _match_inverse_rms(to_onnx_value(factor), value, size)):
        return _emit_norm("RMSNormalization", x, [size], eps, None)
    norm = find_producer(value, "RMSNormalization")
    if norm and factor.numel() == size and factor.shape[-1:] == (size,):
        source, gain = get_operands(norm)
        if np.array_equal(get_constant(gain), np.ones(size)):  # pyright: ignore
            eps = norm.attributes["epsilon"].as_float()
            return _emit_norm("RMSNormalization", TracedTensor(source, x.shape, x.dtype), [size], eps, factor)
    return None


def _match_inverse_rms(factor: ir.Value, x: ir.Value, size: int) -> float | None:
    """The `eps` for which `factor` is `(mean(x * x) + eps) ** -0.5` over runs of `size`, if there is one."""
    root = find_producer(factor, "Pow")
    shift = root and get_scalar(root.inputs[1]) == -0.5 and find_producer(root.inputs[0], "Add")
    mean = shift and find_producer(shift.inputs[0], "ReduceMean")
    if (
        not shift
        or not mean
        or get_scalar(mean.inputs[1]) != -1
        or get_features(get_operands(mean)[0])[-1] != size
    ):
        return None
    power, product = (find_producer(mean.inputs[0], op) for op in ("Pow", "Mul"))
    factors = (
        get_operands(power)[:1]
        if power and get_scalar(power.inputs[1]) == 2
        else product and get_operands(product)
    )
    return (
        get_scalar(shift.inputs[1])
        if factors and all(skip_reshapes(f) is skip_reshapes(x) for f in factors)
        else None
    )


def _is_number(operand: Operand, number: float) -> bool:
    return not isinstance(operand, Tensor) and operand == number
