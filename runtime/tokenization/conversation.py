"""Renders a conversation so that all of it reaches the model.

Chat templates refuse valid conversations, or omit parts of them with no error. So a probe is rendered first:
the same conversation, with a unique marker in place of each text. The conversation then gets the smallest set
of adaptations with which every marker appears. Usually that set is empty.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import combinations, product
from typing import Any

from ...custom_ops.errors import InputError
from ..output_parsers.formats import ToolCallFormat
from . import adaptations as adapt
from .adaptations import Conversation
from .chat_template import ChatTemplate, TemplateRefusalError
from .messages import Message, get_function, get_text, parse_arguments

Adaptation = Callable[[Conversation], None]

# In the order in which they are applied.
_ADAPTATIONS: tuple[Adaptation, ...] = (
    *(adapt.flatten_schemas, adapt.complete_tools, adapt.describe_tools),
    *(adapt.join_parts, adapt.fill_empty_messages, adapt.link_tool_results),
    *(adapt.merge_system_messages, adapt.demote_later_system_messages, adapt.rename_developer_role),
    *(adapt.demote_system_messages, adapt.split_parallel_calls, adapt.inline_tool_calls),
    *(adapt.demote_tool_results, adapt.merge_user_messages, adapt.separate_text_from_calls),
    *(adapt.normalize_reasoning, adapt.alternate_turns),
)
# These replace a feature of the template by plain text, so the others are tried first.
_FALLBACKS = (
    adapt.describe_tools,
    adapt.inline_tool_calls,
    adapt.demote_system_messages,
    adapt.demote_tool_results,
)
# A template expects one alternative of each row, whatever the conversation.
_FIELD_FORMATS = (
    (None, adapt.wrap_text_in_parts),
    (None, adapt.nullify_empty_content),
    (None, adapt.serialize_arguments),
    (None, adapt.shorten_call_ids, adapt.name_call_ids),
)
_STANDARD_ROLES = ("user", "assistant", "tool", *adapt.SYSTEM_ROLES)
_END_MARKER = "zqendqz"
_MARKER_PATTERN = re.compile(r"zq\d+qz")
# If this appears, the template has printed a list of parts or Python's `repr` of the arguments.
_GARBLED_PATTERN = re.compile(r"zqpartqz|'zqkeyqz': ")


class ConversationRenderer:
    def __init__(self, template: ChatTemplate, call_format: ToolCallFormat) -> None:
        self.template = template
        self._call_format = call_format

    def render(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        """Modifies `messages` and `arguments`."""
        conversation = Conversation(messages, arguments.get("tools") or [], self._call_format)
        if not self.template.has_literal("developer"):  # it would print a role that the model never saw
            adapt.rename_developer_role(conversation)
        if "reasoning_effort" in arguments:
            arguments["reasoning_effort"] = self.template.map_reasoning_effort(arguments["reasoning_effort"])
        if is_continued := arguments.pop("continue_final_message", False):
            if messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
                raise InputError(
                    "continue_final_message requires a final assistant message with no tool calls."
                )
            messages[-1]["content"] = get_text(messages[-1]) + _END_MARKER
            arguments["add_generation_prompt"] = False
        adaptations = self._select_adaptations(conversation, arguments)
        text = self._render(conversation, [*adaptations, *self._field_formats], arguments)
        return text.rpartition(_END_MARKER)[0] if is_continued else text

    @cached_property
    def accepts_json_arguments(self) -> bool:
        """Whether arguments render the same as a JSON string, which then needs no parsing, and as a dict."""
        from_dict = self._render_sample(self._field_formats)
        return from_dict == self._render_sample([adapt.serialize_arguments, *self._field_formats])

    @cached_property
    def _field_formats(self) -> list[Adaptation]:
        candidates = [list(filter(None, formats)) for formats in product(*_FIELD_FORMATS)]
        for message_count in (3, 1):  # a template without tools renders only the first message
            for formats in candidates:
                if self._render_sample(formats, message_count):
                    return formats
        return []

    def _render_sample(self, formats: Sequence[Adaptation], message_count: int = 3) -> str | None:
        """A probe of one tool call, or None if the template does not render all of it."""
        function = {"name": "zq2qz", "arguments": {"zqkeyqz": "zq3qz"}}
        call = {"id": "call_1", "type": "function", "function": function}
        messages = [
            {"role": "user", "content": "zq1qz"},
            {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": [call]},
            {"role": "tool", "content": "zq4qz", "tool_call_id": "call_1", "name": "f"},
        ][:message_count]
        sample = Conversation(messages, [{"name": "f", "description": "F."}], self._call_format)
        markers = set(_MARKER_PATTERN.findall(json.dumps(messages)))
        return self._render_probe(sample, markers, [adapt.complete_tools, *formats], {})

    def _select_adaptations(self, conversation: Conversation, arguments: dict[str, Any]) -> list[Adaptation]:
        probe_json, markers = self._create_probe(conversation)

        @cache  # most adaptations leave a given conversation unchanged
        def is_complete(adapted_json: str) -> bool:
            probe = Conversation(*json.loads(adapted_json), call_format=self._call_format)
            return self._render_probe(probe, markers, self._field_formats, arguments) is not None

        def is_sufficient(adaptations: list[Adaptation]) -> bool:
            probe = Conversation(*json.loads(probe_json), call_format=self._call_format)
            for adaptation in adaptations:
                adaptation(probe)
            return is_complete(json.dumps([probe.messages, probe.tools]))

        if is_complete(probe_json):
            return []
        for fallbacks in (subset for size in range(5) for subset in combinations(_FALLBACKS, size)):
            selected = [item for item in _ADAPTATIONS if item in fallbacks or item not in _FALLBACKS]
            if is_sufficient(selected):
                for candidate in list(selected):
                    if is_sufficient(remaining := [item for item in selected if item is not candidate]):
                        selected = remaining
                return selected
        for message in conversation.messages:
            if message["role"] not in _STANDARD_ROLES:
                raise InputError(f"The model's chat template does not support the role {message['role']!r}.")
        self._render(conversation, self._field_formats, arguments)  # raises the template's own error
        raise InputError("The model's chat template omits a part of these messages. Use another template.")

    def _create_probe(self, conversation: Conversation) -> tuple[str, set[str]]:
        """The probe's messages and tools as JSON, and the words that its rendering must contain."""
        messages, tools = json.loads(json.dumps([conversation.messages, conversation.tools]))
        markers: set[str] = set()

        def create_marker() -> str:
            markers.add(marker := f"zq{len(markers)}qz")
            return marker

        for message in messages:
            for function in map(get_function, message.get("tool_calls", [])):
                parsed = parse_arguments(function)
                function["arguments"] = parsed and parsed | {"zqkeyqz": create_marker()}
                function["name"] += create_marker()
            role, content = message["role"], message["content"]
            # A template's own role may be a switch, whose content it does not print.
            if get_text(message).strip() and (role in _STANDARD_ROLES or not self.template.has_literal(role)):
                message["content"] = create_marker() if isinstance(content, str) else content
            for part in content if isinstance(content, list) else ():
                part.update(text=part["text"].strip() and create_marker(), zqpartqz="")
        for function in map(get_function, tools):
            function["name"] += create_marker()
            if function.get("description"):
                function["description"] = create_marker()
            _mark_properties(function.get("parameters"), create_marker)
        return json.dumps([messages, tools]), markers

    def _render_probe(
        self, probe: Conversation, markers: set[str], formats: Sequence[Adaptation], arguments: dict[str, Any]
    ) -> str | None:
        try:
            text = self._render(probe, formats, arguments).lower()
        except TemplateRefusalError:
            return None
        is_complete = markers <= set(_MARKER_PATTERN.findall(text)) and not _GARBLED_PATTERN.search(text)
        return text if is_complete else None

    def _render(
        self, conversation: Conversation, adaptations: Sequence[Adaptation], arguments: dict[str, Any]
    ) -> str:
        for adaptation in adaptations:
            adaptation(conversation)
        return self.template.render(conversation.messages, arguments | {"tools": conversation.tools or None})


def _mark_properties(schema: Any, create_marker: Callable[[], str]) -> None:
    """Append a marker to the name of each property, and add one to each `enum` of strings, at any depth."""
    values = schema.get("enum") if isinstance(schema, dict) else None
    if isinstance(values, list) and any(isinstance(value, str) for value in values):
        values.append(create_marker())
    children = list(schema.values()) if isinstance(schema, dict) else schema
    if isinstance(schema, dict) and isinstance(properties := schema.get("properties"), dict):
        children = [*properties.values(), *(child for child in children if child is not properties)]
        marked = {name: name + create_marker() for name in properties}
        schema["properties"] = {marked[name]: child for name, child in properties.items()}
        if isinstance(schema.get("required"), list):
            schema["required"] = [marked.get(str(name), name) for name in schema["required"]]
    for child in children if isinstance(children, list) else ():
        _mark_properties(child, create_marker)
