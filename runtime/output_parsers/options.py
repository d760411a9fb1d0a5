"""The options of the generating methods, and their validation."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from ...custom_ops.errors import InputError
from ..sampling.params import SamplingParams, check_count
from ..tokenization.messages import Message, get_function, get_text, to_json_data, validate_tools

if TYPE_CHECKING:
    from .schemas import RequestSchemas

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_TOP_LOGPROBS = 100
_SAMPLING_OPTIONS = tuple(field.name for field in fields(SamplingParams))
# Accepted for every model, even if its chat template has no such variable.
_COMMON_ARGUMENTS = (
    "enable_thinking",
    "reasoning_effort",
    "add_generation_prompt",
    "documents",
    "continue_final_message",
)


@dataclass(frozen=True)
class RequestOptions:
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    json_schema: dict[str, Any] | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    speculate: bool = True
    ignore_eos: bool = False
    cache_salt: str | None = None
    cache_prompt: bool = True
    prompt_logprobs: int | None = None
    steps: int | None = None
    block_length: int | None = None
    on_prefill: Callable[[int, int], None] | None = None
    on_draft: Callable[[list[int | None]], None] | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)  # overrides the checkpoint's defaults
    has_allowed_tools: bool = False  # `tools` and `tool_choice` are those of an `allowed_tools` choice

    @classmethod
    def parse(cls, options: Mapping[str, Any], template_reads: Callable[[str], bool]) -> Self:
        """None selects an option's default. Other keywords must be variables of the chat template."""
        remaining = {name: value for name, value in options.items() if value is not None}
        values = {name: remaining.pop(name) for name in _OPTION_NAMES if name in remaining}
        sampling = {name: remaining.pop(name) for name in _SAMPLING_OPTIONS if name in remaining}
        for name in options.keys() - {*_OPTION_NAMES, *_SAMPLING_OPTIONS, *_COMMON_ARGUMENTS}:
            if name == "messages" or not template_reads(name):
                raise InputError(
                    f"{name} is neither an option nor an argument of the chat template. Options "
                    f"are {', '.join([*_SAMPLING_OPTIONS, *_OPTION_NAMES])}."
                )
        arguments = values.get("template_arguments", {})
        if not isinstance(arguments, Mapping) or {"messages", "tools"} & arguments.keys():
            raise InputError("template_arguments is a dict, and may not hold `messages` or `tools`.")
        values["template_arguments"] = {**arguments, **remaining}
        values["stop"] = _validate_stops(values.get("stop", ()))
        values["tools"] = validate_tools(values.get("tools", []))
        if isinstance(choice := values.get("tool_choice"), dict) and choice.get("type") == "allowed_tools":
            values |= _apply_allowed_tools(choice, values["tools"])
        if not isinstance(schema := values.get("json_schema"), Mapping | None):
            raise InputError(f"json_schema is a {type(schema).__name__}. Give the schema as a dict.")
        values["json_schema"] = to_json_data(schema, "json_schema")
        return cls(**values, sampling=sampling)

    def __post_init__(self) -> None:
        SamplingParams(**self.sampling)
        for name in ("max_tokens", "steps", "block_length"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1, "1 or more")
        check_count("top_logprobs", self.top_logprobs, 0, f"0 to {MAX_TOP_LOGPROBS}", MAX_TOP_LOGPROBS)
        if self.prompt_logprobs is not None:
            check_count(
                "prompt_logprobs", self.prompt_logprobs, 0, f"0 to {MAX_TOP_LOGPROBS}", MAX_TOP_LOGPROBS
            )
        if not isinstance(self.cache_salt, str | None):
            raise InputError(f"cache_salt is {self.cache_salt!r}. Use a string.")
        names = ("parallel_tool_calls", "logprobs", "speculate", "ignore_eos", "cache_prompt")
        flags = {name: getattr(self, name) for name in names}
        flags["enable_thinking"] = self.template_arguments.get("enable_thinking", True)
        for name, value in flags.items():
            if not isinstance(value, bool):
                raise InputError(f"{name} is {value!r}. Use True or False.")
        for name in ("on_prefill", "on_draft"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise InputError(f"{name} is not a function.")
        if self.requires_call and not self.callable_functions:
            raise InputError(
                f"tool_choice is {self.tool_choice!r}, which is none of the `tools`. Use 'auto', 'none', "
                "'required' or {'type': 'function', 'function': {'name': ...}}."
            )

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        """The tools that the prompt describes."""
        return [] if self.tool_choice == "none" else self.tools

    @property
    def requires_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @cached_property
    def callable_functions(self) -> dict[str, dict[str, Any]]:
        """By name."""
        functions = {function["name"]: function for function in map(get_function, self.offered_tools)}
        if self.tool_choice in ("auto", "required"):
            return functions
        return {name: function for name, function in functions.items() if name == _get_name(self.tool_choice)}

    @property
    def allows_one_call(self) -> bool:
        return not self.parallel_tool_calls or isinstance(self.tool_choice, dict)

    @property
    def is_constrained(self) -> bool:
        """Whether the reply cannot be free text."""
        return self.requires_call or self.json_schema is not None

    @cached_property
    def has_strict_tools(self) -> bool:
        return any(map(self.enforces_schema, self.callable_functions))

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs > 0

    def allows_call(self, name: str) -> bool:
        """By default a call to an unknown tool is returned, so that the client can tell the model."""
        is_restricted = self.has_allowed_tools or self.is_constrained or self.has_strict_tools
        return name in self.callable_functions or (bool(self.callable_functions) and not is_restricted)

    def enforces_schema(self, name: str) -> bool:
        return self.requires_call or self.callable_functions.get(name, {}).get("strict") is True

    @cached_property
    def schemas(self) -> "RequestSchemas":
        from .schemas import RequestSchemas

        return RequestSchemas(self)

    def add_schema_instruction(self, messages: list[Message]) -> list[Message]:
        """Append `json_schema` to the last user message, unless the conversation already contains it."""
        indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if self.json_schema is None or self.requires_call or not indices or not self.schemas.response_schema:
            return messages
        schema = json.dumps(self.json_schema, ensure_ascii=False)
        words = {"json"} if self.json_schema in ({}, {"type": "object"}) else _get_words(schema)
        if words <= _get_words(" ".join(map(get_text, messages))):
            return messages
        condition = (
            "Call a tool if you need one. Write the final answer" if self.callable_functions else "Answer"
        )
        message = messages[indices[-1]]
        content = f"{get_text(message)}\n\n{condition} in JSON that follows this schema:\n{schema}"
        return [*messages[: indices[-1]], message | {"content": content}, *messages[indices[-1] + 1 :]]


_DERIVED_FIELDS = ("sampling", "has_allowed_tools")
_OPTION_NAMES = tuple(field.name for field in fields(RequestOptions) if field.name not in _DERIVED_FIELDS)


def _get_words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _get_name(tool: Any) -> Any:
    function = get_function(tool)
    return function.get("name") if isinstance(function, dict) else None


def _apply_allowed_tools(choice: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    allowed = choice.get("allowed_tools", choice)
    mode, entries = (allowed.get("mode"), allowed.get("tools")) if isinstance(allowed, dict) else (None, None)
    if mode not in ("auto", "required") or not isinstance(entries, list):
        raise InputError(
            "tool_choice's allowed_tools needs a list of `tools`, and `mode` 'auto' or 'required'."
        )
    names, offered_names = {str(_get_name(entry)) for entry in entries}, set(map(_get_name, tools))
    if unknown_names := names - offered_names:
        raise InputError(f"tool_choice allows {min(unknown_names)!r}, which is none of the `tools`.")
    allowed_tools = [tool for tool in tools if _get_name(tool) in names]
    return {"tools": allowed_tools, "tool_choice": mode, "has_allowed_tools": True}


def _validate_stops(stop: Any) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(text, str) and text for text in stops):
        raise InputError("stop is a string or a list of strings, and none may be empty.")
    if len(stops) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in stops):
        raise InputError(f"stop takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH:,} characters.")
    return tuple(stops)
