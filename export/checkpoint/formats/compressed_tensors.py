"""compressed-tensors, which llm-compressor writes: integers, FP8, NVFP4 and MXFP4, in any combination."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import nn

from ....custom_ops.errors import InputError
from ....custom_ops.formats.quantized_matrix import unpack_codes
from ..files import StoredTensor
from ..tensors import CodeFormat, CodeRows, LazyTensor
from .common import (
    FP8_TYPES,
    FormatConfig,
    ModuleFinder,
    Tensors,
    find_prefixes,
    make_block_parameters,
    make_fp4_tensor,
    make_fp8_tensor,
    make_unsupported_error,
    pop_tensor,
)
from .dequantization import BlockParameters, ScaledIntegers, decode_scales

# The dtypes that may store the codes of each supported (type, num_bits).
_STORAGE_DTYPES = {
    ("float", 8): FP8_TYPES,
    ("float", 4): ("U8",),
    **{("int", bits): ("I32", "I8") for bits in (2, 4, 8)},
}


@dataclass(frozen=True, eq=False)
class _UnsignedCodes(LazyTensor):
    """Signed integers, offset to unsigned codes. Those packed in int32 words are stored with the offset."""

    shape: tuple[int, ...]
    stored: LazyTensor
    bits: int

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        stored = self.stored.read_rows(start, stop)
        if stored.dtype == np.int8:
            return stored.view(np.uint8) + np.uint8(1 << (self.bits - 1))
        return unpack_codes(stored, self.bits)[:, : self.columns]


@dataclass(frozen=True, eq=False)
class _IntegerTensor(ScaledIntegers):
    shape: tuple[int, ...]
    layout: CodeFormat
    codes: _UnsignedCodes
    scales: BlockParameters
    zero_points: BlockParameters | None

    def read_code_rows(self, start: int, stop: int) -> CodeRows:
        scales = decode_scales(self.scales.read_rows(start, stop))
        if self.zero_points:
            zero_points = self.zero_points.read_rows(start, stop)
        else:
            zero_points = np.full(scales.shape, 1 << (self.layout.bits - 1), np.uint8)
        return CodeRows(self.codes.read_rows(start, stop), scales, zero_points)


def decode_weights(
    stored: dict[str, StoredTensor], config: FormatConfig, find_module: ModuleFinder
) -> Tensors:
    _check_supported(config)
    module_names = find_prefixes(stored, ".weight_scale")
    schemes = _parse_schemes(config) if module_names else {}
    # A quantizer sees each expert as a Linear, where the meta model has one 3-D parameter for all.
    linear = nn.Linear(1, 1, device="meta")
    decoded: Tensors = {}
    for module_name in module_names:
        name = f"{module_name}.weight"
        codes = pop_tensor(stored, f"{name}_packed" if f"{name}_packed" in stored else name)
        scales, module = stored.pop(f"{name}_scale"), find_module(module_name)
        module = module if isinstance(module, nn.Linear | nn.Embedding) else linear
        scheme = _resolve_scheme(module_name, module, codes.dtype, schemes)
        if scheme["type"] == "int":
            decoded[name] = _make_integer_tensor(stored, name, codes, scales, scheme)
        elif scheme["num_bits"] == 8:
            decoded[name] = make_fp8_tensor(name, codes, scales, _get_block_shape(scheme, codes.shape))
        else:
            is_nvfp4 = scheme["strategy"] == "tensor_group"
            global_scale = pop_tensor(stored, f"{name}_global_scale") if is_nvfp4 else None
            decoded[name] = make_fp4_tensor(
                name, codes, scales, scheme["group_size"], global_scale, is_global_scale_divisor=True
            )
    return decoded


def _check_supported(config: FormatConfig) -> None:
    groups = (group for group in config["config_groups"].values() if isinstance(group, dict))
    schemes = [group["weights"] for group in groups if group.get("weights")]
    features = {
        "rotated weights": config.get("transform_config"),
        "sparse storage": (config.get("sparsity_config") or {}).get("format", "dense") != "dense",
        "reordered groups": any(scheme.get("actorder") in (True, "group", "dynamic") for scheme in schemes),
    }
    for scheme in schemes:
        code_type, bits = scheme.get("type", "int"), scheme.get("num_bits", 8)
        features[f"{bits}-bit {code_type} weights"] = (code_type, bits) not in _STORAGE_DTYPES
    if unsupported := [feature for feature, is_used in features.items() if is_used]:
        raise make_unsupported_error(f"compressed-tensors with {unsupported[0]}")


def _parse_schemes(config: FormatConfig) -> dict[str, FormatConfig]:
    """The weight scheme of each target, with the library's presets and defaults applied."""
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme  # slow to import

    schemes = {}
    for name, group in copy.deepcopy(config["config_groups"]).items():
        if isinstance(group, list):
            targets, weights = group, preset_name_to_scheme(name, group).weights
        else:
            targets, weights = group["targets"], group.get("weights") and QuantizationArgs(**group["weights"])
        if weights:
            schemes |= dict.fromkeys(targets, weights.model_dump(mode="json"))
    return schemes


def _resolve_scheme(
    module_name: str, module: nn.Module, dtype: str, schemes: Mapping[str, FormatConfig]
) -> FormatConfig:
    """The scheme that the library assigns to the module.

    Targets may use names from before transformers renamed the module on saving. The scheme must then be the
    only one that stores codes as `dtype`.
    """
    from compressed_tensors.utils.match import match_targets

    compatible = {
        target: scheme
        for target, scheme in schemes.items()
        if dtype in _STORAGE_DTYPES[scheme["type"], scheme["num_bits"]]
    }
    candidates = [compatible[target] for target in match_targets(module_name, module, compatible)[:1]]
    candidates = candidates or list(compatible.values())
    if not candidates or any(scheme != candidates[0] for scheme in candidates):
        raise InputError(
            f"The quantization_config does not determine the scheme of the {dtype} codes of {module_name}. "
            "Use the config that was saved with these weights."
        )
    return candidates[0]


def _make_integer_tensor(
    stored: dict[str, StoredTensor],
    name: str,
    codes: StoredTensor,
    scales: StoredTensor,
    scheme: FormatConfig,
) -> _IntegerTensor:
    bits, zero_points = scheme["num_bits"], None
    shape = _get_unpacked_shape(stored, name, codes, bits) if codes.dtype == "I32" else codes.shape
    block_shape = _get_block_shape(scheme, shape)
    if not scheme["symmetric"]:
        packed = pop_tensor(stored, f"{name}_zero_point", "I32", "I8")
        if packed.dtype == "I32":  # packed along the output axis
            transposed_shape = (*shape[:-2], packed.columns, shape[-2])
            unpacked = _UnsignedCodes(transposed_shape, packed.transpose(), bits).transpose()
        else:
            unpacked = _UnsignedCodes(packed.shape, packed, bits)
        zero_points = make_block_parameters(name, shape, unpacked, block_shape)
    layout = CodeFormat(bits, block_shape[1], has_zero_points=zero_points is not None)
    block_scales = make_block_parameters(name, shape, scales, block_shape)
    return _IntegerTensor(shape, layout, _UnsignedCodes(shape, codes, bits), block_scales, zero_points)


def _get_unpacked_shape(
    stored: dict[str, StoredTensor], name: str, words: StoredTensor, bits: int
) -> tuple[int, ...]:
    shape = pop_tensor(stored, f"{name}_shape", "I32", "I64")
    # Before the download, assume that no word is padded. The caller checks the shape against the model's.
    column_count = int(shape.read()[-1]) if shape.path.exists() else words.columns * 32 // bits
    if math.ceil(column_count * bits / 32) != words.columns:
        raise InputError(
            f"{name}_packed does not hold {column_count} {bits}-bit columns. Download the checkpoint again."
        )
    return (*words.shape[:-1], column_count)


def _get_block_shape(scheme: FormatConfig, shape: tuple[int, ...]) -> tuple[int, ...]:
    block_shapes = {
        "tensor": shape[-2:],
        "channel": (1, shape[-1]),
        "group": (1, scheme.get("group_size")),
        "block": scheme.get("block_structure"),
    }
    return tuple(map(int, block_shapes[scheme["strategy"]]))
