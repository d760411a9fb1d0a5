"""Parses a reply in an unknown format by the checkpoint's `response_template`, with transformers."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...custom_ops.errors import InputError
from ..optional import require_packages
from ..tokenization.messages import REASONING_FIELDS
from .call_writer import ToolCallWriter
from .formats import JSON, OutputFormat, ReasoningFormat
from .options import RequestOptions
from .scanner import Parse, Scanner
from .tool_calls import split_call_object
from .values import MalformedCallError, ValueParser, require

_SEPARATORS = re.compile(r"[\s,]+|</function>")  # may remain between the parts of a call


def apply_response_template(
    template: Any, format: OutputFormat, options: RequestOptions
) -> tuple[OutputFormat, Any]:
    """Return the model's format, and `template` if only it can parse this request's reply."""
    fields = template.get("fields") if isinstance(template, dict) else None
    if not isinstance(fields, dict) or not all(isinstance(field, dict) for field in fields.values()):
        raise InputError("The model's response_template has no valid `fields`. Repair it, or remove it.")
    reasoning = _extract_reasoning_format(fields)
    sample = format.calls.render_calls([{"name": "name", "arguments": {"key": 1}}]) if format.calls else ""
    try:
        has_known_calls = bool(re.search(_get_pattern(fields.get("tool_calls", {}), "open"), sample))
    except re.error:  # syntax that only the `regex` package has
        has_known_calls = False
    if reasoning:
        format = replace(format, reasoning=reasoning)
    is_known = has_known_calls and "tool_calls" in fields and format.reasoning is not None
    is_sufficient = reasoning and (has_known_calls or not options.callable_functions)
    return format, None if is_known or is_sufficient or options.is_constrained else template


def _extract_reasoning_format(fields: Mapping[str, Any]) -> ReasoningFormat | None:
    """The markers, if the fields other than `tool_calls` only describe reasoning between two literals."""
    content, names = fields.get("content", {"open": None}), list(fields.keys() - {"tool_calls", "content"})
    if {"open", "open_pattern", "close_pattern"} & content.keys() or len(names) != 1:
        return None
    open, close, ends = fields[names[0]].get("open"), fields[names[0]].get("close"), content.get("close", [])
    if names[0] not in REASONING_FIELDS or not (isinstance(open, str) and isinstance(close, str)):
        return None
    return ReasoningFormat(open, close, skipped=(ends,) if isinstance(ends, str) else tuple(ends))


@dataclass
class ResponseTemplateParser:
    template: Mapping[str, Any]
    prompt: str
    scanner: Scanner
    options: RequestOptions
    writer: ToolCallWriter
    write_content: Callable[[str], None]
    write_reasoning: Callable[[str], None]

    def __post_init__(self) -> None:
        # Every field is first parsed as text, so that no output raises an error or is lost.
        fields = {
            name: _convert_to_text_field(name, field) for name, field in self.template["fields"].items()
        }
        self._parser = _create_parser({**self.template, "fields": fields, "defaults": {}}, self.prompt)

    def parse_reply(self) -> Parse[None]:
        scanner, has_output = self.scanner, False
        while (yield from scanner.peek()):
            has_output |= self._handle_events(
                self._parser.feed(scanner.read_chunk("").translate(scanner.spellings))
            )
        events = self._parser.feed(scanner.stop_token or "") + self._parser.finalize()[1]
        if not (self._handle_events(events) or has_output):
            self.write_content(scanner.text)

    def _handle_events(self, events: list[dict[str, Any]]) -> bool:
        has_output, stop_token = False, self.scanner.stop_token or ""
        for event in events:
            if event["type"] != ("region_close" if event["field"] == "tool_calls" else "region_chunk"):
                continue
            has_output = True
            if event["field"] != "tool_calls":
                write = self.write_reasoning if event["field"] in REASONING_FIELDS else self.write_content
                write(event["text"].removesuffix(stop_token))
                continue
            try:
                for name, arguments in self._parse_calls(*event["value"]):
                    self.writer.add_call(name, arguments)
            except (ValueError, KeyError, TypeError, RecursionError):
                self.write_content("".join(event["value"]).removesuffix(stop_token))
        return has_output

    def _parse_calls(self, opening: str, body: str, closing: str) -> list[tuple[str, str]]:
        import regex  # the patterns have its syntax

        field = self.template["fields"]["tool_calls"]
        close_pattern, content_args = _get_pattern(field, "close"), dict(field.get("content_args", {}))
        require(closing or not close_pattern or close_pattern.endswith(("$", r"\Z")))
        # transformers skips text that `tag_pattern` does not match, and reads past a missing closing tag.
        tag = regex.compile(content_args.get("tag_pattern", "(?s:.+)"), regex.DOTALL)
        has_tags = "tag_pattern" in content_args
        require(not _SEPARATORS.sub("", tag.sub("", body)))
        require(not (has_tags and any(tag.search(match[0], 1) for match in tag.finditer(body))))
        is_untyped = has_tags and "value_parser_by" not in content_args
        if is_untyped:
            content_args.pop("value_parser", None)
        fields = {"tool_calls": {**field, "content_args": content_args, "repeats": True}}
        parser = _create_parser({"start_anchor": "\0", "fields": fields}, "")
        parser.feed(opening + body + closing)
        values = parser.finalize()[0]["tool_calls"]
        calls = [
            split_call_object(call)
            for value in values
            for call in (value if isinstance(value, list) else [value])
        ]
        return [(name, self._convert_types(name, text) if is_untyped else text) for name, text in calls]

    def _convert_types(self, name: str, arguments: str) -> str:
        """Give the values of tags the types that the tool's schema requires."""
        schema, values = self.options.schemas.get_tool_schema(name), json.loads(arguments)
        for key, text in values.items():
            scanner, fragments = self.scanner.copy_with_text(str(text)), []
            with suppress(MalformedCallError):
                next(ValueParser(scanner, fragments.append).parse_value(JSON), None)
                value = json.loads("".join(fragments))
                require(scanner.position == len(scanner.text) and not isinstance(value, str))
                if "string" not in schema.get_argument_types(key) or schema.accepts_argument(key, value, {}):
                    values[key] = value
        return json.dumps(values, ensure_ascii=False, allow_nan=False)


def _create_parser(template: dict[str, Any], prompt: str) -> Any:
    with require_packages("Parsing this model's response_template", "transformers"):
        from transformers.utils.chat_parsing import ResponseParser
    try:
        return ResponseParser(template, prompt)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The model's response_template is invalid ({error}). Repair it, or remove it."
        ) from error


def _convert_to_text_field(name: str, field: Mapping[str, Any]) -> dict[str, Any]:
    text_field = {"content": "text", "content_args": {"strip": False}, "repeats": True}
    if name != "tool_calls":
        markers = ("open", "open_pattern", "close", "close_pattern")
        return text_field | {key: field[key] for key in markers if key in field} | {"transform": "{content}"}
    return text_field | {
        "open_pattern": f"(?P<opening>{_get_pattern(field, 'open') or '(?!)'})",
        "close_pattern": rf"(?P<closing>{_get_pattern(field, 'close') or '(?!)'}|\Z)",
        "transform": ["{opening}", "{content}", "{closing}"],
    }


def _get_pattern(field: Mapping[str, Any], side: str) -> str:
    literals = field.get(side, [])
    literals = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
    return field.get(f"{side}_pattern") or "|".join(map(re.escape, literals))
