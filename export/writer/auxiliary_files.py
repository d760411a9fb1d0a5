"""The auxiliary files of an export: the configs, the tokenizer and the chat template."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...runtime.model_format.config_files import ModelConfigFiles
from ...runtime.model_format.file_names import (
    CONFIG_FILE,
    GENAI_FILE,
    GENERATION_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
)
from ...runtime.model_format.spec import ModelTask
from ...runtime.sampling.params import SamplingParams, get_unsupported_settings
from ..architectures.configs import get_published_architecture
from ..checkpoint.fetching.source import VOCABULARY_FILES
from ..sentence_modules import collect_module_files
from .tokenizer import UnusableTokenizerError, convert_tokenizer


@dataclass(frozen=True)
class AuxiliaryFiles:
    files: dict[str, bytes]
    notes: tuple[str, ...] = ()  # on missing features


def collect_auxiliary_files(
    source: Path,
    genai_config: dict[str, Any] | None,
    trust_remote_code: bool,
    adapter: Path | None = None,
    task: ModelTask = ModelTask.GENERATION,
) -> AuxiliaryFiles:
    config_files = _read_config_files(source, adapter)
    for name in config_files.files:
        if name.endswith(".json"):
            config_files.json(name)  # reject a corrupt file at export time
    files = {
        name: config_files.files[name]
        for name in (CONFIG_FILE, GENERATION_FILE)
        if name in config_files.files
    }
    stop_tokens, notes = config_files.stop_tokens, []
    try:
        tokenizer = convert_tokenizer(config_files, trust_remote_code)
        files |= tokenizer.files
        stop_tokens |= tokenizer.stop_tokens
    except UnusableTokenizerError as cause:
        notes.append(f"{cause}, so the model takes token ids only. Copy a {TOKENIZER_FILE} in to use text.")

    if task != ModelTask.GENERATION:
        return AuxiliaryFiles(
            files | (collect_module_files(source) if task == ModelTask.EMBEDDING else {}), tuple(notes)
        )
    generation = config_files.generation_config
    sampling = SamplingParams.from_generation_config(generation)
    if unsupported := get_unsupported_settings(generation):
        notes.append(f"qmoe does not apply these generation settings of the model: {', '.join(unsupported)}.")
    if genai_config:
        genai_config = add_generation_settings(genai_config, stop_tokens, sampling)
        files[GENAI_FILE] = json.dumps(genai_config, indent=4).encode()
    return AuxiliaryFiles(files, tuple(notes))


def _read_config_files(source: Path, adapter: Path | None) -> ModelConfigFiles:
    """The tokenizer and template that a trainer saved with an adapter override the base model's."""
    base = ModelConfigFiles.read(source)
    if not adapter:
        return base
    adapter_files = {
        name: data for name, data in ModelConfigFiles.read(adapter).files.items() if name != CONFIG_FILE
    }
    if not any((adapter / name).exists() for name in (TOKENIZER_FILE, *VOCABULARY_FILES)):
        return ModelConfigFiles(base.directory, {**base.files, **adapter_files})
    configs = {name: data for name, data in base.files.items() if name in (CONFIG_FILE, GENERATION_FILE)}
    return ModelConfigFiles(adapter, configs | adapter_files)


def apply_config_changes(
    auxiliary_files: AuxiliaryFiles, config: Any, changes: Mapping[str, Any]
) -> AuxiliaryFiles:
    """Update config.json to describe the exported model."""
    if not (changes := {**changes, **_get_mask_token_fields(config, auxiliary_files.files)}):
        return auxiliary_files
    fields = json.loads(auxiliary_files.files[CONFIG_FILE])
    nested = {"text_config": fields["text_config"] | changes} if fields.get("text_config") else {}
    changed = json.dumps(fields | changes | nested, indent=2).encode()
    return AuxiliaryFiles(auxiliary_files.files | {CONFIG_FILE: changed}, auxiliary_files.notes)


def _get_mask_token_fields(config: Any, files: dict[str, bytes]) -> dict[str, int]:
    """The config's field for a diffusion model's mask token, if neither it nor the tokenizer has one."""
    default_token, settings = (
        get_published_architecture(config).mask_token,
        json.loads(files.get(TOKENIZER_CONFIG_FILE, "{}")),
    )
    if not default_token or getattr(config, "mask_token_id", None) is not None or settings.get("mask_token"):
        return {}
    added = json.loads(files.get(TOKENIZER_FILE, "{}")).get("added_tokens", [])
    token = next((token["id"] for token in added if token["content"] == default_token[0]), default_token[1])
    return {"mask_token_id": token} if token < config.vocab_size else {}


def add_generation_settings(
    settings: dict[str, Any], stop_tokens: frozenset[int], sampling: SamplingParams
) -> dict[str, Any]:
    """Add qmoe's stop tokens and sampling defaults to onnxruntime-genai's config."""
    model = settings["model"]
    stops = sorted(token for token in stop_tokens.union(model["eos_token_id"]) if token < model["vocab_size"])
    pad = model["pad_token_id"]
    if pad is None or not stops:
        # onnxruntime-genai requires a stop token and falls back to the pad token. The last id is the rarest.
        pad = next(iter(stops), model["vocab_size"] - 1)
    search = {"do_sample": bool(sampling.temperature), "repetition_penalty": sampling.repetition_penalty}
    if sampling.temperature:
        top_k = min(sampling.top_k, model["vocab_size"])
        search |= {"temperature": sampling.temperature, "top_k": top_k, "top_p": sampling.top_p}
    tokens = {"eos_token_id": stops, "pad_token_id": pad}
    return {"model": model | tokens, "search": settings["search"] | search}
