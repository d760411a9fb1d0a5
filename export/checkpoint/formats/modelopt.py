"""NVIDIA ModelOpt's FP8 and NVFP4, which a checkpoint may mix."""

import math
from collections.abc import Mapping

from ..files import StoredTensor
from .common import (
    FP8_TYPES,
    NVFP4_GROUP_SIZE,
    FormatConfig,
    ModuleFinder,
    Tensors,
    find_prefixes,
    make_fp4_tensor,
    make_fp8_tensor,
    make_unsupported_error,
    pop_tensor,
)

# The other algorithms fold scales into the activations, or have a different code layout.
_ALGORITHMS = (None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")


def has_modelopt_tensors(stored: Mapping[str, StoredTensor]) -> bool:
    """These names and dtypes identify the format, so a copy without hf_quant_config.json is readable."""
    return any(
        f"{name}_scale_2" in stored or (name in stored and stored[name].dtype in FP8_TYPES)
        for name in find_prefixes(stored, "_scale")
    )


def decode_weights(
    stored: dict[str, StoredTensor], config: FormatConfig, find_module: ModuleFinder
) -> Tensors:
    config = config.get("quantization", config)
    for layer_config in (config, *(config.get("quantized_layers") or {}).values()):
        if layer_config.get("quant_algo") not in _ALGORITHMS:
            raise make_unsupported_error(f"ModelOpt's {layer_config['quant_algo']} format")
    decoded: Tensors = {}
    for module_name in find_prefixes(stored, ".weight_scale"):
        name = f"{module_name}.weight"
        codes, scales = pop_tensor(stored, name, "U8", *FP8_TYPES), stored.pop(f"{name}_scale")
        if codes.dtype == "U8":
            global_scale = pop_tensor(stored, f"{name}_scale_2")
            decoded[name] = make_fp4_tensor(name, codes, scales, NVFP4_GROUP_SIZE, global_scale)
        else:
            is_per_matrix = math.prod(scales.shape) == math.prod(codes.shape[:-2])
            block_shape = codes.shape[-2:] if is_per_matrix else (1, codes.columns)
            decoded[name] = make_fp8_tensor(name, codes, scales, block_shape)
    return decoded
