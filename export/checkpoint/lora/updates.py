"""An adapter's update of each parameter: a replacement, or the addition of a low-rank product."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ....custom_ops.errors import InputError
from ..tensors import LazyTensor
from .adapter import ADAPTER_CONFIG_FILE, LoraAdapter, make_unmergeable_error
from .expert_layout import get_a_axes_from_shapes, get_a_axes_from_version

# peft nests one wrapper per adapted parameter of a module, and each `base_layer` descends one level.
_FACTOR_NAME = re.compile(
    r"(?P<module>.*?)(?P<wrappers>(\.base_layer)*)\.lora_(?P<role>(embedding_)?[AB]|magnitude_vector)(\.weight)?"
)

Factors = dict[str, LazyTensor]  # the tensors of one wrapper, by role


@dataclass(frozen=True)
class ParameterUpdate:
    name: str  # the parameter's name in the trained model
    apply: Callable[[LazyTensor], LazyTensor]


@dataclass(frozen=True)
class _LowRankUpdate:
    parameter_name: str
    target: str  # the module or parameter name that rank_pattern and alpha_pattern match
    lora_a: LazyTensor
    lora_b: LazyTensor
    magnitudes: LazyTensor | None
    is_transposed: bool  # the attribute of the parameter's module


@dataclass(frozen=True, eq=False)
class _MergedTensor(LazyTensor):
    """`base + scale * lora_b @ lora_a`, for one matrix or for each expert."""

    shape: tuple[int, ...]  # ([experts,] rows, columns)
    base: LazyTensor
    lora_b: LazyTensor  # [rows, rank * experts], rank-major
    lora_a: LazyTensor  # [experts * rank, columns], expert-major
    scale: float
    magnitudes: LazyTensor | None = None  # DoRA's norm of each row

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        values = self.base.read_rows(start, stop).astype(np.float32)
        matrix_rows, expert_count = self.shape[-2], math.prod(self.shape[:-2])
        rank = self.lora_a.shape[0] // expert_count
        for expert in range(start // matrix_rows, math.ceil(stop / matrix_rows)):
            offset = expert * matrix_rows
            first, last = max(start, offset), min(stop, offset + matrix_rows)
            lora_b = self.lora_b.read_rows(first - offset, last - offset)[:, expert::expert_count]
            lora_a = self.lora_a.read_rows(expert * rank, (expert + 1) * rank).astype(np.float32)
            values[first - start : last - start] += (lora_b.astype(np.float32) * self.scale) @ lora_a
        if self.magnitudes:
            values *= (self.magnitudes.read()[start:stop] / np.linalg.norm(values, axis=1))[:, None]
        return values


def list_updates(
    adapter: LoraAdapter,
    find_module: Callable[[str], Any],
    find_shape: Callable[[str], tuple[int, ...]],
    has_stable_expert_axes: bool,
) -> list[ParameterUpdate]:
    """The replacements, followed by the low-rank updates.

    `find_module` and `find_shape` take the adapter's names, and return None and () for unknown ones.
    `has_stable_expert_axes` is false if the experts' axis order depends on the transformers version.
    """
    updates: list[ParameterUpdate] = []
    wrappers: dict[str, dict[int, Factors]] = defaultdict(lambda: defaultdict(dict))
    for name, tensor in adapter.tensors.items():
        if match := _FACTOR_NAME.fullmatch(name):
            wrappers[match["module"]][len(match["wrappers"])][match["role"]] = tensor
        else:  # a module in modules_to_save, a trained bias, or resized embeddings
            updates.append(ParameterUpdate(name.replace(".base_layer.", "."), lambda _, new=tensor: new))
    low_rank_updates = [
        update
        for path, factors_by_depth in wrappers.items()
        for update in _assign_factors(adapter, path, find_module(path), factors_by_depth)
    ]

    # One peft run writes all factors alike, so the non-square parameters determine the square ones.
    observed_axes: set[int] = set()
    for update in low_rank_updates:
        if len(shape := find_shape(update.parameter_name)) == 3 and shape[1] != shape[2]:
            observed_axes |= get_a_axes_from_shapes(shape, update.lora_a, update.lora_b)
    for update in low_rank_updates:
        version_axes = get_a_axes_from_version(adapter.config.get("peft_version"), update.is_transposed)
        square_axes = observed_axes or (version_axes if has_stable_expert_axes else {1, 2})
        updates.append(
            ParameterUpdate(update.parameter_name, partial(_merge_update, adapter, update, square_axes))
        )
    return updates


def _assign_factors(
    adapter: LoraAdapter, path: str, module: Any, factors_by_depth: dict[int, Factors]
) -> Iterator[_LowRankUpdate]:
    """The innermost wrapper adapts the module's first targeted parameter."""
    names = [f"{path}.{name}" for name, _ in module.named_parameters(recurse=False)] if module else []
    parameter_names = [name for name in names if adapter.is_target_parameter(name)]
    if len(factors_by_depth) != max(len(parameter_names), 1):
        raise make_unmergeable_error(f"whose matrices for {path} do not match its target_parameters")
    linear_roles = {"A", "B", *(["magnitude_vector"] if adapter.config.get("use_dora") else [])}
    for target, depth in zip(parameter_names or [path], sorted(factors_by_depth, reverse=True), strict=True):
        factors = factors_by_depth[depth]
        if factors.keys() == {"embedding_A", "embedding_B"}:
            lora_a, lora_b = factors["embedding_B"].transpose(), factors["embedding_A"].transpose()
        elif factors.keys() == linear_roles:
            lora_a, lora_b = factors["A"], factors["B"]
        else:
            raise make_unmergeable_error(f"that has lora_{' and lora_'.join(sorted(factors))} for {target}")
        name, is_transposed = (
            target if parameter_names else f"{path}.weight",
            getattr(module, "is_transposed", False),
        )
        yield _LowRankUpdate(name, target, lora_a, lora_b, factors.get("magnitude_vector"), is_transposed)


def _merge_update(
    adapter: LoraAdapter, update: _LowRankUpdate, square_axes: set[int], base: LazyTensor
) -> LazyTensor:
    """`square_axes` are the possible A axes if `base` is a stack of square matrices."""
    lora_a, lora_b, magnitudes = update.lora_a, update.lora_b, update.magnitudes
    a_axes = get_a_axes_from_shapes(base.shape, lora_a, lora_b) if len(base.shape) == 3 else set()
    if len(a_axes) > 1 and len(a_axes := square_axes) > 1:
        raise make_unmergeable_error(
            f"with peft_version={adapter.config.get('peft_version')} into the square matrices of "
            f"{update.target}: neither that field of {ADAPTER_CONFIG_FILE} nor the shapes determine whether "
            "the update is transposed"
        )
    view = base.transpose() if a_axes == {1} else base
    expert_count = math.prod(base.shape[:-2])
    rank = lora_b.columns // expert_count
    total_rank = rank * expert_count
    has_matching_shapes = (
        len(view.shape) > 1
        and (lora_b.shape, lora_a.shape) == ((view.shape[-2], total_rank), (total_rank, view.columns))
        and (not magnitudes or magnitudes.shape == view.shape[:-1])
    )
    if not (rank and has_matching_shapes):
        raise InputError(
            f"The adapter's matrices for {update.target} are {list(lora_b.shape)} and {list(lora_a.shape)}, "
            f"which do not match the checkpoint's {list(base.shape)}. Name the model that it was trained on."
        )
    merged = _MergedTensor(
        view.shape, view, lora_b, lora_a, adapter.get_scale(update.target, rank), magnitudes
    )
    return merged.transpose() if a_axes == {1} else merged
