"""Builds a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from itertools import count

from ...custom_ops.errors import InputError
from ..tokenization.escaping import compile_alternation

MAX_RULE_COUNT, MAX_GRAMMAR_LENGTH = 10_000, 2_000_000
MAX_LITERAL_LENGTH = 10_000  # llguidance walks the rest of a forced literal at every step
MAX_SET_SIZE = 64  # the bits of a rule's parameter
ANY_TEXT = "/(?s:.*)/"


class GrammarBuilder:
    """Methods return an expression, and add the rules that it refers to.

    The lexer takes the longest match and cannot backtrack. So text and its terminator form one terminal.
    """

    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._marker_tokens, self._marker_pattern = marker_tokens, compile_alternation(marker_tokens)
        self._names: dict[tuple[str, str], str] = {}
        self._length, self._reserved_indices = 0, count()

    def reserve_name(self) -> str:
        return f"value{next(self._reserved_indices)}"

    def define_rule(self, name: str, expression: str) -> None:
        self.rules.append(f"{name}: {expression}")
        self._length += len(expression)
        if len(self.rules) > MAX_RULE_COUNT or self._length > MAX_GRAMMAR_LENGTH:
            raise InputError(
                f"The grammar of the request's schemas exceeds {MAX_RULE_COUNT:,} rules or "
                f"{MAX_GRAMMAR_LENGTH:,} characters. Simplify them."
            )

    def add_rule(self, expression: str, prefix: str = "rule") -> str:
        if (prefix, expression) not in self._names:
            name = self._names[prefix, expression] = f"{prefix}{len(self.rules)}"
            self.define_rule(name, expression)
        return self._names[prefix, expression]

    def add_terminal(self, expression: str) -> str:
        return self.add_rule(expression, "TERMINAL")

    def split_marker(self, marker: str) -> tuple[str, str]:
        """The plain text before the first special token, and the rest."""
        plain_text = self._marker_pattern.split(marker)[0]
        return plain_text, marker.removeprefix(plain_text)

    def build_marker(self, marker: str) -> str:
        pieces = enumerate(self._marker_pattern.split(marker))
        return " ".join(
            f"<[{self._marker_tokens[p]}]>" if index % 2 else quote(p) for index, p in pieces if p
        )

    def build_text_until(self, end: str, text: str = ANY_TEXT, is_lazy: bool = False) -> str:
        """`text`, up to and including the first occurrence of `end`.

        `is_lazy` ends the terminal at its first match. A length bound needs it: its intersection with a
        complement exceeds the lexer's limits.
        """
        plain_text, rest = self.split_marker(end)
        expression = f"({text}) {quote(plain_text)}" if plain_text else text
        if is_lazy and not rest:
            name = self.reserve_name()
            self.define_rule(f"{name}[lazy]", self.add_terminal(expression))
            return name
        if not rest:
            expression = f"({expression}) & ~({ANY_TEXT} {quote(end.lstrip())} /(?s:.+)/)"
        return f"{self.add_terminal(expression)} {self.build_marker(rest)}"

    def build_subset(
        self,
        elements: Sequence[str],
        required_count: int,
        others: str | None,
        separator: str,
        bounds: tuple[int, int | None],
    ) -> str:
        """Distinct `elements` in any order, of which the first are required, with any number of `others`."""
        first, rest = f"first{len(self.rules)}", f"rest{len(self.rules)}"
        choices = [f"{element} {rest}::set_bit({i}) %if bit_clear({i})" for i, element in enumerate(elements)]
        self.define_rule(f"{first}::_", " | ".join([*choices, *([f"{others} {rest}::_"] if others else [])]))
        min_count = 0 if others else bounds[0]
        may_end = f"bit_count_ge(_, {min_count})"
        may_end = f"and({may_end}, is_ones([0:{required_count}]))" if required_count else may_end
        max_count = len(elements) if bounds[1] is None else min(len(elements), bounds[1])
        condition = "" if others else f"%if bit_count_lt(_, {max_count})"
        self.define_rule(f"{rest}::_", f'"" %if {may_end} | {separator} {first}::_ {condition}')
        return f"{first}::0x0" if required_count or bounds[0] else f"({first}::0x0)?"


def quote(text: str) -> str:
    if len(text) > MAX_LITERAL_LENGTH:
        raise InputError(f"A name or constant in a schema exceeds {MAX_LITERAL_LENGTH:,} characters.")
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def repeat(expression: str, min_count: int, max_count: int | None) -> str:
    return (
        '""' if max_count == 0 else f"({expression}){{{min_count},{'' if max_count is None else max_count}}}"
    )


def build_list(element: str, separator: str, min_count: int, max_count: int | None) -> str:
    rest = repeat(f"{separator} {element}", max(min_count - 1, 0), max_count and max_count - 1)
    return '""' if max_count == 0 else f"({element} {rest}){'' if min_count else '?'}"
