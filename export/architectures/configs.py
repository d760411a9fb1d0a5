"""Read a checkpoint's config as that of a text model which transformers itself implements."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from ...custom_ops.errors import InputError
from ...custom_ops.torch.internals import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, decode_special_floats
from ...runtime.model_format.file_names import CONFIG_FILE, GENERATION_FILE
from ...runtime.model_format.json_file import read_json, read_optional_json
from ...runtime.model_format.spec import ModelTask
from ..checkpoint.layout import Layout
from ..sentence_modules import read_module_directories
from . import ARCHITECTURES, ArchitectureSpec, get_architecture
from .model_classes import get_model_task, select_model_class

Fields = dict[str, Any]
# Optional attributes of a loaded config. Each holds a model type:
TEXT_OF = "qmoe_text_of"  # of the multimodal model that contains this text model
ALIAS_OF = "qmoe_alias_of"  # as published, if an alias maps it to another architecture

# Fields that can name remote code, and quantization_config, which the checkpoint reader handles.
_DROPPED_FIELDS = re.compile(r"^auto_map$|(attn|experts)_implementation|^quantization_config$")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# Multimodal checkpoints keep their text model under one of these prefixes.
_TEXT_PREFIXES = {
    r"^language_model\.": "",
    r"^model\.language_model\.": "model.",
    r"^model\.blocks\.": "model.layers.",
}
_OTHER_MODALITIES = (
    r"^(model\.)?\w*(vis(ion|ual)|audio|image|video|multi_?modal|mm_|projector|patch_merge)\w*\."
)


def load_config(directory: Path, trust_remote_code: bool = False) -> PreTrainedConfig:
    """Rejects a model that has no experts, or for which transformers has no class."""
    fields = decode_special_floats(read_json(directory / CONFIG_FILE))
    model_type = str(fields.get("model_type"))
    if model_type in CONFIG_MAPPING or model_type in ARCHITECTURES:
        config = _build_text_config(fields)
    elif trust_remote_code and "auto_map" in fields:
        config = AutoConfig.from_pretrained(directory, trust_remote_code=True)
    else:
        advice = (
            "Pass --trust-remote-code to run its own code" if "auto_map" in fields else "See docs/families.md"
        )
        raise InputError(
            f"transformers does not implement the model type {model_type!r} in {CONFIG_FILE}. {advice}."
        )
    if not _has_experts(config.to_dict()):
        raise InputError(
            f"This {model_type} model has no experts. qmoe exports Mixture-of-Experts models only."
        )
    _resolve_task(config, fields, directory)
    generation = read_optional_json(directory / GENERATION_FILE)  # chat models list their stop tokens there
    config.eos_token_id = generation.get("eos_token_id", getattr(config, "eos_token_id", None))
    return config


def _resolve_task(config: PreTrainedConfig, fields: Fields, directory: Path) -> None:
    """Set `config.architectures` to the class to export. Raises `InputError` if there is none."""
    model_type, task = fields.get("model_type"), get_model_task(config)
    if hasattr(config, TEXT_OF):
        config.architectures, task = None, ModelTask.GENERATION
    elif "Pooling" in read_module_directories(directory).values():  # sentence-transformers discards the head
        task = ModelTask.EMBEDDING
    if task == ModelTask.GENERATION:
        has_class = (
            config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or get_architecture(config).model_class
        )
        if not has_class and not hasattr(config, "auto_map"):
            raise InputError(
                f"transformers has no causal language model for {model_type}. See docs/families.md."
            )
    elif not (selected_class := select_model_class(config, task)):
        raise InputError(f"transformers has no {task} model for {model_type}. See docs/encoders.md.")
    elif fields.get("auto_map") and not hasattr(config, ALIAS_OF):
        # Embedding models often ship a causal architecture's code, modified for bidirectional attention.
        raise InputError(
            f"This {model_type} model for {task} has remote code, which may compute something other than "
            f"transformers' does. If it does not, remove auto_map from {CONFIG_FILE}. Otherwise load it "
            "and call export_module."
        )
    else:
        config.architectures = [selected_class.__name__]


def get_published_architecture(config: PreTrainedConfig) -> ArchitectureSpec:
    """The spec of the model type that the checkpoint names, before any alias is applied."""
    return ARCHITECTURES.get(getattr(config, ALIAS_OF, config.model_type), ArchitectureSpec())


def get_checkpoint_layout(config: PreTrainedConfig) -> Layout:
    layout = get_published_architecture(config).layout
    if extra := getattr(config, "num_nextn_predict_layers", None):  # layers for speculative decoding
        layers = range(config.num_hidden_layers, config.num_hidden_layers + extra)
        layout = replace(layout, ignored=(*layout.ignored, *(rf"model\.layers\.{n}\." for n in layers)))
    if get_model_task(config) == ModelTask.EMBEDDING:
        layout = replace(layout, ignored=(*layout.ignored, r"^(lm_head|decoder)\."))
    if hasattr(config, TEXT_OF):
        renames, ignored = {**_TEXT_PREFIXES, **layout.renames}, (*layout.ignored, _OTHER_MODALITIES)
        layout = replace(layout, renames=renames, ignored=ignored)
    return layout


def _build_text_config(fields: Fields) -> PreTrainedConfig:
    outer_config = _build_config(fields)
    text = outer_config.get_text_config()
    if text is not outer_config:
        if text.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:  # the head belongs to the outer model
            text.tie_word_embeddings = getattr(
                getattr(outer_config, "thinker_config", outer_config), "tie_word_embeddings", False
            )
        elif fields.get("tie_word_embeddings"):
            text.tie_word_embeddings = True
        if get_architecture(text).alias:
            text = _build_config(text.to_dict())
        setattr(text, TEXT_OF, outer_config.model_type)
    text.output_router_logits = False
    return text


def _build_config(fields: Fields) -> PreTrainedConfig:
    model_type = fields["model_type"]
    try:
        native = _normalize_fields(fields)
        return CONFIG_MAPPING[native["model_type"]].from_dict(native)
    except InputError:
        raise
    except Exception as error:  # each config class raises its own exception types
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{CONFIG_FILE} is not a valid {model_type} config: {cause}. Download it again."
        ) from error


def _normalize_fields(fields: Fields) -> Fields:
    model_type = fields.get("model_type", "")
    if alias := ARCHITECTURES.get(model_type, ArchitectureSpec()).alias:
        fields = alias(fields) | {ALIAS_OF: model_type}
    normalized = {name: value for name, value in fields.items() if not _DROPPED_FIELDS.search(name)}
    text = normalized.get("text_config")
    # A text model that transformers implements keeps its model type here, to get its own defaults.
    if isinstance(text, dict) and text.get("model_type") in CONFIG_MAPPING:
        normalized["text_config"] = {
            name: value for name, value in text.items() if not _DROPPED_FIELDS.search(name)
        }
    elif isinstance(text, dict):
        normalized["text_config"] = _normalize_fields(text)
    return normalized


def _has_experts(fields: Fields) -> bool:
    is_disabled = any(fields.get(name) is False for name in ("is_moe", "enable_moe_block"))
    counts = [fields.get(name) for name in _EXPERT_COUNTS]
    nested = any(_has_experts(value) for value in fields.values() if isinstance(value, dict))
    return not is_disabled and (nested or any(isinstance(n, list) or (n or 0) > 1 for n in counts))
