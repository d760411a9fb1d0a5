"""The ONNX operators that a row program can compute, each in the program's own instructions."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ..values import get_constant, get_features, get_operands, get_scalar, is_per_token
from .assembler import Array
from .views import get_axis_slice, is_fixed, is_row

SKIP_NORM = "SkipSimplifiedLayerNormalization"
_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax")

Formula = Callable[..., Array | Sequence[Array | None]]
"""From a node and its float inputs to its outputs."""


def has_formula(node: ir.Node) -> bool:
    """Whether the node computes floats from each token's own, in a way that a row program can."""
    if node.op_type not in _FORMULAS or not is_row(node.outputs[0]):
        return False
    if not all(map(is_fixed, get_float_inputs(node))):
        return False
    rank = len(get_features(node.outputs[0]))
    if any(len(get_features(value)) != rank for value in get_operands(node) if is_per_token(value)):
        return False
    match node.op_type:
        case "Gelu":
            return node.attributes.get_string("approximate") == "tanh"
        case "MatMul":
            return not is_per_token(node.inputs[1]) and get_features(get_operands(node)[1])[1:] == (1,)
        case "Concat" | "Softmax" | "Pad" | "ReduceSum" | "ReduceMean" | "ReduceMax":
            return _get_axis(node) < 0
    return True


def get_float_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs except axes and sizes."""
    if node.op_type == "Pad":
        return [value for value in node.inputs[:3:2] if value is not None]
    return get_operands(node)[:1] if node.op_type in _REDUCTIONS else get_operands(node)


def compute_node(node: ir.Node, inputs: Sequence[Array]) -> Sequence[Array | None]:
    """The outputs of a node that has a formula."""
    result = _FORMULAS[node.op_type](node, *inputs)
    return [result] if isinstance(result, Array) else result


def apply_view_node(value: ir.Value, source: Array) -> Array:
    """The output of a view node, given its input."""
    node = value.producer()
    assert node
    if axis_slice := get_axis_slice(value):
        return source.slice_axis(axis_slice.axis, axis_slice.indices)
    if node.op_type == "Transpose":
        order = [axis - 2 for axis in node.attributes["perm"].as_ints()[2:]]
        return source.apply_view(lambda offsets: offsets.transpose(order))
    if node.op_type == "Expand":
        return source.apply_view(lambda offsets: np.broadcast_to(offsets, get_features(value)))
    return source.reshape(get_features(value))


def _get_axis(node: ir.Node) -> int:
    """The one axis that a node works along. 0 if it names none, or several."""
    if node.op_type in ("Concat", "Softmax"):
        return node.attributes.get_int("axis", -1)
    keeps_axis = node.attributes.get_int("keepdims", 1)
    return int(get_scalar(node.inputs[-1]) or 0) if len(node.inputs) in (2, 4) and keeps_axis else 0


def _power(node: ir.Node, x: Array, exponent: Array) -> Array:
    match get_scalar(node.inputs[1]):
        case 2:
            return x * x
        case 0.5:
            return x.apply("sqrt")
        case -0.5:
            return 1 / x.apply("sqrt")
    return x.apply("pow", exponent)


def _gelu(_: ir.Node, x: Array) -> Array:
    """The tanh form, as `0.5 * (1 + tanh(u))` is `sigmoid(2 * u)`."""
    factor = 2 * math.sqrt(2 / math.pi)
    return x * (x * (x * x * (0.044715 * factor) + factor)).apply("sigmoid")


def _softmax(node: ir.Node, x: Array) -> Array:
    powers = (x - x.reduce("largest", axis=_get_axis(node))).apply("exp")
    return powers / powers.reduce("dot", 1, axis=_get_axis(node))


def _mean(x: Array, axis: int = -1) -> Array:
    return x.reduce("dot", 1, axis=axis) / x.shape[axis]


def _rms_norm(node: ir.Node, x: Array, gain: Array) -> Array:
    mean_square = x.reduce("dot", x) / x.shape[-1]
    return x * (1 / (mean_square + node.attributes["epsilon"].as_float()).apply("sqrt")) * gain


def _layer_norm(node: ir.Node, x: Array, gain: Array, bias: Array | None = None) -> Array:
    normed = _rms_norm(node, x - _mean(x), gain)
    return normed if bias is None else normed + bias


def _skip_norm(node: ir.Node, x: Array, skip: Array, gain: Array) -> Sequence[Array | None]:
    total = x + skip
    return _rms_norm(node, total, gain), None, None, total


def _rotate(node: ir.Node, x: Array, cos: Array, sin: Array) -> Array:
    heads = x.reshape([node.attributes["num_heads"].as_int(), -1])
    size, result = 2 * cos.shape[-1], x.program.declare("scratch", heads.shape)
    if node.attributes["interleaved"].as_int():
        halves = range(0, size, 2), range(1, size, 2)
        a, b = (
            heads.slice_axis(-1, half).copy() for half in halves
        )  # each is read twice, and strides are slow
    else:
        halves = range(size // 2), range(size // 2, size)
        a, b = (heads.slice_axis(-1, half) for half in halves)
    result.slice_axis(-1, halves[0]).assign(a * cos - b * sin)
    result.slice_axis(-1, halves[1]).assign(b * cos + a * sin)
    if rest := range(size, heads.shape[-1]):
        result.slice_axis(-1, rest).assign(heads.slice_axis(-1, rest))
    return result.reshape(x.shape)


def _concat(node: ir.Node, *pieces: Array) -> Array:
    return _join(node, pieces[0], [(piece, piece.shape[_get_axis(node)]) for piece in pieces])


def _pad(node: ir.Node, x: Array, pad_value: Array | float = 0.0) -> Array:
    widths = get_constant(node.inputs[1])
    assert widths is not None
    before, after = widths.tolist()
    return _join(node, x, [(pad_value, before), (x, x.shape[_get_axis(node)]), (pad_value, after)])


def _join(node: ir.Node, any_input: Array, pieces: Sequence[tuple[Array | float, int]]) -> Array:
    """The node's output, from pieces with their lengths along its axis."""
    result = any_input.program.declare("scratch", get_features(node.outputs[0]))
    ends = itertools.accumulate(length for _, length in pieces)
    for (piece, length), end in zip(pieces, ends, strict=True):
        if length:
            result.slice_axis(_get_axis(node), range(end - length, end)).assign(piece)
    return result


def _make_instruction_formula(name: str) -> Formula:
    return lambda _, x, *others: x.apply(name, *others)


_SAME_NAME = (
    "Add", "Sub", "Mul", "Div", "Max", "Min", "Sqrt", "Exp", "Log", "Sigmoid", "Tanh", "Softplus",
    "Cos", "Sin",
)  # fmt: skip
_FORMULAS: dict[str, Formula] = {name: _make_instruction_formula(name.lower()) for name in _SAME_NAME} | {
    "Neg": lambda _, x: x * -1,
    "Abs": lambda _, x: x.apply("max", x * -1),
    "Relu": lambda _, x: x.apply("max", 0),
    "Reciprocal": lambda _, x: 1 / x,
    "Pow": _power,
    "Gelu": _gelu,
    "Softmax": _softmax,
    "ReduceSum": lambda node, x: x.reduce("dot", 1, axis=_get_axis(node)),
    "ReduceMean": lambda node, x: _mean(x, _get_axis(node)),
    "ReduceMax": lambda node, x: x.reduce("largest", axis=_get_axis(node)),
    "MatMul": lambda _, x, column: x.reduce("dot", column.reshape([-1])),
    "RMSNormalization": _rms_norm,
    "LayerNormalization": _layer_norm,
    SKIP_NORM: _skip_norm,
    "RotaryEmbedding": _rotate,
    "Concat": _concat,
    "Pad": _pad,
}
