"""Helpers for the format decoders: collect the tensors of a quantized weight and validate their shapes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ....custom_ops.errors import InputError
from ....runtime.model_format.file_names import CONFIG_FILE
from ..files import StoredTensor
from ..tensors import LazyTensor
from .dequantization import BlockParameters, ScaledFloats

FormatConfig = Mapping[str, Any]  # a checkpoint's quantization_config
Tensors = dict[str, LazyTensor]
# Maps a module path in the checkpoint to the meta model's module, or to None if there is none.
ModuleFinder = Callable[[str], Any]

FP8_TYPES = ("F8_E4M3", "F8_E5M2")
NVFP4_GROUP_SIZE = 16


def find_prefixes(stored: Mapping[str, StoredTensor], suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in stored if name.endswith(suffix)]


def pop_tensor(stored: dict[str, StoredTensor], name: str, *dtypes: str) -> StoredTensor:
    """Remove and return a required tensor, which must have one of `dtypes` if any are given."""
    if name not in stored:
        raise InputError(f"The tensor {name} is missing. Download or save the checkpoint again.")
    if dtypes and stored[name].dtype not in dtypes:
        raise InputError(
            f"The tensor {name} has the type {stored[name].dtype}, but {CONFIG_FILE} implies {dtypes[0]}. "
            "Use the config that was saved with these weights."
        )
    return stored.pop(name)


def make_block_parameters(
    name: str, shape: tuple[int, ...], stored: LazyTensor, block_shape: Sequence[int]
) -> BlockParameters:
    """The scales or zero points of the weight `name`, one per block of `(rows, columns)`."""
    block_rows, block_columns = map(int, block_shape)
    expected = (*shape[:-2], math.ceil(shape[-2] / block_rows), math.ceil(shape[-1] / block_columns))
    # Axes of size 1 may be omitted but not moved: for a square weight, [1, N] is not [N, 1].
    is_squeezed = len(stored.shape) != len(expected) and _squeeze(stored.shape) == _squeeze(expected)
    if stored.shape != expected and not is_squeezed:
        raise InputError(
            f"The scales of {name} have the shape {stored.shape}, but {CONFIG_FILE} implies {expected}. "
            "Use the config that was saved with these weights."
        )
    return BlockParameters((*shape[:-1], expected[-1]), stored, block_rows)


def make_fp8_tensor(
    name: str, codes: StoredTensor, scales: StoredTensor, block_shape: Sequence[int]
) -> ScaledFloats:
    block_scales = make_block_parameters(name, codes.shape, scales, block_shape)
    return ScaledFloats(codes.shape, codes, block_scales, int(block_shape[1]))


def make_fp4_tensor(
    name: str,
    codes: LazyTensor,
    scales: StoredTensor,
    group_size: int,
    global_scale: StoredTensor | None = None,
    is_global_scale_divisor: bool = False,
) -> ScaledFloats:
    shape = (*codes.shape[:-1], 2 * codes.columns)
    if global_scale and math.prod(global_scale.shape) not in (1, math.prod(shape[:-2])):
        raise make_unsupported_error(f"{name} with global scales of the shape {list(global_scale.shape)}")
    group_scales = make_block_parameters(name, shape, scales, (1, group_size))
    return ScaledFloats(shape, codes, group_scales, group_size, global_scale, is_global_scale_divisor)


def make_unsupported_error(description: str) -> InputError:
    return InputError(
        f"qmoe cannot read {description}. Export the model's unquantized checkpoint, or one in a format that "
        "docs/exporting.md lists."
    )


def _squeeze(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
