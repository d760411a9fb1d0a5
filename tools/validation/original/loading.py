"""Has transformers load a checkpoint, some parameters at a time.

None of the exporter's code for reading, renaming or stacking tensors is used, so a bug there cannot pass.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from safetensors import safe_open
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.utils import logging

from ....custom_ops.errors import InputError
from ....custom_ops.torch.internals import (
    LOADING_METHOD,
    LoadStateDictInfo,
    convert_and_load_state_dict_in_model,
    mark_initialized,
)
from ....export.architectures.configs import get_checkpoint_layout
from ....export.architectures.model_classes import get_model_task
from ....export.checkpoint.formats import read_settings
from ....export.plan import get_layer_index
from ....export.source_model import SourceModel
from ....runtime.model_format.file_names import CONFIG_FILE
from ....runtime.model_format.json_file import read_json
from ....runtime.model_format.spec import ModelTask

# The quantized formats that transformers turns into floats with no further library, on any machine.
_DEQUANTIZED_METHODS = ("fp8", "mxfp4")


def open_loader(source_model: SourceModel) -> "Loader":
    fields = read_json(source_model.source.directory / CONFIG_FILE)
    settings = read_settings(source_model.source.directory)
    if settings and (method := settings.get("quant_method")) not in _DEQUANTIZED_METHODS:
        return CheckpointReaderLoader(source_model, f"{method} checkpoints")
    if source_model.source.lora:
        return CheckpointReaderLoader(source_model, "checkpoints with an adapter")
    if source_model.open_checkpoint().has_custom_layout:
        return CheckpointReaderLoader(source_model, "checkpoints in this layout")
    config = copy.deepcopy(source_model.config)
    # A multimodal model, or one that ships its own code, has no config in transformers that fits as it is.
    if fields["model_type"] == config.model_type and "auto_map" not in fields:
        config = AutoConfig.from_pretrained(source_model.source.directory, output_router_logits=False)
    if settings:
        config.quantization_config = {**settings, "dequantize": True}
    return TransformersLoader(source_model, config)


def describe_unchecked_reader(checkpoint_kind: str | None) -> tuple[str, ...]:
    """The notes for a loader's `unchecked_reader`."""
    if checkpoint_kind is None:
        return ()
    return (
        f"transformers does not load {checkpoint_kind} as plain floats, so the original was read as the "
        "export reads it. A mistake in that reading would not show here.",
    )


class TransformersLoader:
    """`from_pretrained`, with the step that reads weights deferred, and then run layer by layer."""

    unchecked_reader = None
    _files: list[str]
    _settings: Any

    def __init__(self, source_model: SourceModel, config: Any) -> None:
        def defer_loading(
            model: Any, _: None, files: list[str], settings: Any, **__: Any
        ) -> tuple[Any, None]:
            self._files, self._settings = files, settings
            for tensor in model.state_dict(keep_vars=True).values():
                mark_initialized(tensor, True)
            ties = set(model.all_tied_weights_keys)
            return LoadStateDictInfo(ties, set(), set(), [], {}, set()), None

        self._name = source_model.source.name
        # transformers finds a model's conversions by the name and module of its class.
        model_class: Any = type(source_model.meta_model)
        if get_model_task(source_model.config) == ModelTask.GENERATION:
            model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), model_class)
        members = {"__module__": model_class.__module__, LOADING_METHOD: staticmethod(defer_loading)}
        deferred_class: Any = type(model_class.__name__, (model_class,), members)
        with self._translate_errors():
            self.meta_model = deferred_class.from_pretrained(
                source_model.source.directory,
                config=config,
                dtype=torch.float32,
                key_mapping=dict(get_checkpoint_layout(source_model.config).renames) or None,
                use_safetensors=True,
                # A config could otherwise name kernels to fetch.
                use_kernels=False,
                attn_implementation=None,
                experts_implementation="eager",
            )
        self._staging_model = copy.deepcopy(self.meta_model)

    def load(self, names: Sequence[str]) -> dict[str, torch.Tensor]:
        """Passes transformers only the stored tensors of these parameters' layers."""
        layers = {get_layer_index(name) for name in names}
        with self._translate_errors(), ExitStack() as stack:
            stored = {}
            for file in (stack.enter_context(safe_open(path, "pt")) for path in self._files):
                keys = file.keys()
                stored |= {key: file.get_slice(key) for key in keys if get_layer_index(key) in layers}
            convert_and_load_state_dict_in_model(self._staging_model, stored, self._settings)
        state = {name: value for name, value in self._staging_model.state_dict().items() if not value.is_meta}
        self._staging_model.to("meta")
        for pair in self.meta_model.all_tied_weights_keys.items():
            state = {name: state[other] for name, other in (pair, pair[::-1]) if other in state} | state
        if missing := [name for name in names if name not in state]:
            raise InputError(
                f"transformers finds no {missing[0]} of the right shape in {self._name}. Fetch the whole "
                "checkpoint, with the config that was saved with it."
            )
        return {name: state[name] for name in names}

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Disable transformers' progress bars, and raise its errors as InputError."""
        had_progress_bars = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # safetensors and each family's code fail in their own ways
            raise InputError(f"transformers cannot load {self._name} ({error}). Fetch it again.") from error
        finally:
            if had_progress_bars:
                logging.enable_progress_bar()


class CheckpointReaderLoader:
    """Uses the exporter's reader, for checkpoints that transformers cannot load as float weights."""

    def __init__(self, source_model: SourceModel, checkpoint_kind: str) -> None:
        self.meta_model, self._checkpoint = source_model.meta_model, source_model.open_checkpoint()
        self.unchecked_reader = checkpoint_kind

    def load(self, names: Sequence[str]) -> dict[str, torch.Tensor]:
        return {name: self._checkpoint.read(name) for name in names}


Loader = TransformersLoader | CheckpointReaderLoader
