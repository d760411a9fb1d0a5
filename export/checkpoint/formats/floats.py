"""Formats of original releases: block FP8, DeepSeek-V4's FP4 and gpt-oss's MXFP4."""

import math

from ..files import StoredTensor
from . import mxfp4
from .common import (
    FP8_TYPES,
    FormatConfig,
    ModuleFinder,
    Tensors,
    find_prefixes,
    make_fp4_tensor,
    make_fp8_tensor,
    pop_tensor,
)

# {suffix of a scale tensor: suffix of its weight}. The last two are DeepSeek-V4's and Mistral's.
_SCALE_SUFFIXES = {"_scale_inv": "", ".scale": ".weight", ".qscale_weight": ".weight"}


def decode_fp8(stored: dict[str, StoredTensor], config: FormatConfig, find_module: ModuleFinder) -> Tensors:
    decoded: Tensors = {}
    for scale_suffix, weight_suffix in _SCALE_SUFFIXES.items():
        for prefix in find_prefixes(stored, scale_suffix):
            name = prefix + weight_suffix
            if scale_suffix == ".scale" and name not in stored:  # an ordinary parameter, such as a gain
                continue
            codes, scales = pop_tensor(stored, name, *FP8_TYPES, "I8"), stored.pop(prefix + scale_suffix)
            if codes.dtype == "I8":  # MXFP4 experts in an FP8 checkpoint
                decoded[name] = make_fp4_tensor(name, codes, scales, mxfp4.BLOCK_SIZE)
            else:
                block_shape = config.get("weight_block_size") if math.prod(scales.shape) > 1 else None
                decoded[name] = make_fp8_tensor(name, codes, scales, block_shape or codes.shape[-2:])
    return decoded


def decode_mxfp4(stored: dict[str, StoredTensor], config: FormatConfig, find_module: ModuleFinder) -> Tensors:
    decoded: Tensors = {}
    for name in find_prefixes(stored, "_blocks"):
        codes = pop_tensor(stored, f"{name}_blocks", "U8")
        scales = pop_tensor(stored, f"{name}_scales", "U8", "F8_E8M0")
        *leading_shape, block_count, block_bytes = codes.shape
        rows = codes.reshape((*leading_shape, block_count * block_bytes))
        tensor = make_fp4_tensor(name, rows, scales, mxfp4.BLOCK_SIZE)
        # The format has one row per output. gpt-oss's parameters have one row per input.
        is_transposed = getattr(find_module(name.rpartition(".")[0]), "is_transposed", True)
        decoded[name] = tensor.transpose() if is_transposed else tensor
    return decoded
