"""Build an export resumably in a staging directory, and commit it when it is complete."""

import errno
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout
from rich.filesize import decimal

from ...custom_ops.errors import InputError
from ...runtime.model_format.file_names import MANIFEST_FILE
from ...runtime.model_format.hub import HubError
from ...runtime.model_format.json_file import read_json
from ..checkpoint.fetching.source import CARD_FILE
from ..manifest import hash_document, read_manifest
from ..quantization.executors import ClusterError
from ..quantization.requantize import RequantizationStats

SUFFIX = ".qmoe-partial"


class StagingDirectory:
    """A hidden directory that one export locks at a time.

    `work/FINGERPRINT/` has the incomplete files and a record of each finished task. The fingerprint is in the
    path so that a stale worker of an abandoned export cannot write into a later one. `swap/` exists only
    during the renames that replace an earlier export.
    """

    def __init__(self, output: Path, force: bool) -> None:
        self.output, self.force = output, force
        # A rename cannot cross file systems, and the output directory may be the only writable one.
        is_inside_output = output.is_dir() and (
            os.path.ismount(output) or not os.access(output.parent, os.W_OK)
        )
        self.root = output / SUFFIX if is_inside_output else output.with_name(f".{output.name}{SUFFIX}")
        self._swap = self.root / "swap"
        self._work: Path | None = None
        self.resumed = False

    @property
    def files(self) -> Path:
        """The directory in which the export's files are written."""
        assert self._work, "begin() comes first"
        return self._work / "files"

    @property
    def downloads(self) -> Path:
        """The temporary directory for a streamed checkpoint's shards."""
        return self.files.with_name("shards")

    def can_write(self, name: str) -> bool:
        """Whether `name` is absent from the output directory, or is replaceable."""
        return not (self.output / name).exists() or name in self.check_output()

    def check_output(self, names: Collection[str] = ()) -> set[str]:
        """Raise `InputError` if writing `names` would overwrite user files. Returns the replaceable files."""
        if not self.output.exists():
            return set()
        if not self.output.is_dir():
            raise InputError(f"{self.output} is a file. Name a directory for the output.")
        present = {path.name for path in self.output.iterdir()} - {SUFFIX}
        if present and not self.force:
            raise InputError(
                f"{self.output} is not empty. Name another directory, or pass --force to replace the "
                "files that qmoe wrote there."
            )
        listed = _list_replaceable_files(self.output) if MANIFEST_FILE in present else ()
        subdirectories = present.intersection(
            name.partition("/")[0] for name in (*listed, *names) if "/" in name
        )
        real_subdirectories = {
            name
            for name in subdirectories
            if (self.output / name).is_dir() and not (self.output / name).is_symlink()
        }
        present |= {
            f"{name}/{path.name}" for name in real_subdirectories for path in (self.output / name).iterdir()
        }
        replaceable = {name for name in present.intersection(listed) if not (self.output / name).is_dir()}
        if user_files := sorted(
            (present.intersection(names) - replaceable) | (subdirectories - real_subdirectories)
        ):
            raise InputError(
                f"{self.output / user_files[0]} was not written by qmoe, so --force will not replace it. "
                "Move it, or name another directory."
            )
        return replaceable

    def begin(self, fingerprint: str) -> None:
        """Resume the export that has `fingerprint`, or discard any other and start anew."""
        self._work = self.root / "work" / fingerprint
        self.resumed = self._work.exists()
        if not self.resumed:
            self.discard()
        self.files.mkdir(parents=True, exist_ok=True)

    def read_finished_tasks(self) -> dict[int, RequantizationStats]:
        return {
            int(path.stem): RequantizationStats(**read_json(path))
            for path in self.files.parent.glob("*.done")
        }

    def clear_finished_tasks(self) -> None:
        for record in self.files.parent.glob("*.done"):
            record.unlink()

    def check_space(self, required_bytes: int) -> None:
        check_disk_space(
            self.root, required_bytes, f"The export to {self.output}", "name a directory on another disk"
        )

    def record_task(self, index: int, stats: RequantizationStats) -> None:
        """Record that a task's bytes are on disk."""
        temporary_path = self.files.with_name("draft")
        temporary_path.write_text(json.dumps(asdict(stats)))
        _fsync_file(temporary_path)
        temporary_path.replace(temporary_path.with_name(f"{index}.done"))

    def commit(self) -> None:
        names = _list_files(self.files)
        replaceable = self.check_output(names)
        for name in names:
            _fsync_file(self.files / name)
        if self.output.exists():
            self._replace_files(replaceable)
        else:
            self.files.rename(self.output)
        self.discard()

    def discard(self) -> None:
        """Delete this export's work directory, if `begin` was called."""
        if self._work and self._work.parent.exists():
            shutil.rmtree(self._work.parent)

    def finish_swap(self) -> None:
        """Complete a pending replacement, including one from a killed process.

        Graphs are removed first and added last, so that no graph is ever beside another export's weights.
        """
        if not self._swap.exists():
            return
        removal_list = self._swap / "leaving.json"
        if removal_list.exists():
            for name in sorted(json.loads(removal_list.read_bytes()), key=_is_graph, reverse=True):
                path = self.output.joinpath(*(part for part in name.split("/")[-2:] if part != ".."))
                path.unlink(missing_ok=True)
                if path.parent != self.output:
                    with suppress(OSError):  # the directory is not empty
                        path.parent.rmdir()
            removal_list.unlink()
        self.output.mkdir(exist_ok=True)
        for name in sorted(_list_files(self._swap), key=_is_graph):
            (self.output / name).parent.mkdir(exist_ok=True)
            (self._swap / name).rename(self.output / name)
        shutil.rmtree(self._swap)

    def _replace_files(self, replaceable: set[str]) -> None:
        """Replace file by file: the directory may contain user files, or be a process's working directory."""
        (self.files / "leaving.json").write_text(json.dumps(sorted(replaceable)))
        self.files.rename(self._swap)
        self.finish_swap()


@contextmanager
def stage_output(output: str | os.PathLike[str], force: bool) -> Iterator[StagingDirectory]:
    """Lock the staging directory of `output`. Invalid input discards the work, unless it was resumed."""
    with _translate_disk_errors(output):
        staging = StagingDirectory(Path(output).expanduser().resolve(), force)
        with _lock_staging(staging):
            staging.finish_swap()
            staging.check_output()
            try:
                yield staging
            except (InputError, OSError) as error:
                if not staging.resumed and not isinstance(error, ClusterError | HubError):
                    staging.discard()
                raise


def check_disk_space(directory: Path, required_bytes: int, purpose: str, alternative: str) -> None:
    free = shutil.disk_usage(directory).free
    if required_bytes > free:
        raise InputError(
            f"{purpose} needs {decimal(required_bytes)} of disk space, and {decimal(free)} is free. "
            f"Free some space, or {alternative}."
        )


@contextmanager
def _lock_staging(staging: StagingDirectory) -> Iterator[None]:
    staging.root.mkdir(parents=True, exist_ok=True)
    lock = FileLock(staging.root / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(
            f"Another export is writing to {staging.output}. Wait for it, or name another directory."
        ) from error
    try:
        yield
    finally:
        if [path.name for path in staging.root.iterdir()] == ["lock"]:
            shutil.rmtree(staging.root, ignore_errors=True)
        lock.release()


@contextmanager
def _translate_disk_errors(output: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise InputError(
                f"The disk has no space for {output} ({error.strerror}). Free some space, or use "
                "another disk."
            ) from error
        raise InputError(
            f"Cannot export to {output}: {error}. Check the path and its permissions."
        ) from error


def _list_replaceable_files(directory: Path) -> list[str]:
    """The files of an earlier export, except a model card or a license file that may have been edited."""
    manifest = read_manifest(directory)
    hashes = {CARD_FILE: None} | manifest.document_hashes  # early manifests have no hash of the card

    def is_edited(name: str) -> bool:
        return (
            name in hashes
            and (directory / name).is_file()
            and hash_document(directory / name) != hashes[name]
        )

    return [name for name in manifest.files if not is_edited(name)]


def _list_files(directory: Path) -> list[str]:
    """Recursive, since an embedding model's modules have subdirectories."""
    return [path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()]


def _is_graph(name: str) -> bool:
    return name.endswith(".onnx")


def _fsync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file)
