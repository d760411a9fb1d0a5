"""Isolates an ONNX Runtime session from later changes to its weight files, and from `fork`."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from .library import call_checked, load_library

Session = TypeVar("Session")
# With this session entry the experts stay mapped too, and a copy of them could exceed the memory limit.
NO_PREPACKING = "session.disable_prepacking"

# A session that is being created unmaps tensors, which must not happen while another thread copies them.
_creation_lock = threading.RLock()
_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def create_isolated_session(create: Callable[[], Session], weights_directory: Path | None) -> Session:
    """Call `create`, then copy the tensors that it left mapped from `weights_directory` into memory.

    ONNX Runtime maps each external tensor that no kernel packs, such as the embedding. A mapping shows later
    writes to its file, and raises SIGBUS once the file is truncated. `None` leaves the mappings as they are.
    """
    with _creation_lock:
        earlier_mappings = call_checked("QmoeMappingListCreate")
        try:
            session = create()
            if weights_directory is not None:
                call_checked("QmoeCopyNewMappings", earlier_mappings, os.fsencode(weights_directory))
        finally:
            load_library().QmoeMappingListFree(earlier_mappings)
    _sessions.add(session)
    return session


def _reset_after_fork() -> None:
    """Leak the inherited sessions: a session's destructor waits for threads that the child does not have."""
    global _creation_lock
    _creation_lock = threading.RLock()
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
