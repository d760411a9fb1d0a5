"""The portable weight format that QMoE, MatMulNBits and GatherBlockQuantized all read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

BITS = (4, 8)
"""The widths of stored codes."""
LEVEL_BITS = (4, 5, 6, 8)
"""How many bits a weight's level may use. 5 and 6 are stored in 8-bit codes, which qmoe's kernels repack."""
BLOCK_SIZES = (32, 64, 128)
DEFAULT_BLOCK_SIZE = {4: 32, 8: 128}
"""Of experts, by bits. At 8 bits smaller blocks gain almost no accuracy."""


def get_stored_bits(level_bits: int) -> int:
    """The width of the codes that hold such levels."""
    return min(bits for bits in BITS if bits >= level_bits)


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Rows of 4-bit or 8-bit codes as bytes. At 4 bits, a row of odd length ends in an unused half."""
    if bits == 8:
        return np.ascontiguousarray(codes, np.uint8)
    if codes.shape[-1] % 2:
        codes = np.concatenate([codes, np.zeros_like(codes[..., :1])], axis=-1)
    pairs = np.ascontiguousarray(codes, np.uint8).view("<u2")
    return (pairs | pairs >> 4).astype(np.uint8)


def unpack_codes(packed: np.ndarray, bits: int) -> np.ndarray:
    """A byte for each code of some little-endian words, which hold their first code in their lowest bits."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return data
    # Widening each byte and shifting its codes apart is several times faster than interleaving arrays.
    wide = data.astype({4: "<u2", 2: "<u4"}[bits])
    if bits == 2:
        wide |= wide << 12
        wide &= 0x000F000F
    wide |= wide << (8 - bits)
    wide &= 0x0F0F if bits == 4 else 0x03030303
    return wide.view(np.uint8)


@dataclass(frozen=True)
class QuantizedMatrix:
    """An `[..., N, K]` matrix whose value is `(code - 2**(bits - 1)) * scale`, one scale per block of a row.

    `packed` is `[..., N, K * bits / 8]`, with the even column in a byte's low half at 4 bits.
    `scales` is `[..., N, K / block_size]`, and may be negative.
    """

    packed: NDArray[np.uint8]
    scales: NDArray[np.floating]
    bits: int
    block_size: int

    def __post_init__(self) -> None:
        if self.bits not in BITS or self.block_size not in BLOCK_SIZES:
            raise ValueError(f"{self.bits} bits in blocks of {self.block_size} is not a portable format")
        expected = (*self.scales.shape[:-1], self.shape[-1] * self.bits // 8)
        if self.packed.shape != expected or self.packed.dtype != np.uint8:
            raise ValueError(
                f"scales {self.scales.shape} require uint8 codes {expected}, "
                f"not {self.packed.dtype} {self.packed.shape}"
            )

    @classmethod
    def from_codes(
        cls, codes: NDArray[np.uint8], scales: NDArray[np.floating], bits: int, block_size: int
    ) -> Self:
        """Pack one unsigned code per weight."""
        return cls(pack_codes(codes, bits), scales, bits, block_size)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scales.shape[:-1], self.scales.shape[-1] * self.block_size)

    def get_codes(self) -> NDArray[np.uint8]:
        """One unsigned code per weight."""
        return unpack_codes(self.packed, self.bits)

    def widen_codes(self, bits: int) -> QuantizedMatrix:
        """The same weights in codes of `bits`, which is at least `self.bits`."""
        if bits == self.bits:
            return self
        codes = self.get_codes() + np.uint8((1 << (bits - 1)) - (1 << (self.bits - 1)))
        return QuantizedMatrix.from_codes(codes, self.scales, bits, self.block_size)

    def dequantize(self) -> NDArray[np.float32]:
        blocks = self.get_codes().reshape(*self.scales.shape, self.block_size).astype(np.float32)
        blocks -= 1 << (self.bits - 1)
        blocks *= self.scales[..., None].astype(np.float32)
        return blocks.reshape(self.shape)
