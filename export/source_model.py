"""Steps shared by an export and a dry run: from a model name to its graphs and plan."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from ..custom_ops.errors import InputError
from . import graph
from .architectures import get_architecture
from .architectures.configs import TEXT_OF, get_checkpoint_layout, load_config
from .checkpoint import Checkpoint, Source, open_source
from .checkpoint.files import CONFIG_FILE
from .checkpoint.lora import LoraAdapter
from .checkpoint.reader import DeferredCheck, format_names
from .graph.exact_codes import keep_exact_codes
from .manifest import Manifest
from .plan import get_layer_index
from .quantization.config import QuantizationConfig
from .writer.source_paths import find_source_location

# Derived tables hold values up to 1. This allows for rounding both them and their inputs to bfloat16.
_TABLE_TOLERANCE = 2.0**-8


@dataclass(frozen=True)
class SourceModel:
    """A model of a family that transformers implements. Its weights may not be downloaded yet."""

    source: Source
    config: Any
    meta_model: Any
    # The config fields that an adapter changes, and the parameters that it unties.
    config_changes: Mapping[str, Any] = field(default_factory=dict)
    untied: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def open(
        cls,
        model: str | os.PathLike[str],
        trust_remote_code: bool,
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        adapter_revision: str | None = None,
    ) -> Self:
        source = open_source(model, revision, adapter, adapter_revision)
        source.download_config_files(with_code=trust_remote_code)
        try:
            config = load_config(source.directory, trust_remote_code=trust_remote_code)
            source_model = cls(source, config, graph.build_meta_model(config))
            return source_model._apply_adapter_config(source.lora) if source.lora else source_model
        except InputError:
            raise
        except Exception as error:  # model code can raise any exception for an invalid config
            raise InputError(
                f"No model can be built from {source.directory / CONFIG_FILE} ({type(error).__name__}: "
                f"{error}). Correct the config, or download it again."
            ) from error

    @classmethod
    def open_from_manifest(cls, manifest: Manifest, trust_remote_code: bool) -> Self:
        """Open the source of the export that has this manifest."""
        return cls.open(trust_remote_code=trust_remote_code, **vars(find_source_location(manifest)))

    def _apply_adapter_config(self, lora: LoraAdapter) -> Self:
        """Update the config for an adapter that adds tokens, or that trains tied embeddings separately."""
        layout, changes = get_checkpoint_layout(self.config), {}
        embedding_modules = (self.meta_model.get_input_embeddings(), self.meta_model.get_output_embeddings())
        paths = tuple(
            f"{path}." for path, module in self.meta_model.named_modules() if module in embedding_modules
        )
        ties = dict(self.meta_model.all_tied_weights_keys or {})
        for name, tensor in lora.tensors.items():
            if layout.rename(name).startswith(paths):
                changes |= {"tie_word_embeddings": False} if ties else {}
                if "lora_" not in name and tensor.shape[0] != self.config.vocab_size:
                    changes["vocab_size"] = tensor.shape[0]
        if not changes:
            return self
        self.config.update(changes)
        return replace(
            self, meta_model=graph.build_meta_model(self.config), config_changes=changes, untied=ties
        )

    def open_checkpoint(self, download_directory: Path | None = None) -> Checkpoint:
        """Match the tensors to the model. Their values can be read once they are downloaded."""
        source = self.source
        checkpoint = Checkpoint(
            source.directory,
            self.meta_model,
            get_checkpoint_layout(self.config),
            headers=source.read_headers(download_directory),
            lora=source.lora,
            untied=self.untied,
        )
        names_by_module = groupby(
            sorted(self._list_derived_tensors(checkpoint)), key=lambda name: name.rpartition(".")[0]
        )
        for path, names in names_by_module:
            tables = tuple(checkpoint.tensors[name] for name in names)
            checkpoint.checks.append(DeferredCheck(tables, partial(self._check_tables, checkpoint, path)))
        return checkpoint

    def build_graphs(self, recipe: QuantizationConfig, checkpoint: Checkpoint) -> graph.Graphs:
        """Trace and rewrite, and check that the result uses every tensor."""
        self._check_override_layers(recipe, checkpoint)
        graphs = graph.build_graphs(self.config, recipe)
        recipe.check_overrides_apply(graphs.used_roles)
        used_names = graphs.plan.parameters
        used_names |= {
            name for pair in checkpoint.ties.items() if used_names.intersection(pair) for name in pair
        }
        used_names.update(self._list_derived_tensors(checkpoint))
        if unused_names := [name for name in checkpoint.names if name not in used_names]:
            raise InputError(
                f"The traced graph leaves tensors unused: {format_names(unused_names)}. This "
                f"{self.config.model_type} model cannot be exported faithfully; run it with transformers."
            )
        notes = list(graphs.notes)
        if multimodal := getattr(self.config, TEXT_OF, None):
            notes.append(f"Only the text model of this multimodal {multimodal} checkpoint is exported.")
        if lora := self.source.lora:
            notes.append(f"The adapter in {lora.repository.public_name} is merged into the weights.")
        return keep_exact_codes(replace(graphs, notes=tuple(notes)), checkpoint, recipe)

    def _check_tables(self, checkpoint: Checkpoint, path: str) -> None:
        """Reject derived tensors whose values differ from those that the graph computes instead."""
        assumed = get_architecture(self.config).assumed
        assert assumed, "an adapter that names derived tensors says what they hold"
        tables = assumed(self.meta_model.get_submodule(path), lambda name: checkpoint.read(f"{path}.{name}"))
        for name, table in tables.items():
            if not checkpoint.read(f"{path}.{name}").allclose(table, rtol=0, atol=_TABLE_TOLERANCE):
                raise InputError(
                    f"The checkpoint's table {path}.{name} is not the one that follows from the rest of the "
                    "model, which qmoe would compute in its place. Run this model with transformers."
                )

    def _list_derived_tensors(self, checkpoint: Checkpoint) -> list[str]:
        pattern = get_architecture(self.config).derived
        return [name for name in checkpoint.names if pattern and re.search(pattern, name)]

    def _check_override_layers(self, recipe: QuantizationConfig, checkpoint: Checkpoint) -> None:
        last_layer = max(get_layer_index(name) or 0 for name in checkpoint.names)
        for override in recipe.overrides:
            if max(override.layers, default=0) > last_layer:
                raise InputError(
                    f"The override {override} names a layer that is not there. Use layers 0 to {last_layer}."
                )
