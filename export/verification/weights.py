"""Compares what a weight file holds with the original's parameters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ..checkpoint.parameters import Weights
from ..dequantized import ExportedWeights
from ..plan import FloatEntry, Plan, QuantizedEntry
from ..quantization.assembly import assemble_matrix
from ..quantization.config import FLOAT_BITS

MIN_WEIGHT_RMS = 2e-4
"""Errors are relative to a matrix's root mean square, but to no less than this.

Trained weights are about 100 times larger. Smaller ones, as in an expert that has decayed, are below what
fp16 scales can hold, and have no effect on the output either.
"""

_FOUR_BIT_LIMIT = 0.4  # rounding gives 0.1, or 0.2 when calibrated; a wrong matrix is off by 1 or more
_MIN_LIMIT = 0.04
_FLOAT_LIMIT = 1e-5


@dataclass(frozen=True)
class WeightError:
    """The relative error of a stored tensor, or of one expert's matrix, against the original."""

    name: str
    expert: int | None
    bits: int
    error: float

    @property
    def limit(self) -> float:
        """The largest error that quantization can cause."""
        if self.bits == FLOAT_BITS:
            return _FLOAT_LIMIT
        return max(_FOUR_BIT_LIMIT / 2 ** (self.bits - 4), _MIN_LIMIT)

    @property
    def is_wrong(self) -> bool:
        return not self.error <= self.limit  # NaN is wrong

    @property
    def location(self) -> str:
        return self.name if self.expert is None else f"{self.name}, expert {self.expert}"


def compute_weight_errors(original: Weights, plan: Plan, path: Path) -> Iterator[WeightError]:
    """Every tensor in the file, so that an error is detected even in an expert that no token is routed to."""
    exported = ExportedWeights(plan, path)
    for name, bits in get_quantized_bits(plan).items():
        yield from compute_matrix_errors(name, bits, original.read(name), exported.read(name))
    for entry in plan.entries:
        if isinstance(entry, FloatEntry):
            yield compute_float_error(entry, original, plan, path)


def get_quantized_bits(plan: Plan) -> dict[str, int]:
    """The bits of each parameter that is quantized."""
    entries = (entry for entry in plan.entries if isinstance(entry, QuantizedEntry))
    return {part.name: part.level_bits or entry.bits for entry in entries for part in entry.parts}


def compute_matrix_errors(
    name: str, bits: int, original: torch.Tensor, stored: torch.Tensor
) -> Iterator[WeightError]:
    """`stored` is one dequantized matrix, or one for each expert."""
    shape = (-1, *stored.shape[-2:])
    floor = MIN_WEIGHT_RMS * math.sqrt(math.prod(shape[1:]))
    for expert, (expected, actual) in enumerate(
        zip(original.reshape(shape), stored.reshape(shape), strict=True)
    ):
        error = float((actual - expected).norm() / expected.norm().clamp(min=floor))
        yield WeightError(name, expert if stored.ndim > 2 else None, bits, error)


def compute_float_error(entry: FloatEntry, original: Weights, plan: Plan, path: Path) -> WeightError:
    """Norms, routers, biases and the like, which are stored without rounding."""
    expected = torch.cat(
        [assemble_matrix(entry, original, expert) for expert in range(entry.count)]
    ).flatten()
    values = np.fromfile(path, entry.dtype, len(expected), offset=plan.extents[entry.name].offset)
    actual = torch.from_numpy(values).float()
    difference = torch.where(actual == expected, 0, actual - expected)  # infinities are equal, too
    norm = expected[expected.isfinite()].norm().clamp(min=MIN_WEIGHT_RMS)
    return WeightError(entry.name, None, FLOAT_BITS, float(difference.norm() / norm))
