"""The settings with which onnxruntime-genai drives an export."""

from typing import Any

import onnx_ir as ir
from transformers import PreTrainedConfig

from ...runtime.model_format.config_files import get_context_length, parse_token_ids
from .lowering import CPU
from .step import PAST, PRESENT
from .values import get_features

DEFAULT_CONTEXT = 4096  # genai allocates the whole cache at once; callers can raise `max_length`


def build_genai_config(config: PreTrainedConfig, graph: ir.Graph) -> dict[str, Any] | None:
    """`add_generation_settings` completes it.

    None unless the only state is one key and value cache for each layer, all of one shape.
    """
    states = {value.name: get_features(value) for value in graph.inputs if str(value.name).startswith(PAST)}
    layers = len(states) // 2
    names = {f"{PAST}.{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")}
    if states.keys() != names or len(set(states.values())) != 1:
        return None
    kv_heads, head_size = states[f"{PAST}.0.key"]
    fields = config.to_dict()  # the config itself refuses to give a value that some layers override
    context = get_context_length(fields, getattr(config, "max_position_embeddings", None)) or DEFAULT_CONTEXT
    tokens = {name: getattr(config, f"{name}_token_id", None) for name in ("bos", "eos", "pad")}
    decoder = {
        "filename": CPU.file,
        "session_options": {"provider_options": []},
        "hidden_size": config.hidden_size,
        "head_size": head_size,
        "num_attention_heads": fields.get("num_attention_heads") or config.num_attention_heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": layers,
        "inputs": {
            "input_ids": "input_ids",
            "attention_mask": "attention_mask",
            **_get_cache_names("past", PAST),
        },
        "outputs": {"logits": "logits", **_get_cache_names("present", PRESENT)},
    }
    model = {
        "type": "decoder",
        "vocab_size": get_features(graph.outputs[0])[0],
        "context_length": context,
        "bos_token_id": tokens["bos"] or 0,
        "eos_token_id": sorted(parse_token_ids(tokens["eos"])),
        "pad_token_id": tokens["pad"],
        "decoder": decoder,
    }
    return {
        "model": model,
        "search": {"max_length": min(context, DEFAULT_CONTEXT), "past_present_share_buffer": True},
    }


def _get_cache_names(role: str, prefix: str) -> dict[str, str]:
    return {f"{role}_{kind}_names": f"{prefix}.%d.{kind}" for kind in ("key", "value")}
