"""Resident weights (those outside the layers, and one layer's), both original and dequantized."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....export.checkpoint.parameters import Weights
from ....export.checkpoint.tensors import InMemoryTensor, LazyTensor
from ....export.dequantized import ExportedWeights
from ....export.plan import FloatEntry, Plan
from ....export.quantization.config import Role
from ....export.quantization.roles import get_parameter_roles
from ....export.verification.weights import (
    WeightError,
    compute_float_error,
    compute_matrix_errors,
    get_quantized_bits,
)
from ....runtime.model_format.file_names import WEIGHT_FILE


class ResidentWeights(Weights):
    """Tensors that several passes read at once, so none is copied."""

    def __init__(self) -> None:
        self.resident: dict[str, InMemoryTensor] = {}
        super().__init__(self.resident)

    def add_tensors(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self.resident[name] = InMemoryTensor(tuple(value.shape), value.float().contiguous().numpy())

    def remove_tensors(self, names: Sequence[str]) -> None:
        for name in names:
            del self.resident[name]

    def read(self, name: str) -> Tensor:
        return torch.from_numpy(self.resident[name].values)

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        return torch.from_numpy(self.resident[name].read_rows(start, stop))


class DequantizedWeights(ResidentWeights):
    """The original's tensors, but with an export's values for those that it quantized."""

    def __init__(self, directory: Path, plan: Plan, meta_model: Any) -> None:
        super().__init__()
        self.plan, self._path, self._bits = plan, directory / WEIGHT_FILE, get_quantized_bits(plan)
        self._exported = ExportedWeights(plan, self._path)
        self._shapes = {name: value.shape for name, value in meta_model.state_dict().items()}
        self.ties: dict[str, str] = dict(meta_model.all_tied_weights_keys)
        self.ties |= {other: name for name, other in self.ties.items()}

    @property
    def matches_shapes(self) -> bool:
        """Whether the original has every parameter that the export holds, at the same size."""
        return all(
            part.name in self._shapes and self._shapes[part.name].numel() == math.prod(part.shape)
            for entry in self.plan.entries
            for part in entry.parts
        )

    def create_dequantization_jobs(self, names: Sequence[str]) -> list[Callable[[], None]]:
        """Allocate the quantized parameters among `names`, and return one job per matrix that fills it."""
        jobs = []
        for name in (name for name in names if name in self._exported):
            stored = self._exported.tensors[name]
            matrices = np.empty(stored.shape, np.float32).reshape(-1, *stored.shape[-2:])
            self.add_tensors({name: torch.from_numpy(matrices).view(self._shapes[name])})
            jobs += [partial(_fill_matrix, matrix, stored, index) for index, matrix in enumerate(matrices)]
        return jobs

    def add_unquantized(
        self, names: Sequence[str], original: ResidentWeights
    ) -> list[Callable[[], list[WeightError]]]:
        """Share the rest of `names` with `original`, and return jobs that compare the stored tensors."""
        for name in names:
            if name not in self.resident:
                tied = self.ties.get(name, "")
                self.resident[name] = (
                    self.resident[tied] if tied in self._exported else original.resident[name]
                )
        floats = [
            entry
            for entry in self.plan.entries
            if isinstance(entry, FloatEntry) and entry.parts[0].name in names
        ]
        return [
            *(partial(self._compare_tensor, name, original) for name in names if name in self._exported),
            lambda: [compute_float_error(entry, original, self.plan, self._path) for entry in floats],
        ]

    def _compare_tensor(self, name: str, original: ResidentWeights) -> list[WeightError]:
        stored = self.read(name).reshape(self._exported.shape(name))
        return list(compute_matrix_errors(name, self._bits[name], original.read(name), stored))


class RoleWeights(Weights):
    """A view with the dequantized values for one role's parameters, and the original's for all others."""

    def __init__(self, role: Role, dequantized: DequantizedWeights, original: ResidentWeights) -> None:
        super().__init__(dequantized.resident)
        self._dequantized, self._original = dequantized, original
        self._names = {
            name for name, (other, _) in get_parameter_roles(dequantized.plan).items() if other == role
        }
        self._names |= {dequantized.ties[name] for name in self._names if name in dequantized.ties}

    def read(self, name: str) -> Tensor:
        return self._select_source(name).read(name)

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        return self._select_source(name).read_rows(name, start, stop)

    def _select_source(self, name: str) -> ResidentWeights:
        return self._dequantized if name in self._names else self._original


def _fill_matrix(matrix: np.ndarray, stored: LazyTensor, index: int) -> None:
    matrix[:] = stored.read_rows(index * len(matrix), (index + 1) * len(matrix))
