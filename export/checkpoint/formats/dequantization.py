"""Lazy tensors that compute a quantized checkpoint's values from its codes and scales."""

import math
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from ....custom_ops.formats.quantized_matrix import unpack_codes
from ..files import StoredTensor
from ..tensors import CodeFormat, CodeRows, LazyTensor
from . import mxfp4


@dataclass(frozen=True, eq=False)
class BlockParameters(LazyTensor):
    """One stored value per block of a matrix, broadcast to the block's rows."""

    shape: tuple[int, ...]  # (..., matrix rows, blocks per row)
    stored: LazyTensor
    block_rows: int

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        matrix, row = np.divmod(np.arange(start, stop), self.shape[-2])
        index = matrix * math.ceil(self.shape[-2] / self.block_rows) + row // self.block_rows
        blocks = self.stored.reshape((math.prod(self.stored.shape) // self.columns, self.columns))
        return blocks.read_rows(index[0], index[-1] + 1)[index - index[0]]


@dataclass(frozen=True, eq=False)
class ScaledFloats(LazyTensor):
    """8-bit or 4-bit floats, times a scale for each group of a row. The last group may be shorter."""

    shape: tuple[int, ...]
    codes: LazyTensor  # 4-bit codes are packed in pairs, with the even column in the low nibble
    scales: BlockParameters
    group_size: int
    global_scale: StoredTensor | None = None  # NVFP4's second scale, one for each matrix
    is_global_scale_divisor: bool = False  # compressed-tensors divides; ModelOpt multiplies

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        codes, scales = self.codes.read_rows(start, stop), self._read_scales(start, stop)
        values = (
            get_byte_lookup_table(codes.dtype).take(codes.view(np.uint8), axis=0).reshape(-1, self.columns)
        )
        return multiply_by_group_scales(values, scales, self.group_size)

    @property
    def was_quantized(self) -> bool:
        return True

    @property
    def code_format(self) -> CodeFormat | None:
        stored = self.scales.stored
        has_exponents = isinstance(stored, StoredTensor) and stored.dtype in ("U8", "F8_E8M0")
        is_mxfp4 = self.codes.columns < self.columns and has_exponents and not self.global_scale
        return CodeFormat(4, self.group_size, is_float=True) if is_mxfp4 else None

    def read_code_rows(self, start: int, stop: int) -> CodeRows:
        scales = self._read_scales(start, stop)
        codes = unpack_codes(self.codes.read_rows(start, stop), 4)
        return CodeRows(codes, scales, np.zeros(scales.shape, np.uint8))

    def _read_scales(self, start: int, stop: int) -> np.ndarray:
        scales = decode_scales(self.scales.read_rows(start, stop))
        if not self.global_scale:
            return scales
        factors = decode_scales(self.global_scale.read()).reshape(-1, 1)
        factors = factors[np.arange(start, stop) // self.shape[-2]] if len(factors) > 1 else factors
        return scales / factors if self.is_global_scale_divisor else scales * factors


class ScaledIntegers(LazyTensor):
    """Values of the form `(code - zero point) * scale`. Subclasses implement `read_code_rows`."""

    layout: CodeFormat

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        codes, scales, zeros = self.read_code_rows(start, stop)
        levels = np.subtract(
            codes, zeros.repeat(self.layout.group_size, 1)[:, : self.columns], dtype=np.float32
        )
        return multiply_by_group_scales(levels, scales, self.layout.group_size)

    @property
    def was_quantized(self) -> bool:
        return True

    @property
    def code_format(self) -> CodeFormat | None:
        return self.layout


def multiply_by_group_scales(values: np.ndarray, scales: np.ndarray, group_size: int) -> np.ndarray:
    """Multiply in place."""
    if values.shape[1] % group_size:
        values *= scales.repeat(group_size, axis=1)[:, : values.shape[1]]
    else:
        values.reshape(*scales.shape, group_size)[...] *= scales[..., None]
    return values


def decode_scales(stored: np.ndarray) -> np.ndarray:
    """Convert to float32. uint8 values are E8M0 exponents."""
    if stored.itemsize > 1:
        return stored.astype(np.float32)
    dtype = np.dtype(ml_dtypes.float8_e8m0fnu) if stored.dtype == np.uint8 else stored.dtype
    return get_byte_lookup_table(dtype).take(stored.view(np.uint8))


@cache
def get_byte_lookup_table(dtype: np.dtype) -> np.ndarray:
    """The values of all 256 bytes. An integer dtype denotes a pair of 4-bit floats."""
    if dtype in (np.uint8, np.int8):
        return mxfp4.BYTE_VALUES
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
