"""Records the path of a local checkpoint in the user's cache, so that the export need not contain it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import xxhash

from ...custom_ops.errors import InputError
from ...runtime.model_format.json_file import read_json
from ..checkpoint.fetching.repository import get_public_name
from ..manifest import Manifest


@dataclass(frozen=True)
class SourceLocation:
    """The arguments that open an export's source."""

    model: str  # a Hub id or an absolute path
    revision: str | None = None  # the Hub's commit
    adapter: str | None = None
    adapter_revision: str | None = None

    @property
    def local_paths(self) -> list[str]:
        """The local paths among `model` and `adapter`."""
        sources = ((self.model, self.revision), (self.adapter, self.adapter_revision))
        return [name for name, revision in sources if name and not revision]


def record_source_location(export_id: str, location: SourceLocation) -> tuple[str, ...]:
    """Returns a note for the user if the record cannot be written. That does not fail the export."""
    if not location.local_paths:
        return ()
    record, directory = json.dumps(vars(location)).encode(), _get_record_directory(export_id)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # Copies of a checkpoint produce the same export id, so each path has its own record.
        (directory / f"{xxhash.xxh3_64_hexdigest(record)}.json").write_bytes(record)
    except OSError as error:
        cause = f"The checkpoint's path cannot be recorded in {directory.parent} ({error.strerror})"
        return (f"{cause}, so `qmoe validate` will need --reference.",)
    return ()


def find_source_location(manifest: Manifest) -> SourceLocation:
    """Raises `InputError` for a local source that another machine exported, or that has moved."""
    recorded = SourceLocation(manifest.source, manifest.revision, manifest.adapter, manifest.adapter_revision)
    if (
        not recorded.local_paths or not manifest.checksums
    ):  # exports without checksums hold their source's path
        return recorded
    records = _get_record_directory(manifest.checksums.export_id).glob("*.json")
    for record in sorted(records, key=os.path.getmtime, reverse=True):
        location = SourceLocation(**read_json(record))
        if list(map(get_public_name, location.local_paths)) == recorded.local_paths and all(
            map(os.path.isdir, location.local_paths)
        ):
            return location
    raise InputError(
        f"This model was exported from a local directory, {' with '.join(recorded.local_paths)}, which "
        "has moved or is on another machine. Copy it here if need be."
    )


def _get_record_directory(export_id: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(cache, "qmoe", "originals", Path(export_id).name)
