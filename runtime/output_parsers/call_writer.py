"""Assembles tool calls from JSON fragments, validates them, and emits them as deltas."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .options import RequestOptions
from .reply import Delta, ToolCallDelta
from .values import require

ID_LENGTH = 9  # Mistral's chat templates require it
# Shorter arguments are sent whole, so that a short malformed call emits no delta.
MIN_STREAMED_LENGTH = 100
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+("|\Z)')


@dataclass
class ToolCallWriter:
    options: RequestOptions
    prompt: Sequence[int]  # makes the ids differ between conversations
    output: Delta
    is_done: Callable[[], bool]  # whether the reply has ended, so that further calls are dropped
    call_count: int = 0
    arguments: str = ""  # of the current call
    violation: str | None = None  # of its schema, by the last call
    _name: str = ""
    _id: str | None = None
    _is_open: bool = False
    _delta_index: int = 0
    _sent_length: int = 0

    def start_call(self, name: str, call_id: str | None = None) -> None:
        """Raises MalformedCallError if the request rules out a call to `name`."""
        require(self.options.allows_call(name) and not self.is_done())
        self._name, self._id, self.arguments, self._is_open = name, call_id, "", True

    def add_call(self, name: str, arguments: str, call_id: str | None = None) -> None:
        if not self.is_done():
            self.start_call(name, call_id)
            self.write(arguments)
            self.commit_call()

    def write(self, fragment: str) -> None:
        self.arguments += fragment

    def flush(self) -> None:
        """Emit the new fragments. A trailing brace may be the final one, so it awaits `commit_call`."""
        if self._is_open and len(self.arguments) > MIN_STREAMED_LENGTH:
            self._emit(self.arguments[self._sent_length :].removesuffix("}"))

    def commit_call(self) -> None:
        """Raises MalformedCallError if the arguments violate a schema that the request enforces."""
        if self.options.enforces_schema(self._name):
            self.violation = self.options.schemas.get_tool_schema(self._name).find_violation(
                json.loads(self.arguments)
            )
            require(not self.violation)
        self._emit(self.arguments[self._sent_length :])
        function = {"name": self._name, "arguments": self.arguments}
        self.output.tool_calls.append({"id": self._id, "type": "function", "function": function})
        self.call_count += 1
        self._end_call()

    def abort_call(self) -> None:
        """End streamed arguments with an unmatched bracket, so that no JSON repair completes them."""
        if sent := self.arguments[: self._sent_length]:
            structure, quote, _ = _JSON_STRING.sub(lambda match: "" if match[1] else '"', sent).partition('"')
            self._emit(quote + "]" * (structure.count("[") - structure.count("]") + 1))
        self._end_call()

    def _emit(self, fragment: str) -> None:
        if self._id is None:
            identity = (self.prompt, self._delta_index, self._name, self.arguments[:MIN_STREAMED_LENGTH])
            self._id = hashlib.sha256(repr(identity).encode()).hexdigest()[:ID_LENGTH]
        if fragment:
            header = (None, None) if self._sent_length else (self._id, self._name)
            self.output.tool_call_deltas.append(ToolCallDelta(self._delta_index, *header, fragment))
            self._sent_length += len(fragment)

    def _end_call(self) -> None:
        self._delta_index += self._sent_length > 0
        self._sent_length, self._is_open = 0, False
