"""Detects a checkpoint that is overwritten while it is being read, which would mix two models."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ....custom_ops.errors import InputError

FileSignature = tuple[int, ...] | None


class FileChangeDetector:
    """Compares sizes and timestamps, since weight files are too large to hash. ctime cannot be reset."""

    def __init__(self) -> None:
        self.signatures: dict[Path, FileSignature] = {}

    def add(self, paths: Iterable[Path]) -> None:
        """Call before the files are read. A missing file must remain missing."""
        for path in paths:
            self.signatures.setdefault(path, _get_signature(path))

    def check(self) -> None:
        for path, signature in self.signatures.items():
            if _get_signature(path) != signature:
                raise InputError(
                    f"{path} changed while it was being read. Wait until the checkpoint is saved, or copy "
                    "it, and try again."
                )

    @contextmanager
    def require_unchanged(self) -> Iterator[None]:
        """Check on exit, also after an `InputError`: a partially written file looks corrupt."""
        try:
            yield
        except InputError:
            self.check()
            raise
        self.check()


def _get_signature(path: Path) -> FileSignature:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
