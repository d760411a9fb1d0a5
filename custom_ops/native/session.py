"""The native library's side of an InferenceSession: its expert cache, its runs' requests and its errors."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import onnxruntime

from .library import ErrorCode, SequenceInputStruct, Status, call_checked, load_library
from .sequence_cache import SequenceCache

SESSION_HANDLE_ENTRY = "qmoe.session_handle"
REQUEST_HANDLE_ENTRY = "qmoe.request_handle"


@dataclass(frozen=True)
class SequenceInput:
    """`token_count` new tokens of one sequence, at the positions from `cache.length` on."""

    cache: SequenceCache
    token_count: int
    keep_snapshot: bool = False
    """Keep the recurrent states from before the run, so that `cache.truncate` can return to them."""


@dataclass(frozen=True)
class ExpertCacheStats:
    """Totals since the session was created. A use is one pass's need of one expert, for any token count."""

    uses: int  # not counted once a session without a memory limit holds all of a layer's experts
    misses: int  # the uses of an expert that was not in memory
    bytes_read: int
    bytes_held: int


class NativeSession:
    """A handle to the latest session that was created with `config_entries`. It does not keep that alive."""

    def __init__(self) -> None:
        self._free = load_library().QmoeSessionFree
        self._handle: int = call_checked("QmoeSessionCreate")

    def __del__(self) -> None:
        if hasattr(self, "_handle"):
            self._free(self._handle)

    @property
    def config_entries(self) -> dict[str, str]:
        return {SESSION_HANDLE_ENTRY: str(self._handle)}

    def get_ragged_unsupported_reason(self) -> str | None:
        """None if one row of `input_ids` can hold the tokens of several sequences."""
        status = Status()
        load_library().QmoeSessionCheckRaggedSupport(self._handle, status)
        return status.get_message() if status.code != ErrorCode.OK else None

    @contextmanager
    def prepare_run(
        self, sequences: Sequence[SequenceInput] = (), top_logits: Sequence[int] = ()
    ) -> Iterator[onnxruntime.RunOptions]:
        """Yields the options for one run. If the block succeeds, each cache's length is advanced.

        The tokens of `sequences` lie back to back in `input_ids`. Each state input with zero rows is read
        from and written to their caches. `top_logits` has a value for each logits row, or one for all rows:
        only that many of the row's largest logits must be exact, or all for 0.
        """
        structs = (SequenceInputStruct * len(sequences))(
            *(
                (item.cache.handle, item.cache.length, item.token_count, item.keep_snapshot)
                for item in sequences
            )
        )
        top_k = (ctypes.c_int64 * len(top_logits))(*top_logits)
        request = call_checked("QmoeRequestCreate", structs, len(structs), top_k, len(top_k))
        try:
            options = onnxruntime.RunOptions()
            options.add_run_config_entry(REQUEST_HANDLE_ENTRY, str(request))
            with self.translate_errors():
                yield options
        finally:
            load_library().QmoeRequestFree(request)
        for sequence in sequences:
            sequence.cache.length += sequence.token_count

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Replace ONNX Runtime's exception for a failed run, if the library's error code has its own type."""
        try:
            yield
        except Exception as error:
            status = Status()
            load_library().QmoeSessionTakeError(self._handle, status)
            if status.code in (ErrorCode.OUT_OF_MEMORY, ErrorCode.WEIGHT_FILE, ErrorCode.FORKED):
                raise status.to_exception() from error
            raise

    def reserve(self, nbytes: int) -> int:
        """Evict experts until the process can grow by `nbytes`. Returns the headroom with all evicted."""
        return call_checked("QmoeSessionReserve", self._handle, nbytes)

    def load_all_experts(self, thread_count: int) -> None:
        """Load every expert now, if they all fit."""
        call_checked("QmoeSessionLoadAllExperts", self._handle, thread_count)

    def get_expert_cache_stats(self) -> ExpertCacheStats:
        values = (ctypes.c_int64 * 4)()
        call_checked("QmoeSessionGetExpertCacheStats", self._handle, values)
        return ExpertCacheStats(*values)


def get_min_expert_cache_bytes(expert_bytes: int) -> int:
    """The smallest expert cache for experts of `expert_bytes` each, including its buffers and margin."""
    return load_library().QmoeGetMinExpertCacheBytes(expert_bytes)
