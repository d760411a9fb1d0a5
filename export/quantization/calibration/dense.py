"""Calibrates the dense matrices and the LM head that have fewer than 8 effective bits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ....custom_ops.formats.quantize import pack_levels
from ...checkpoint.parameters import Weights
from ...plan import Plan, QuantizedEntry
from ..assembly import assemble_rows, view_parts
from ..weight_file import EntryStorage
from .gptq import round_with_feedback
from .hessians import MIN_TOKENS, UP_DAMPING, Moments
from .preconditions import check_finite

# At 8 bits, the error of round-to-nearest is not measurable.
MAX_CALIBRATED_BITS = 6
# A head is rounded in slices of about this many weights.
SLICE_WEIGHTS = 1 << 24


class DenseCalibrator:
    """Records the inputs of a model's linear modules, and then fits their rows in the weight file."""

    def __init__(self, model: Any, weights: Weights, plan: Plan, path: Path) -> None:
        self._weights, self._head = weights, model.get_output_embeddings()
        modules = dict(model.named_modules())
        self._storages: dict[nn.Module, EntryStorage] = {}
        for entry in plan.entries:
            # The parts of an entry share their input.
            module = modules.get(entry.parts[0].name.removesuffix(".weight"))
            # A tied head is also read as the embedding, where GPTQ's errors do not cancel.
            is_embedding = entry.name in plan.aliases.values()
            if isinstance(entry, QuantizedEntry) and _can_fit(entry, module) and not is_embedding:
                assert module is not None
                self._storages[module] = EntryStorage.find(entry, plan, path)
        self._moments: dict[nn.Module, Moments] = {}

    @contextmanager
    def record_inputs(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._storages:
                stack.enter_context(module.register_forward_pre_hook(self._record_input))
            yield

    def fit_recorded_modules(self) -> None:
        """Fit every matrix that has had inputs since the last call."""
        while self._moments:
            module, moments = self._moments.popitem()
            if moments.tokens >= MIN_TOKENS:
                _fit_entry(self._storages[module], self._weights, moments.compute_hessian(UP_DAMPING))

    def fit_head(self, hidden: Tensor) -> None:
        """`hidden` is the last layer's output, normalized."""
        if self._head in self._storages and hidden.shape[-1] == self._head.in_features:
            self._record_input(self._head, (hidden,))
            self.fit_recorded_modules()

    def _record_input(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        moments = self._moments.setdefault(module, Moments(self._storages[module].entry.columns))
        moments.add(
            check_finite(inputs[0], self._storages[module].entry.parts[0].name).flatten(0, -2).float()
        )


def _can_fit(entry: QuantizedEntry, module: nn.Module | None) -> bool:
    return (
        isinstance(module, nn.Linear)
        and len(entry.shape) == 2
        and all(part.columns == module.in_features and not part.transposed for part in entry.parts)
        and any(bits <= MAX_CALIBRATED_BITS for _, bits in entry.runs)
    )


def _fit_entry(storage: EntryStorage, weights: Weights, hessian: Tensor) -> None:
    entry = storage.entry
    assert isinstance(entry, QuantizedEntry)
    views = view_parts(entry, weights.tensors)
    # Each slice factors the Hessian again, which costs about as much as rounding a square matrix.
    step = max(SLICE_WEIGHTS // entry.columns, entry.columns)
    slices = [
        (run[start : start + step], bits) for run, bits in entry.runs for start in range(0, len(run), step)
    ]
    for rows, bits in slices:
        original = assemble_rows(entry, views, 0, rows)
        # Codes that were copied from a quantized checkpoint are already exact.
        if bits > MAX_CALIBRATED_BITS or np.array_equal(original, storage.dequantize(0, rows)):
            continue
        matrix = torch.from_numpy(original).to(hessian.device)
        levels, scales = (
            part[0].contiguous().cpu().numpy()
            for part in round_with_feedback(matrix[None], hessian[None], bits, entry.block_size)
        )
        storage.write_matrix(0, rows.start, pack_levels(levels, scales, entry.bits))
