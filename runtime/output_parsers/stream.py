"""A reply while it is being generated."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from threading import Event
from typing import Protocol, Self

from ..sampling.logprobs import TokenLogprob
from ..sampling.sampler import Sampler
from .output_parser import OutputParser
from .reply import Delta, FinishReason, Reply


class TokenSource(Protocol):
    def __iter__(self) -> Iterator[int]: ...

    def close(self) -> None: ...

    async def wait_until_ready(self) -> None: ...


@dataclass
class PrefillProgress:
    """Records the cached token count of a prompt, and forwards its progress to `listener`."""

    total: int
    listener: Callable[[int, int], None] | None
    cached: int | None = None

    def __call__(self, done: int, total: int) -> None:
        if self.cached is None:
            self.cached = done
        if self.listener:
            self.listener(done, total)


class ReplyStream(Iterator[Delta]):
    """Yields a `Delta` for each token, and one more at the end. Closing it ends the answer early."""

    def __init__(
        self,
        tokens: TokenSource,
        parser: OutputParser,
        sampler: Sampler,
        prefill: PrefillProgress,
        limit: int,
    ) -> None:
        self._tokens, self._sampler = tokens, sampler
        self._cancelled = Event()
        self._deltas = _generate_deltas(tokens, parser, sampler, limit, self._cancelled)
        self._parser, self._prefill, self._limit = parser, prefill, limit
        self._total = Delta()
        self._reasoning_token_count = 0

    def __next__(self) -> Delta:
        if self._cancelled.is_set():
            raise StopIteration
        delta = next(self._deltas)
        self._total.extend(delta)
        if delta.reasoning:
            self._reasoning_token_count = len(self._total.tokens)
        return delta

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        from asyncio import to_thread

        await self._tokens.wait_until_ready()
        # Validation against a schema can take seconds, and must not block the event loop.
        delta = await to_thread(next, self, None) if self._parser.uses_schemas else next(self, None)
        if delta is None:
            raise StopAsyncIteration
        return delta

    @property
    def prompt_logprobs(self) -> list[TokenLogprob]:
        """One for each prompt token but the first, if requested. Complete before the first delta."""
        return self._sampler.prompt_logprobs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.cancel()

    def cancel(self) -> None:
        """End the answer from any thread, even while another waits for its next delta."""
        self._cancelled.set()
        self._tokens.close()

    def reply(self) -> Reply:
        """The complete reply, waiting for the rest of it unless the stream was closed."""
        for _ in self:
            pass
        total = self._total
        content = total.content if total.content.strip() or not total.tool_calls else None
        return Reply(
            content,
            total.reasoning or None,
            total.tool_calls,
            self._get_finish_reason(),
            self._prefill.total,
            self._prefill.cached or 0,
            total.tokens,
            total.logprobs,
            self._parser.stop_string,
            self._reasoning_token_count,
            prompt_logprobs=self.prompt_logprobs,
        )

    def _get_finish_reason(self) -> FinishReason:
        if self._parser.is_truncated or (len(self._total.tokens) >= self._limit and not self._parser.is_done):
            return "length"
        return "tool_calls" if self._total.tool_calls else "stop"


def _generate_deltas(
    tokens: TokenSource, parser: OutputParser, sampler: Sampler, limit: int, cancelled: Event
) -> Generator[Delta, None, None]:
    count, token = 0, None
    with closing(tokens):
        for count, token in enumerate(tokens, 1):
            delta = parser.add_token(token)
            delta.tokens, delta.logprobs = [token], sampler.logprobs[count - 1 : count]
            if parser.is_done:
                tokens.close()  # before yielding, since the caller may be slow
            yield delta
            if parser.is_done:
                break
    is_interrupted = parser.is_done or count == limit or cancelled.is_set() or sampler.last_token == token
    yield parser.finish(None if is_interrupted else sampler.last_token)
