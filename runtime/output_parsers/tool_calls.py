"""Parses tool calls by the templates of a `ToolCallFormat`."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..tokenization.messages import get_function
from .call_writer import ToolCallWriter
from .formats import JSON, ToolCallFormat, fill_template
from .options import RequestOptions
from .scanner import TOKENS, Parse, Scanner, list_irregular_names
from .tagged_arguments import TaggedArgumentsParser
from .values import MalformedCallError, ValueParser, require

_CALL_KEYS = {"name", "arguments", "parameters", "id", "type", "index"}


@dataclass(frozen=True)
class CallStart:
    """One way to start a list of calls."""

    opening: str  # the wrapper's template before $calls
    head: str  # the call's template before its arguments
    tails: list[str]  # the alternatives after them
    is_object: bool  # the call is an $object
    is_marked: bool  # it starts with a marker, so it cannot be ordinary text


class ToolCallParser:
    def __init__(self, scanner: Scanner, format: ToolCallFormat, options: RequestOptions) -> None:
        self._scanner, self._format, self._options = scanner, format, options
        self._known_names = list_irregular_names(options.callable_functions)
        tails: dict[tuple[str, bool], list[str]] = {}
        for template in (*format.calls, *format.recovered_calls):
            head, field, tail = re.split(r"(\$arguments|\$object)", template)
            tails.setdefault((head, field == "$object"), []).append(tail)
        wrappers = [wrapper.split("$calls") for wrapper in (*format.wrappers, *format.recovered_wrappers)]
        self._closings = sorted({closing for _, closing in wrappers if closing}, key=len, reverse=True)
        self._starts = [
            CallStart(opening, head, head_tails, is_object, self._is_marked(opening, head))
            for opening in dict.fromkeys([*(opening for opening, _ in wrappers), ""])
            for (head, is_object), head_tails in tails.items()
        ]
        self._heads = [head for head, is_object in tails if not is_object]
        self.first_characters = scanner.get_first_characters([s.opening + s.head + "{" for s in self._starts])

    def match_start(
        self, is_leading: bool, allows_unmarked: bool
    ) -> Parse[tuple[CallStart, dict[str, str]] | None]:
        """An unmarked start must lead the answer, or else start a line and have a tag."""
        scanner = self._scanner
        is_line_start = scanner.text[scanner.position - 1 : scanner.position] == "\n"

        def is_allowed(start: CallStart) -> bool:
            has_tag = "<" in start.opening + start.head + start.tails[0]
            is_possible = allows_unmarked and not (start.opening + start.head).startswith("$")
            return start.is_marked or (is_possible and (is_leading or (is_line_start and has_tag)))

        return self._match_first(list(filter(is_allowed, self._starts)), has_opening=True)

    def parse_calls(
        self, start: CallStart, fields: dict[str, str], position: int, writer: ToolCallWriter
    ) -> Parse[str]:
        """Parse the list that `match_start` matched at `position`. Return the text of a malformed call."""
        scanner, is_marked = self._scanner, start.is_marked
        next_starts = [
            s for s in self._starts if s.opening == start.opening and (s.opening or self._closings)
        ]
        while True:
            try:
                yield from self._parse_call(start, fields, is_marked, writer)
            except MalformedCallError:
                writer.abort_call()
                if not is_marked and (
                    start.is_object or fields["name"] not in self._options.callable_functions
                ):
                    scanner.position = position + 1  # ordinary text, which may contain a call
                return scanner.text[position : scanner.position]
            position = scanner.position
            yield from scanner.skip_whitespace()
            if (yield from scanner.match_any(self._closings)):
                return ""
            yield from scanner.accept(",")
            yield from scanner.skip_whitespace()
            if not (match := (yield from self._match_first(next_starts, has_opening=False))):
                scanner.position = position
                return ""
            start, fields = match

    def _is_marked(self, opening: str, head: str) -> bool:
        templates = self._format.wrappers if opening else self._format.calls
        is_canonical = any(template.startswith(f"{opening or head}$") for template in templates)
        text = self._scanner.encode_marker(opening + head)
        return bool(re.match(f"<?[{TOKENS}]", text)) or (is_canonical and text.startswith(("<", "[")))

    def _match_first(
        self, starts: Sequence[CallStart], has_opening: bool
    ) -> Parse[tuple[CallStart, dict[str, str]] | None]:
        scanner, position = self._scanner, self._scanner.position
        for start in starts:
            template = start.opening + start.head if has_opening else start.head
            if (fields := (yield from scanner.match(template, self._known_names))) is not None:
                if template:
                    yield from scanner.skip_whitespace()
                # `"arguments"` with a value other than an object is left to an $object.
                if not (start.is_object or start.head.endswith(": ")) or (yield from scanner.peek()) == "{":
                    return start, fields
            scanner.position = position
        return None

    def _parse_call(
        self, start: CallStart, fields: dict[str, str], is_marked: bool, writer: ToolCallWriter
    ) -> Parse[None]:
        scanner, id_template, functions = (
            self._scanner,
            self._format.id_template,
            self._options.callable_functions,
        )
        require(functions and (is_marked or start.is_object or fields["name"] in functions))
        try:
            if start.is_object:
                yield from self._parse_object_call(is_marked, writer)
            else:
                call_id = id_template and fill_template(id_template, **fields)
                writer.start_call(fields["name"], call_id)
                yield from self._parse_arguments(fields["name"], start.tails, writer)
            yield from scanner.skip_whitespace()
            require((yield from scanner.match_any(start.tails)))
            if start.tails == [""] and not self._closings:  # only a marker or the end may follow
                character = yield from scanner.peek()
                require(character in "[" or ord(character) in scanner.spellings)
        except MalformedCallError:
            # Skip the rest of the call, so that no part of its arguments is parsed as a call.
            end_marker = start.tails[0].split()[-1:]
            while is_marked and end_marker and (yield from scanner.peek()):
                if (yield from scanner.match_any(end_marker)):
                    break
                scanner.read_chunk(scanner.get_first_characters(end_marker))
            raise
        writer.commit_call()

    def _parse_arguments(self, name: str, tails: list[str], writer: ToolCallWriter) -> Parse[None]:
        syntax, scanner = self._format.syntax, self._scanner
        if syntax == JSON:
            return ValueParser(scanner, writer.write, has_python_escapes=False).parse_object(syntax)
        schema = self._options.schemas.get_tool_schema(name)
        keys = list_irregular_names(schema.property_names)
        if syntax.text_member:
            return TaggedArgumentsParser(
                scanner, writer, syntax, schema, keys, self._heads, tails
            ).parse_arguments()
        return ValueParser(scanner, writer.write, keys).parse_object(syntax)

    def _parse_object_call(self, is_marked: bool, writer: ToolCallWriter) -> Parse[None]:
        fragments: list[str] = []
        yield from ValueParser(self._scanner, fragments.append, has_python_escapes=False).parse_object(JSON)
        name, arguments = split_call_object(call := json.loads("".join(fragments)))
        require(get_function(call).keys() <= _CALL_KEYS)  # any other key may be a misplaced argument
        require(is_marked or name in self._options.callable_functions)
        writer.start_call(name)
        writer.write(arguments)


def split_call_object(call: Any) -> tuple[str, str]:
    """The name and the JSON arguments of a call that has, or lacks, OpenAI's wrapper."""
    function = get_function(call)
    require(isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"])
    arguments = function.get("arguments", function.get("parameters", {} if len(function) == 1 else None))
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (function["name"] + text).encode()  # JSON can contain an unpaired surrogate
    except (ValueError, TypeError, RecursionError) as error:
        raise MalformedCallError from error
    require(isinstance(arguments, dict))
    return function["name"], text
