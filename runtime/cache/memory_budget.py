"""Keeps the process within a memory limit.

The native library measures the process, and gives the experts whatever is left. It cannot know what the next
pass will allocate, so that is reserved here beforehand.
"""

import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from ...custom_ops.errors import InputError
from ...custom_ops.native.library import trim_heap
from ...custom_ops.native.sequence_cache import PAGE_TOKENS
from ...custom_ops.native.session import NativeSession
from ..memory_sizes import MB, format_size, get_available_memory, get_resident_memory, parse_size
from ..model_format.footprint import SHORT_CHUNK, SHORT_CONTEXT, MemoryFootprint

LIMIT_ENTRY = "qmoe.memory"
# Fraction of the available memory that a model may use without an explicit limit.
AUTOMATIC_FRACTION = 0.85
# Each prefill chunk reads the missing experts once. Past this length, the arithmetic dominates.
MAX_CHUNK_LENGTH = 4096
# Added to a limit that an error message recommends, since measurements vary between processes.
_ADVICE_MARGIN = 10 * MB


@dataclass
class MemoryBudget:
    limit_bytes: int
    is_automatic: bool  # the limit was derived from the available memory, and may be exceeded if that grows
    footprint: MemoryFootprint
    cache_type: str | None
    min_bytes: int
    expert_cache: NativeSession = field(default_factory=NativeSession)  # `open_runner` sets its session's
    extra_bytes: int = 0  # that the caller allocates in every pass, for further outputs of the graph
    _get_release_callback: Callable[[], Callable[[], None] | None] = field(default=lambda: None, init=False)

    @property
    def is_streaming(self) -> bool:
        """Whether some experts do not fit even beside a short sequence."""
        return self.limit_bytes < self.min_bytes + self.footprint.expert_bytes

    def set_release_callback(self, method: Callable[[], None]) -> None:
        """`method` frees memory. It is called before a reservation is refused."""
        self._get_release_callback = weakref.WeakMethod(method)

    def get_max_chunk_length(self) -> int:
        """The longest prefill chunk whose pass takes at most half of the experts' memory."""
        chunk_count = self.expert_cache.reserve(0) // 2 // self.get_pass_bytes(1, SHORT_CHUNK)
        return max(SHORT_CHUNK, min(MAX_CHUNK_LENGTH, chunk_count * SHORT_CHUNK))

    def get_pass_bytes(self, sequence_count: int, token_count: int) -> int:
        """The activations and new pages of a pass over `token_count` tokens in total."""
        token_bytes = self.footprint.get_cache_bytes_per_token(self.cache_type) if self.cache_type else 0
        page_bytes = (token_count + sequence_count * PAGE_TOKENS) * token_bytes
        return token_count * self.footprint.activation_bytes + page_bytes + self.extra_bytes

    def check_prompt(self, length: int) -> None:
        """Refuse a prompt whose cache would not fit even alone."""
        get_bytes = self.footprint.get_cache_bytes
        growth = get_bytes(length, self.cache_type) - get_bytes(SHORT_CONTEXT, self.cache_type)
        self._check_shortfall(
            self.min_bytes + growth - self.limit_bytes, growth, f"A prompt of {length:,} tokens"
        )

    def reserve_bytes(self, nbytes: int, purpose: str) -> None:
        """Evict experts, and if necessary the prefix cache, so that the process can grow by `nbytes`."""
        if self.expert_cache.reserve(nbytes) >= nbytes:
            return
        if release := self._get_release_callback():
            release()
        trim_heap()
        self._check_shortfall(nbytes - self.expert_cache.reserve(nbytes), nbytes, purpose)

    def _check_shortfall(self, shortfall: int, nbytes: int, purpose: str) -> None:
        if shortfall <= 0 or (self.is_automatic and nbytes < AUTOMATIC_FRACTION * get_available_memory()):
            return
        required = format_size(self.limit_bytes + shortfall + _ADVICE_MARGIN)
        remedy = "close other programs" if self.is_automatic else f"allow --memory {required}"
        raise InputError(
            f"{purpose} would take the process to {required} of memory. Use fewer tokens, or {remedy}."
        )


def choose_budget(
    name: object,
    footprint: MemoryFootprint,
    memory: str | int | None,
    cache_type: str | None,
    context_length: int,
) -> MemoryBudget | None:
    """The limit `memory`, or else an automatic one. None if the model fits with `context_length` tokens."""
    resident, available = get_resident_memory(), get_available_memory()
    min_bytes = footprint.get_min_bytes(cache_type, resident)
    full_bytes = footprint.get_non_expert_bytes(context_length, cache_type, resident) + footprint.expert_bytes
    if memory is not None:
        limit_bytes = parse_size(memory)
        if limit_bytes < min_bytes:
            limit_text = f"{memory} bytes" if str(memory).isdigit() else memory
            raise InputError(
                f"{name} cannot run in {limit_text}. "
                f"The least memory that works is {format_size(min_bytes + _ADVICE_MARGIN)}."
            )
    elif full_bytes <= resident + available:
        return None
    elif min_bytes > resident + available:
        raise InputError(
            f"{name} needs at least {format_size(min_bytes - resident)} of memory with its experts on the "
            f"disk, and {format_size(available)} is available. Close other programs."
        )
    else:
        limit_bytes = max(min_bytes, resident + int(AUTOMATIC_FRACTION * available))
    budget = MemoryBudget(limit_bytes, memory is None, footprint, cache_type, min_bytes)
    if budget.is_automatic and budget.is_streaming:
        logging.getLogger("qmoe").warning(
            "%s needs %s of memory to hold every expert, and %s is available. It will run in %s, and read "
            "experts from the disk as it needs them. --memory sets another limit.",
            name,
            *map(format_size, (min_bytes + footprint.expert_bytes - resident, available, limit_bytes)),
        )
    return budget


def check_fits(name: object, footprint: MemoryFootprint) -> None:
    """For kernels that hold every weight: refuse a model for which the system would kill the process."""
    resident, available = get_resident_memory(), get_available_memory()
    required = (
        footprint.get_non_expert_bytes(SHORT_CONTEXT, None, resident) + footprint.expert_bytes - resident
    )
    if required > available:
        raise InputError(
            f"{name} needs {format_size(required)} of memory here, and {format_size(available)} is "
            "available. Close other programs, or use --provider qmoe, which reads experts from the disk."
        )
