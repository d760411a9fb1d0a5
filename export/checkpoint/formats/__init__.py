"""Decode the codes and scales of a quantized checkpoint into lazy tensors of values."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from ....custom_ops.errors import InputError
from ....runtime.model_format.file_names import CONFIG_FILE
from ....runtime.model_format.json_file import read_json, read_optional_json
from ..files import StoredTensor
from ..tensors import LazyTensor
from . import compressed_tensors, floats, gptq_awq, modelopt
from .common import FP8_TYPES, FormatConfig, ModuleFinder, Tensors, make_unsupported_error

# {file: quant_method}. ModelOpt, GPTQModel and AutoAWQ write these beside config.json.
SETTINGS_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}

# Each decoder removes the tensors that it decodes from its first argument.
_DECODERS: dict[str, Callable[[dict[str, StoredTensor], FormatConfig, ModuleFinder], Tensors]] = {
    "fp8": floats.decode_fp8,
    "mxfp4": floats.decode_mxfp4,
    "compressed-tensors": compressed_tensors.decode_weights,
    "modelopt": modelopt.decode_weights,
    "gptq": gptq_awq.decode_gptq,
    "awq": gptq_awq.decode_awq,
}
# Static scales for activations and KV caches, which an export does not use.
_ACTIVATION_SCALE_SUFFIXES = (
    "activation_scale",
    "input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".k_scale",
    ".v_scale",
)
_CODE_TYPES = (*FP8_TYPES, "I64", "I32", "I8", "U8", "BOOL")
_QUANTIZED_NAME = re.compile(r"(?i)(scale|zero|absmax|quant|qweight|packed|blocks|SCB)[^.]*$")
_CONFIG_ERRORS = (KeyError, IndexError, TypeError, ValueError, AttributeError, ZeroDivisionError, re.error)


def read_settings(directory: Path) -> FormatConfig:
    """The checkpoint's quantization_config, or {} if it has none. Rejects an unsupported format."""
    model_config = read_json(directory / CONFIG_FILE)
    text_config = model_config.get("text_config")
    nested_config = text_config.get("quantization_config") if isinstance(text_config, dict) else None
    config = model_config.get("quantization_config") or nested_config or {}
    if not isinstance(config, dict):
        raise _make_malformed_error(TypeError("it is not a JSON object"))
    if "quant_method" not in config:
        if "quantization" in model_config:
            raise make_unsupported_error("MLX's format")
        if "quant_algo" in config:
            config = config | {"quant_method": "modelopt"}
        for name, method in SETTINGS_FILES.items():
            if fields := read_optional_json(directory / name):
                config = {"quant_method": method} | fields
    elif config["quant_method"] == "gptq":
        config = _merge_gptq_configs(config, read_optional_json(directory / "quantize_config.json"))
    decode_tensors({}, config)
    return config


def decode_tensors(
    stored: Mapping[str, StoredTensor], config: FormatConfig, find_module: ModuleFinder = lambda _: None
) -> Tensors:
    """Replace each set of codes and scales with one tensor, named as in an unquantized checkpoint."""
    if not config and not modelopt.has_modelopt_tensors(stored):
        return dict(stored)
    method = str(config.get("quant_method")).lower() if config else "modelopt"
    if method not in _DECODERS:
        raise make_unsupported_error(f"the quantization method {method!r} that {CONFIG_FILE} names")
    remaining = {
        name: tensor for name, tensor in stored.items() if not name.endswith(_ACTIVATION_SCALE_SUFFIXES)
    }
    try:
        decoded = _DECODERS[method](remaining, config, find_module)
    except _CONFIG_ERRORS as error:
        raise _make_malformed_error(error) from error
    return decoded | remaining


def reject_undecoded_codes(name: str, tensors: Mapping[str, LazyTensor]) -> None:
    """Raise `InputError` if the tensor `name`, which is unused or should be floating-point, holds codes."""
    tensor, module_name = tensors[name], name.rpartition(".")[0]
    if not isinstance(tensor, StoredTensor) or tensor.dtype not in _CODE_TYPES:
        return
    module_tensor_names = (other for other in tensors if other.startswith(f"{module_name}."))
    if any(_QUANTIZED_NAME.search(other) for other in (name, *module_tensor_names)):
        raise InputError(
            f"The tensor {name} holds {tensor.dtype} codes in a format that {CONFIG_FILE} does not "
            "describe. Use the config that was saved with these weights, or the unquantized checkpoint."
        )
    raise InputError(
        f"The tensor {name} holds {tensor.dtype} codes, but its scales are missing. Download the complete "
        "checkpoint."
    )


def _merge_gptq_configs(config: FormatConfig, sidecar_config: FormatConfig) -> FormatConfig:
    """GPTQModel reads quantize_config.json, which may have fields that config.json lacks, such as dynamic."""
    format_names = gptq_awq.get_format_name(config), gptq_awq.get_format_name(sidecar_config)
    if all(format_names) and format_names[0] != format_names[1]:
        raise InputError(
            f"checkpoint_format is {format_names[0]} in {CONFIG_FILE} and {format_names[1]} in "
            "quantize_config.json. Correct the one that does not describe these weights."
        )
    return {**sidecar_config, **{key: value for key, value in config.items() if value is not None}}


def _make_malformed_error(error: Exception) -> InputError:
    return InputError(
        f"The quantization_config in {CONFIG_FILE} is malformed, or does not match the tensors ({error!r}). "
        "Download the checkpoint again."
    )
