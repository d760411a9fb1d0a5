"""Quantize a saved checkpoint with each format's own library.

Each function gives the values that the library decodes, by the names that they had before.
"""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from checkpoint_editing import edit_tensors

FIXTURES = Path(__file__).parents[2] / "fixtures" / "formats"
EXPERTS = r"\.experts\."
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
INT8_ROWS = {"num_bits": 8, "strategy": "channel", "group_size": None}
FP8_ROWS = INT8_ROWS | {"type": "float"}
NVFP4 = {"type": "float", "strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
MXFP4 = {"type": "float", "scale_dtype": torch.uint8}

_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
_FIXTURE_SETTINGS = {
    "gptq": _GPTQ,
    "gptq-8": _GPTQ | {"bits": 8},
    "gptq-asymmetric": _GPTQ | {"sym": False},
    "gptq-reordered": _GPTQ | {"sym": False, "desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"},
    "modelopt-nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "modelopt-fp8": {"quant_method": "modelopt", "quant_algo": "FP8"},
}


def to_block_fp8(directory, block=(32, 32), pattern=r"_proj\.weight$"):
    """With transformers."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=settings)
    decoded = {}
    with edit_tensors(directory, quantization_config=settings.to_dict()) as tensors:
        for name in [name for name in tensors if re.search(pattern, name)]:
            # DeepSeek's matrices end in partial blocks, which this quantizer cannot make without padding.
            rows, columns = tensors[name].shape
            padded = torch.nn.functional.pad(tensors[name], (0, -columns % block[1], 0, -rows % block[0]))
            codes, scales = Fp8Quantize(quantizer).convert({name: padded}).values()
            tensors[name], tensors[f"{name}_scale_inv"] = codes[:rows, :columns], scales
            pair = {"weight": codes, "weight_scale_inv": scales}
            decoded[name] = Fp8Dequantize(quantizer).convert(pair)["weight"][:rows, :columns]
    return decoded


def to_compressed(directory, layout="pack-quantized", pattern=EXPERTS, **changes):
    """With compressed-tensors, by default as Kimi's experts are. A second call adds a second scheme."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    previous_config = json.loads((directory / "config.json").read_text()).get("quantization_config", {})
    groups, decoded = previous_config.get("config_groups", {}), {}
    scheme = QuantizationScheme(
        targets=[f"re:.*{pattern}" if groups else "Linear"], weights=QuantizationArgs(**INT4 | changes)
    )
    settings = QuantizationConfig(config_groups=groups | {f"group_{len(groups)}": scheme}, format=layout)
    with edit_tensors(directory, quantization_config=settings.model_dump(mode="json")) as tensors:
        for name in [name for name in tensors if re.search(pattern, name)]:
            stored, decoded[name] = _compress(tensors.pop(name), scheme, layout)
            tensors.update({name.removesuffix("weight") + key: value for key, value in stored.items()})
    return decoded


def _compress(weight, scheme, layout):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, state = scheme.weights, {"weight": weight}
    groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    global_scale = state.get("weight_global_scale")
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, global_scale)
    state |= {"weight_scale": scales.bfloat16().float(), "weight_zero_point": zeros}
    stored = BaseCompressor.get_value_from_registry(layout).compress(state, scheme)
    if stored["weight_scale"].dtype == torch.float32:
        stored["weight_scale"] = scales.bfloat16()
    # Its decompressors round to bfloat16. This is the same arithmetic in float32.
    return stored, fake_quantize(weight, state["weight_scale"], zeros, arguments, global_scale=global_scale)


def _mxfp4(rows):
    from compressed_tensors.quantization import preset_name_to_scheme

    stored, _ = _compress(rows, preset_name_to_scheme("MXFP4A16", ["Linear"]), "mxfp4-pack-quantized")
    return stored["weight_packed"], stored["weight_scale"]


def to_mxfp4(directory):
    """gpt-oss's experts, packed by compressed-tensors and decoded by transformers."""
    from transformers import Mxfp4Config
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    decoded = {}
    with edit_tensors(directory, quantization_config=Mxfp4Config().to_dict()) as tensors:
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            stack = tensors.pop(name).mT
            codes, exponents = _mxfp4(stack.flatten(0, 1).contiguous())
            blocks = tensors[f"{name}_blocks"] = codes.view(*stack.shape[:2], -1, 16)
            scales = tensors[f"{name}_scales"] = exponents.view(*stack.shape[:2], -1)
            decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return decoded


def to_deepseek_v4(directory):
    """FP4 experts among FP8 matrices, with every scale a power of two. transformers decodes them."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    decoded = to_block_fp8(directory, pattern=r"(attn\.w(kv|o_[ab]|q_[ab])|shared_experts\.w\d)\.weight$")
    with edit_tensors(directory) as tensors:
        for name in [*decoded, *(name for name in tensors if re.search(EXPERTS, name))]:
            if name in decoded:
                codes, scales = tensors[name], tensors.pop(f"{name}_scale_inv").to(torch.float8_e8m0fnu)
            else:
                codes, scales = _mxfp4(tensors[name])
                codes, scales = codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)
            tensors[name], tensors[name.replace(".weight", ".scale")] = codes, scales
            pair = {"weight": codes, "weight_scale_inv": scales}
            decoded[name] = Fp8Dequantize(None).convert(pair)["weight"].float()
    return decoded


def from_fixture(directory, kind, pattern=rf"{EXPERTS}|[kv]_proj"):
    """Deal out the three matrices that fixtures/formats/make.py had the format's library make."""
    arrays, decoded = np.load(FIXTURES / f"{kind}.npz"), {}
    with edit_tensors(directory, quantization_config=_FIXTURE_SETTINGS[kind]) as tensors:
        for name in [name for name in tensors if re.search(pattern, name)]:
            del tensors[name]
            is_odd = sum(map(int, re.findall(r"\d+", name))) % 2
            matrix = "down" if "down" in name else "gate" if ("gate" in name) == is_odd else "up"
            parts = {
                key.partition(".")[2]: _to_torch(arrays[key]) for key in arrays if key.startswith(matrix)
            }
            decoded[name] = parts.pop("values")
            tensors.update({name.removesuffix("weight") + key: value for key, value in parts.items()})
    return decoded


def _to_torch(array):
    is_fp8 = array.dtype.kind == "S"
    return torch.tensor(array.view(np.uint8)).view(torch.float8_e4m3fn) if is_fp8 else torch.tensor(array)


def load_with_transformers(directory, original, decoded):
    """The model whose checkpoint is `original` with the `decoded` values in place of its own."""
    from transformers import AutoModelForCausalLM

    shutil.copytree(original, directory)
    with edit_tensors(directory) as tensors:
        tensors.update(decoded)
    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32).eval()
