"""Assemble the rows of a plan's entry from the parameters that it names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from ..checkpoint.parameters import Weights
from ..checkpoint.tensors import LazyTensor
from ..plan import Entry, Part


@dataclass(frozen=True)
class PartRows:
    """Maps a row range of a part to rows of its entry."""

    part: Part
    source: range  # rows of one of the part's matrices
    target: range  # rows of one of the entry's matrices

    def get_span(self, offset: int) -> tuple[int, int]:
        """The (start, stop) of `source`, whose step may be negative, in a matrix that starts at `offset`."""
        low, high = sorted((self.source[0], self.source[-1]))
        return offset + low, offset + high + 1


def map_rows_to_parts(entry: Entry, rows: range) -> Iterator[PartRows]:
    """The source rows of an entry's `rows`. Padding rows have none."""
    half = entry.used_rows // 2
    # A lane is (first row in the concatenated parts, the destination rows in the entry).
    lanes = [(0, range(entry.used_rows))]
    if entry.interleaved:
        lanes = [(0, range(0, 2 * half, 2)), (half, range(1, 2 * half, 2))]
    for lane_start, lane in lanes:
        first, last = (
            len(range(lane.start, min(end, lane.stop), lane.step)) for end in (rows.start, rows.stop)
        )
        part_start = -lane_start
        for part in entry.parts:
            low, high = max(first, part_start), min(last, part_start + len(part.kept_rows))
            if low < high:
                yield PartRows(part, part.kept_rows[low - part_start : high - part_start], lane[low:high])
            part_start += len(part.kept_rows)


def view_parts(entry: Entry, tensors: Mapping[str, LazyTensor]) -> dict[Part, LazyTensor]:
    """Each part's parameter, reshaped and transposed as the part specifies."""
    views = {part: tensors[part.name].reshape(part.shape) for part in entry.parts}
    return {part: view.transpose() if part.transposed else view for part, view in views.items()}


def assemble_rows(entry: Entry, views: Mapping[Part, LazyTensor], expert: int, rows: range) -> np.ndarray:
    """The `rows` of the entry's matrix `expert`, in float32."""
    matrix = np.zeros((len(rows), entry.columns), np.float32)
    for part_rows in map_rows_to_parts(entry, rows):
        part, view = part_rows.part, views[part_rows.part]
        target = matrix[to_slice(part_rows.target, rows.start), : part.columns]
        target[:] = view.read_rows(*part_rows.get_span(expert * view.shape[-2]))[
            :: part_rows.source.step, to_slice(part.kept_columns)
        ]
        if part.scale != 1:
            target *= part.scale
    return matrix


def assemble_matrix(entry: Entry, weights: Weights, expert: int = 0) -> torch.Tensor:
    """One complete matrix of an entry, before quantization."""
    return torch.from_numpy(
        assemble_rows(entry, view_parts(entry, weights.tensors), expert, range(entry.rows))
    )


def to_slice(rows: range, origin: int = 0) -> slice:
    return slice(rows.start - origin, rows.stop - origin, rows.step)
