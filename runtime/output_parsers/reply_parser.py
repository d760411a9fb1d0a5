"""Splits a reply in a known format into reasoning, content and tool calls."""

from collections.abc import Callable
from dataclasses import dataclass

from .call_writer import ToolCallWriter
from .formats import OutputFormat
from .known_formats import BARE_JSON
from .options import RequestOptions
from .reply import Delta
from .scanner import Parse, Scanner
from .tool_calls import ToolCallParser


@dataclass
class ReplyParser:
    scanner: Scanner
    format: OutputFormat
    options: RequestOptions
    writer: ToolCallWriter
    write_content: Callable[[str], None]
    write_reasoning: Callable[[str], None]

    def __post_init__(self) -> None:
        calls = self.format.calls
        self._calls = ToolCallParser(self.scanner, calls, self.options) if calls else None
        self._call_characters = self._calls.first_characters if self._calls else ""
        self._allows_unmarked = bool(self.options.callable_functions) and (
            self.options.json_schema is None or calls is BARE_JSON
        )

    def parse_reply(self, is_reasoning: bool, has_answer: bool) -> Parse[None]:
        """The arguments describe the prompt's end. Inside the answer, reasoning markers are text."""
        scanner, reasoning = self.scanner, self.format.reasoning
        opens = [reasoning.open, *reasoning.other_opens] if reasoning else []
        skipped = [reasoning.close, reasoning.next_header, *reasoning.skipped] if reasoning else []
        skipped = list(filter(None, skipped))
        # In a series of messages, the end of one enables the markers again.
        message_ends = [reasoning.close] if reasoning and reasoning.next_header else []
        message_ends += reasoning.skipped if reasoning and not reasoning.next_header else []
        stop_characters = self._call_characters + scanner.get_first_characters(message_ends)
        fence_count = fence_position = 0
        if is_reasoning:
            yield from self._parse_reasoning()
        while (yield from scanner.peek()):
            if has_answer and self.options.json_schema is not None:
                self.write_content(scanner.read_chunk(""))
                continue
            whitespace = (
                "" if has_answer or self.format == OutputFormat() else (yield from scanner.skip_whitespace())
            )
            position, character = scanner.position, (yield from scanner.peek())
            if not has_answer:
                fence_count, fence_position = 0, position
            if self._calls and character in self._call_characters:
                fence_count += scanner.text.count("```", fence_position, position)
                fence_position = position
                allows_unmarked = self._allows_unmarked and fence_count % 2 == 0
                if start := (yield from self._calls.match_start(not has_answer, allows_unmarked)):
                    if has_answer and (yield from self._skip_quoted_call(position, fence_count % 2 == 1)):
                        self.write_content(scanner.text[position : scanner.position])
                        continue
                    if text := (yield from self._calls.parse_calls(*start, position, self.writer)):
                        self.write_content(whitespace + text)
                    has_answer, fence_position = has_answer or bool(text), scanner.position
                    continue
            if not has_answer and (yield from scanner.match_any(opens)):
                yield from self._parse_reasoning()
            elif (yield from scanner.match_any(message_ends if has_answer else skipped)):
                has_answer = has_answer and not (reasoning and reasoning.next_header)
            else:
                self.write_content(whitespace + scanner.read_chunk(stop_characters))
                has_answer = True

    def _skip_quoted_call(self, call_position: int, is_fenced: bool) -> Parse[bool]:
        """Consume the rest of a Markdown code block or code span around the call, if the reply closes it."""
        scanner, start = self.scanner, self.scanner.position
        if is_fenced or scanner.text.endswith((" `", "\n`"), 0, call_position):
            delimiter = "\n```" if is_fenced else "`"
            while (yield from scanner.peek()):
                if (yield from scanner.accept(delimiter)):
                    return True
                scanner.read_chunk(delimiter[0])
        scanner.position = start
        return False

    def _parse_reasoning(self) -> Parse[None]:
        """From its first call on, the reasoning is withheld: the model may have forgotten to close it."""
        scanner, reasoning = self.scanner, self.format.reasoning
        assert reasoning
        close, withheld_position = scanner.encode_marker(reasoning.close), None
        headers = list(filter(None, (reasoning.next_header, reasoning.answer_header)))
        stop_characters = close[0] + self._call_characters + scanner.get_first_characters(headers)
        while (character := (yield from scanner.peek())) and not (yield from scanner.accept(close)):
            position = scanner.position
            if withheld_position is None and (yield from scanner.match_any(headers)):  # `close` is missing
                return
            may_call = self.options.callable_functions and character in self._call_characters
            if withheld_position is None and may_call and self._calls:
                withheld_position = position if (yield from self._calls.match_start(False, True)) else None
                scanner.position = position
            text = scanner.read_chunk(stop_characters)
            if withheld_position is None:
                self.write_reasoning(text)
        if withheld_position is not None:
            end = scanner.position
            text = scanner.text[withheld_position:end].removesuffix(close)
            yield from scanner.skip_whitespace()
            ends_turn = not (yield from scanner.peek()) and scanner.stop_token is not None
            scanner.position = end
            self.write_reasoning(self._recover_calls(text) if ends_turn else text)

    def _recover_calls(self, text: str) -> str:
        """Emit the calls with which `text` ends, and return the text before them."""
        scanner, output, end = self.scanner.copy_with_text(text), Delta(), 0

        def discard_calls(content: str) -> None:
            nonlocal end
            if content.strip():
                output.tool_calls.clear()
                end = scanner.position

        format, writer = OutputFormat(calls=self.format.calls), ToolCallWriter(self.options, (), output, bool)
        parser = ReplyParser(scanner, format, self.options, writer, discard_calls, discard_calls)
        next(parser.parse_reply(is_reasoning=False, has_answer=False), None)
        for call in output.tool_calls:
            has_own_id = format.calls and format.calls.id_template
            self.writer.add_call(
                call["function"]["name"], call["function"]["arguments"], call["id"] if has_own_id else None
            )
        return text[:end] if output.tool_calls else text
