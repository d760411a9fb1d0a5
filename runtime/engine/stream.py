"""The reader's side of a sequence: blocking, polled or awaited."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from ...custom_ops.errors import InputError
from .sequence import RESUME_UNREAD_OUTPUTS, EndOfStream, Sequence

Output = TypeVar("Output")


class OutputStream(Iterator[Output]):
    """A sequence's outputs. The first read submits it. One thread reads it, and any thread may close it."""

    def __init__(
        self, sequence: Sequence, submit: Callable[[Sequence], None], wake: Callable[[], None]
    ) -> None:
        self.sequence, self._submit, self._wake_engine = sequence, submit, wake
        self._buffer: deque[Any] = deque()
        self.is_closed = False

    def __next__(self) -> Output:
        self._receive(is_blocking=True)
        output = EndOfStream(None) if self.is_closed else self._buffer.popleft()
        if isinstance(output, EndOfStream):
            self.is_closed = True
            raise output.error or StopIteration
        return output

    def poll(self) -> bool:
        """Whether `next` would return without waiting."""
        return self._receive(is_blocking=False)

    async def wait_until_ready(self) -> None:
        """Wait, without a thread, until `poll` is true."""
        import asyncio  # slow to import, and loaded already by any caller

        loop, event = asyncio.get_running_loop(), asyncio.Event()

        def notify() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(event.set)

        self.sequence.listener = notify
        try:
            while not self.poll():
                await event.wait()
                event.clear()
        finally:
            self.sequence.listener = None

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = self.sequence.is_finished = True
            self.sequence.emit(EndOfStream(None))
            if self.sequence.process_id:
                self._wake_engine()

    __del__ = close

    def _receive(self, is_blocking: bool) -> bool:
        """Buffer the next output, and run the callbacks that precede it."""
        sequence, queue = self.sequence, self.sequence.output_queue
        try:
            if not (sequence.process_id or self.is_closed):
                self._submit(sequence)
            while not (self._buffer or self.is_closed) and (is_blocking or not queue.empty()):
                if sequence.process_id != os.getpid():
                    raise InputError("This answer was started before a fork. Request it again in the child.")
                output = queue.get()
                if queue.qsize() == RESUME_UNREAD_OUTPUTS:
                    self._wake_engine()
                if callable(output):
                    output()
                else:
                    self._buffer.append(output)
        except BaseException:
            self.close()
            raise
        return bool(self._buffer) or self.is_closed
