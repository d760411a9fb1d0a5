"""A mock for NVIDIA's libraries, under which ONNX Runtime's real CUDA provider runs with no GPU.

The provider's host code is real: it loads a model, places nodes, refuses what it lacks, picks kernels, copies
and allocates. No kernel executes, so every result is zero and nothing is learned about numbers or time.
"""

import ctypes
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache


@dataclass
class Activity:
    """What the device was asked to do."""

    launches: list[str] = field(default_factory=list)  # kernels by name; a replayed graph is "graph"
    captures: int = 0
    releases: int = 0  # graphs that were destroyed
    captured: list[str] = field(default_factory=list)  # what went into graphs instead of being launched
    waits: list[str] = field(default_factory=list)  # calls in which the host waits for the device
    uploads: list[int] = field(default_factory=list)  # the bytes of each
    downloads: list[int] = field(default_factory=list)
    device_copies: list[int] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # what a real card would refuse, or get wrong
    device_bytes: int = 0  # allocated at the end


@contextmanager
def record_activity():
    """Gives an `Activity` that is filled in when the block ends. Needs `build.environment()`."""
    activity, seen = Activity(), defaultdict(list)
    _library().mock_take_events()
    yield activity
    for line in _library().mock_take_events().decode().splitlines():
        kind, detail = line.split("\t")
        seen[kind].append(detail)
    # A fill or a copy within the device is queued like a kernel, and costs the host as much.
    activity.launches = seen["launch"] + [kind for kind in ("fill", "device_copy") for _ in seen[kind]]
    activity.captures, activity.captured = len(seen["capture"]), seen["captured"]
    activity.releases = len(seen["release"])
    activity.waits, activity.faults = seen["wait"], seen["fault"]
    activity.uploads, activity.downloads = (list(map(int, seen[kind])) for kind in ("upload", "download"))
    activity.device_copies = list(map(int, seen["device_copy"]))
    activity.device_bytes = _library().mock_device_bytes()


@contextmanager
def free_memory(size):
    """Inside the block, the card has only this many more bytes."""
    _library().mock_set_free_bytes(ctypes.c_size_t(size))
    try:
        yield
    finally:
        _library().mock_set_free_bytes(ctypes.c_size_t(80 << 30))


@cache
def _library():
    library = ctypes.CDLL("libcudart.so.13")
    library.mock_take_events.restype = ctypes.c_char_p
    library.mock_device_bytes.restype = ctypes.c_size_t
    return library
