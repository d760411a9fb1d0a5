"""Write a sharded bf16 checkpoint of random weights at a real model's width, a shard at a time."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

SHARD_BYTES = 2_000_000_000
WEIGHT_DEVIATION = 0.02
# Tensors are windows on one pool of random numbers, since drawing them all would take longer than the export.
POOL_WEIGHTS = 1 << 26

WIDTHS = {
    "qwen3-30b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
    "llada-moe": {  # in the form that qmoe reads it as
        "model_type": "qwen3_moe",
        "is_causal": False,
        "vocab_size": 157184,
        "hidden_size": 2048,
        "moe_intermediate_size": 1024,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "norm_topk_prob": False,
    },
    # transformers' defaults are DeepSeek-V3's own sizes. Only the first layer is dense here.
    "deepseek-v3": {"model_type": "deepseek_v3", "first_k_dense_replace": 1},
}
# Quantized formats, for the experts.
FORMATS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "fp4": {"quant_method": "fp8", "weight_block_size": [128, 128]},  # DeepSeek-V4's
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "modelopt-fp8": {"quant_method": "modelopt", "quant_algo": "FP8"},
}


def write_checkpoint(
    width: str,
    layers: int,
    directory: Path,
    experts: int | None = None,
    stored_as: str | None = None,
    **sizes: int,
) -> None:
    config = AutoConfig.for_model(**WIDTHS[width] | sizes, num_hidden_layers=layers)
    config.num_local_experts = experts or config.num_local_experts
    if stored_as:
        config.quantization_config = FORMATS[stored_as]
    config.save_pretrained(directory)
    generator = torch.Generator().manual_seed(0)
    pool = (torch.randn(POOL_WEIGHTS, generator=generator) * WEIGHT_DEVIATION).bfloat16()
    weight_map = {}
    for number, shard in enumerate(_shards(config)):
        file = f"model-{number:05}.safetensors"
        tensors = {}
        for name, shape in shard.items():
            if stored_as and ".experts." in name:
                codes = _draw_codes(stored_as, *shape)
                tensors |= {name.removesuffix("weight") + key: value for key, value in codes.items()}
            else:
                tensors[name] = _draw(name, shape, pool, generator)
        save_file(tensors, directory / file)
        weight_map |= dict.fromkeys(tensors, file)
    (directory / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )


def _shards(config: PreTrainedConfig) -> Iterator[dict[str, tuple[int, ...]]]:
    shard, size = {}, 0
    for name, shape in read_published_shapes(config):
        if shard and size + 2 * math.prod(shape) > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = shape
        size += 2 * math.prod(shape)
    yield shard


def read_published_shapes(config: PreTrainedConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    """These families publish a tensor for each projection of each expert."""
    with torch.device("meta"):
        state = AutoModelForCausalLM.from_config(config).state_dict()
    for name, tensor in state.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name):
            count, rows, columns = tensor.shape
            projections = match[2].split("_")
            for expert in range(count):
                for projection in projections:
                    yield f"{match[1]}.{expert}.{projection}_proj.weight", (rows // len(projections), columns)
        else:
            yield name, tuple(tensor.shape)


def _draw(name: str, shape: tuple[int, ...], pool: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    values = torch.empty(math.prod(shape), dtype=pool.dtype)
    for window in values.split(POOL_WEIGHTS // 2):
        start = int(torch.randint(POOL_WEIGHTS // 2, (), generator=generator))
        window.copy_(pool[start : start + len(window)])
    return (values + 1 if "norm" in name else values).view(shape)


def _draw_codes(stored_as: str, rows: int, columns: int) -> dict[str, torch.Tensor]:
    def words(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.int32).random_(-(2**31), 2**31)

    groups, step = columns // 128, torch.tensor(WEIGHT_DEVIATION / 4)
    if stored_as in ("gptq", "awq"):
        is_gptq = stored_as == "gptq"
        return {
            "qweight": words(columns // 8, rows) if is_gptq else words(columns, rows // 8),
            "qzeros": torch.full((groups, rows // 8), 0x77777777, dtype=torch.int32),
            "scales": step.half().repeat(groups, rows),
        }
    if stored_as == "modelopt-fp8":  # the mask leaves out NaN
        codes = (words(rows, columns // 4).view(torch.uint8) & 0xBF).view(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": step}
    codes = words(rows, columns // 8).view(torch.uint8)
    if stored_as == "fp4":
        return {
            "weight": codes.view(torch.int8),
            "scale": step.repeat(rows, columns // 32).to(torch.float8_e8m0fnu),
        }
    scales = (torch.rand(rows, columns // 16) + 0.5).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": step}
