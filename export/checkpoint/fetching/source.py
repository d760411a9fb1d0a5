"""Find a model's files: a checkpoint, and perhaps an adapter to merge into it."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub as hub

from ....custom_ops.errors import InputError
from ....runtime.model_format.file_names import CONFIG_FILE, CONFIG_FILES
from ....runtime.model_format.hub import call_hub
from ....runtime.model_format.json_file import read_json
from ...sentence_modules import FILE_PATTERNS as SENTENCE_FILES
from ..files import (
    INDEX_FILE,
    SINGLE_FILE,
    StoredTensor,
    list_shard_names,
    locate_tensors,
    merge_headers,
    read_header,
    read_headers,
)
from ..formats import SETTINGS_FILES, read_settings
from ..limits import check_limits
from ..lora import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHT_FILE, LoraAdapter
from .change_detector import FileChangeDetector
from .repository import Repository

# The tokenizer's source files when there is no tokenizer.json.
TIKTOKEN_FILE, TEKKEN_FILE = "tiktoken.model", "tekken.json"
VOCABULARY_FILES = ("tokenizer.model", TIKTOKEN_FILE, TEKKEN_FILE, "vocab.json", "merges.txt")
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
CARD_FILE = "README.md"
LICENSE_FILES = ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "Notice*", "COPYING*", "USE_POLICY*")

_HEADER_REQUEST_THREADS = 8
# The files that identify a repository's contents.
_IDENTIFYING_FILES = (CONFIG_FILE, INDEX_FILE, ADAPTER_CONFIG_FILE, *SETTINGS_FILES)


@dataclass(frozen=True)
class Source(Repository):
    """A checkpoint whose config is in `directory`. Its weights may still be on the Hub."""

    lora: LoraAdapter | None = None
    change_detector: FileChangeDetector = field(
        default_factory=FileChangeDetector, compare=False
    )  # watches local files only

    @property
    def repositories(self) -> list[Repository]:
        """The checkpoint's repository, followed by the adapter's if it is separate."""
        is_separate = self.lora and self.lora.repository.directory != self.directory
        return [self, self.lora.repository] if self.lora and is_separate else [self]

    @property
    def missing_shards(self) -> list[str]:
        """The weight files that have yet to be downloaded."""
        shards = list_shard_names(self.directory) if self.revision else []
        return [shard for shard in shards if not self.has_any_file(shard)]

    def download_weights(self) -> None:
        if shards := self.missing_shards:
            self.download(shards, show_progress=True)

    def download_config_files(self, with_code: bool = False) -> None:
        patterns = [*CONFIG_FILES, *VOCABULARY_FILES, NAMED_TEMPLATES, CARD_FILE, *LICENSE_FILES]
        patterns += SENTENCE_FILES
        for repository in self.repositories:
            repository.download([*patterns, "*.py"] if with_code else patterns)

    def read_headers(self, download_directory: Path | None = None) -> dict[str, StoredTensor]:
        """Every tensor's name, dtype and shape, without downloading weights.

        The tensors of a missing shard will be read from `download_directory`, by default the Hub cache.
        """
        shard_names = list_shard_names(self.directory)
        if not self.revision:
            self.change_detector.add(self.directory / name for name in shard_names)
        if not (missing_shards := set(self.missing_shards)):
            return read_headers(self.directory)

        def fetch_header(name: str) -> dict[str, StoredTensor]:
            if name not in missing_shards:
                return read_header(self.directory / name)
            metadata = call_hub(hub.parse_safetensors_file_metadata, self.name, name, revision=self.revision)
            return locate_tensors(metadata.tensors, (download_directory or self.directory) / name)

        with ThreadPoolExecutor(_HEADER_REQUEST_THREADS) as executor:
            return merge_headers(executor.map(fetch_header, shard_names))


def open_source(
    model: str | os.PathLike[str],
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapter_revision: str | None = None,
) -> Source:
    """Find a model and check its config, downloading none of its weights but an adapter's.

    `model` may be a checkpoint, an adapter that names its checkpoint, or both in one directory.
    """
    change_detector = FileChangeDetector()
    base = _open_repository(model, revision, change_detector)
    adapter_repository = base if base.has_any_file(ADAPTER_CONFIG_FILE) else None
    if adapter is not None:
        explicit_adapter = _open_repository(adapter, adapter_revision, change_detector)
        if adapter_repository and adapter_repository != explicit_adapter:
            raise InputError(
                f"{base.name} holds an adapter already, and qmoe merges only one. Name its base."
            )
        adapter_repository = explicit_adapter
    lora = LoraAdapter.open(adapter_repository) if adapter_repository else None
    if lora and adapter_repository is base and not _has_checkpoint(base):
        base = _open_base(lora, change_detector)
    if not _has_checkpoint(base):
        base.reject_unsupported_contents()
    check_limits(read_json(base.directory / CONFIG_FILE))
    read_settings(base.directory)
    return Source(base.name, base.directory, base.revision, lora, change_detector)


def fetch_checkpoint(model: str | os.PathLike[str]) -> Source:
    """Locate a model, and download its config, tokenizer and weights if they are missing."""
    source = open_source(model)
    source.download_config_files()
    source.download_weights()
    return source


def _open_repository(
    name: str | os.PathLike[str], revision: str | None, change_detector: FileChangeDetector
) -> Repository:
    repository = Repository.open(name, revision, _IDENTIFYING_FILES)
    if not repository.revision:
        names = (*_IDENTIFYING_FILES, *CONFIG_FILES, *VOCABULARY_FILES, SINGLE_FILE, ADAPTER_WEIGHT_FILE)
        change_detector.add(repository.directory / name for name in names)
    return repository


def _has_checkpoint(repository: Repository) -> bool:
    if not repository.has_any_file(CONFIG_FILE):
        return False
    if repository.revision and not repository.has_any_file(SINGLE_FILE, INDEX_FILE):
        return SINGLE_FILE in call_hub(hub.list_repo_files, repository.name, revision=repository.revision)
    return repository.has_any_file(SINGLE_FILE, INDEX_FILE)


def _open_base(lora: LoraAdapter, change_detector: FileChangeDetector) -> Repository:
    name, advice = lora.config.get("base_model_name_or_path"), "`qmoe export BASE --adapter DIR`"
    if not name or not isinstance(name, str):
        raise InputError(f"{lora.repository.name} is an adapter that does not name its base. Use {advice}.")
    try:
        base = _open_repository(
            name, None if Path(name).is_absolute() else lora.config.get("revision"), change_detector
        )
    except InputError as error:
        raise InputError(
            f"{lora.repository.name} is an adapter, whose base cannot be opened. {error} Or use {advice}."
        ) from error
    if base.has_any_file(ADAPTER_CONFIG_FILE):
        raise InputError(f"The adapter's base, {name}, holds an adapter too, and qmoe merges only one.")
    return base
