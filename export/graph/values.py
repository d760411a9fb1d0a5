"""The shape annotations of a traced graph's values, and queries about their producers.

A value that holds something for each token has the shape `[batch, tokens, *features]`. Any other value
with a known shape is the same for all tokens, and its whole shape counts as its features.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...custom_ops.graph.builder import GraphBuilder

BATCH, TOKENS = "batch", "tokens"
SEQUENCE_WIDE = "whole_rows"  # the key in a node's `meta` that says that it must see every token
KEY_COUNT = 1_000_033
"""A prime that stands, among features, for however many keys a row has at run time."""

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


class UnsupportedError(Exception):
    """The model does something that the exporter cannot express. The message names it."""


def add_reshape(builder: GraphBuilder, value: ir.Value, features: Sequence[int]) -> ir.Value:
    """The same elements under other feature dimensions, never as a Reshape of a Reshape."""
    if get_features(value) != tuple(features):
        value = skip_reshapes(value)
    if get_features(value) == tuple(features):
        return value
    if (array := get_constant(value)) is not None:
        return builder.add_constant(array.reshape(features))
    sizes = [-1 if size % KEY_COUNT == 0 else size for size in features]
    shape = np.array([0, 0, *sizes] if is_per_token(value) else sizes, np.int64)
    return set_features(builder.op("Reshape", value, shape), features, is_per_token(value), value.dtype)


def set_features(
    value: ir.Value, features: Sequence[int], tokens: bool = True, dtype: ir.DataType | None = FLOAT
) -> ir.Value:
    """Record a value's features and type, and whether it has them for each token."""
    value.shape = ir.Shape([BATCH, TOKENS, *features] if tokens else features)
    value.dtype = dtype or FLOAT
    return value


def mark_sequence_wide(value: ir.Value, features: Sequence[int], dtype: ir.DataType = FLOAT) -> ir.Value:
    """Describe a value that is computed from whole rows of tokens, not from each token alone."""
    node = value.producer()
    assert node
    node.meta[SEQUENCE_WIDE] = True
    return set_features(value, features, dtype=dtype)


def is_per_token(value: ir.Value | None) -> bool:
    return value is not None and value.shape is not None and value.shape[1:2] == (ir.SymbolicDim(TOKENS),)


def get_features(value: ir.Value) -> tuple[int, ...]:
    assert value.shape is not None, f"{value} was never described"
    return tuple(size for size in value.shape if isinstance(size, int))


def skip_reshapes(value: ir.Value) -> ir.Value:
    node = value.producer()
    if node and node.op_type == "Reshape" and get_constant(node.inputs[1]) is not None:
        source = get_operands(node)[0]
        if source.shape is not None and is_per_token(source) == is_per_token(value):
            return skip_reshapes(source)
    return value


def find_producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """The node of this type that computes `value`, looking through reshapes."""
    node = None if value is None else skip_reshapes(value).producer()
    return node if node and node.op_type == op_type else None


def get_operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def get_constant(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def get_scalar(value: ir.Value | None) -> float | None:
    array = get_constant(value)
    return None if array is None or array.size != 1 else array.item()
