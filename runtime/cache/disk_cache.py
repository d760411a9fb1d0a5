"""Stores prefixes in a directory, so that they survive a restart.

A block file holds the KV pages of 64 tokens. A state file holds the recurrent states and sliding windows at
the end of a block. Both are named by a hash of the model, the salt and all tokens up to that point, so there
is no index to lock or corrupt. A file holds only its buffers and a checksum: the model determines each size.
"""

import hashlib
import json
import logging
import os
import re
import signal
import stat
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import takewhile
from pathlib import Path

import numpy as np
import xxhash

from ...custom_ops.errors import InputError
from ...custom_ops.native.sequence_cache import PAGE_TOKENS
from ...custom_ops.native.sequence_cache import SequenceCache as NativeCache
from ..threads import DaemonPool
from .rope_scaling import DynamicRopeScaling
from .sequence_cache import SequenceCache

DEFAULT_SIZE = "10GB"
MAX_FILE_COUNT = 1 << 15  # bounds the time of a directory scan
MAX_QUEUED_BYTES = 1 << 30  # of caches that wait for a slow disk; further ones are not stored
# A later prompt may diverge anywhere, so the state is stored at these distances from a prompt's two ends.
STATE_OFFSETS_FROM_START = (256, 512, 1024, 2048)
STATE_OFFSETS_FROM_END = (8, 64, 256, 1024)
_KDF_ITERATIONS = 30_000  # slows the guessing of a weak salt from file names
_CHECKSUM_BYTES = 16
_FILE_NAME = re.compile(r"[0-9a-f]{64}\.(block|state)(\.\w+\.tmp)?")
_STATE_SUFFIX, _BLOCK_SUFFIX = ".state", ".block"
Buffers = Sequence[memoryview]


class CacheDirectory:
    """Private, checksummed files, evicted by modification time. Several processes may share them."""

    def __init__(self, parent: str | os.PathLike[str], limit_bytes: int) -> None:
        self.path, self.limit_bytes = Path(parent).absolute() / "qmoe-prefixes", limit_bytes
        self._has_warned = False
        try:
            self.create()
        except (FileExistsError, NotADirectoryError) as error:
            raise InputError(f"Cannot keep the prefix cache in {self.path}: {error.strerror}.") from error
        except OSError as error:
            self.report_write_error(error)
        self.evict_files(0)

    def create(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        if not (_is_owned(self.path.lstat()) and _is_owned(status := self.path.stat())):
            raise FileExistsError(0, "It belongs to another user")
        if stat.S_IMODE(status.st_mode) & 0o077:
            self.path.chmod(0o700)

    def has_file(self, name: str) -> bool:
        return os.path.isfile(self.path / name)  # noqa: PTH113  (Path.is_file raises PermissionError)

    def mark_used(self, names: Iterable[str]) -> None:
        """A file is useless without those before it, so later ones count as older and are evicted first."""
        for name, time_ns in zip(names, range(time.time_ns(), 0, -1000), strict=False):
            with suppress(OSError):
                os.utime(self.path / name, ns=(time_ns, time_ns))

    def read_file(self, name: str, buffers: Buffers) -> bool:
        """Fill `buffers`. Returns False for a missing or damaged file, and deletes the latter."""
        with suppress(OSError):
            with (self.path / name).open("rb") as file:
                is_complete = _is_owned(os.fstat(file.fileno())) and all(
                    file.readinto(buffer) == buffer.nbytes for buffer in buffers
                )
                if is_complete and file.read(_CHECKSUM_BYTES + 1) == _compute_checksum(name, buffers):
                    return True
            (self.path / name).unlink()
        return False

    def write_file(self, name: str, buffers: Buffers) -> None:
        """The rename is atomic. There is no fsync, since the checksum detects a file that a crash cut."""
        descriptor, temporary_path = tempfile.mkstemp(".tmp", f"{name}.", self.path)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([*buffers, _compute_checksum(name, buffers)])
            Path(temporary_path).replace(self.path / name)
        finally:
            Path(temporary_path).unlink(missing_ok=True)

    def evict_files(self, reserved_bytes: int) -> None:
        """Delete the least recently used files until `reserved_bytes` more fit in the limit."""
        files = []
        with suppress(OSError):
            for entry in list(os.scandir(self.path)):
                with suppress(OSError):
                    if _FILE_NAME.fullmatch(entry.name):
                        files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        total_bytes = reserved_bytes
        for index, (_, size, name) in enumerate(sorted(files, reverse=True)):
            total_bytes += size
            if total_bytes > self.limit_bytes or index >= MAX_FILE_COUNT:
                with suppress(OSError):
                    (self.path / name).unlink()

    def report_write_error(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("qmoe").warning("Cannot write the prefix cache in %s: %s", self.path, error)


class DiskPrefixCache:
    """The engine's thread calls it, and a thread of its own writes the files."""

    def __init__(
        self,
        directory: CacheDirectory,
        model_identity: bytes,
        probe: NativeCache,
        rope: DynamicRopeScaling,
        reserve_tokens: Callable[[int], object],
    ) -> None:
        """`probe` has run a few fixed tokens, so its contents identify the layers and their arithmetic."""
        self._directory, self._rope, self._reserve_tokens = directory, rope, reserve_tokens
        token_buffers, state_buffers = probe.get_token_buffers(0, probe.length), probe.get_state_buffers()
        model_key = hashlib.sha256(model_identity + _compute_checksum("", token_buffers + state_buffers))
        self._derive_key = lru_cache(1024)(partial(_derive_partition_key, model_key.digest()))
        self._has_state = bool(state_buffers)
        probe.prepare_restore(0, 0)
        self._empty_cache = probe  # it has every layer, and no buffers
        _install_termination_handler()

    def initialize_process(self) -> None:
        """Create the writer, which does not survive a fork. At exit it finishes the queued writes."""
        self._writer, self._queued_bytes = DaemonPool("qmoe-prefix-writer"), list[int]()
        weakref.finalize(self, self._writer.shut_down)
        _disk_caches.add(self)

    def restore_prefix(
        self, salt: str | None, token_ids: Sequence[int], max_length: int, cache: SequenceCache
    ) -> tuple[SequenceCache, set[int]]:
        """Returns `cache`, or a longer one of at most `max_length` tokens; and where to checkpoint it."""
        total_length = len(token_ids)
        if not self._rope.has_same_frequencies(total_length, total_length):
            return cache, set()
        names = self._get_names(salt, token_ids, max_length)
        names = list(takewhile(lambda name: self._directory.has_file(name + _BLOCK_SUFFIX), names))
        with suppress(MemoryError, InputError):  # a shortage of memory is only a miss
            cache = self._read_cache(names, cache)
        lengths = {len(names) * PAGE_TOKENS, *(x for x in STATE_OFFSETS_FROM_START if x < total_length)}
        lengths |= {(total_length - x) // PAGE_TOKENS * PAGE_TOKENS for x in STATE_OFFSETS_FROM_END}
        return cache, lengths if self._has_state else set()

    def store_prefix(self, salt: str | None, token_ids: Sequence[int], cache: SequenceCache) -> None:
        """Queue the complete blocks of `cache`, unless its state cannot return to the end of the last."""
        length = cache.length // PAGE_TOKENS * PAGE_TOKENS
        if not (length and cache.handle) or cache.get_rollback_length(length) != length:
            return
        if sum(self._queued_bytes) <= MAX_QUEUED_BYTES:
            with suppress(MemoryError, RuntimeError):  # no thread can start at interpreter shutdown
                self._writer.ensure_threads(1)
                snapshot = cache.handle.copy()
                snapshot.truncate(length)
                self._queued_bytes.append(snapshot.nbytes)
                self._writer.submit(partial(self._run_write, salt, list(token_ids), snapshot))

    def flush_writes(self) -> None:
        """Wait until the queued caches are written, and their memory is released."""
        self._writer.wait_until_idle()

    def _get_names(self, salt: str | None, token_ids: Sequence[int], length: int) -> list[str]:
        """A name for each complete block of the first `length` tokens."""
        if length < PAGE_TOKENS:
            return []
        digest = hashlib.sha256(self._derive_key(salt) + bytes([len(token_ids) > self._rope.switch_length]))
        names = []
        for block in np.array(token_ids[: length - length % PAGE_TOKENS], "<i4").reshape(-1, PAGE_TOKENS):
            digest.update(block.tobytes())
            names.append(digest.hexdigest())
        return names

    def _read_cache(self, names: list[str], base: SequenceCache) -> SequenceCache:
        """The longest intact prefix of the blocks `names`. It shares the pages that `base` holds already."""
        directory, kept_count, count = self._directory, base.length // PAGE_TOKENS, len(names)
        while count:
            state_name = names[count - 1] + _STATE_SUFFIX
            if self._has_state and not directory.has_file(state_name):
                count -= 1
                continue
            directory.mark_used([*(name + _BLOCK_SUFFIX for name in names[:count]), state_name])
            if count <= kept_count:
                break
            handle = (base.handle if base.handle and kept_count else self._empty_cache).copy()
            self._reserve_tokens((count - kept_count) * PAGE_TOKENS)
            handle.prepare_restore(kept_count * PAGE_TOKENS, count * PAGE_TOKENS)
            # Reading goes on past a damaged block, so that all are deleted, and then written again.
            damaged_indices = [
                index
                for index in range(kept_count, count)
                if not directory.read_file(names[index] + _BLOCK_SUFFIX, _get_block_buffers(handle, index))
            ]
            if self._has_state and not directory.read_file(state_name, handle.get_state_buffers()):
                damaged_indices.append(count - 1)
            if not damaged_indices:
                cache = SequenceCache(base.layout, handle)
                cache.length = handle.length
                return cache
            count = damaged_indices[0]
        return base

    def _run_write(self, salt: str | None, token_ids: list[int], snapshot: NativeCache) -> None:
        try:
            self._write_cache(self._get_names(salt, token_ids, snapshot.length), snapshot)
        except Exception as error:  # the writer must outlive any failure
            self._directory.report_write_error(error)
        finally:
            del self._queued_bytes[0]

    def _write_cache(self, names: list[str], snapshot: NativeCache) -> None:
        directory, block_bytes = self._directory, _get_file_size(_get_block_buffers(snapshot, 0))
        names = names if self._has_state else names[: directory.limit_bytes // block_bytes]
        files: dict[str, Callable[[], Buffers]] = {
            name + _BLOCK_SUFFIX: partial(_get_block_buffers, snapshot, index)
            for index, name in enumerate(names)
        }
        if self._has_state:
            state_bytes = _get_file_size(snapshot.get_state_buffers())
            if len(names) * block_bytes + state_bytes > directory.limit_bytes:
                return
            files[names[-1] + _STATE_SUFFIX] = snapshot.get_state_buffers
        directory.mark_used(files)
        if missing_names := [name for name in files if not directory.has_file(name)]:
            directory.create()
            directory.evict_files(sum(_get_file_size(files[name]()) for name in missing_names))
            for name in missing_names:
                directory.write_file(name, files[name]())
            directory.mark_used(files)
            directory.evict_files(0)  # another process may have written meanwhile


def _get_block_buffers(cache: NativeCache, index: int) -> Buffers:
    return cache.get_token_buffers(index * PAGE_TOKENS, (index + 1) * PAGE_TOKENS)


def _get_file_size(buffers: Buffers) -> int:
    return sum(buffer.nbytes for buffer in buffers) + _CHECKSUM_BYTES


def _compute_checksum(name: str, buffers: Buffers) -> bytes:
    """It covers the name, so an intact file under another file's name is rejected too."""
    digest = xxhash.xxh3_128(name.encode())
    for buffer in buffers:
        digest.update(buffer)
    return digest.digest()


def _derive_partition_key(model_key: bytes, salt: str | None) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", json.dumps(salt).encode(), model_key, _KDF_ITERATIONS)


def _is_owned(status: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or status.st_uid == os.geteuid()


def _install_termination_handler() -> None:
    """SIGTERM's default action runs no exit handlers. Unless the program handles it, finish writing first."""

    def terminate(signal_number: int, _frame: object) -> None:
        signal.signal(signal_number, signal.SIG_DFL)
        for disk_cache in list(_disk_caches):
            disk_cache.flush_writes()
        signal.raise_signal(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, terminate)


_disk_caches: weakref.WeakSet[DiskPrefixCache] = weakref.WeakSet()
