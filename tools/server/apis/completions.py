"""OpenAI's /v1/completions, which continues a text with no chat template."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from ....runtime.output_parsers.reply import Delta, Reply
from ....runtime.sampling.logprobs import TokenLogprob
from ..errors import ApiError
from ..protocol import GenerationSettings, InferenceRequest, Json, ResponseWriter
from ..service import Service
from .base import TopLogprobCount, list_text_inputs
from .choices import MIN_LOGPROB, ChoicesBody, ChoicesWriter, create_choice

DEFAULT_MAX_TOKENS = 16


class CompletionBody(ChoicesBody):
    prompt: Any
    logprobs: TopLogprobCount | None = None
    echo: bool = False
    # Only the default value is supported.
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    def translate(self, service: Service, api_key: str) -> tuple[InferenceRequest, ResponseWriter]:
        prompts = list_text_inputs(self.prompt, "prompt")
        options = self.get_options() | {"logprobs": self.logprobs is not None, "top_logprobs": self.logprobs}
        if self.max_tokens is None and "max_tokens" not in service.defaults.options:
            options["max_tokens"] = DEFAULT_MAX_TOKENS
        if self.scores_prompt:
            if self.stream:
                raise ApiError(400, "The prompt's logprobs cannot be streamed. Omit stream.", param="stream")
            options["prompt_logprobs"] = self.logprobs
            # lm-eval discards the last entry, so the one generated token needs an entry even if it is EOS.
            if self.max_tokens in (0, 1):
                options |= {"max_tokens": 1, "ignore_eos": True}
        settings, cache_salt = GenerationSettings(options), self.get_cache_salt(api_key)
        request = InferenceRequest(prompts, settings, cache_salt, self.stream, self.n, is_conversation=False)
        return request, _CompletionWriter(self, service, prompts)


class _CompletionWriter(ChoicesWriter):
    ID_PREFIX, RESPONSE_OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, service: Service, prompts: Sequence[str | list[int]]) -> None:
        super().__init__(body, service.name, service.model.tokenizer)
        self._body, self._service, self._prompts = body, service, prompts
        self._text_offsets: dict[int, int] = {}  # by choice index

    def build_response(self, replies: Sequence[Reply]) -> Json:
        if self._body.max_tokens == 0:
            replies = [replace(reply, content="", tokens=[], logprobs=[]) for reply in replies]
        return super().build_response(replies)

    def start_stream(self) -> bytes:
        indices = range(len(self._prompts) * self._choices_per_prompt)
        return b"".join(self._encode_chunk(create_choice(i, {"text": self._get_echo(i)})) for i in indices)

    def write_delta(self, index: int, delta: Delta) -> bytes:
        if not delta.content and not delta.logprobs:
            return b""
        logprobs = self._format_logprobs(index, delta.logprobs)
        return self._encode_chunk(create_choice(index, {"text": delta.content}, logprobs))

    def finish_choice(self, index: int, reply: Reply) -> bytes:
        return self._encode_chunk(create_choice(index, {"text": ""}, None, reply.finish_reason))

    def _format_choice(self, index: int, reply: Reply) -> Json:
        if self._body.scores_prompt:
            logprobs = self._format_echoed_logprobs(index, [*reply.prompt_logprobs, *reply.logprobs])
        else:
            logprobs = self._format_logprobs(index, reply.logprobs)
        fields = {"text": self._get_echo(index) + (reply.content or "")}
        return create_choice(index, fields, logprobs, reply.finish_reason)

    def _get_echo(self, index: int) -> str:
        return self._get_prompt_text(index) if self._body.echo else ""

    def _get_prompt_text(self, index: int) -> str:
        prompt = self._prompts[index // self._choices_per_prompt]
        return prompt if isinstance(prompt, str) else self._service.model.tokenizer.decode(prompt)

    def _format_echoed_logprobs(self, index: int, logprobs: list[TokenLogprob]) -> Json | None:
        """The first token has no preceding context, so its log-probability is null."""
        prompt = self._prompts[index // self._choices_per_prompt]
        first_token = (self._service.encode_text(prompt) if isinstance(prompt, str) else prompt)[0]
        self._text_offsets[index] = 0
        formatted = self._format_logprobs(index, [TokenLogprob(first_token, 0, {}), *logprobs])
        assert formatted is not None
        formatted["token_logprobs"][0] = formatted["top_logprobs"][0] = None
        return formatted

    def _format_logprobs(self, index: int, logprobs: list[TokenLogprob]) -> Json | None:
        if not logprobs:
            return None
        if index not in self._text_offsets:
            self._text_offsets[index] = len(self._get_prompt_text(index))
        offsets, special_ids = [], self._service.model.tokenizer.special_ids
        for entry in logprobs:
            offsets.append(self._text_offsets[index])
            # A character counts at its first byte, since a token may contain only a part of it.
            token_bytes = b"" if entry.token in special_ids else self._get_token_bytes(entry.token)
            self._text_offsets[index] += sum(byte & 0xC0 != 0x80 for byte in token_bytes)
        return {
            "tokens": [self._get_token_text(entry.token) for entry in logprobs],
            "token_logprobs": [max(entry.logprob, MIN_LOGPROB) for entry in logprobs],
            "top_logprobs": list(map(self._format_top_logprobs, logprobs)),
            "text_offset": offsets,
        }

    def _format_top_logprobs(self, entry: TokenLogprob) -> dict[str, float]:
        """The likeliest tokens and the sampled one. Of two tokens with the same text, the likelier counts."""
        top: dict[str, float] = {}
        for token, logprob in (entry.top | {entry.token: entry.logprob}).items():
            top.setdefault(self._get_token_text(token), max(logprob, MIN_LOGPROB))
        return top
