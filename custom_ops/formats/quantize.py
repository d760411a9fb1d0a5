"""Symmetric block quantization that searches each block's scale for the least squared error."""

import numpy as np

from ..errors import InputError
from ..native.library import load_library
from .quantized_matrix import LEVEL_BITS, QuantizedMatrix, get_stored_bits

# A block's largest weight is tried at these offsets from the lowest code. On trained weights six
# candidates come within 0.4% of an exhaustive search, and mapping it to the highest code is never better.
PEAK_OFFSETS = (0.0, -0.9, -0.4, 0.3, 0.6, 1.0)


def quantize(matrix: np.ndarray, bits: int, block_size: int) -> QuantizedMatrix:
    """Quantize `matrix[N, K]`, of any float type, to levels of `bits` in blocks along K.

    Rows are independent: a matrix may be quantized in slices, on several threads, with the same result.
    """
    rows, columns = matrix.shape
    if columns % block_size:
        raise ValueError(f"{columns} columns do not divide into blocks of {block_size}")
    if bits not in LEVEL_BITS:
        raise ValueError(f"Cannot quantize to {bits} bits")
    packed = np.empty((rows, columns * get_stored_bits(bits) // 8), np.uint8)
    scales = np.empty((rows, columns // block_size), np.float32)
    QuantizedMatrix(packed, scales, get_stored_bits(bits), block_size)  # checks what native code relies on
    weights, offsets = np.ascontiguousarray(matrix, np.float32), np.array(PEAK_OFFSETS, np.float32)
    max_magnitude = load_library().QmoeQuantize(
        weights, scales.size, block_size, bits, offsets, len(offsets), packed, scales
    )
    _check_range(max_magnitude, bits)
    return QuantizedMatrix(packed, scales.astype(np.float16), get_stored_bits(bits), block_size)


def pack_levels(levels: np.ndarray, scales: np.ndarray, bits: int) -> QuantizedMatrix:
    """The matrix of `bits`-bit codes whose weights are int8 `levels[N, K]` times fp16 `scales[N, blocks]`."""
    codes = levels.view(np.uint8) + np.uint8(1 << (bits - 1))
    return QuantizedMatrix.from_codes(codes, scales, bits, levels.shape[1] // scales.shape[1])


def _check_range(max_magnitude: float, bits: int) -> None:
    if not np.isfinite(max_magnitude):
        raise InputError(
            "The weights hold NaN or infinity. The checkpoint is damaged: fetch or save it again."
        )
    if max_magnitude > float(np.finfo(np.float16).max) * (1 << (bits - 2)):
        raise InputError(
            f"A weight of {max_magnitude:.3g} is too large for the 16-bit scales of {bits}-bit blocks. "
            "Check that the checkpoint is intact."
        )
