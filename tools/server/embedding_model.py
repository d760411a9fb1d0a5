"""Computes sentence embeddings with an embedding export and its sentence-transformers modules."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from onnxruntime import InferenceSession

from ...custom_ops.errors import InputError
from ...export.sentence_modules import read_module_directories
from ...runtime.model_format.checksums import check_export_files
from ...runtime.model_format.directory import ContextError, ModelDirectory
from ...runtime.model_format.json_file import read_file, read_json, read_optional_json
from ...runtime.runners.sessions import SessionConfig, open_session
from ...runtime.tokenization.tokenizer import Tokenizer

DEFAULT_MAX_INPUT_TOKENS = 8192  # OpenAI's limit. An input runs in one pass, whose memory grows with it.
_GENERATION_OPTIONS = {
    "cache": "--cache",
    "memory": "--memory",
    "prefix_cache_directory": "--prefix-cache-dir",
    "prefix_cache_size": "--prefix-cache-size",
}
_Transform = Callable[[np.ndarray], np.ndarray]
# By the mode's name and its legacy flag, in the order in which the flags' results are concatenated.
_POOLING_MODES: dict[tuple[str, str], _Transform] = {
    ("cls", "cls_token"): lambda states: states[0],
    ("max", "max_tokens"): lambda states: states.max(0),
    ("mean", "mean_tokens"): lambda states: states.mean(0),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda states: states.sum(0) / np.sqrt(len(states)),
    ("weightedmean", "weightedmean_tokens"): lambda states: np.average(states, 0, np.arange(len(states)) + 1),
    ("lasttoken", "lasttoken"): lambda states: states[-1],
}
_ACTIVATIONS: dict[str, _Transform] = {"Identity": lambda vector: vector, "Tanh": np.tanh}


class EmbeddingModel:
    def __init__(
        self, directory: ModelDirectory, load_options: Mapping[str, Any], max_context: int | None = None
    ) -> None:
        if unsupported := [flag for name, flag in _GENERATION_OPTIONS.items() if name in load_options]:
            raise InputError(f"{unsupported[0]} does not apply to an embedding model. Leave it out.")
        path = directory.path
        config = read_optional_json(path / "sentence_bert_config.json")
        max_length = min(directory.context_length, max_context or DEFAULT_MAX_INPUT_TOKENS)
        max_length = min(max_length, config.get("max_seq_length") or max_length)
        self.directory = replace(directory, context_length=max_length)
        self.tokenizer = Tokenizer(directory.config_files)
        self._is_lower_case = bool(config.get("do_lower_case"))
        prompts = read_optional_json(path / "config_sentence_transformers.json")
        self._prefix = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), "")
        modules = read_module_directories(path).items()
        self._transforms = [self._load_module(path / name, module_type) for name, module_type in modules]
        self._transforms = self._transforms or [lambda states: _normalize(states.mean(0))]
        check_export_files(path, directory.graph)
        session_config = SessionConfig.choose(**load_options)
        if session_config.provider.is_gpu:
            raise InputError("An embedding export has no graph for GPUs. Use the provider qmoe or cpu.")
        self._session = cast(InferenceSession, open_session(directory, session_config))

    def check_may_fit(self, text: str) -> None:
        if self.tokenizer.exceeds_token_count(text, 2 * self.directory.context_length):
            raise ContextError(f"An input is longer than {self.directory.context_length:,} tokens. Split it.")

    def encode(self, item: str | list[int]) -> list[int]:
        if isinstance(item, str):
            self.check_may_fit(item)
            text = (self._prefix + item).strip()
            item = self.tokenizer.encode(text.lower() if self._is_lower_case else text) if item else []
        vocabulary_size = self.directory.config_files.text_config["vocab_size"]
        if not item or not all(0 <= token < vocabulary_size for token in item):
            raise InputError(f"An input is empty, or has a token id outside 0 to {vocabulary_size - 1:,}.")
        self.directory.check_length(len(item), "An input")
        return item

    def embed(self, token_ids: list[int], dimensions: int | None = None) -> np.ndarray:
        """With `dimensions`, the vector is truncated and normalized again."""
        input_ids = np.array([token_ids], np.int64)
        inputs = {"input_ids": input_ids, "attention_mask": np.ones_like(input_ids)}
        vector = np.asarray(self._session.run(["last_hidden_state"], inputs)[0])[0]
        for transform in self._transforms:
            vector = transform(vector)
        if dimensions and dimensions > len(vector):
            raise InputError(f"dimensions is {dimensions}, but the model's embeddings have {len(vector)}.")
        return (_normalize(vector[:dimensions]) if dimensions else vector).astype("<f4")

    def _load_module(self, path: Path, module_type: str) -> _Transform:
        if module_type == "Normalize":
            return _normalize
        config = read_json(path / "config.json") if module_type in ("Pooling", "Dense") else {}
        if module_type == "Pooling" and (config.get("include_prompt", True) or not self._prefix):
            return _load_pooling(path, config)
        activation = _ACTIVATIONS.get(config.get("activation_function", "Tanh").rpartition(".")[2])
        if module_type == "Dense" and activation and not config.get("use_residual"):
            weights = _read_weights(path / "model.safetensors")
            return lambda vector: activation(
                weights["linear.weight"] @ vector + weights.get("linear.bias", 0)
            )
        raise InputError(f"qmoe cannot run the {module_type} module in {path}. Use sentence-transformers.")


def _load_pooling(path: Path, config: Mapping[str, Any]) -> _Transform:
    flagged = [name for name, flag in _POOLING_MODES if config.get(f"pooling_mode_{flag}")]
    names = config.get("pooling_mode") or flagged or "mean"
    names = [names] if isinstance(names, str) else names
    by_name = {name: pool for (name, _), pool in _POOLING_MODES.items()}
    if not by_name.keys() >= set(names):
        raise InputError(f"{path} names an unknown pooling mode in {names}. Use sentence-transformers.")
    return lambda states: np.concatenate([by_name[name](states) for name in names])


def _read_weights(path: Path) -> dict[str, np.ndarray]:
    import ml_dtypes  # neither package is in the install for running only
    from safetensors import deserialize

    dtypes = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
    return {
        name: np.frombuffer(tensor["data"], dtypes[tensor["dtype"]])
        .reshape(tensor["shape"])
        .astype(np.float32)
        for name, tensor in deserialize(read_file(path))
    }


def _normalize(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)
