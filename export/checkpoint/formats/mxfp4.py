"""MXFP4: 4-bit floats, with the even column in the low nibble, and a power-of-two scale per block."""

import ml_dtypes
import numpy as np

BLOCK_SIZE = 32

_NIBBLES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
# Every 4-bit float is an integer multiple of LEVEL_STEP, from -12 to 12.
LEVEL_STEP = 0.5
LEVELS = (_NIBBLES / LEVEL_STEP).astype(np.int16)
# The two values of each byte. A table lookup is several times faster than a conversion.
BYTE_VALUES = np.stack([np.tile(_NIBBLES, 16), _NIBBLES.repeat(16)], axis=-1)


def encode_scales(powers_of_two: np.ndarray) -> np.ndarray:
    """A one-byte scale is the exponent field of a float32."""
    return (powers_of_two.view(np.uint32) >> 23).astype(np.uint8)


def decode(packed: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    blocks = BYTE_VALUES.take(packed, axis=0).reshape(*exponents.shape, BLOCK_SIZE)
    scales = exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    return (blocks * scales[..., None]).reshape(len(packed), -1)
