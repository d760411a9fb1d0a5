"""A JSON schema validator whose time is bounded, and which never retrieves a remote reference."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from referencing import Registry

from ...custom_ops.errors import InputError

MAX_SCHEMA_SECONDS = 3.0
MAX_PATTERN_SIZE, MAX_PATTERN_DEPTH = 10_000, 32
_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\{([0-9]+)(?:,[0-9]*)?\}|.", re.DOTALL)
_CHECKED_FORMATS = ("date", "email", "ipv4", "ipv6", "uuid")  # those that need no further package


class TimeBudget:
    """The CPU time that one request may spend on its schemas. Only time inside `with` blocks counts."""

    def __init__(self) -> None:
        self._remaining_seconds, self._start_time, self._depth = MAX_SCHEMA_SECONDS, 0.0, 0

    def __enter__(self) -> None:
        self._start_time = self._start_time if self._depth else time.thread_time()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        self._remaining_seconds -= 0 if self._depth else time.thread_time() - self._start_time

    def check(self) -> float:
        """Return the remaining seconds, or raise InputError."""
        seconds = self._remaining_seconds - (time.thread_time() - self._start_time)
        if seconds <= 0:
            raise self._create_error()
        return seconds

    def search(self, pattern: str, text: str) -> bool:
        try:
            return bool(regex.search(pattern, text, timeout=self.check(), concurrent=True))
        except (TimeoutError, MemoryError) as error:
            raise self._create_error() from error

    def _create_error(self) -> InputError:
        return InputError(
            f"The request's schemas take more than {MAX_SCHEMA_SECONDS:g} s of CPU time. Simplify them."
        )


def check_pattern(pattern: str, budget: TimeBudget) -> str | None:
    """Why `pattern` is refused. Regex engines unroll a minimum count, so nested counts multiply."""
    budget.check()
    sizes, last_size = [0], 0  # of each open group, and of the last element
    for match in _PATTERN_TOKEN.finditer(pattern[: MAX_PATTERN_SIZE + 1]):
        if match[0] == "(":
            sizes.append(0)
        elif match[1] or match[0] == "+":
            factor = max(int(match[1][:9]), 1) if match[1] else 2
            sizes[-1], last_size = sizes[-1] + last_size * (factor - 1), last_size * factor
        else:
            last_size = sizes.pop() if match[0] == ")" and len(sizes) > 1 else 1
            sizes[-1] += last_size
        if max(sum(sizes), len(pattern)) > MAX_PATTERN_SIZE or len(sizes) > MAX_PATTERN_DEPTH:
            return f"exceeds {MAX_PATTERN_SIZE:,} unrolled characters or {MAX_PATTERN_DEPTH} nested groups"
    if re.search(
        r"\(\?[\w-]*[xV]|\(\?#", pattern
    ):  # comments and nested sets could hide a group from the loop
        return "has a comment, or a flag that JSON Schema lacks"
    try:
        regex.compile(pattern)
    except (regex.error, ValueError, RecursionError, OverflowError) as error:
        return f"is not a valid regular expression ({error})"
    return None


def create_validator(targets: Mapping[str, Any], budget: TimeBudget) -> Any:
    """`targets` maps each `$ref` to its subschema."""

    def validate_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
        if isinstance(value, str) and not budget.search(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def validate_multiple(validator: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
        if type(value) in (int, float) and Fraction(repr(value)) % Fraction(repr(step)):  # in decimal
            yield ValidationError(f"{value!r} is not a multiple of {step!r}")

    def validate_matching(
        validator: Any, patterns: Any, value: Any, schema: Any
    ) -> Iterator[ValidationError]:
        for key in value if isinstance(value, dict) else ():
            for pattern in (pattern for pattern in patterns if budget.search(pattern, key)):
                yield from validator.descend(value[key], patterns[pattern], path=key)

    def validate_additional(
        validator: Any, subschema: Any, value: Any, schema: Any
    ) -> Iterator[ValidationError]:
        for key in value if isinstance(value, dict) else ():
            is_matched = any(budget.search(pattern, key) for pattern in schema.get("patternProperties", ()))
            if not is_matched and key not in schema.get("properties", ()):
                yield from validator.descend(value[key], subschema, path=key)

    def add_budget_check(validate: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: budget.check() and validate(*arguments)

    keywords = dict(Draft202012Validator.VALIDATORS) | {
        "$ref": lambda validator, reference, value, schema: validator.descend(value, targets[reference]),
        "pattern": validate_pattern,
        "multipleOf": validate_multiple,
        "patternProperties": validate_matching,
        "additionalProperties": validate_additional,
    }
    validator_class = validators.extend(
        Draft202012Validator, {k: add_budget_check(v) for k, v in keywords.items()}
    )
    return validator_class({}, registry=Registry(), format_checker=FormatChecker(_CHECKED_FORMATS))
