"""Replays a run that keeps repeating as a CUDA graph: one launch in place of hundreds.

ONNX Runtime can capture runs itself, but it keeps graphs for each calling thread and never frees one.
"""

from collections.abc import Callable, Hashable

from .cudart import Graph, Stream

# A graph holds the addresses of one batch's states, so each batch needs its own.
MAX_GRAPH_COUNT = 16
# The first run of a new size plans its memory and times its kernels, and the second allocates by that plan.
EAGER_RUN_COUNT = 2


class CudaGraphCache:
    """The graphs of one session."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._entries: dict[Hashable, Graph | int] = {}  # an int counts eager runs; in LRU order

    def run(self, key: Hashable, action: Callable[[], None]) -> bool:
        """Queue the work that `action` queues. Returns False if it turned out not to be replayable.

        A replay checks nothing, so `key` must include all that a capture fixes: addresses, shapes, and values
        that kernels read on the host.
        """
        entry = self._entries.pop(key, 0)
        if entry == EAGER_RUN_COUNT and (entry := self._stream.capture(action)) is None:
            action()
            return False
        if isinstance(entry, Graph):
            self._stream.launch(entry)
        else:
            action()
            entry += 1
        self._entries[key] = entry
        if len(self._entries) > MAX_GRAPH_COUNT:
            del self._entries[next(iter(self._entries))]
        return True
