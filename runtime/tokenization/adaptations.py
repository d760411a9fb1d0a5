"""Rewrites of a conversation that preserve its text. Each works in place, and removes one reason for which
chat templates refuse a conversation or omit a part of it."""

import hashlib
import json
import re
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any

from ..output_parsers.formats import ToolCallFormat
from .messages import REASONING_FIELDS, Message, get_function, get_text, group_tool_results, parse_arguments

SYSTEM_ROLES = ("system", "developer")
EMPTY_TEXT = "(no text)"  # for a turn that the template requires and the conversation lacks


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]]
    call_format: ToolCallFormat

    def get_calls(self) -> list[dict[str, Any]]:
        return [call for message in self.messages for call in message.get("tool_calls", [])]


def complete_tools(conversation: Conversation) -> None:
    for index, tool in enumerate(conversation.tools):
        function = get_function(tool)
        function["description"] = function.get("description") or ""
        function["parameters"] = {"type": "object", "properties": {}} | (function.get("parameters") or {})
        conversation.tools[index] = {"type": "function", "function": function}


def flatten_schemas(conversation: Conversation) -> None:
    """Leave each parameter a `type` and a `description`, which holds its other keywords as JSON."""
    for function in map(get_function, conversation.tools):
        schema = dict(function.get("parameters") or {})
        properties = schema.pop("properties") if isinstance(schema.get("properties"), dict) else {}
        required = schema.pop("required") if isinstance(schema.get("required"), list) else []
        function["description"] = _flatten_schema(schema, function.get("description"))["description"]
        function["parameters"] = {
            "type": "object",
            "properties": {name: _flatten_schema(value) for name, value in properties.items()},
            "required": [name for name in properties if name in required],
        }


def describe_tools(conversation: Conversation) -> None:
    if conversation.tools:
        lines = "\n".join(json.dumps(get_function(tool), ensure_ascii=False) for tool in conversation.tools)
        example = conversation.call_format.render_calls([{"name": "NAME", "arguments": {"KEY": "VALUE"}}])
        text = f"You can call these functions:\n{lines}\n\nTo call one, reply in this format:\n{example}"
        first, *rest = conversation.messages
        system = {"role": "system", "content": text}
        head = [_merge_messages([first, system])] if first["role"] in SYSTEM_ROLES else [system, first]
        conversation.messages, conversation.tools = head + rest, []


def join_parts(conversation: Conversation) -> None:
    for message in conversation.messages:
        message["content"] = get_text(message)


def fill_empty_messages(conversation: Conversation) -> None:
    for message in conversation.messages:
        if "tool_calls" not in message and not get_text(message).strip():
            message["content"] = EMPTY_TEXT


def link_tool_results(conversation: Conversation) -> None:
    """Give each call an id and OpenAI's wrapper, and each result the id and the name of its call."""
    for index, call in enumerate(conversation.get_calls()):
        function = dict(get_function(call))
        call.update(id=call.get("id") or f"call{index:05}", type="function", function=function)
    for message, results in group_tool_results(conversation.messages):
        for call, result in zip(message.get("tool_calls", []), results, strict=False):
            if result.setdefault("tool_call_id", call["id"]) == call["id"]:
                result["name"] = call["function"]["name"]


def merge_system_messages(conversation: Conversation) -> None:
    if leading := list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, conversation.messages)):
        conversation.messages[: len(leading)] = [_merge_messages(leading)]


def demote_later_system_messages(conversation: Conversation) -> None:
    """As user messages they keep their position, and the prompt before them stays cached."""
    leading = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, conversation.messages))
    _rename_roles(conversation.messages[len(leading) :], SYSTEM_ROLES, "user")


def rename_developer_role(conversation: Conversation) -> None:
    _rename_roles(conversation.messages, ("developer",), "system")


def demote_system_messages(conversation: Conversation) -> None:
    _rename_roles(conversation.messages, SYSTEM_ROLES, "user")


def split_parallel_calls(conversation: Conversation) -> None:
    turns, conversation.messages = group_tool_results(conversation.messages), []
    for message, results in turns:
        for call in message.get("tool_calls", [])[:-1]:
            conversation.messages.append(message | {"tool_calls": [call]})
            if results and results[0].get("tool_call_id") in (None, call.get("id")):
                conversation.messages.append(results.pop(0))
            message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"][-1:]}
        conversation.messages += [message, *results]


def inline_tool_calls(conversation: Conversation) -> None:
    for message in conversation.messages:
        functions = map(get_function, message.pop("tool_calls", []))
        if calls := [function | {"arguments": parse_arguments(function)} for function in functions]:
            message["content"] = get_text(message) + conversation.call_format.render_calls(calls)


def demote_tool_results(conversation: Conversation) -> None:
    for message in conversation.messages:
        if message["role"] == "tool":
            message.update(role="user", content=f"Function result:\n{get_text(message)}")


def merge_user_messages(conversation: Conversation) -> None:
    runs, conversation.messages = groupby(conversation.messages, lambda message: message["role"]), []
    for role, run in runs:
        conversation.messages += [_merge_messages(list(run))] if role == "user" else run


def separate_text_from_calls(conversation: Conversation) -> None:
    messages, conversation.messages = conversation.messages, []
    for message in messages:
        if "tool_calls" in message and get_text(message).strip():
            conversation.messages.append({"role": "assistant", "content": message["content"]})
            message["content"] = ""
        conversation.messages.append(message)


def normalize_reasoning(conversation: Conversation) -> None:
    """Give each reply a reasoning field, and put the reasoning and the text before a call into one field."""
    for message in conversation.messages:
        if "tool_calls" in message and message["content"] and message.get("thinking"):
            content = f"{message['thinking']}\n\n{get_text(message)}"
            message.update(dict.fromkeys(REASONING_FIELDS, ""), content=content)
        elif message["role"] == "assistant":
            message.setdefault("reasoning_content", "")


def alternate_turns(conversation: Conversation) -> None:
    """Insert the turns that a strict alternation of user and assistant lacks."""
    messages, conversation.messages, previous = conversation.messages, [], "system"
    for message in messages:
        if message["role"] == "assistant" and previous in ("assistant", *SYSTEM_ROLES):
            conversation.messages.append({"role": "user", "content": EMPTY_TEXT})
        elif message["role"] == "user" and previous == "tool":
            conversation.messages.append({"role": "assistant", "content": EMPTY_TEXT})
        conversation.messages.append(message)
        previous = message["role"]
    if previous in SYSTEM_ROLES:
        conversation.messages.append({"role": "user", "content": EMPTY_TEXT})


def wrap_text_in_parts(conversation: Conversation) -> None:
    for message in conversation.messages:
        if isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]


def nullify_empty_content(conversation: Conversation) -> None:
    for message in conversation.messages:
        if "tool_calls" in message and not message["content"]:
            message["content"] = None


def serialize_arguments(conversation: Conversation) -> None:
    for function in map(get_function, conversation.get_calls()):
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)


def shorten_call_ids(conversation: Conversation) -> None:
    """Mistral's templates require nine letters or digits."""
    results = [(message, "tool_call_id") for message in conversation.messages]
    for item, key in [(call, "id") for call in conversation.get_calls()] + results:
        if key in item and not re.fullmatch(r"[A-Za-z0-9]{9}", str(item[key])):
            item[key] = hashlib.sha256(ascii(item[key]).encode()).hexdigest()[:9]


def name_call_ids(conversation: Conversation) -> None:
    """Kimi's templates show a call's id, `functions.NAME:INDEX`, in place of its name."""
    call_count = 0
    for message, results in group_tool_results(conversation.messages):
        new_ids = {}
        for call in message.get("tool_calls", []):
            new_id = f"functions.{get_function(call)['name']}:{call_count}"
            new_ids[call.get("id")], call["id"], call_count = new_id, new_id, call_count + 1
        for result in results:
            result["tool_call_id"] = new_ids.get(result.get("tool_call_id"), result.get("tool_call_id"))


def _flatten_schema(schema: Any, description: Any = None) -> dict[str, Any]:
    keywords = dict(schema) if isinstance(schema, dict) else {}
    flat = {"type": keywords.pop("type")} if isinstance(keywords.get("type"), str) else {}
    text = description or keywords.pop("description", None) or ""
    suffix = f" JSON Schema: {json.dumps(keywords, ensure_ascii=False)}" if keywords else ""
    return flat | {"description": f"{text}{suffix}".strip()}


def _merge_messages(messages: list[Message]) -> Message:
    return messages[0] | ({"content": "\n\n".join(map(get_text, messages))} if messages[1:] else {})


def _rename_roles(messages: list[Message], old_roles: tuple[str, ...], new_role: str) -> None:
    for message in messages:
        if message["role"] in old_roles:
            message["role"] = new_role
