"""Answers prompts as they come, and keeps a chat's history."""

import json
import sys
import time
from contextlib import suppress
from typing import Any

from ....custom_ops.errors import InputError
from ....runtime.model import Model
from ....runtime.output_parsers.reply import Reply
from ..plain_text import escape_control_characters
from .prompts import read_piped_lines, read_typed_lines
from .reply_renderer import ReplyRenderer


class Conversation:
    def __init__(
        self, model: Model, options: dict[str, Any], system: str | None, raw: bool, as_json: bool
    ) -> None:
        self._model = model
        self._options = options
        self._raw = raw
        self._as_json = as_json
        self._history: list[dict[str, Any]] = (
            [] if system is None else [{"role": "system", "content": system}]
        )

    def chat(self) -> None:
        """Answer each line of the standard input, until it ends."""
        if not sys.stdin.isatty():
            for prompt in filter(None, map(str.strip, read_piped_lines())):
                self.generate_reply(prompt)
            return
        for prompt in filter(None, map(str.strip, read_typed_lines())):
            try:
                with suppress(KeyboardInterrupt):
                    self.generate_reply(prompt)
            except InputError as error:  # a message that is too long, say, need not end the chat
                print(escape_control_characters(f"qmoe: {error}"), file=sys.stderr)

    def generate_reply(self, text: str) -> None:
        model, turn, times = self._model, {"role": "user", "content": text}, []
        prompt = model.tokenizer.encode(text) if self._raw else [*self._history, turn]
        with ReplyRenderer(model, shows_text=not self._as_json) as renderer:
            callbacks = {"on_prefill": renderer.show_prefill, "on_draft": renderer.show_draft}
            stream = model.stream_chat(prompt, **self._options, **callbacks)
            start = time.perf_counter()
            try:
                for delta in stream:
                    times += [time.perf_counter()] * len(delta.tokens)
                    renderer.show(delta)
            finally:  # an interrupted answer stays in the history, as far as it came
                stream.close()
                reply = stream.reply()
                if times:
                    self._history += [turn, reply.message]
        if reply.finish_reason == "length":
            print(f"qmoe: the answer was cut {self._describe_limit(reply)}.", file=sys.stderr)
        if self._as_json:
            print(json.dumps(self._build_summary(reply, start, times)), flush=True)

    def _describe_limit(self, reply: Reply) -> str:
        if reply.prompt_tokens + reply.completion_tokens >= self._model.directory.context_length:
            return f"where the model's context of {self._model.directory.context_length:,} tokens ends"
        return f"at {reply.completion_tokens:,} tokens. Raise --max-tokens for more"

    def _build_summary(self, reply: Reply, start: float, times: list[float]) -> dict[str, Any]:
        is_diffusion = self._model.is_diffusion
        decoding = times[-1] - (start if is_diffusion else times[0]) if times else 0
        return {
            "text": reply.content,
            "reasoning": reply.reasoning,
            "finish_reason": reply.finish_reason,
            "tokens": reply.tokens,
            "prompt_tokens": reply.prompt_tokens,
            "new_tokens": reply.completion_tokens,
            "first_token_seconds": times[0] - start if times else None,
            "decode_tokens_per_s": (len(times) - (not is_diffusion)) / decoding if decoding else None,
            "provider": self._model.session_config.provider.name,
        }
