"""Validates messages and tools, and converts them to JSON data."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...custom_ops.errors import InputError

Message = dict[str, Any]
Messages = Sequence[Any]  # dicts, or objects such as the openai package's messages

# The field names that clients and templates use for a message's reasoning.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
MAX_DEPTH = 64  # of nested lists and dicts


def to_json_data(value: Any, label: str, depth: int = 0) -> Any:
    """A deep copy of only dicts, lists, strings, numbers and None. Errors call the value `label`."""
    if depth > MAX_DEPTH:
        raise InputError(f"{label} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if value is None or type(value) in (str, bool, int, float):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if isinstance(value, Mapping):
        return {
            to_json_data(k, label, depth + 1): to_json_data(v, label, depth + 1) for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [to_json_data(item, label, depth + 1) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return to_json_data(dataclasses.asdict(value), label, depth + 1)
    if hasattr(value, "model_dump") and not isinstance(value, type):  # pydantic
        return to_json_data(value.model_dump(), label, depth + 1)
    raise InputError(f"{label} contains a {type(value).__name__}. Use only JSON types.")


def validate_messages(messages: Any) -> list[Message]:
    """Each has a `role`, and a `content` that is a string or a list of text parts. No field is None."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            "A conversation is a list of one or more messages, each with a `role` and a `content`."
        )
    validated = [
        _validate_message(message, f"Message {number}") for number, message in enumerate(messages, 1)
    ]
    return [item for message, results in group_tool_results(validated) for item in (message, *results)]


def group_tool_results(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message with the results of its calls, in call order, since most templates show no call ids."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and turns and "tool_calls" in turns[-1][0]:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    for message, results in turns:
        indices = {call.get("id"): index for index, call in enumerate(message.get("tool_calls", []))}
        if all(result.get("tool_call_id") in indices for result in results):
            results.sort(key=lambda result: indices[result.get("tool_call_id")])
    return turns


def parse_arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments as a dict. Text that is not a JSON object, such as a truncated call, is wrapped."""
    arguments = function.get("arguments") or {}
    try:
        parsed = (
            to_json_data(json.loads(arguments), "A tool call") if isinstance(arguments, str) else arguments
        )
    except (ValueError, RecursionError, InputError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"raw_arguments": arguments}


def is_conversation(messages: Any) -> bool:
    try:
        return bool(validate_messages(messages))
    except InputError:
        return False


def get_text(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def validate_tools(tools: Any) -> list[dict[str, Any]]:
    """A copy of `tools`. Each is a function, with or without OpenAI's wrapper."""
    if not isinstance(tools, list | tuple):
        raise InputError("`tools` is a list of tools, each a dict with a function's `name` and `parameters`.")
    validated, names = to_json_data(tools, "`tools`"), set()
    for number, tool in enumerate(validated, 1):
        function = get_function(tool)
        if not _has_name(function) or tool.get("type", "function") != "function":
            raise InputError(f"Tool {number} is not a function with a `name`.")
        if not isinstance(function.get("parameters") or {}, dict):
            raise InputError(f"The `parameters` of the tool {function['name']} are not a JSON schema.")
        if function["name"] in names:
            raise InputError(f"Two tools are named {function['name']}. Give each its own name.")
        names.add(function["name"])
    return validated


def get_function(item: Any) -> Any:
    """The function in a tool or a tool call, with or without OpenAI's wrapper."""
    return item.get("function", item) if isinstance(item, dict) else None


def _has_name(function: Any) -> bool:
    return isinstance(function, dict) and isinstance(function.get("name"), str) and bool(function["name"])


def _validate_message(raw_message: Any, label: str) -> Message:
    fields = to_json_data(raw_message, label)
    if not isinstance(fields, dict) or not isinstance(fields.get("role"), str) or not fields["role"]:
        raise InputError(f"{label} has no `role`. A message is a dict with a `role` and a `content`.")
    message = {name: value for name, value in fields.items() if value is not None}
    if message["role"] == "function":  # OpenAI's deprecated form of a tool result
        message["role"] = "tool"
    if "function_call" in message:
        message.setdefault("tool_calls", [{"type": "function", "function": message.pop("function_call")}])
    if "content" not in message and message["role"] not in ("assistant", "tool"):
        raise InputError(f"{label} has no `content`.")
    message["content"] = _validate_content(message.get("content", message.get("refusal", "")), label)
    for name in (*REASONING_FIELDS, "name", "tool_call_id"):
        if not isinstance(message.get(name, ""), str):
            raise InputError(f"The `{name}` of {label.lower()} is not a string.")
    if reasoning := [message[name] for name in REASONING_FIELDS if name in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list) or not all(_has_name(get_function(call)) for call in calls):
        raise InputError(f"The `tool_calls` of {label.lower()} are not a list of functions with a `name`.")
    if not all(isinstance(call.get("id") or "", str) for call in calls):
        raise InputError(f"The `id` of a tool call in {label.lower()} is not a string.")
    if not calls:  # some templates only test whether the field exists
        message.pop("tool_calls", None)
    return message


def _validate_content(content: Any, label: str) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"The `content` of {label.lower()} is neither a string nor a list of parts.")
    for part in content:
        part_type = part.get("type") if isinstance(part, dict) else type(part).__name__
        if part_type == "refusal":
            part.update(type="text", text=part.pop("refusal", None))
        elif part_type != "text":
            raise InputError(
                f"{label} has a content part of type {part_type!r}. The model reads only `text` parts."
            )
        if not isinstance(part.get("text"), str):
            raise InputError(f"{label} has a text part with no `text`.")
    return content or ""
