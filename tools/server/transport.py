"""Sends a response, as JSON or as server-sent events, and cancels its task if the client disconnects."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from .errors import ApiError, to_api_error
from .protocol import ResponseWriter

# Generation never waits for a client. A client that exceeds one of these limits is disconnected.
MAX_UNSENT_CHUNKS = 32768
STALL_TIMEOUT_SECONDS = 60
KEEP_ALIVE_SECONDS = 15  # proxies close an idle connection, such as one during a long prefill
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # disables nginx's buffering
]


class ChunkQueue:
    """The events that a task has written and the connection has not sent."""

    def __init__(self) -> None:
        self.writer: ResponseWriter | None = None  # None unless the response is a stream
        self.changed = asyncio.Event()
        self._chunks: list[bytes] = []

    def start_stream(self, writer: ResponseWriter) -> None:
        self.writer = writer
        self.put_chunk(writer.start_stream())

    def put_chunk(self, chunk: bytes) -> None:
        if len(self._chunks) >= MAX_UNSENT_CHUNKS:
            raise ApiError(408, "The reply was ended, because the client fell too far behind in reading it.")
        if chunk:
            self._chunks.append(chunk)
            self.changed.set()

    def take_chunks(self) -> bytes:
        self.changed.clear()
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


class TaskResponse(Response):
    """The task returns a JSON body, or starts a stream. Before that, an error gets its own HTTP status."""

    def __init__(self, start_task: Callable[[ChunkQueue], asyncio.Task[bytes]]) -> None:
        super().__init__()
        self._start_task = start_task

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queue = ChunkQueue()
        task = self._start_task(queue)
        task.add_done_callback(lambda _: queue.changed.set())
        # The body has been read, so the next message reports a disconnect.
        disconnect = asyncio.ensure_future(receive())
        disconnect.add_done_callback(lambda _: task.cancel())
        try:
            await queue.changed.wait()
            if queue.writer:
                with suppress(TimeoutError):
                    await _send_events(queue, queue.writer, task, send)
            elif error := _get_error(task):
                await error.to_response(scope)(scope, receive, send)
            else:
                await Response(task.result(), media_type="application/json")(scope, receive, send)
        finally:
            disconnect.cancel()
            task.cancel()


async def _send_events(
    queue: ChunkQueue, writer: ResponseWriter, task: asyncio.Task[bytes], send: Send
) -> None:
    async def send_body(body: bytes, more_body: bool) -> None:
        async with asyncio.timeout(STALL_TIMEOUT_SECONDS):
            await send({"type": "http.response.body", "body": body, "more_body": more_body})

    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    while not task.done():
        await send_body(queue.take_chunks() or writer.write_keep_alive(), more_body=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                await queue.changed.wait()
    error = _get_error(task)
    await send_body(queue.take_chunks() + (writer.write_error(error) if error else b""), more_body=False)


def _get_error(task: asyncio.Task[bytes]) -> ApiError | None:
    if task.cancelled():  # after a disconnect, this error has no recipient
        return ApiError(503, "The server is shutting down. Try again.")
    error = task.exception()
    return None if error is None else to_api_error(error)
