"""Parses, formats and measures amounts of memory."""

import math
import re

import psutil

from ..custom_ops.errors import InputError
from ..custom_ops.native.library import get_cgroup_available_memory

MB = 10**6
_MAX_BYTES = 10**18
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(size: str | int) -> int:
    """Bytes, from a count of them or from text such as `8GB`, `1.5 GiB` or `900M`."""
    if match := _SIZE.fullmatch(str(size).strip()):
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        if 1 <= (count := round(float(match[1]) * (1024 if match[3] else 1000) ** power)) <= _MAX_BYTES:
            return count
    raise InputError(f"{size!r} is not an amount of memory. Write one such as 8GB, 1.5GiB or 900MB.")


def format_size(count: int) -> str:
    """Rounded up, in a form that `parse_size` reads."""
    steps = math.ceil(count / (10 * MB))
    return f"{steps / 100:.2f}GB" if steps >= 100 else f"{steps * 10}MB"


def get_resident_memory() -> int:
    """Bytes of this process that are in memory, mapped files included."""
    return psutil.Process().memory_info().rss


def get_available_memory() -> int:
    """Bytes that this process can still allocate: the system's available memory, within its cgroup limits."""
    return min(psutil.virtual_memory().available, get_cgroup_available_memory())
