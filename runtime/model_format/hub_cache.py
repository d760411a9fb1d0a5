"""Makes a snapshot in the Hub cache loadable. This module does not import huggingface_hub."""

import uuid
from contextlib import suppress
from pathlib import Path


def hardlink_weight_files(directory: Path) -> Path:
    """If `directory` is a snapshot, replace the symbolic links to its weight blobs with hard links.

    ONNX Runtime rejects external data that resolves to a path outside the model directory.
    """
    if directory.parent.name == "snapshots" and directory.parent.parent.name.startswith("models--"):
        for path in filter(Path.is_symlink, directory.glob("*.onnx.data")):
            temporary_path = path.with_name(f".{uuid.uuid4().hex}")
            with suppress(OSError):  # a read-only cache; ONNX Runtime accepts some symbolic links
                temporary_path.hardlink_to(path.resolve())
                temporary_path.replace(path)
                temporary_path.unlink(missing_ok=True)  # remains if another process linked `path` first
    return directory
