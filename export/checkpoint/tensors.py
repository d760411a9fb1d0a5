"""Lazy tensors that are read by row range, and lazy views of them."""

import math
import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

_thread_cache = threading.local()
# Gate and up may be two tensors, which are read alternately.
RECENT_RESULTS = 2


@dataclass(frozen=True)
class CodeFormat:
    """The encoding of a quantized tensor, if an export can store the same encoding."""

    bits: int
    group_size: int  # consecutive elements of a row that share a scale
    is_float: bool = False  # MXFP4
    has_zero_points: bool = False  # zero points may differ from the midpoint code


class CodeRows(NamedTuple):
    """Rows of a quantized tensor. For integers, the value is `(code - zero point) * scale`."""

    codes: np.ndarray  # uint8, one for each value
    scales: np.ndarray  # float32, one for each group
    zeros: np.ndarray  # uint8, one for each group


class LazyTensor(ABC):
    """A tensor viewed as a matrix: all axes but the last are flattened into rows."""

    shape: tuple[int, ...]

    @abstractmethod
    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """A `[stop - start, columns]` array, in any dtype that represents the values exactly."""

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    def get_inputs(self) -> Iterator["LazyTensor"]:
        """The tensors that this one is computed from: by default, those among its fields."""
        for value in vars(self).values():
            items = value if isinstance(value, tuple) else (value,)
            yield from (item for item in items if isinstance(item, LazyTensor))

    @property
    def was_quantized(self) -> bool:
        return any(tensor.was_quantized for tensor in self.get_inputs())

    @property
    def code_format(self) -> CodeFormat | None:
        return None

    def read_code_rows(self, start: int, stop: int) -> CodeRows:
        """Requires a `code_format`."""
        raise NotImplementedError

    def read(self) -> np.ndarray:
        return self.read_rows(0, self.row_count).reshape(self.shape)

    def transpose(self) -> "LazyTensor":
        """With the last two axes swapped."""
        return TransposedTensor((*self.shape[:-2], self.shape[-1], self.shape[-2]), self)

    def reshape(self, shape: tuple[int, ...]) -> "LazyTensor":
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"Cannot reshape {self.shape} to {shape}")
        return self if shape == self.shape else ConcatenatedTensor(shape, (self,))


@dataclass(frozen=True, eq=False)
class InMemoryTensor(LazyTensor):
    shape: tuple[int, ...]
    values: np.ndarray

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        return self.values.reshape(-1, self.columns)[start:stop]


@dataclass(frozen=True, eq=False)
class ConcatenatedTensor(LazyTensor):
    """The flattened concatenation of several tensors, under a new shape."""

    shape: tuple[int, ...]
    pieces: tuple[LazyTensor, ...]

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(math.prod(piece.shape) for piece in self.pieces)]

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        chunks = []
        for piece, first, last in self._find_overlaps(start, stop):
            rows = piece.read_rows(first // piece.columns, math.ceil(last / piece.columns))
            chunks.append(rows.reshape(-1)[first % piece.columns :][: last - first])
        values = chunks[0] if len(chunks) == 1 else np.concatenate(chunks, dtype=np.float32)
        return values.reshape(-1, self.columns)

    @cached_property
    def code_format(self) -> CodeFormat | None:  # pyright: ignore[reportIncompatibleMethodOverride]
        formats = {piece.code_format if piece.columns == self.columns else None for piece in self.pieces}
        return formats.pop() if len(formats) == 1 else None

    def read_code_rows(self, start: int, stop: int) -> CodeRows:
        chunks = [
            piece.read_code_rows(first // self.columns, last // self.columns)
            for piece, first, last in self._find_overlaps(start, stop)
        ]
        return chunks[0] if len(chunks) == 1 else CodeRows(*map(np.concatenate, zip(*chunks, strict=True)))

    def _find_overlaps(self, start: int, stop: int) -> Iterator[tuple[LazyTensor, int, int]]:
        """The pieces that overlap rows `start:stop`, each with the overlapping range of its elements."""
        position, end = start * self.columns, stop * self.columns
        while position < end:
            index = bisect_right(self._starts, position) - 1
            piece_start, last = self._starts[index], min(end, self._starts[index + 1])
            yield self.pieces[index], position - piece_start, last - piece_start
            position = last


@dataclass(frozen=True, eq=False)
class SlicedTensor(LazyTensor):
    """The rows of `source` from `first_row` on."""

    shape: tuple[int, ...]
    source: LazyTensor
    first_row: int

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        return self.source.read_rows(self.first_row + start, self.first_row + stop)

    @property
    def code_format(self) -> CodeFormat | None:
        return self.source.code_format

    def read_code_rows(self, start: int, stop: int) -> CodeRows:
        return self.source.read_code_rows(self.first_row + start, self.first_row + stop)


@dataclass(frozen=True, eq=False)
class TransposedTensor(LazyTensor):
    """The transpose of `original`. Reading any row loads one complete matrix."""

    shape: tuple[int, ...]
    original: LazyTensor

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        matrix_rows = self.shape[-2]
        chunks = [
            self._read_matrix(index)[max(start - index * matrix_rows, 0) : stop - index * matrix_rows]
            for index in range(start // matrix_rows, math.ceil(stop / matrix_rows))
        ]
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

    def _read_matrix(self, index: int) -> np.ndarray:
        start = index * self.columns
        return get_or_compute((self, index), lambda: self.original.read_rows(start, start + self.columns).T)

    def transpose(self) -> LazyTensor:
        return self.original


def get_or_compute(key: object, compute: Callable[[], Any]) -> Any:
    """Cache the thread's `RECENT_RESULTS` latest results, from which consecutive slices are read."""
    results = vars(_thread_cache).setdefault("results", {})
    if key not in results:
        if len(results) == RECENT_RESULTS:
            del results[next(iter(results))]
        results[key] = compute()
    return results[key]
