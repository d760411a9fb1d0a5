"""Writes the text of a row program, from NumPy-like operations on one token's values."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

_REDUCTIONS = ("dot", "largest")


@dataclass(frozen=True)
class Array:
    """A view of a buffer. `offsets` is a NumPy view of its elements' offsets, which carries the strides."""

    program: "Assembler"
    buffer: int
    offsets: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.offsets.shape

    def apply_view(self, view: Callable[[np.ndarray], np.ndarray]) -> "Array":
        """Apply a NumPy function that gives a view. If it would have to copy, the program copies first."""
        offsets = view(self.offsets)
        if not np.may_share_memory(offsets, self.offsets):
            return self.copy().apply_view(view)
        return Array(self.program, self.buffer, offsets)

    def reshape(self, shape: Sequence[int]) -> "Array":
        return self.apply_view(lambda offsets: offsets.reshape(shape))

    def slice_axis(self, axis: int, kept_indices: range) -> "Array":
        """`axis` counts from the end."""
        index = (
            ...,
            slice(kept_indices.start, kept_indices.stop, kept_indices.step),
            *[slice(None)] * (-1 - axis),
        )
        return self.apply_view(lambda offsets: offsets[index])

    def apply(self, function: str, *others: Self | float) -> "Array":
        """An element-wise instruction, with broadcasting."""
        operands = [self, *map(self.program.to_array, others)]
        result = self.program.declare("scratch", np.broadcast_shapes(*(x.shape for x in operands)))
        self.program.emit(function, result, operands)
        return result

    def reduce(self, function: str, *others: Self | float, axis: int = -1) -> "Array":
        """A reduction, which leaves `axis` with a size of 1."""
        shape = list(self.shape)
        shape[axis] = 1
        result = self.program.declare("scratch", shape)
        self.program.emit(function, result, [self, *map(self.program.to_array, others)], axis)
        return result

    def copy(self) -> "Array":
        return self.apply("copy")

    def assign(self, source: Self | float) -> None:
        self.program.emit("copy", self, [self.program.to_array(source)])

    def __add__(self, other: Self | float) -> "Array":
        return self.apply("add", other)

    def __sub__(self, other: Self | float) -> "Array":
        return self.apply("sub", other)

    def __mul__(self, other: Self | float) -> "Array":
        return self.apply("mul", other)

    def __truediv__(self, other: Self | float) -> "Array":
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> "Array":
        return self.program.to_array(other).apply("div", self)


@dataclass(frozen=True)
class _Axis:
    size: int
    strides: tuple[int, ...]  # for the result and each operand


class Assembler:
    def __init__(self) -> None:
        self._buffers: list[tuple[str, Sequence[Any]]] = []  # each one's kind, and its shape or number
        self._instructions: list[str] = []
        self._numbers: dict[str, Array] = {}

    @property
    def text(self) -> str:
        declarations = [" ".join([kind, *map(str, details)]) for kind, details in self._buffers]
        return "\n".join(declarations + self._instructions)

    def declare(self, kind: str, shape: Sequence[int] = ()) -> Array:
        self._buffers.append((kind, shape))
        return Array(self, len(self._buffers) - 1, np.arange(math.prod(shape)).reshape(shape))

    def to_array(self, operand: Array | float) -> Array:
        if isinstance(operand, Array):
            return operand
        digits = str(np.float32(operand))
        if digits not in self._numbers:
            self._numbers[digits] = self.declare("number")
            self._buffers[-1] = ("number", [digits])
        return self._numbers[digits]

    def output(self, array: Array) -> int:
        """Make `array` an output, and return its buffer index. Outputs are in the order of their buffers."""
        kind, shape = self._buffers[array.buffer]
        if kind != "scratch" or not np.array_equal(array.offsets.ravel(), np.arange(math.prod(shape))):
            array = array.copy()
        self._buffers[array.buffer] = ("output", array.shape)
        return array.buffer

    def emit(self, function: str, result: Array, operands: list[Array], axis: int = -1) -> None:
        """An instruction covers a matrix. Values that have more axes than that take several."""
        arrays = [result, *operands]
        offsets = np.broadcast_arrays(*(array.offsets for array in arrays))
        axes = [
            _Axis(size, tuple(x.strides[index] // x.itemsize for x in offsets))
            for index, size in enumerate(offsets[0].shape)
        ]
        single = _Axis(1, (0,) * len(arrays))
        reduced = [axes.pop(axis)] if function in _REDUCTIONS else []
        *outer, inner = _merge_axes(axes) + reduced or [single]
        *unrolled, rows = sorted(outer, key=lambda axis: axis.size) or [single]
        for indices in itertools.product(*(range(axis.size) for axis in unrolled)):
            words = [f"{function} {rows.size} {inner.size}"]
            for i, array in enumerate(arrays):
                skipped = sum(index * axis.strides[i] for index, axis in zip(indices, unrolled, strict=True))
                offset = array.offsets.flat[0] + skipped
                words.append(f"{array.buffer} {offset} {rows.strides[i]} {inner.strides[i]}")
            self._instructions.append("  ".join(words))


def _merge_axes(axes: list[_Axis]) -> list[_Axis]:
    """The same values in as few axes as possible."""
    merged: list[_Axis] = []
    for axis in (axis for axis in axes if axis.size > 1):
        if merged and merged[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            axis = _Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged
