"""A directory of a model's files, on this machine or on the Hugging Face Hub."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Self

import huggingface_hub as hub

from ....custom_ops.errors import InputError
from ....runtime.model_format.file_names import CONFIG_FILE, MANIFEST_FILE
from ....runtime.model_format.hub import call_hub, download_snapshot
from ..files import INDEX_FILE, SINGLE_FILE

_GGUF = (
    "holds a GGUF model, which qmoe does not read. Export the safetensors checkpoint that it was made from"
)
# {file pattern: error} for directories that are not usable checkpoints. The first match applies.
_UNSUPPORTED_CONTENTS = {
    MANIFEST_FILE: "is an exported model already. Use it with `qmoe run`, or name its checkpoint",
    "*.gguf": _GGUF,
    "*.onnx": "holds an ONNX model, not a checkpoint. Name the checkpoint that it was made from",
    "consolidated*": "is in Mistral's own layout. Use the copy of the model that has transformers' layout",
    "model-*-of-*.safetensors": f"lacks {CONFIG_FILE} or {INDEX_FILE}. Download the complete checkpoint",
    "pytorch_model*.bin": "has pickled weights, which can run code. Save them again with save_pretrained",
    f"*/{CONFIG_FILE}": "holds checkpoints in directories of their own. Name one of those",
}


@dataclass(frozen=True)
class Repository:
    """For a Hub repository, `directory` contains only the files downloaded so far."""

    name: str  # a Hub id or an absolute path
    directory: Path
    revision: str | None = None  # the Hub's commit

    @classmethod
    def open(cls, name: str | os.PathLike[str], revision: str | None, patterns: Iterable[str]) -> Self:
        """`revision` is a branch, a tag or a commit. The files that match `patterns` are downloaded."""
        path = Path(name).expanduser()
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            if revision:
                raise InputError(f"{path} is a directory, and only the Hub has revisions. Remove --revision.")
            return cls(str(path.resolve()), path.resolve())
        if os.path.exists(path):  # noqa: PTH110
            other = f"is a file. Name the directory that holds {CONFIG_FILE} and the weights"
            raise InputError(f"{path} {_GGUF if path.suffix == '.gguf' else other}.")
        directory = download_snapshot(os.fspath(name), list(patterns), revision)
        return cls(os.fspath(name), directory, revision=directory.name)

    @property
    def public_name(self) -> str:
        """The name that an export records: the Hub id, or the directory's base name."""
        return self.name if self.revision else get_public_name(self.directory)

    def has_any_file(self, *names: str) -> bool:
        """Whether any of `names` exists locally."""
        return any((self.directory / name).exists() for name in names)

    def download(self, patterns: Iterable[str], show_progress: bool = False) -> None:
        if self.revision:
            download_snapshot(self.name, list(patterns), self.revision, show_progress)

    def reject_unsupported_contents(self) -> None:
        """Raise a specific `InputError` if the repository has a recognized, unsupported format."""
        if self.revision:
            names = call_hub(hub.list_repo_files, self.name, revision=self.revision)
        else:
            paths = (*self.directory.glob("*"), *self.directory.glob(f"*/{CONFIG_FILE}"))
            names = [path.relative_to(self.directory).as_posix() for path in paths]
        if SINGLE_FILE not in names:
            for pattern, explanation in _UNSUPPORTED_CONTENTS.items():
                if any(fnmatch(name, pattern) for name in names):
                    raise InputError(f"{self.name} {explanation}.")


def get_public_name(directory: str | Path) -> str:
    """The base name, except for a Hub snapshot (named after its commit) and the home directory."""
    path = Path(directory)
    if path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--"):
        return path.parent.parent.name.rpartition("--")[2]
    return "checkpoint" if path == Path.home() else path.name
