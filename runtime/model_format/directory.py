"""A model directory, written by `qmoe export` or by onnxruntime-genai's builder."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ...custom_ops.errors import InputError
from ..optional import require_packages
from . import file_names
from .config_files import ModelConfigFiles, get_context_length, parse_token_ids
from .hub_cache import hardlink_weight_files
from .json_file import read_optional_json
from .manifest import read_manifest_fields, read_recorded_spec
from .spec import ModelSpec, ModelTask

# The context length of a model whose config states none, as recurrent models' may not.
UNSTATED_CONTEXT = 1 << 20
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class ContextError(InputError):
    """A sequence exceeds the model's context length."""


def resolve_directory(name: str | os.PathLike[str]) -> Path:
    """The absolute path. A name such as `owner/model` that is not a path is downloaded from the Hub."""
    path = Path(name)
    if os.path.lexists(path) or not _HUB_ID.fullmatch(path.as_posix()) or os.fspath(name).startswith("."):
        return hardlink_weight_files(path.absolute())
    with require_packages(f"{name} is not a directory, and fetching it from the Hub", "huggingface_hub"):
        from .hub import download_export
    return hardlink_weight_files(download_export(path.as_posix()))


@dataclass(frozen=True)
class ModelDirectory:
    path: Path
    graph: Path
    config_files: ModelConfigFiles
    context_length: int = UNSTATED_CONTEXT
    stop_tokens: frozenset[int] = frozenset()  # from the configs; the tokenizer may add others
    mask_token: int | None = None  # of a diffusion model
    head_size: int | None = None  # from genai_config.json
    task: ModelTask = ModelTask.GENERATION
    manifest: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    _manifest_identity: tuple[int, int] | None = None
    _specs: dict[Path, ModelSpec] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def open(cls, name: str | os.PathLike[str]) -> Self:
        path = resolve_directory(name)
        identity = _get_manifest_identity(path)
        manifest = read_manifest_fields(path) if identity else {}
        manifest.pop("plan", None)  # large, and unused by the runtime
        task = ModelTask(manifest.get("task", ModelTask.GENERATION))
        genai = read_optional_json(path / file_names.GENAI_FILE).get("model", {})
        decoder = genai.get("decoder", {})
        graph_name = file_names.ENCODER_GRAPH_FILE if task == ModelTask.SEQ2SEQ else file_names.CPU_GRAPH_FILE
        graph = path / decoder.get("filename", graph_name)
        if not graph.is_file() and (path.suffix.lower() == ".gguf" or any(path.glob("*.gguf"))):
            raise InputError(
                f"{path} holds a GGUF model, which qmoe does not read. Export the safetensors checkpoint "
                "that it was converted from: `qmoe export CHECKPOINT -o DIR`."
            )
        if not graph.is_file():
            raise InputError(
                f"{graph} does not exist. Name the directory of an exported model, "
                "or make one with `qmoe export MODEL -o DIR`."
            )
        config_files = ModelConfigFiles.read(path)
        config = config_files.text_config
        genai_stop_tokens = parse_token_ids(genai.get("eos_token_id"))
        if manifest and genai_stop_tokens == {0}:  # version 0.1 wrote this for a model without a stop token
            genai_stop_tokens = frozenset()
        return cls(
            path=path,
            graph=graph,
            config_files=config_files,
            context_length=get_context_length(config, genai.get("context_length")) or UNSTATED_CONTEXT,
            stop_tokens=config_files.stop_tokens | genai_stop_tokens,
            mask_token=config.get("mask_token_id"),
            head_size=decoder.get("head_size"),
            task=task,
            manifest=manifest,
            _manifest_identity=identity,
        )

    @classmethod
    def from_graph(cls, graph: Path) -> Self:
        """For a standalone ONNX file."""
        return cls(graph.parent, graph, ModelConfigFiles(graph.parent, {}))

    @property
    def is_qmoe_export(self) -> bool:
        return bool(self.manifest)

    @property
    def has_tokenizer(self) -> bool:
        return file_names.TOKENIZER_FILE in self.config_files.files

    @property
    def cpu_graphs(self) -> list[Path]:
        """`graph`, followed by the decoder's graph for a sequence-to-sequence model."""
        decoder_graph = self.path / file_names.DECODER_GRAPH_FILE
        return [self.graph, decoder_graph] if self.task == ModelTask.SEQ2SEQ else [self.graph]

    def get_graph_path(self, gpu: bool) -> Path:
        """A qmoe export has a second graph for GPUs; other tools write a directory for each provider."""
        return self.path / file_names.GPU_GRAPH_FILE if gpu and self.is_qmoe_export else self.graph

    def get_spec(self, gpu: bool = False) -> ModelSpec:
        return self.get_graph_spec(self.get_graph_path(gpu))

    def get_graph_spec(self, graph: Path) -> ModelSpec:
        if graph not in self._specs:
            self._specs[graph] = read_recorded_spec(self.manifest, graph) or self.derive_spec(graph)
        return self._specs[graph]

    def derive_spec(self, graph: Path) -> ModelSpec:
        from .migrations import derive_spec  # imports protobuf, which a recorded spec does not need

        return derive_spec(graph, self.config_files.text_config, self.head_size, self.task)

    def check_not_replaced(self) -> None:
        """`qmoe export --force` may swap the directory after its configs are read."""
        if _get_manifest_identity(self.path) != self._manifest_identity:
            raise InputError(f"{self.path} was replaced while it was being opened. Try again.")

    def check_length(self, token_count: int, subject: str) -> None:
        if token_count > self.context_length:
            raise ContextError(
                f"{subject} takes {token_count:,} tokens, but the model's context holds "
                f"{self.context_length:,}. Use fewer."
            )


def _get_manifest_identity(directory: Path) -> tuple[int, int] | None:
    """The inode and the modification time, which every export changes. None without a manifest."""
    try:
        status = (directory / file_names.MANIFEST_FILE).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
