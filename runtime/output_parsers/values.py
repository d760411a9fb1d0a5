"""Translates a value in JSON, Python or Gemma syntax to JSON, incrementally. Numbers keep their digits."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .formats import ObjectSyntax
from .scanner import MAX_FIELD_LENGTH, TOKENS, Parse, Scanner

MAX_VALUE_DEPTH = 60  # the call must still be accepted as part of a message
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,4299})(\.[0-9]+)?([eE][+-]?[0-9]+)?")  # `int` takes 4,300 digits
_CONSTANTS = {
    "true": "true",
    "false": "false",
    "null": "null",
    "True": "true",
    "False": "false",
    "None": "null",
}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGIT_COUNTS = {"x": 2, "u": 4, "U": 8}
_BARE_KEY_CHARACTER = rf"[^:=,(){{}}\[\]\"'\n{TOKENS}]"


class MalformedCallError(ValueError):
    """The text is not a valid tool call."""


def require(condition: object) -> None:
    if not condition:
        raise MalformedCallError


def escape_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


@dataclass(frozen=True)
class ValueParser:
    scanner: Scanner
    write: Callable[[str], object]  # receives the JSON fragments
    known_keys: Sequence[str] = ()
    has_python_escapes: bool = True  # in a JSON call, `\x41` is more often source code than the letter A

    def parse_value(self, syntax: ObjectSyntax, depth: int = 1) -> Parse[None]:
        scanner = self.scanner
        require(depth <= MAX_VALUE_DEPTH)
        if (character := (yield from scanner.peek())) == "{":
            yield from self.parse_object(syntax.nested_syntax, depth)
        elif (yield from scanner.accept("[")):
            self.write("[")
            yield from self._parse_elements("]", lambda: self.parse_value(syntax.nested_syntax, depth + 1))
            self.write("]")
        elif quote := (yield from self._match_quote(syntax)):
            self.write('"')
            yield from self._parse_string(quote, syntax, lambda text: self.write(escape_text(text)))
            self.write('"')
        else:
            literal = yield from scanner.read_run(r"[\w.+-]")
            require(character and (literal in _CONSTANTS or _NUMBER.fullmatch(literal)))
            self.write(_CONSTANTS.get(literal, literal))

    def parse_object(self, syntax: ObjectSyntax, depth: int = 0) -> Parse[None]:
        keys = set()

        def parse_member() -> Parse[None]:
            key = yield from self._parse_key(syntax)
            require(key not in keys)
            keys.add(key)
            self.write(f'"{escape_text(key)}": ')
            yield from self.scanner.skip_whitespace()
            yield from self.parse_value(syntax, depth + 1)

        require((yield from self.scanner.accept(syntax.brackets[0])))
        self.write("{")
        yield from self._parse_elements(syntax.brackets[1], parse_member)
        self.write("}")

    def _parse_elements(self, closing_bracket: str, parse_element: Callable[[], Parse[None]]) -> Parse[None]:
        scanner, separator = self.scanner, ""
        yield from scanner.skip_whitespace()
        while not (yield from scanner.accept(closing_bracket)):
            self.write(separator)
            yield from parse_element()
            yield from scanner.skip_whitespace()
            require((yield from scanner.accept(",")) or (yield from scanner.peek()) == closing_bracket)
            yield from scanner.skip_whitespace()
            separator = ", "

    def _parse_key(self, syntax: ObjectSyntax) -> Parse[str]:
        scanner, parts = self.scanner, []
        assignment = "=" if "=" in syntax.member else ":"
        for key in self.known_keys if syntax.member.startswith("$key") else ():
            for spelling in (key, scanner.encode_marker(key)):
                if (yield from scanner.accept(spelling + assignment)):
                    return key
        if quote := (yield from self._match_quote(syntax)):
            yield from self._parse_string(quote, syntax, parts.append)
            yield from scanner.skip_whitespace()
        else:
            parts.append((yield from scanner.read_run(_BARE_KEY_CHARACTER, MAX_FIELD_LENGTH)).rstrip())
        require((yield from scanner.accept(assignment)))
        return "".join(parts)

    def _match_quote(self, syntax: ObjectSyntax) -> Parse[str | None]:
        for quote in ('"""', "'''", '"', "'", self.scanner.encode_marker(syntax.quote)):
            if (yield from self.scanner.accept(quote)):
                return quote
        return None

    def _parse_string(self, quote: str, syntax: ObjectSyntax, write: Callable[[str], object]) -> Parse[None]:
        scanner, has_escapes = self.scanner, quote[0] in "\"'"
        while True:
            require((yield from scanner.peek()))
            start = scanner.position
            if (yield from scanner.accept(quote)):
                if has_escapes:
                    return
                yield from scanner.skip_whitespace()
                if (character := (yield from scanner.peek())) in ",:]}":
                    return
                # The quote is part of the text, unless a closing quote or a comma before it is missing.
                previous = scanner.text[max(start - MAX_FIELD_LENGTH, 0) : start].rstrip()
                require(not previous.endswith((":", "[", ",")) and character != quote[0])
                write(scanner.text[start : scanner.position].translate(scanner.spellings))
            elif has_escapes and (yield from scanner.accept("\\")):
                write((yield from self._parse_escape(keeps_unknown=quote[0] == "'" or syntax.quote == "'")))
            else:
                write(scanner.read_chunk(quote[0] + "\\").translate(scanner.spellings))

    def _parse_escape(self, keeps_unknown: bool) -> Parse[str]:
        letter = yield from self.scanner.peek()
        if letter not in _ESCAPES and letter not in _HEX_DIGIT_COUNTS:
            require(keeps_unknown)  # as Python does
            return "\\"
        require(self.has_python_escapes or letter not in "xU")
        self.scanner.position += 1
        if letter in _ESCAPES:
            return _ESCAPES[letter]
        code = yield from self._parse_hex(_HEX_DIGIT_COUNTS[letter])
        if 0xD800 <= code < 0xDC00 and (yield from self.scanner.accept("\\u")):
            low_code = yield from self._parse_hex(4)
            require(0xDC00 <= low_code < 0xE000)
            code = 0x10000 + (code - 0xD800) * 0x400 + low_code - 0xDC00
        require(code < 0xD800 or 0xE000 <= code < 0x110000)
        return chr(code)

    def _parse_hex(self, digit_count: int) -> Parse[int]:
        digits = yield from self.scanner.read_run("[0-9a-fA-F]", digit_count)
        require(len(digits) == digit_count)
        return int(digits, 16)
