"""Read an export's quantized weights back as floats, under transformers' names."""

import math
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from .checkpoint.parameters import Weights
from .checkpoint.tensors import LazyTensor
from .manifest import read_manifest
from .plan import Plan, QuantizedEntry, expand_parameter_name
from .quantization.assembly import PartRows, map_rows_to_parts, to_slice
from .quantization.weight_file import WEIGHT_FILE, EntryStorage


class ExportedWeights(Weights):
    """The dequantized values of an export's quantized parameters.

    Each has the shape of its part in the plan, and the same number of elements as the original.
    """

    def __init__(self, plan: Plan, path: Path) -> None:
        segments = defaultdict(list)
        for entry in plan.entries:
            if isinstance(entry, QuantizedEntry):
                for part_rows in map_rows_to_parts(entry, range(entry.rows)):
                    segments[part_rows.part.name].append(
                        _StoredRows(EntryStorage.find(entry, plan, path), part_rows)
                    )
        super().__init__(
            {
                name: _make_parameter(name, tuple(parameter_segments))
                for name, parameter_segments in segments.items()
            }
        )

    @classmethod
    def open(cls, directory: str | os.PathLike[str]) -> "ExportedWeights":
        return cls(read_manifest(directory).plan, Path(directory) / WEIGHT_FILE)

    def load_into(self, model: torch.nn.Module) -> None:
        """Overwrite the parameters of `model`, so that it differs from the export only in arithmetic."""
        state = model.state_dict()
        for name in self.names:
            targets = expand_parameter_name(name, self.shape(name)[0])
            for target, values in zip(targets, self.read(name).reshape(len(targets), -1), strict=True):
                state[target].copy_(values.reshape(state[target].shape))


@dataclass(frozen=True)
class _StoredRows:
    storage: EntryStorage
    part_rows: PartRows


@dataclass(frozen=True, eq=False)
class _DequantizedTensor(LazyTensor):
    """A parameter in its parts' shape, gathered from the entries that store it. Other elements are 0."""

    shape: tuple[int, ...]
    segments: tuple[_StoredRows, ...]

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        matrix_rows = self.shape[-2]
        values = np.zeros((stop - start, self.columns), np.float32)
        for expert in range(start // matrix_rows, math.ceil(stop / matrix_rows)):
            for segment in self.segments:
                part, source = segment.part_rows.part, segment.part_rows.source
                rows = np.arange(source.start, source.stop, source.step) + expert * matrix_rows - start
                indices = np.flatnonzero((rows >= 0) & (rows < len(values)))
                if indices.size:
                    stored = segment.storage.dequantize(
                        expert, segment.part_rows.target[indices[0] : indices[-1] + 1]
                    )
                    if part.scale != 1:
                        stored /= part.scale
                    values[rows[indices], to_slice(part.kept_columns)] = stored[:, : part.columns]
        return values


@dataclass(frozen=True, eq=False)
class _SumTensor(LazyTensor):
    shape: tuple[int, ...]
    terms: tuple[LazyTensor, LazyTensor]

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        return self.terms[0].read_rows(start, stop) + self.terms[1].read_rows(start, stop)


def _make_parameter(name: str, segments: tuple[_StoredRows, ...]) -> LazyTensor:
    """Latent attention stores some rows of a parameter transposed, and the others untransposed."""
    shape, *other_shapes = {segment.part_rows.part.shape for segment in segments}
    pieces = {
        (segment.part_rows.part.transposed, segment.part_rows.source, segment.part_rows.part.columns)
        for segment in segments
    }
    if other_shapes or sum(len(rows) * columns for _, rows, columns in pieces) < shape[-2] * shape[-1]:
        raise ValueError(f"{name} is quantized only in part, or under several shapes")
    transposed_segments = tuple(segment for segment in segments if segment.part_rows.part.transposed)
    untransposed = _DequantizedTensor(
        shape, tuple(segment for segment in segments if not segment.part_rows.part.transposed)
    )
    transposed = _DequantizedTensor((*shape[:-2], shape[-1], shape[-2]), transposed_segments).transpose()
    return (
        untransposed
        if not transposed_segments
        else transposed
        if not untransposed.segments
        else _SumTensor(shape, (untransposed, transposed))
    )
