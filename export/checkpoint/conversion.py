"""Apply transformers' table of checkpoint conversions without loading whole layers."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...custom_ops.errors import InputError
from ...custom_ops.torch.internals import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    get_model_conversion_mapping,
    rename_source_key,
)
from ..plan import get_layer_index
from .parameters import to_torch
from .tensors import ConcatenatedTensor, LazyTensor, get_or_compute

_EXPERT_INDEX = re.compile(r"(.*\.)(\d+)(\..*)")


@dataclass
class ConversionGroup:
    """The checkpoint tensors that one converter turns into one or more parameters."""

    converter: WeightConverter | None
    # {the converter's source pattern: {checkpoint name: tensor}}
    sources: dict[str | None, dict[str, LazyTensor]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [name for tensors in self.sources.values() for name in tensors]


class ConversionTable:
    """The renamings and converters that transformers applies when it loads a checkpoint."""

    def __init__(self, meta_model: Any) -> None:
        transforms = get_model_conversion_mapping(meta_model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self.modules = dict(meta_model.named_modules())
        self._extra_converters = _make_per_expert_converters(self.modules.values())
        self._converters += self._extra_converters
        self.has_used_extra_converters = False
        self._by_pattern = {pattern: c for c in reversed(self._converters) for pattern in c.source_patterns}
        self._prefix = meta_model.base_model_prefix
        self._config = meta_model.config
        self.shapes = {name: tuple(tensor.shape) for name, tensor in meta_model.state_dict().items()}

    def match(self, name: str) -> tuple[str, str | None, WeightConverter | None]:
        """The target parameter of the tensor `name`, with the matching source pattern and converter."""
        target, pattern = rename_source_key(
            name, self._renamings, self._converters, self._prefix, self.shapes
        )
        if target not in self.shapes and name in self.shapes:
            return name, None, None
        return target, pattern, self._by_pattern.get(pattern or "")

    def convert(self, target: str, group: ConversionGroup) -> dict[str, LazyTensor]:
        """Convert a group to parameters. Stacking and transposition, the common cases, stay lazy."""
        first = next(iter(next(iter(group.sources.values())).values()))
        if not group.converter:
            return {target: first}
        self.has_used_extra_converters |= any(group.converter is extra for extra in self._extra_converters)
        match group.converter.operations:
            case [MergeModulelist(dim=0)] | [MergeModulelist(dim=0), Concatenate(dim=1)]:
                return {target: _stack_experts(target, group, self.shapes[target])}
            case [MergeModulelist(dim=0), Concatenate(dim=1), Transpose(dim0=1, dim1=2, check_dims=False)]:
                count, inputs, outputs = self.shapes[target]
                return {target: _stack_experts(target, group, (count, outputs, inputs)).transpose()}
            case [Transpose() as transpose] if _is_matrix_transpose(transpose, len(first.shape)):
                if transpose.check_dims and first.shape[-2] == first.columns:
                    raise InputError(
                        f"{group.names[0]} has square matrices, and this model type is published in both "
                        "axis orders, so its layout is ambiguous. Run this model with transformers."
                    )
                unchanged = transpose.check_dims and first.shape == self.shapes[target]
                return {target: first if unchanged else first.transpose()}
        layer_shapes = {
            name: shape
            for name, shape in self.shapes.items()
            if get_layer_index(name) == get_layer_index(target)
        }
        conversion = _Conversion(target, group, self._config, layer_shapes)
        return {
            name: _ConvertedTensor(shape, conversion, name)
            for name, shape in conversion.infer_shapes().items()
        }


@dataclass(frozen=True, eq=False)
class _Conversion:
    """Runs a transformers converter on complete tensors. It is also the converter's `model` argument."""

    target: str
    group: ConversionGroup
    config: Any
    parameter_shapes: Mapping[str, tuple[int, ...]]

    def get_parameter(self, name: str) -> torch.Tensor:
        return torch.empty(self.parameter_shapes[name], device="meta")

    def infer_shapes(self) -> dict[str, tuple[int, ...]]:
        try:
            converted = self._convert(lambda tensor: torch.empty(tensor.shape, device="meta"))
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(
                f"The shape of {', '.join(self.group.names)} contradicts config.json ({error}). Use the "
                "config that was saved with these weights."
            ) from error
        return {name: tuple(tensor.shape) for name, tensor in converted.items()}

    def compute_values(self) -> dict[str, torch.Tensor]:
        return self._convert(lambda tensor: to_torch(tensor.read()))

    def _convert(self, load: Any) -> dict[str, torch.Tensor]:
        converter: Any = copy.deepcopy(self.group.converter)
        for pattern, tensors in self.group.sources.items():
            for name, tensor in tensors.items():
                converter.add_tensor(self.target, name, pattern, load(tensor))
        converted = converter.convert(self.target, model=self, config=self.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


@dataclass(frozen=True, eq=False)
class _ConvertedTensor(LazyTensor):
    shape: tuple[int, ...]
    conversion: _Conversion
    name: str

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        values = get_or_compute(self.conversion, self.conversion.compute_values)[self.name]
        return values.reshape(-1, self.columns)[start:stop].numpy()

    def get_inputs(self) -> Iterator[LazyTensor]:
        return (tensor for tensors in self.conversion.group.sources.values() for tensor in tensors.values())


def _make_per_expert_converters(modules: Iterable[Any]) -> list[WeightConverter]:
    """Quantizers save one matrix per expert, even for architectures with fused expert parameters."""
    experts = next(
        (module for module in modules if isinstance(getattr(module, "gate_up_proj", None), torch.Tensor)),
        None,
    )
    if experts is None or not getattr(experts, "is_concatenated", True):
        return []
    # Unambiguous even for square matrices: the transposed layout compares hidden_size with twice itself.
    is_transposed = experts.gate_up_proj.shape[1] != 2 * experts.down_proj.shape[2]
    return [
        WeightConverter(
            source_patterns=[f".experts.*.{part}_proj.weight" for part in name.split("_")],
            target_patterns=f".experts.{name}_proj",
            operations=[MergeModulelist(dim=0), Concatenate(dim=1), *[Transpose(1, 2)] * is_transposed],
        )
        for name in ("gate_up", "down")
    ]


def _stack_experts(target: str, group: ConversionGroup, shape: tuple[int, ...]) -> LazyTensor:
    assert group.converter
    count, rows, *columns = shape
    patterns = group.converter.source_patterns
    if missing_patterns := [pattern for pattern in patterns if pattern not in group.sources]:
        raise InputError(
            f"The tensors {missing_patterns[0]} of {target} are missing. Download or save the model again."
        )
    tensors_by_pattern = [group.sources[pattern] for pattern in patterns]
    for tensors in tensors_by_pattern:
        _check_expert_indices(list(tensors), count)
        for name, tensor in tensors.items():
            check_shape(name, tensor.shape, (rows // len(tensors_by_pattern), *columns))
    experts = zip(*(tensors.values() for tensors in tensors_by_pattern), strict=True)
    return ConcatenatedTensor(shape, tuple(tensor for expert in experts for tensor in expert))


def check_shape(name: str, actual: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if actual != expected:
        raise InputError(
            f"The tensor {name} has the shape {list(actual)}, but config.json implies {list(expected)}. Use "
            "the config that was saved with these weights."
        )


def _check_expert_indices(names: list[str], count: int) -> None:
    """Require the indices 0 to `count` - 1: a gap would shift all later experts."""
    expected = [_EXPERT_INDEX.sub(rf"\g<1>{expert}\g<3>", names[0]) for expert in range(count)]
    if missing := sorted(set(expected) - set(names)):
        raise InputError(
            f"The tensor {missing[0]} is missing: config.json has {count} experts. Download the whole "
            "checkpoint, with the config that was saved with it."
        )
    if unused := sorted(set(names) - set(expected)):
        raise InputError(
            f"The tensor {unused[0]} is unused: config.json has {count} experts. Use the config that was "
            "saved with these weights."
        )


def _is_matrix_transpose(transpose: Transpose, rank: int) -> bool:
    return rank >= 2 and {transpose.dim0 % rank, transpose.dim1 % rank} == {rank - 2, rank - 1}
