"""A cursor over text that arrives incrementally.

Parsing functions are generators that yield when they need more text, so no result depends on chunking.
Each special token is one surrogate code point, which decoded text never contains. A marker that the model
spells with ordinary tokens therefore stays text.
"""

import re
from collections.abc import Collection, Generator, Sequence
from copy import copy
from typing import TypeVar

from ..tokenization.escaping import compile_alternation

_Result = TypeVar("_Result")
Parse = Generator[None, None, _Result]

TOKENS = "\ud800-\udfff"  # for character classes
_FIRST_TOKEN_CODE, _TOKEN_CODE_COUNT = 0xD800, 0x800
MAX_FIELD_LENGTH = 1024
_ATOM = re.compile(r"\$[a-z]+|\w+|\S")
_FIELD_CHARACTERS = {"$name": rf"[^\s<>\[\]{{}}\"(:{TOKENS}]", "$index": "[0-9]", "$id": r"[\w-]"}
_EXCLUDED = {"$key": "", "$header": '"{='}  # these fields end at the next literal, and may be empty


class Scanner:
    def __init__(self, marker_tokens: Collection[str]) -> None:
        self.text, self.position, self.is_complete = "", 0, False
        self.stop_token: str | None = None  # its spelling, once the model has ended the output
        self.spellings: dict[int, str] = {}  # a table for `str.translate`
        self._characters: dict[str, str] = {}
        self._atoms: dict[str, list[str]] = {}
        self._marker_pattern = compile_alternation(marker_tokens)
        for token in marker_tokens:
            self.encode_token(token)

    def copy_with_text(self, text: str) -> "Scanner":
        """A scanner over a complete text with the same token characters."""
        scanner = copy(self)
        scanner.text, scanner.position, scanner.is_complete = text, 0, True
        return scanner

    def encode_token(self, spelling: str) -> str:
        """The token's character, or its spelling once all surrogates are assigned."""
        if spelling not in self._characters and len(self._characters) < _TOKEN_CODE_COUNT:
            code = _FIRST_TOKEN_CODE + len(self._characters)
            self._characters[spelling], self.spellings[code] = chr(code), spelling
        return self._characters.get(spelling, spelling)

    def encode_marker(self, marker: str) -> str:
        return self._marker_pattern.sub(lambda match: self._characters[match[0]], marker)

    def peek(self) -> Parse[str]:
        """The next character, or "" at the end of the output."""
        while self.position == len(self.text) and not self.is_complete:
            yield
        return self.text[self.position : self.position + 1]

    def accept(self, literal: str) -> Parse[bool]:
        while (actual := self.text[self.position : self.position + len(literal)]) != literal:
            if self.is_complete or not literal.startswith(actual):
                return False
            yield
        self.position += len(literal)
        return True

    def read_chunk(self, stop_characters: str) -> str:
        """One character, and the text that is available before the next of `stop_characters`."""
        start = self.position
        match = re.compile(f"[{re.escape(stop_characters)}]|\\Z" if stop_characters else r"\Z").search(
            self.text, start + 1
        )
        self.position = match.start() if match else start
        return self.text[start : self.position]

    def read_run(self, character_class: str, max_length: int = 2**30) -> Parse[str]:
        start, pattern = self.position, re.compile(f"{character_class}+")
        while (yield from self.peek()) and (
            match := pattern.match(self.text, self.position, start + max_length)
        ):
            self.position = match.end()
        return self.text[start : self.position]

    def skip_whitespace(self) -> Parse[str]:
        return self.read_run(r"\s")

    def match(self, template: str, known_values: Sequence[str] = ()) -> Parse[dict[str, str] | None]:
        """Consume `template`, with any whitespace between its parts, and return its fields.

        $name and $key may be one of `known_values` with any characters. Without a match, the position is
        unchanged.
        """
        if template not in self._atoms:
            self._atoms[template] = _ATOM.findall(self.encode_marker(template))
        return self._match_atoms(self._atoms[template], known_values)

    def _match_atoms(self, atoms: list[str], known_values: Sequence[str]) -> Parse[dict[str, str] | None]:
        start, fields = self.position, {}
        for index, atom in enumerate(atoms):
            if index and atom != "$key":
                yield from self.skip_whitespace()
            atom_start = self.position
            for value in known_values if atom in ("$name", "$key") else ():
                if (yield from self.accept(self.encode_marker(value))) or (yield from self.accept(value)):
                    yield from self.skip_whitespace()
                    if (rest := (yield from self._match_atoms(atoms[index + 1 :], ()))) is not None:
                        return fields | {atom[1:]: value} | rest
                    self.position = atom_start
            if atom[0] == "$":
                characters = (
                    _FIELD_CHARACTERS.get(atom) or f"[^\n{_EXCLUDED[atom]}{re.escape(atoms[index + 1][0])}]"
                )
                value = yield from self.read_run(characters, MAX_FIELD_LENGTH)
                fields[atom[1:]] = value.translate(self.spellings)
                is_match = bool(value) or atom not in _FIELD_CHARACTERS
            else:
                is_match = yield from self.accept(atom)
            if not is_match:
                self.position = start
                return None
        return fields

    def match_any(self, templates: Sequence[str]) -> Parse[bool]:
        for template in templates:
            if (yield from self.match(template)) is not None:
                return True
        return False

    def get_first_characters(self, templates: Sequence[str]) -> str:
        return "".join(self.encode_marker(template).lstrip()[:1] for template in templates)


def list_irregular_names(names: Collection[str]) -> list[str]:
    """The `known_values` among `names`: those that a delimiter could cut short. The longest is first."""
    return sorted((name for name in names if not re.fullmatch(r"[\w.-]*", name)), key=len, reverse=True)
