"""Every private or undocumented name of torch and transformers that qmoe uses.

A new version of either may move them. Importing this module then reports which name is missing.
"""

from importlib.metadata import version
from typing import Any

import torch

from ..errors import InputError


def _make_missing_error(cause: object) -> InputError:
    return InputError(
        f"qmoe needs something that torch {version('torch')} or transformers {version('transformers')} lacks "
        f"({cause}). Install the versions that qmoe asks for: `pip check` names them."
    )


try:
    from torch._decomp import decomposition_table
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves, tree_map
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.core_model_loading import (
        Concatenate,
        MergeModulelist,
        Transpose,
        WeightConverter,
        WeightRenaming,
        convert_and_load_state_dict_in_model,
        dot_natural_key,
        rename_source_key,
    )
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer
    from transformers.integrations.moe import grouped_mm_experts_forward
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from transformers.utils.hub import TRANSFORMERS_DYNAMIC_MODULE_NAME
    from transformers.utils.loading_report import LoadStateDictInfo

    disabled_torch_function = torch._C._disabled_torch_function_impl
    disable_torch_dispatch = torch._C._DisableTorchDispatch  # pyright: ignore[reportAttributeAccessIssue]
    make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
    decode_special_floats = PreTrainedConfig._decode_special_floats
    # The method in which `from_pretrained` reads the weights.
    LOADING_METHOD = PreTrainedModel._load_pretrained_model.__name__
except (ImportError, AttributeError) as error:
    raise _make_missing_error(error) from error

__all__ = [
    "LOADING_METHOD",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "TRANSFORMERS_DYNAMIC_MODULE_NAME",
    "Concatenate",
    "LoadStateDictInfo",
    "MergeModulelist",
    "TikTokenConverter",
    "TorchDispatchMode",
    "Transpose",
    "WeightConverter",
    "WeightRenaming",
    "convert_and_load_state_dict_in_model",
    "convert_tekken_tokenizer",
    "decode_special_floats",
    "decomposition_table",
    "disable_torch_dispatch",
    "disabled_torch_function",
    "dot_natural_key",
    "get_model_conversion_mapping",
    "grouped_mm_experts_forward",
    "make_wrapper_subclass",
    "rename_source_key",
    "tree_leaves",
    "tree_map",
]


def get_tensor_dict(module: Any, name: str) -> dict[str, Any]:
    """The dictionary that holds a module's parameter or buffer. Unlike `setattr`, it takes any tensor."""
    parameters = _get_attribute(module, "_parameters")
    return parameters if name in parameters else _get_attribute(module, "_buffers")


def get_operator_arguments(operator: Any) -> list[Any]:
    return _get_attribute(operator, "_schema").arguments


def create_model_from_config(model_class: Any, config: Any, **options: Any) -> Any:
    """What an auto class's `from_config` does, for a model that no auto class knows."""
    return _get_attribute(model_class, "_from_config")(config, **options)


def mark_initialized(module_or_tensor: Any, initialized: bool) -> None:
    """transformers' `initialize_weights` skips what is marked as initialized."""
    module_or_tensor._is_hf_initialized = initialized


def get_ignored_key_patterns(model: Any) -> list[str]:
    """Patterns for the tensors of a checkpoint that the model does not expect to use."""
    return list(_get_attribute(model, "_keys_to_ignore_on_load_unexpected") or ())


def set_attention_implementation(config: Any, name: str) -> None:
    """For this config alone, and with no check that the family supports it."""
    if isinstance(config, PreTrainedConfig):
        _get_attribute(config, "_attn_implementation_internal")
        config._attn_implementation_internal = name


def apply_gate(experts: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
    return _get_attribute(experts, "_apply_gate")(gate_and_up)


def apply_post_expert_norm(experts: Any, outputs: torch.Tensor, expert_indices: torch.Tensor) -> torch.Tensor:
    return _get_attribute(experts, "_apply_post_expert_norm")(outputs, expert_indices)


def compute_relative_position_buckets(attention: Any, distances: torch.Tensor) -> torch.Tensor:
    """The rows of a T5-style attention's bias table for keys at these distances after the query."""
    sizes = attention.relative_attention_num_buckets, attention.relative_attention_max_distance
    return _get_attribute(attention, "_relative_position_bucket")(distances, not attention.is_decoder, *sizes)


def _get_attribute(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise _make_missing_error(f"{type(owner).__name__} has no {name}")
    return getattr(owner, name)
