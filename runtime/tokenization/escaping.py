"""Prevents the text of a message from being encoded as special tokens.

Before the template runs, each special token in a message is replaced by a placeholder. Afterwards the
placeholders are encoded as ordinary text, so only the template's own output contains special tokens.
"""

import os
import re
from collections.abc import Collection, Iterator
from typing import Any

# Letters and digits pass unchanged through a template's `tojson` and `trim`. The key is unpredictable.
_KEY = f"q{os.urandom(8).hex()}"
_PLACEHOLDER = re.compile(rf"{_KEY}(\d+)q", re.IGNORECASE)


def compile_alternation(texts: Collection[str]) -> re.Pattern[str]:
    """A pattern that matches and captures the longest of `texts`."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


class Escaper:
    def __init__(self, special_tokens: Collection[str], data: Any) -> None:
        """For `data` and its parts. A tokenizer may have thousands of special tokens; `data` contains few."""
        text = "".join(_iterate_strings(data))
        self._tokens = [token for token in special_tokens if token in text]
        self._pattern = compile_alternation(self._tokens)

    def escape(self, value: Any, exempt: Collection[str] = ()) -> Any:
        if not self._tokens:
            return value
        if isinstance(value, dict):
            return {self.escape(key, exempt): self.escape(item, exempt) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item, exempt) for item in value]
        if not isinstance(value, str):
            return value
        return self._pattern.sub(
            lambda match: match[0] if match[0] in exempt else f"{_KEY}{self._tokens.index(match[0])}q", value
        )

    def split(self, rendered: str) -> list[str]:
        """The template's text at even indices, and the escaped tokens at odd indices."""
        pieces = _PLACEHOLDER.split(rendered)
        pieces[1::2] = [self._tokens[int(index)] for index in pieces[1::2]]
        return pieces


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)
