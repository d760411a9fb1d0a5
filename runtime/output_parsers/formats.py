"""Descriptions of output formats. The parser, the grammar and `render_calls` all derive from them.

A template is literal text with fields: $name, $index, $id, $arguments, $calls, $key and $value. The parser
also knows $header (ignored text) and $object (a call as one JSON object with its keys in any order).
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import Template
from typing import Any


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str
    # For a reply that is a series of messages: the text after `close`, and the text that starts the answer.
    next_header: str = ""
    answer_header: str = ""
    other_opens: tuple[str, ...] = ()  # further templates that the parser accepts for `open`
    skipped: tuple[str, ...] = ()  # further templates that the parser drops before the answer
    # Chat template arguments that enable and disable reasoning, besides the common ones.
    enable_arguments: Mapping[str, Any] = field(default_factory=dict)
    disable_arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ObjectSyntax:
    """The syntax of a call's arguments. The defaults describe JSON."""

    member: str = '"$key": $value'
    text_member: str | None = None  # replaces `member` for a string, which then has no quotes or escapes
    separator: str = ", "
    brackets: tuple[str, str] = ("{", "}")
    # A quote of one character has backslash escapes. A longer one has none, and nested objects use it too.
    quote: str = '"'

    @property
    def nested_syntax(self) -> "ObjectSyntax":
        return self if len(self.quote) > 1 else JSON

    def render_object(self, members: Mapping[str, Any]) -> str:
        if self == JSON:
            return json.dumps(members, ensure_ascii=False)
        texts = [
            fill_template(self.text_member, key=key, value=value)
            if self.text_member and isinstance(value, str)
            else fill_template(self.member, key=key, value=self._render_value(value))
            for key, value in members.items()
        ]
        return self.separator.join(texts).join(self.brackets)

    def _render_value(self, value: Any) -> str:
        if self.nested_syntax is JSON or not isinstance(value, str | list | dict):
            return json.dumps(value, ensure_ascii=False)
        if isinstance(value, list):
            return f"[{self.separator.join(map(self._render_value, value))}]"
        return self.quote + value + self.quote if isinstance(value, str) else self.render_object(value)


JSON = ObjectSyntax()


@dataclass(frozen=True)
class ToolCallFormat:
    signature: tuple[str, ...]  # strings that the chat template, or else the tokenizer, of such a model has
    calls: tuple[str, ...]  # the templates of one call; the first is canonical
    wrappers: tuple[str, ...] = ("$calls",)  # the templates of a list of calls; the first is canonical
    separator: str | None = ""  # between calls; None if a reply has at most one
    syntax: ObjectSyntax = JSON
    # Templates of common mistakes, which the parser accepts and the grammar does not.
    recovered_calls: tuple[str, ...] = ()
    recovered_wrappers: tuple[str, ...] = ()
    id_template: str | None = None  # if the chat template needs the id that the model wrote
    stop_tokens: tuple[str, ...] = ()  # the tokens with which the model waits for a result

    def render_calls(self, functions: Sequence[Mapping[str, Any]]) -> str:
        calls = [
            fill_template(
                self.calls[0],
                name=function["name"],
                arguments=self.syntax.render_object(function["arguments"]),
                index=str(index),
                id=f"call{index:05}",
            )
            for index, function in enumerate(functions)
        ]
        return fill_template(self.wrappers[0], calls=(self.separator or "").join(calls))


@dataclass(frozen=True)
class OutputFormat:
    """A part is None if the model lacks it, or if it is unknown."""

    reasoning: ReasoningFormat | None = None
    calls: ToolCallFormat | None = None

    def thinking_arguments(self, think: bool) -> dict[str, Any]:
        """The chat template arguments that enable or disable reasoning."""
        arguments = {"enable_thinking": think, "thinking": think}
        if self.reasoning:
            arguments |= self.reasoning.enable_arguments if think else self.reasoning.disable_arguments
        return arguments

    @property
    def markers(self) -> list[str]:
        """Every template of the format that may contain a special token."""
        reasoning, calls, markers = self.reasoning, self.calls, []
        if reasoning:
            markers += [reasoning.open, reasoning.close, reasoning.next_header, reasoning.answer_header]
            markers += reasoning.skipped
        if calls:
            markers += [*calls.calls, *calls.wrappers, calls.syntax.member, calls.syntax.quote]
        return [marker for marker in markers if marker]


def fill_template(template: str, **values: str) -> str:
    return Template(template).substitute(values)
