"""Builds the programs in cpp/ and reads the hardware's limits from them."""

from __future__ import annotations

import ctypes
import functools
import subprocess
from pathlib import Path

from .timing import seconds

_ROOT = Path(__file__).resolve().parents[2]
_BUILD = _ROOT / "build" / "probes"


@functools.cache
def build_target(target: str) -> Path:
    """The directory that holds the target, built on demand."""
    configure = ["cmake", "-S", _ROOT / "cpp", "-B", _BUILD, "-DQMOE_PROVIDER=OFF", "-DQMOE_CHECKS=ON"]
    for command in (configure, ["cmake", "--build", _BUILD, "--target", target, "--parallel"]):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return _BUILD / "benchmarks"


@functools.cache
def _limits() -> ctypes.CDLL:
    library = ctypes.CDLL(str(next(build_target("limits").glob("*limits.*"))))
    library.multiply_bytes.restype = library.read_memory.restype = ctypes.c_ssize_t
    library.read_memory(1, ctypes.c_ssize_t(1))
    return library


def _rate(function: str, *arguments: object) -> float:
    done: list[int] = []
    probe = getattr(_limits(), function)
    elapsed = seconds(lambda: done.append(probe(*arguments)))
    return done[0] / elapsed


def measure_bandwidth(threads: int) -> float:
    """Streaming bandwidth, at the better of one and four streams a thread."""
    return max(_rate("read_memory", threads, ctypes.c_ssize_t(streams)) for streams in (1, 4))


def measure_multiply_add_rate(threads: int) -> float:
    """The rate of the CPU's widest byte product, with operands in registers."""
    return _rate("multiply_bytes", threads)
