"""The license files and the model card, which make an export ready for upload to the Hub."""

from fnmatch import fnmatchcase
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData

from ...runtime.model_format.json_file import read_file
from ...runtime.model_format.spec import ModelTask
from ..checkpoint.fetching.repository import Repository
from ..checkpoint.fetching.source import CARD_FILE, LICENSE_FILES, Source
from ..manifest import Manifest

# Metadata fields that are copied from the source's model card.
_INHERITED = ("license", "license_name", "license_link", "language")
_ADAPTER_PREFIX = "ADAPTER_"
_CHAT_USAGE = '```sh\nqmoe run DIRECTORY_OR_HUB_ID "Why is the sky blue?"\n```'
_OTHER_USAGE = (
    "Its graphs run in ONNX Runtime, and have the inputs and outputs that optimum's classes expect."
)


def collect_license_files(source: Source) -> dict[str, bytes]:
    """The checkpoint's license files, and the adapter's with `_ADAPTER_PREFIX`."""
    return {
        prefix + path.name: read_file(path)
        for repository, prefix in zip(source.repositories, ("", _ADAPTER_PREFIX), strict=False)
        for path in sorted(repository.directory.iterdir())
        if path.is_file() and any(fnmatchcase(path.name, pattern) for pattern in LICENSE_FILES)
    }


def render_model_card(source: Source, manifest: Manifest) -> bytes:
    """Rendered from the manifest, which contains no local paths."""
    inherited = _read_inherited_metadata(source)
    hub_ids = [repository.name for repository in source.repositories if repository.revision]
    origin = {"base_model": hub_ids[-1], "base_model_relation": "quantized"} if hub_ids else {}
    data = ModelCardData(pipeline_tag=manifest.task.value, tags=["onnx", "qmoe"], **origin, **inherited)
    merged = (
        f", with the adapter {_format_link(manifest.adapter, manifest.adapter_revision)} merged in"
        * bool(manifest.adapter)
    )
    licenses = [name for name in manifest.files if name in collect_license_files(source)]
    terms = f": see {', '.join(f'[{name}]({name})' for name in licenses)}" if licenses else ""
    paragraphs = [
        f"---\n{data.to_yaml()}\n---",
        f"# {(manifest.adapter or manifest.source).rpartition('/')[2]}, quantized for ONNX Runtime",
        f"This is {_format_link(manifest.source, manifest.revision)}{merged}, exported by qmoe "
        f"{manifest.versions['qmoe']}. Its experts have {manifest.recipe.bits}-bit weights, unless "
        "`qmoe.json` lists overrides.",
        *manifest.notes,
        _CHAT_USAGE if manifest.task == ModelTask.GENERATION else _OTHER_USAGE,
        f"The license of the original applies{terms}.",
    ]
    return "\n\n".join(paragraphs).encode() + b"\n"


def _format_link(name: str | None, revision: str | None) -> str:
    return f"[{name}](https://huggingface.co/{name}/tree/{revision})" if revision else f"`{name}`"


def _read_inherited_metadata(repository: Repository) -> dict[str, Any]:
    if not repository.has_any_file(CARD_FILE):
        return {}
    text = read_file(repository.directory / CARD_FILE).decode("utf-8-sig", errors="replace")
    try:
        fields = ModelCard(text, ignore_metadata_errors=True).data.to_dict()
    except (yaml.YAMLError, ValueError, TypeError):  # the Hub cannot parse this metadata either
        return {}
    return {name: fields[name] for name in _INHERITED if name in fields}
