"""The request and the response writer that all the generating APIs share."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from ...custom_ops.errors import InputError
from ...runtime.output_parsers.formats import OutputFormat
from ...runtime.output_parsers.options import RequestOptions
from ...runtime.output_parsers.reply import Delta, Reply
from .errors import ApiError

Json = dict[str, Any]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True)
class GenerationSettings:
    """The settings of one request, or the server's defaults."""

    options: Mapping[str, Any] = field(default_factory=dict)  # keywords of `Model.stream_chat`
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None

    def resolve_options(self, defaults: "GenerationSettings", output_format: OutputFormat) -> Json:
        """All the keywords of `Model.stream_chat`, with `defaults` for those that are None here."""
        options = {**defaults.options, **{k: v for k, v in self.options.items() if v is not None}}
        arguments = dict(defaults.template_arguments)
        think = self._get_thinking_switch()
        think = defaults._get_thinking_switch() if think is None else think
        if think:
            arguments |= output_format.thinking_arguments(True)
            for effort in (defaults.reasoning_effort, self.reasoning_effort):
                arguments |= {} if effort in (None, "none") else {"reasoning_effort": effort}
        elif think is not None:
            arguments |= {"reasoning_effort": "none"} | output_format.thinking_arguments(False)
        # The spellings of llama.cpp and vLLM for "no limit", and OpenAI's for greedy decoding.
        if options.get("max_tokens") == -1:
            del options["max_tokens"]
        if options.get("top_k") == -1:
            options["top_k"] = 0
        if options.get("top_p") == 0:
            options |= {"top_p": None, "top_k": 1}
        return options | {"template_arguments": {**arguments, **self.template_arguments}}

    def validate(self) -> None:
        """Check the server's defaults before a model is loaded."""
        if self.reasoning_effort not in (None, *get_args(ReasoningEffort)):
            raise InputError(f"reasoning_effort must be one of {', '.join(get_args(ReasoningEffort))}.")
        RequestOptions.parse(self.resolve_options(GenerationSettings(), OutputFormat()), bool)

    def _get_thinking_switch(self) -> bool | None:
        switch = self.template_arguments.get("enable_thinking", self.enable_thinking)
        return self.reasoning_effort != "none" if switch is None and self.reasoning_effort else switch


@dataclass(frozen=True)
class InferenceRequest:
    # Conversations in the format of Chat Completions, or else texts and token ids to continue.
    prompts: Sequence[list[Json] | str | list[int]]
    settings: GenerationSettings
    cache_salt: str
    is_streamed: bool = False
    choices_per_prompt: int = 1
    is_conversation: bool = True


class ResponseWriter(ABC):
    """Formats the replies to one request, either as a JSON body or as server-sent events."""

    @abstractmethod
    def build_response(self, replies: Sequence[Reply]) -> Json: ...

    @abstractmethod
    def start_stream(self) -> bytes: ...

    @abstractmethod
    def write_delta(self, index: int, delta: Delta) -> bytes:
        """The events for a delta of the choice with this `index`. There may be none."""

    def finish_choice(self, index: int, reply: Reply) -> bytes:
        return b""

    @abstractmethod
    def finish_stream(self, replies: Sequence[Reply]) -> bytes: ...

    @abstractmethod
    def write_error(self, error: ApiError) -> bytes: ...

    def write_keep_alive(self) -> bytes:
        return b": working\n\n"


def encode_event(data: Json) -> bytes:
    """A server-sent event, which is named after `data["type"]` if that exists."""
    name_line = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name_line}data: {json.dumps(data)}\n\n".encode()


def derive_cache_salt(
    api_key: str, user: str | None, safety_identifier: str | None = None, cache_salt: str | None = None
) -> str:
    """Requests share cached prefixes and stored responses only if all four values are equal."""
    return hashlib.sha256(json.dumps([api_key, user, safety_identifier, cache_salt]).encode()).hexdigest()
