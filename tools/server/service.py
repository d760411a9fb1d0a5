"""Admits requests, and passes their sequences between the event loop and the model's engine."""

import asyncio
import json
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ...runtime.model import Model
from ...runtime.output_parsers.reply import Reply
from ...runtime.output_parsers.stream import ReplyStream
from .embedding_model import EmbeddingModel
from .errors import ApiError
from .metrics import Metrics
from .protocol import GenerationSettings, InferenceRequest, Json, ResponseWriter
from .response_store import ResponseStore
from .transport import ChunkQueue

WORKER_THREAD_COUNT = 4
SLOW_THREAD_COUNT = 2
LONG_CONVERSATION_MESSAGES = 256
_Result = TypeVar("_Result")


class Service:
    """Runs up to `max_running` sequences at once, and queues `max_waiting` more in order of arrival."""

    def __init__(
        self,
        model: Model | EmbeddingModel,
        name: str,
        max_running: int,
        max_waiting: int,
        defaults: GenerationSettings | None = None,
    ) -> None:
        self.model, self.name = model, name
        self.defaults = defaults or GenerationSettings()
        self.response_store = ResponseStore()
        self.sequence_count = 0  # running or waiting. Only the event loop modifies it.
        self.metrics = Metrics()
        self.metrics.add_gauge("sequences", "Running and waiting sequences.", lambda: self.sequence_count)
        if isinstance(model, Model):
            self.metrics.add_engine_gauges(lambda: model.engine.get_stats())
        self._max_sequences = max_running + max_waiting
        self._running_slots = asyncio.Semaphore(max_running)
        self._workers = ThreadPoolExecutor(WORKER_THREAD_COUNT, "request")
        # Compiling a schema or rendering a long conversation takes seconds and cannot be interrupted.
        self._slow_workers = ThreadPoolExecutor(SLOW_THREAD_COUNT, "slow-request")
        self._embedding_worker = ThreadPoolExecutor(1, "embedding")  # one pass uses all the cores
        self._tasks: set[asyncio.Task[bytes]] = set()
        self._is_stopped = False

    def get_generative_model(self) -> Model:
        if not isinstance(self.model, Model):
            raise ApiError(400, f"{self.name} is an embedding model. Use /v1/embeddings.", param="model")
        return self.model

    def start_task(self, path: str, handler: Coroutine[Any, Any, bytes]) -> asyncio.Task[bytes]:
        task = asyncio.create_task(handler)
        self._tasks.add(task)
        task.add_done_callback(partial(self._finish_task, path, time.monotonic()))
        if self._is_stopped:
            task.cancel()
        return task

    def stop(self) -> None:
        """Cancel all current and future requests."""
        self._is_stopped = True
        for task in self._tasks:
            task.cancel()

    async def run_blocking(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call `function` in a worker thread, unless the task is cancelled before a thread is free."""
        return await asyncio.wrap_future(self._workers.submit(function, *arguments))

    async def compute_response(self, build_response: Callable[[], Json]) -> bytes:
        """For a request that only tokenizes. It counts as one sequence."""
        with self._reserve_sequences(1):
            future = self._slow_workers.submit(lambda: json.dumps(build_response()).encode())
            return await asyncio.wrap_future(future)

    async def embed(
        self, model: EmbeddingModel, inputs: list[Any], dimensions: int | None
    ) -> tuple[list[np.ndarray], int]:
        """The embeddings and their total token count. Concurrent requests alternate after each input."""
        with self._reserve_sequences(1):
            rows = await self.run_blocking(lambda: [model.encode(item) for item in inputs])
            submit = partial(self._embedding_worker.submit, model.embed, dimensions=dimensions)
            vectors = [await asyncio.wrap_future(submit(row)) for row in rows]
        token_count = sum(map(len, rows))
        self.metrics.prompt_tokens.inc(token_count)
        return vectors, token_count

    async def generate(self, request: InferenceRequest, writer: ResponseWriter, queue: ChunkQueue) -> bytes:
        """The response's JSON body. A streamed response goes to `queue` instead."""
        start_time = time.monotonic()
        with self._reserve_sequences(len(request.prompts) * request.choices_per_prompt):
            streams = await self._create_streams(request)
            if request.is_streamed:
                queue.start_stream(writer)
            readers = [
                asyncio.create_task(self._read_stream(stream, index, queue, start_time))
                for index, stream in enumerate(streams)
            ]
            try:
                replies = await asyncio.gather(*readers)
            finally:
                for reader, stream in zip(readers, streams, strict=True):
                    reader.cancel()
                    stream.cancel()
            if not request.is_streamed:
                return await self.run_blocking(lambda: json.dumps(writer.build_response(replies)).encode())
        queue.put_chunk(writer.finish_stream(replies))
        return b""

    def encode_prompt(self, request: InferenceRequest) -> list[int]:
        """The token ids of the request's only prompt."""
        model = self.get_generative_model()
        options = request.settings.resolve_options(self.defaults, model.tokenizer.format)
        return model.encode(request.prompts[0], **options)

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self.model.check_may_fit(text)
        return self.model.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    async def _create_streams(self, request: InferenceRequest) -> list[ReplyStream]:
        """Validates the whole request. A stream submits nothing to the engine before it is read."""
        model, streams = self.get_generative_model(), []
        options = request.settings.resolve_options(self.defaults, model.tokenizer.format)
        if not request.is_conversation:
            del options["template_arguments"]
        is_long = request.is_conversation and len(request.prompts[0]) > LONG_CONVERSATION_MESSAGES
        is_slow = is_long or options.get("json_schema") is not None or options.get("tools")
        workers, seed = self._slow_workers if is_slow else self._workers, options.pop("seed", None)
        for prompt in request.prompts:
            encoded = await self.run_blocking(self.encode_text, prompt) if isinstance(prompt, str) else prompt
            for offset in range(request.choices_per_prompt):
                options["seed"] = None if seed is None else (seed + offset) % 2**64  # `seed` may be negative
                future = workers.submit(model.stream_chat, encoded, cache_salt=request.cache_salt, **options)
                streams.append(await asyncio.wrap_future(future))
        return streams

    async def _read_stream(
        self, stream: ReplyStream, index: int, queue: ChunkQueue, start_time: float
    ) -> Reply:
        is_first_delta = True
        async with self._running_slots:
            async for delta in stream:
                if is_first_delta:
                    self.metrics.first_token_seconds.observe(time.monotonic() - start_time)
                is_first_delta = False
                self.metrics.generated_tokens.inc(len(delta.tokens))
                if queue.writer:
                    queue.put_chunk(queue.writer.write_delta(index, delta))
        reply = stream.reply()
        self.metrics.prompt_tokens.inc(reply.prompt_tokens)
        self.metrics.cached_tokens.inc(reply.cached_tokens)
        if queue.writer:
            queue.put_chunk(queue.writer.finish_choice(index, reply))
        return reply

    @contextmanager
    def _reserve_sequences(self, count: int) -> Iterator[None]:
        if count > self._max_sequences:
            raise ApiError(400, f"A request may ask for {self._max_sequences} choices at most.", param="n")
        if self.sequence_count + count > self._max_sequences:
            raise ApiError(429, "The server's queue is full. Try again soon.", "rate_limit_exceeded")
        self.sequence_count += count
        try:
            yield
        finally:
            self.sequence_count -= count

    def _finish_task(self, path: str, start_time: float, task: asyncio.Task[bytes]) -> None:
        self._tasks.discard(task)
        outcome = "cancelled" if task.cancelled() else "error" if task.exception() else "ok"
        self.metrics.requests.labels(path, outcome).inc()
        self.metrics.request_seconds.observe(time.monotonic() - start_time)
