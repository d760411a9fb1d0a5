"""Small random models with the structure of a real one."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ..architectures import get_architecture
from .forward_pass import build_meta_model, instantiate_model

WINDOW = 6
"""Short enough that a check of a few dozen tokens crosses every window and chunk several times."""

TRAINED_LENGTH = 16
"""The length at which length-dependent RoPE scaling starts, for the same reason."""

SMALL_MODEL_PARAMETERS = 10_000_000
"""A model with no more parameters than this keeps its own widths."""

MAX_COPY_PARAMETERS = 500_000_000
"""In parameters, for a copy of which some part cannot be narrowed."""

_DEPTHS = (
    2,
    4,
    6,
    8,
    12,
    18,
    24,
)  # the smallest sufficient one is used, since random layers amplify rounding
_EXPERT_COUNTS = "num_experts num_local_experts n_routed_experts moe_num_experts"
_TOP_K = "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts"
# The maximum of each config field, grouped by the fields that depend on each other.
_LIMITS = {
    "head sizes": {
        64: "kv_lora_rank q_lora_rank v_head_dim head_dim global_head_dim swa_head_dim kv_channels "
        "indexer_head_dim",
        32: "qk_rope_head_dim qk_nope_head_dim rotary_dim index_head_dim o_lora_rank",
    },
    "recurrences": {
        32: "mamba_d_head mamba_head_dim",
        16: "mamba_d_state ssm_state_size linear_key_head_dim linear_value_head_dim linear_head_dim",
        8: "mamba_n_heads mamba_num_heads mamba_dt_rank",
        4: "linear_num_value_heads linear_num_heads",
        2: "linear_num_key_heads n_groups mamba_n_groups",
    },
    "routing": {
        16: _EXPERT_COUNTS,
        4: "n_group num_expert_group zero_expert_num",
        3: _TOP_K,
        2: "topk_group",
    },
    "heads": {
        128: "hidden_size d_model",
        4: "num_attention_heads n_heads swa_num_attention_heads num_attention_heads_per_layer",
        2: "num_key_value_heads kv_n_heads swa_num_key_value_heads o_groups",
    },
    "feed-forward sizes": {
        64: "intermediate_size intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size moe_latent_size",
        32: "router_hidden_size hidden_size_per_layer_input hc_lowrank",
    },
    "vocabulary": {
        256: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
        2: "pad_token_id bos_token_id eos_token_id",
    },
    "windows": {
        8: "mamba_chunk_size chunk_size block_size rel_extent heavily_compressed_attention "
        "log_scaling_n_floor indexer_budget",
        WINDOW: "sliding_window sliding_window_size attention_chunk_size floor_scale index_topk",
    },
}
# These become powers of two, so that one which divided another still does.
_DIVIDING = re.compile(r"(heads|heads_per_layer|groups?|experts|^hidden_size|^d_model)$")
_DERIVED = ("qk_head_dim", "model_type", "transformers_version", "quantization_config", "dtype")
_INDEX_HEADS = 16  # with few, many keys score exactly zero, and which of them an indexer keeps is arbitrary
_INDEXED_GROUPS = 2  # an indexer that picks groups of tokens has few to pick from, and must drop some
_SAMPLING_FUNCTIONS = re.compile(
    r"(normal|uniform|random)_$|^rand(n|int)?(_like)?$"
)  # torch's functions that sample

Limits = Mapping[str, int]


def build_small_model(config: PreTrainedConfig) -> PreTrainedModel:
    """A random model that is quick to check and has each kind of layer that this one has.

    Where a family ties its fields together in a way that shrinking breaks, that part keeps its size.
    """
    if fields := get_architecture(config).small_fields:
        return build_random_model(type(config)(**{**config.to_dict(), **fields}))
    meta_model = build_meta_model(config)
    parts = list(_LIMITS) if meta_model.num_parameters() > SMALL_MODEL_PARAMETERS else ["windows"]
    shallow, errors = _minimize_depth(config, _get_layer_signatures(meta_model)), []
    for shrunk in _iterate_subsets_descending(parts):
        try:
            small = shrink_config(shallow, shrunk)
            if shrunk == parts or build_meta_model(small).num_parameters() <= MAX_COPY_PARAMETERS:
                model = build_random_model(small)
                with torch.no_grad():
                    model(torch.zeros((1, 2), dtype=torch.int64), use_cache=False)
                return model
        except Exception as error:  # each family has its own rules, and errors
            errors.append(error)
    raise errors[0]


def _minimize_depth(config: PreTrainedConfig, signatures: list[str]) -> PreTrainedConfig:
    for depth in (depth for depth in _DEPTHS if depth < len(signatures)):
        with contextlib.suppress(Exception):  # each family has its own rules, and errors, for its depth
            shallow = type(config)(**_truncate_layers(config.to_dict(), len(signatures), depth))
            if set(_get_layer_signatures(build_meta_model(shallow))) == set(signatures):
                return shallow
    return config


def _iterate_subsets_descending(parts: list[str]) -> Iterator[list[str]]:
    for count in range(len(parts) + 1):
        for excluded in itertools.combinations(parts, count):
            yield [part for part in parts if part not in excluded]


def _get_layer_signatures(model: torch.nn.Module) -> list[str]:
    """For each layer, all that its modules and the config say about it, except its number."""
    layers = max((m for m in model.modules() if isinstance(m, torch.nn.ModuleList)), key=len, default=[])
    lists = [x for x in model.config.to_dict().values() if isinstance(x, list) and len(x) == len(layers)]  # pyright: ignore
    lists = [x for x in lists if x != list(range(len(layers)))]

    def describe_module(module: torch.nn.Module) -> list[Any]:
        scalar_attributes = [
            (k, v) for k, v in vars(module).items() if isinstance(v, float | int | str) and "idx" not in k
        ]
        return [type(module), scalar_attributes, [p.shape for p in module.parameters(recurse=False)]]

    return [
        repr([[x[i] for x in lists], *map(describe_module, layer.modules())])
        for i, layer in enumerate(layers)
    ]


def _truncate_layers(fields: Mapping[str, Any], layers: int, depth: int) -> dict[str, Any]:
    def truncate_field(name: str, value: Any) -> Any:
        if name == "per_layer_config":
            return {layer: settings for layer, settings in value.items() if int(layer) < depth}
        if isinstance(value, list) and len(value) == layers:
            return value[:depth]
        return depth if name in ("num_hidden_layers", "n_layers", "num_layers") else value

    return {name: truncate_field(name, value) for name, value in fields.items() if name not in _DERIVED}


def shrink_config(config: PreTrainedConfig, parts: Iterable[str] = _LIMITS) -> PreTrainedConfig:
    """Shorten every window, and narrow every width and count. Layers, flags and multipliers stay."""
    tables = [_LIMITS[part] for part in parts]
    limits = {name: limit for table in tables for limit, names in table.items() for name in names.split()}
    return type(config)(**_shrink_fields(config.to_dict(), limits))


def build_random_model(
    config: PreTrainedConfig, seed: int = 0, factory: Any = AutoModelForCausalLM
) -> PreTrainedModel:
    """Build an eager float32 model in which every weight and bias has its own non-trivial value."""
    with _ThreadLocalGenerator(seed), torch.no_grad():
        model = instantiate_model(
            config, factory, attn_implementation="eager", experts_implementation="eager"
        )
        derived = get_architecture(config).derived
        for name, tensor in model.state_dict().items():
            if not (derived and re.search(derived, name)):
                _randomize(tensor)
    if repair := get_architecture(config).repair:
        repair(model)
    return model


class _ThreadLocalGenerator(TorchFunctionMode):
    """This thread draws from a seeded generator. The global one may be in use by a model on another."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        generator_option = {"generator": self._generator} if _SAMPLING_FUNCTIONS.search(func.__name__) else {}
        return func(*args, **(kwargs or {}) | generator_option)


def _randomize(tensor: torch.Tensor) -> None:
    if not tensor.is_floating_point():  # a table of each token's experts, of which there are at least so many
        tensor.random_(tensor.shape[-1] + 1 if tensor.ndim > 1 else 1)
    elif tensor.squeeze().ndim > 1:
        tensor.normal_(0, max(tensor.shape[-1], 16) ** -0.5)
    else:  # Gains and decay rates stay near their initial values, which keep activations in range.
        tensor.add_(torch.randn_like(tensor), alpha=0.1)


def _shrink_fields(fields: Mapping[str, Any], limits: Limits) -> dict[str, Any]:
    small = {
        name: _shrink_value(name, value, limits) for name, value in fields.items() if name not in _DERIVED
    }
    if fields.get("num_key_value_heads", 0) == fields.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "qk_rope_head_dim" in fields and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    if "mamba_d_head" in small:
        small["mamba_d_head"] = small["mamba_expand"] * small["hidden_size"] // small["mamba_n_heads"]
    if "compress_rates" in small and "index_topk" in limits:
        small["index_topk"] = min(small["index_topk"], _INDEXED_GROUPS)
    _fit_top_k(small)
    small |= {name: _INDEX_HEADS for name in ("index_n_heads", "indexer_n_heads") if small.get(name)}
    if small.get("rope_parameters"):
        _shrink_rope(small, fields)
    return small


def _shrink_value(name: str, value: Any, limits: Limits) -> Any:
    if isinstance(value, Mapping):
        return _shrink_fields(value, limits)
    if isinstance(value, list):
        return [_shrink_value(name, item, limits) for item in value]
    limit = limits.get("intermediate_size" if str(name).endswith("intermediate_size") else name)
    if not limit or type(value) is not int:
        return value
    value = min(value, limit)
    divides = value > 0 and name not in _TOP_K.split() and _DIVIDING.search(name)
    return 1 << value.bit_length() - 1 if divides else value


def _fit_top_k(small: dict[str, Any]) -> None:
    """Limit top-k to the number of experts in the selected groups."""
    count = next((small[name] for name in _EXPERT_COUNTS.split() if type(small.get(name)) is int), 0)
    groups = small.get("n_group") or small.get("num_expert_group") or 1
    if candidate_count := count // groups * (small.get("topk_group") or groups):
        small |= {k: min(small[k], candidate_count) for k in _TOP_K.split() if type(small.get(k)) is int}


def _shrink_rope(small: dict[str, Any], fields: Mapping[str, Any]) -> None:
    rope = small["rope_parameters"]
    if rope.get("rope_type") == "dynamic":
        small["max_position_embeddings"] = TRAINED_LENGTH
    if rope.get("rope_type") == "longrope":
        rope["original_max_position_embeddings"] = TRAINED_LENGTH
        if "original_max_position_embeddings" in small:
            small["original_max_position_embeddings"] = TRAINED_LENGTH
        for name in ("short_factor", "long_factor"):
            rope[name] = rope[name][: len(rope[name]) * _get_head_size(small) // _get_head_size(fields)]


def _get_head_size(fields: Mapping[str, Any]) -> int:
    return fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
