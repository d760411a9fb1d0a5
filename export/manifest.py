"""qmoe.json: an export's source, quantization config, file list and weight plan."""

import json
import os
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnxruntime
import xxhash

from ..custom_ops.errors import InputError
from ..runtime.model_format.checksums import Checksums
from ..runtime.model_format.file_names import MANIFEST_FILE
from ..runtime.model_format.manifest import FORMAT_VERSION, read_manifest_fields
from ..runtime.model_format.spec import ModelTask
from .plan import Plan
from .quantization.config import Override, QuantizationConfig

_TOOLS = ("qmoe", "transformers", "torch", "numpy", "onnx", "onnx-ir", "onnxscript")


@dataclass(frozen=True)
class Manifest:
    source: str  # a Hub id or a directory name (an absolute path in exports without checksums)
    revision: str | None  # the Hub's commit
    recipe: QuantizationConfig
    versions: dict[str, str]
    notes: tuple[str, ...]
    files: tuple[str, ...]  # the files that qmoe wrote, which --force may replace
    plan: Plan
    checksums: Checksums | None = None
    adapter: str | None = None  # the merged adapter, named like `source`
    adapter_revision: str | None = None
    task: ModelTask = ModelTask.GENERATION
    # Of the model card and the license files as written, to detect a user's edits.
    document_hashes: dict[str, str] = field(default_factory=dict)
    specs: dict[str, Any] | None = None  # from `serialize_specs`


def hash_document(path: Path) -> str:
    return xxhash.xxh3_128_hexdigest(path.read_bytes())


def get_tool_versions() -> dict[str, str]:
    """ONNX Runtime has several distribution names, such as onnxruntime-gpu, so use its module's version."""
    return {tool: version(tool) for tool in _TOOLS} | {"onnxruntime": onnxruntime.__version__}


def write_manifest(manifest: Manifest, directory: Path) -> None:
    fields: dict[str, Any] = {"format_version": FORMAT_VERSION} | asdict(manifest)
    fields["recipe"]["overrides"] = [str(override) for override in manifest.recipe.overrides]
    text = json.dumps(fields, indent=1, default=lambda rows: [rows.start, rows.stop, rows.step])
    (directory / MANIFEST_FILE).write_text(text + "\n", encoding="utf-8")


def read_manifest(directory: str | os.PathLike[str]) -> Manifest:
    path = Path(directory) / MANIFEST_FILE
    if not path.exists():
        raise InputError(f"Cannot read {path}: it does not exist. Name a directory that qmoe exported.")
    fields = read_manifest_fields(path.parent)
    try:
        return _parse_manifest(fields)
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise InputError(
            f"{path} is damaged ({error!r}). Export the model again to another directory."
        ) from error


def _parse_manifest(fields: dict[str, Any]) -> Manifest:
    overrides = tuple(map(Override.parse, fields["recipe"]["overrides"]))
    return Manifest(
        source=fields["source"],
        revision=fields["revision"],
        recipe=QuantizationConfig(**fields["recipe"] | {"overrides": overrides}),
        versions=fields["versions"],
        notes=tuple(fields["notes"]),
        files=tuple(fields["files"]),
        plan=Plan.from_json(fields["plan"]),
        checksums=Checksums.parse(fields["checksums"]) if fields.get("checksums") else None,
        document_hashes=dict(fields.get("document_hashes", {})),
        adapter=fields.get("adapter"),
        adapter_revision=fields.get("adapter_revision"),
        task=ModelTask(fields["task"]),
        specs=fields.get("specs"),
    )
