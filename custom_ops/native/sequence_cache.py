"""One sequence's state in the native library, which the kernels use in place of the graph's state tensors."""

import ctypes
from collections.abc import Callable
from typing import Self

from .library import call_checked, load_library

CACHE_TYPES = ("int8", "float16", "float32", "auto")  # in the order of the library's CacheType
DEFAULT_CACHE = "auto"
PAGE_TOKENS = 64
# Enough to estimate a channel's RMS to about 20%. The calibration pass reads no expert.
_CALIBRATION_TOKEN_COUNT = 16
# The length axis of the zero-row tensors that replace cached states: the graph checks a cache's capacity.
EMPTY_STATE_LENGTH = 1 << 24


class SequenceCache:
    """The KV pages and the recurrent states of one sequence, for every layer of one session.

    It is not thread-safe: call no method while a run uses it.
    """

    def __init__(self, cache_type: str) -> None:
        self.length = 0
        """The number of cached tokens. `NativeSession.prepare_run` advances it."""
        self._free = load_library().QmoeCacheFree
        self.handle: int = call_checked("QmoeCacheCreate", CACHE_TYPES.index(cache_type))

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._free(self.handle)

    def copy(self) -> Self:
        """A copy-on-write copy, without the rollback snapshot."""
        handle = call_checked("QmoeCacheCopy", self.handle, self.length)
        result = object.__new__(type(self))
        result.__dict__.update(self.__dict__, handle=handle)
        return result

    __copy__ = copy

    def calibrate(self, run_pass: Callable[[], object], layer_count: int) -> tuple[str, ...]:
        """Calibrate the session's attention layers, once, on what `run_pass` runs with this empty cache.

        Returns the type that `auto` stands for in each of the `layer_count` layers. Discard this cache then.
        """
        types = (ctypes.c_uint8 * layer_count)()
        load_library().QmoeCacheBeginCalibration(self.handle)
        try:
            run_pass()
        finally:
            type_count = call_checked("QmoeCacheFinishCalibration", self.handle, types, layer_count)
        return tuple(CACHE_TYPES[index] for index in types[:type_count])

    def get_rollback_length(self, length: int) -> int:
        """The largest length, up to `length`, that `truncate` accepts.

        Sliding-window layers drop old pages, and recurrent layers keep at most one snapshot.
        """
        return load_library().QmoeCacheGetRollbackLength(self.handle, max(0, min(length, self.length)))

    def truncate(self, length: int) -> None:
        """Discard the tokens from index `length` on."""
        if (rollback_length := self.get_rollback_length(length)) != length:
            raise ValueError(
                f"Cannot truncate a cache of {self.length} tokens to {length}; "
                f"the nearest valid length is {rollback_length}."
            )
        self.length = length

    def get_token_buffers(self, begin: int, end: int) -> list[memoryview]:
        """The memory that the tokens from `begin` to `end` appended. It is valid until the cache changes."""
        return self._get_buffers(False, begin, end)

    def get_state_buffers(self) -> list[memoryview]:
        """The memory that later tokens overwrite or free: recurrent states and sliding windows."""
        return self._get_buffers(True, 0, self.length)

    def prepare_restore(self, kept_length: int, length: int) -> None:
        """Allocate the token buffers from `kept_length` to `length` and the state, for the caller to fill.

        Both lengths are multiples of `PAGE_TOKENS`. The cache must have run once, or be a copy of such a one.
        """
        call_checked("QmoeCachePrepareRestore", self.handle, kept_length, length)
        self.length = length

    def _get_buffers(self, is_state: bool, begin: int, end: int) -> list[memoryview]:
        count = call_checked("QmoeCacheGetBuffers", self.handle, is_state, begin, end, None, 0)
        pairs = (ctypes.c_int64 * (2 * count))()
        call_checked("QmoeCacheGetBuffers", self.handle, is_state, begin, end, pairs, count)
        return [
            memoryview((ctypes.c_char * size).from_address(address))
            for address, size in zip(pairs[::2], pairs[1::2], strict=True)
        ]

    @property
    def nbytes(self) -> int:
        """Memory that copies share is divided among them."""
        return load_library().QmoeCacheGetBytes(self.handle)


def get_calibration_tokens(vocabulary_size: int, context_length: int) -> list[int]:
    """Evenly spaced ids in the lower half of the vocabulary, since untrained tokens are at its end."""
    count = min(_CALIBRATION_TOKEN_COUNT, context_length)
    return [index * vocabulary_size // (2 * count) for index in range(1, count + 1)]


def get_head_bytes_per_token(cache_type: str, head_size: int, latent: bool) -> int:
    """The bytes that a token adds for one KV head. In `latent` attention the keys are also the values."""
    return load_library().QmoeGetHeadBytesPerToken(CACHE_TYPES.index(cache_type), head_size, latent)
