"""Already quantized weights: copy their codes, or measure the requantization error."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...custom_ops.errors import InputError
from ..checkpoint.formats import mxfp4
from ..checkpoint.tensors import CodeFormat, CodeRows, LazyTensor
from ..plan import Part, QuantizedEntry
from .assembly import map_rows_to_parts, to_slice


@dataclass(frozen=True)
class RequantizationStats:
    """The error that the export adds to already quantized weights."""

    weights: int = 0
    exact_weights: int = 0
    squared_error: float = 0.0
    squared_norm: float = 0.0  # of the weights that are not exact

    def __add__(self, other: "RequantizationStats") -> "RequantizationStats":
        return RequantizationStats(
            self.weights + other.weights,
            self.exact_weights + other.exact_weights,
            self.squared_error + other.squared_error,
            self.squared_norm + other.squared_norm,
        )

    def get_notes(self, calibrated: bool) -> list[str]:
        """A note for the user, if the checkpoint was quantized."""
        if not self.weights:
            return []
        exact = 100 * self.exact_weights // self.weights
        note = f"The checkpoint was already quantized: {exact}% of those weights were carried over exactly"
        if self.squared_error:
            error = math.sqrt(self.squared_error / self.squared_norm)
            note += f", and converting the rest added a root-mean-square error of {error:.2%}"
        return [f"{note}, before calibration." if calibrated else f"{note}."]


def check_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise InputError(
            "The weights hold NaN or infinity. The checkpoint is damaged: download or save it again."
        )


def measure_requantization_error(values: np.ndarray, stored: np.ndarray) -> RequantizationStats:
    """Compare `values` with their dequantized form `stored`, which is overwritten."""
    stored -= values
    error, norm = (float(np.einsum("ij,ij->i", x, x).sum(dtype=np.float64)) for x in (stored, values))
    return (
        RequantizationStats(values.size, 0, error, norm)
        if error
        else RequantizationStats(values.size, values.size)
    )


def get_source_formats(views: Mapping[Part, LazyTensor], block_size: int) -> list[CodeFormat] | None:
    """The formats of an entry's parts, if each block of the entry lies within one group of their codes."""
    formats = []
    for part, view in views.items():
        code_format = view.code_format
        if (
            not code_format
            or part.inputs
            or (code_format.group_size % block_size and code_format.group_size < view.columns)
        ):
            return None
        formats.append(code_format)
    return formats


def copy_source_codes(
    entry: QuantizedEntry, views: Mapping[Part, LazyTensor], expert: int, rows: range, bits: int
) -> CodeRows | None:
    """The entry's `rows`, built from the source's codes. None unless their levels fit in `bits`."""
    if not get_source_formats(views, entry.block_size):
        return None
    zero, blocks = 0 if entry.mxfp4 else 1 << (entry.bits - 1), entry.columns // entry.block_size
    copied = CodeRows(
        np.full((len(rows), entry.columns), zero, np.uint8),
        np.full((len(rows), blocks), entry.mxfp4, np.float32),  # E8M0 cannot encode a scale of 0
        np.full((len(rows), blocks), zero, np.uint8),
    )
    for part_rows in map_rows_to_parts(entry, rows):
        view, target = views[part_rows.part], to_slice(part_rows.target, rows.start)
        code_format, source = view.code_format, part_rows.get_span(expert * view.shape[-2])
        assert code_format
        part = CodeRows(*(array[:: part_rows.source.step] for array in view.read_code_rows(*source)))
        if not (entry.mxfp4 or entry.zero_points) and not (
            part := _recenter_codes(part, code_format, bits, zero)
        ):
            return None
        groups = np.arange(0, view.columns, entry.block_size) // code_format.group_size
        copied.codes[target, : view.columns] = part.codes
        copied.scales[target, : len(groups)] = part.scales[:, groups] * np.float32(part_rows.part.scale)
        copied.zeros[target, : len(groups)] = part.zeros[:, groups]
    check_finite(copied.scales)
    return copied if entry.mxfp4 or np.abs(copied.scales).max() <= np.finfo(np.float16).max else None


def _recenter_codes(part: CodeRows, code_format: CodeFormat, bits: int, zero: int) -> CodeRows | None:
    """The same values with every zero point at `zero`, if their levels fit in `bits`."""
    if code_format.is_float:
        levels, scales = mxfp4.LEVELS.take(part.codes), part.scales * np.float32(mxfp4.LEVEL_STEP)
    elif code_format.bits == bits and (part.zeros == zero).all():
        return part
    else:
        zeros = part.zeros.repeat(code_format.group_size, axis=1)[:, : part.codes.shape[1]]
        levels, scales = np.subtract(part.codes, zeros, dtype=np.int16), part.scales
    half = 1 << (bits - 1)
    if levels.min() < -half or levels.max() >= half:
        return None
    return CodeRows((levels + zero).astype(np.uint8), scales, np.full_like(part.zeros, zero))
