"""The memory figures that `qmoe inspect` and a dry run both report."""

from dataclasses import dataclass

from ..runtime.model_format.footprint import MemoryFootprint


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """Sizes are in bytes. Every field is None if the native library is missing."""

    run_memory: int | None = None  # with every expert in memory, and the cache of a short conversation
    least_memory: int | None = None  # the same with the experts on the disk
    cache_bytes_per_token: int | None = None  # until a sliding window is full
    sliding_window: int | None = None  # the longest one that bounds a layer's cache, in tokens; 0 for none
    cache_bytes_per_token_past_window: int | None = None  # once every sliding window is full
    context_length: int | None = None
    context_cache_bytes: int | None = None  # of one sequence of `context_length` tokens


def estimate_memory(footprint: MemoryFootprint, cache: str | None, context_length: int) -> MemoryEstimate:
    """`cache` is the paged cache's type. Without one, sliding-window layers keep every token."""
    windows = [layer.window for layer in footprint.spec.attention if cache and layer.owns_cache]
    return MemoryEstimate(
        run_memory=footprint.get_resident_bytes(cache),
        least_memory=footprint.get_min_bytes(cache),
        cache_bytes_per_token=footprint.get_cache_bytes_per_token(cache),
        sliding_window=max(windows, default=0),
        cache_bytes_per_token_past_window=footprint.get_cache_bytes_per_token(cache, past_windows=True),
        context_length=context_length,
        context_cache_bytes=footprint.get_cache_bytes(context_length, cache),
    )
