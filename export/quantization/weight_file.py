"""Reads and writes an export's weight file at the offsets of its plan."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...custom_ops.formats.quantized_matrix import QuantizedMatrix, pack_codes, unpack_codes
from ...runtime.model_format.file_names import WEIGHT_FILE as WEIGHT_FILE
from ..checkpoint.formats import mxfp4
from ..checkpoint.tensors import CodeRows
from ..plan import Entry, Plan, QuantizedEntry


@dataclass(frozen=True)
class EntryStorage:
    """An entry's byte ranges in a weight file. Ranges never overlap, so writers need no lock."""

    entry: Entry
    path: Path
    offsets: tuple[int, ...]  # of each of the entry's initializers

    @classmethod
    def find(cls, entry: Entry, plan: Plan, path: Path) -> "EntryStorage":
        return cls(entry, path, tuple(plan.extents[name].offset for name in entry.row_bytes))

    def write(self, expert: int, first_row: int, *arrays: np.ndarray) -> None:
        """Store rows: one array for each of the entry's initializers."""
        with self.path.open("r+b") as file:
            for (position, row_bytes), array in zip(self._locate_row(expert, first_row), arrays, strict=True):
                if array[0].nbytes != row_bytes or first_row + len(array) > self.entry.rows:
                    raise ValueError(f"{array.dtype} {array.shape} does not fit {self.entry.name}")
                file.seek(position)
                file.write(np.ascontiguousarray(array).data)

    def write_matrix(self, expert: int, first_row: int, matrix: QuantizedMatrix) -> None:
        arrays = [matrix.packed, matrix.scales.astype(np.float16, copy=False)]
        if self._quantized_entry.zero_points:
            midpoints = np.full(matrix.scales.shape, 1 << (matrix.bits - 1), np.uint8)
            arrays.append(pack_codes(midpoints, matrix.bits))
        self.write(expert, first_row, *arrays)

    def write_codes(self, expert: int, first_row: int, rows: CodeRows) -> bool:
        """Returns whether the scales could be stored without rounding."""
        entry = self._quantized_entry
        scales = mxfp4.encode_scales(rows.scales) if entry.mxfp4 else rows.scales.astype(np.float16)
        zeros = [pack_codes(rows.zeros, entry.bits)] if entry.zero_points else []
        self.write(expert, first_row, pack_codes(rows.codes, entry.bits), scales, *zeros)
        return entry.mxfp4 or np.array_equal(scales, rows.scales)

    def dequantize(self, expert: int, rows: range) -> np.ndarray:
        entry, span = self._quantized_entry, rows[-1] + 1 - rows.start
        packed, scales, *zeros = (
            np.fromfile(self.path, np.uint8, span * size, offset=position).reshape(-1, size)[:: rows.step]
            for position, size in self._locate_row(expert, rows.start)
        )
        if entry.mxfp4:
            return mxfp4.decode(packed, scales)
        scales = scales.view(np.float16)
        values = QuantizedMatrix(packed, scales, entry.bits, entry.block_size).dequantize()
        if zeros:
            shifts = unpack_codes(zeros[0], entry.bits)[:, : scales.shape[1]] - np.float32(
                1 << (entry.bits - 1)
            )
            values -= (shifts * scales).repeat(entry.block_size, axis=1)
        return values

    @property
    def _quantized_entry(self) -> QuantizedEntry:
        assert isinstance(self.entry, QuantizedEntry)
        return self.entry

    def _locate_row(self, expert: int, row: int) -> list[tuple[int, int]]:
        index = expert * self.entry.rows + row
        sizes = self.entry.row_bytes.values()
        return [(offset + index * size, size) for offset, size in zip(self.offsets, sizes, strict=True)]
