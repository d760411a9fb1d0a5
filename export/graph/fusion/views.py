"""Nodes that only choose or rearrange a token's values. A row program does that by addressing, for free."""

from dataclasses import dataclass

import onnx_ir as ir

from ..values import FLOAT, KEY_COUNT, get_constant, get_features, get_operands, is_per_token

_VIEWS = ("Reshape", "Slice", "Split", "Transpose", "Expand")


@dataclass(frozen=True)
class AxisSlice:
    """What a Slice, or one output of a Split, keeps along a feature axis, counted from the end."""

    axis: int
    indices: range


def is_fixed(value: ir.Value) -> bool:
    """Whether it holds floats whose count is known now, for each token or for all."""
    if value.dtype != FLOAT or value.shape is None:
        return False
    sizes = list(value.shape)[2 if is_per_token(value) else 0 :]
    return all(isinstance(size, int) and size % KEY_COUNT for size in sizes)


def is_row(value: ir.Value) -> bool:
    return is_per_token(value) and is_fixed(value)


def is_view(node: ir.Node) -> bool:
    if node.op_type not in _VIEWS:
        return False
    source, *settings = get_operands(node)
    if not all(map(is_row, [source, *node.outputs])) or any(
        get_constant(value) is None for value in settings
    ):
        return False
    if node.op_type == "Transpose":
        return tuple(node.attributes["perm"].as_ints()[:2]) == (0, 1)
    return node.op_type not in ("Slice", "Split") or get_axis_slice(node.outputs[0]) is not None


def get_axis_slice(value: ir.Value) -> AxisSlice | None:
    node = value.producer()
    if not node or node.op_type not in ("Slice", "Split") or not is_row(get_operands(node)[0]):
        return None
    arrays = [get_constant(setting) for setting in get_operands(node)[1:]]
    settings = [array.tolist() for array in arrays if array is not None]
    if node.op_type == "Split":
        axis, start = node.attributes["axis"].as_int(), sum(settings[0][: value.index()])
        return AxisSlice(axis, range(start, start + settings[0][value.index()])) if axis < 0 else None
    match settings:
        case [[start], [end], [axis], *steps] if axis < 0 and len(settings) == len(arrays):
            size = get_features(get_operands(node)[0])[axis]
            return AxisSlice(axis, range(size)[start : end : steps[0][0] if steps else 1])
    return None


def get_view_chain(value: ir.Value) -> list[ir.Node]:
    """The views that lead to `value`, the last one first."""
    node = value.producer()
    return [node, *get_view_chain(get_operands(node)[0])] if node and is_view(node) else []


def get_view_source(value: ir.Value) -> ir.Value:
    """The value whose memory `value` is a view of; itself, if it is none."""
    chain = get_view_chain(value)
    return get_operands(chain[-1])[0] if chain else value
