"""Parses arguments that are written as XML-like tags, in which strings have no quotes or escapes."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .call_writer import ToolCallWriter
from .formats import JSON, ObjectSyntax
from .scanner import MAX_FIELD_LENGTH, Parse, Scanner
from .values import MalformedCallError, ValueParser, escape_text, require

if TYPE_CHECKING:
    from .schemas import Schema

_TAG_KEY = re.compile(r"""(?<![\w.-])([\w.-]++)(?=["'<>]|$)""")


@dataclass
class TaggedArgumentsParser:
    """A value ends at a closing tag only if another argument or the end of the call follows that tag."""

    scanner: Scanner
    writer: ToolCallWriter
    syntax: ObjectSyntax
    schema: "Schema"
    known_keys: Sequence[str]
    call_heads: Sequence[str]  # the templates before and after $arguments
    call_tails: Sequence[str]
    _embedded_keys: set[str] = field(default_factory=set)  # those of opening tags inside values

    def __post_init__(self) -> None:
        self._json_opening, self._closing = self.syntax.member.split("$value")
        self._text_opening = (self.syntax.text_member or "").split("$value")[0]

    def parse_arguments(self) -> Parse[None]:
        keys, ambiguous_values, writer = set(), {}, self.writer
        writer.write("{")
        while opening := (yield from self._match_opening()):
            key, template = opening
            require(key not in keys)
            keys.add(key)
            yield from self.scanner.accept(template[len(template.rstrip()) :])
            if ambiguous_value := (yield from self._parse_argument(key, template)):
                ambiguous_values[key] = ambiguous_value
        arguments = json.loads(writer.arguments + "}")
        # An argument that is absent, and whose tag is inside a value, has a missing or malformed tag.
        require(self._embedded_keys.union(*map(self._find_malformed_keys, arguments.values())) <= keys)
        for key, (text, value) in ambiguous_values.items():
            is_valid = self.schema.accepts_argument(key, json.loads(value), arguments)
            self._write_key(key)
            writer.write(value if is_valid else f'"{escape_text(text)}"')
        writer.write("}")

    def _find_malformed_keys(self, value: object) -> set[str]:
        """The schema's keys that a tag of any form names directly after a closing tag inside `value`."""
        parts = value.split(self._closing.strip())[1:] if isinstance(value, str) else []
        lines = [part.lstrip().partition("\n")[0][:MAX_FIELD_LENGTH] for part in parts]
        keys = {key for line in lines if "<" in line for key in _TAG_KEY.findall(line)}
        return keys & self.schema.property_names

    def _parse_argument(self, key: str, opening: str) -> Parse[tuple[str, str] | None]:
        """Write the argument, or return it as text and as JSON if its type depends on the other arguments."""
        scanner, start = self.scanner, self.scanner.position
        is_typed = self._json_opening != self._text_opening
        types = {"string"} if is_typed and opening == self._text_opening else set()
        types = types if is_typed else self.schema.get_argument_types(key)
        if "string" not in types:
            yield from scanner.skip_whitespace()
        container_type = {"{": "object", "[": "array"}.get((yield from scanner.peek()))
        if "string" not in types and (is_typed or container_type):
            self._write_key(key)
            yield from ValueParser(scanner, self.writer.write).parse_value(JSON)
            yield from scanner.skip_whitespace()
            require((yield from self._match_end()))
            return None
        may_be_json = container_type in types if container_type else types != {"string"}
        if may_be_json and (parsed := (yield from self._try_json(is_exact="string" in types))):
            if "string" in types and len(self.schema.variants) > 1:
                return parsed
            if "string" not in types or self.schema.accepts_argument(key, json.loads(parsed[1]), {}):
                self._write_key(key)
                self.writer.write(parsed[1])
                return None
        scanner.position = start
        self._write_key(key)
        yield from self._parse_text()
        return None

    def _try_json(self, is_exact: bool) -> Parse[tuple[str, str] | None]:
        """The text and its JSON. If `is_exact`, only for a non-string that a chat template would write so."""
        scanner, start, fragments = self.scanner, self.scanner.position, []
        if is_exact and (yield from scanner.peek()) in "\"'":
            return None
        try:
            yield from ValueParser(scanner, fragments.append).parse_value(JSON)
            text, value = (
                scanner.text[start : scanner.position].translate(scanner.spellings),
                "".join(fragments),
            )
            if not is_exact:
                yield from scanner.skip_whitespace()
            elif text != str(json.loads(value)):
                json.loads(text)
        except (MalformedCallError, json.JSONDecodeError):
            return None
        return (text, value) if (yield from self._match_end()) else None

    def _parse_text(self) -> Parse[None]:
        scanner, call_starts = self.scanner, [head + self._text_opening for head in self.call_heads]
        stop_characters = "\n" + scanner.get_first_characters(
            [self._closing, self._text_opening, *call_starts]
        )
        self.writer.write('"')
        while not (yield from self._match_end()):
            # A call inside a value cannot be distinguished from the next call after a missing closing tag.
            require((yield from scanner.peek()) and not (yield from scanner.match_any(call_starts)))
            start = scanner.position
            if (opening := (yield from self._match_opening(skips_whitespace=False))) and self.schema.declares(
                opening[0]
            ):
                self._embedded_keys.add(opening[0])
            scanner.position = start
            self.writer.write(escape_text(scanner.read_chunk(stop_characters).translate(scanner.spellings)))
        self.writer.write('"')

    def _match_opening(self, skips_whitespace: bool = True) -> Parse[tuple[str, str] | None]:
        """The key and the template of an opening tag."""
        if skips_whitespace:
            yield from self.scanner.skip_whitespace()
        for template in {self._text_opening, self._json_opening}:
            if fields := (yield from self.scanner.match(template, self.known_keys)):
                key, bare_key, names = fields["key"], fields["key"].strip("\"' "), self.schema.property_names
                return bare_key if bare_key in names and key not in names else key, template
        return None

    def _match_end(self) -> Parse[bool]:
        scanner, start = self.scanner, self.scanner.position
        yield from scanner.accept(self._closing.removesuffix(self._closing.lstrip()))
        if (yield from scanner.match(self._closing)) is not None:
            end = scanner.position
            if (yield from self._match_opening()) or (yield from scanner.match_any(self.call_tails)):
                scanner.position = end
                return True
        scanner.position = start
        return False

    def _write_key(self, key: str) -> None:
        self.writer.write(f'{"" if self.writer.arguments == "{" else ", "}"{escape_text(key)}": ')
