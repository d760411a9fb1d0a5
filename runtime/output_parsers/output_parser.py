"""Turns a reply's tokens into deltas, one token at a time."""

import json
from collections.abc import Sequence
from dataclasses import replace

from ...custom_ops.errors import InputError
from ..tokenization.detokenizer import Detokenizer
from ..tokenization.tokenizer import Tokenizer
from .call_writer import ToolCallWriter
from .channel import TextChannel
from .formats import OutputFormat
from .known_formats import BARE_JSON
from .options import RequestOptions
from .reply import Delta
from .reply_parser import ReplyParser
from .response_template import ResponseTemplateParser, apply_response_template
from .scanner import Scanner

PROMPT_END_TOKEN_COUNT = 64  # enough for any marker, even at one token per byte


class SchemaMismatchError(InputError):
    """A complete reply violates a schema keyword that the grammar cannot enforce."""


class OutputParser:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], options: RequestOptions, is_chat: bool
    ) -> None:
        """Unless `is_chat`, the tokens continue a text, in which nothing is a marker."""
        self._options, self._output, self._answer = options, Delta(), ""
        self.is_truncated = False  # a limit or a stop string ended a constrained reply early
        self.format = tokenizer.format if is_chat else OutputFormat()
        response_template = tokenizer.config.get("response_template") if is_chat else None
        if response_template:
            self.format, response_template = apply_response_template(response_template, self.format, options)
        # With an unknown format, a special token may be all that separates the parts of a reply.
        shows_all_tokens = self.format == OutputFormat() and not response_template
        # Without a known format to enforce, the calls of strict tools are only validated.
        has_known_calls = self.format.calls is not None and not response_template
        self.needs_grammar = options.is_constrained or (options.has_strict_tools and has_known_calls)
        self.uses_schemas = options.is_constrained or bool(options.callable_functions)
        if self.uses_schemas:
            options.schemas.get_tool_schema(None)  # report a missing package before the model runs
        if options.callable_functions and not self.format.calls:
            self.format = replace(self.format, calls=BARE_JSON)

        markers = "\0".join(self.format.markers)
        self.marker_tokens = {text: id for text, id in tokenizer.special_tokens.items() if text in markers}
        self._spellings = {id: text for text, id in tokenizer.special_tokens.items()} if is_chat else {}
        padding = {tokenizer.get_named_token_id(f"{name}_token") for name in ("bos", "eos", "pad", "unk")}
        self._skipped_ids = tokenizer.special_ids & padding if is_chat else tokenizer.special_ids
        marker_ids = set(self.marker_tokens.values())
        self._hidden_ids = set() if shows_all_tokens else tokenizer.special_ids - marker_ids
        self._hidden_characters: dict[int, None] = {}
        self._detokenizer = Detokenizer(tokenizer.codec, follows_text=not is_chat)

        reasoning = self.format.reasoning
        end_tokens = list(prompt[-PROMPT_END_TOKEN_COUNT:])
        prompt_end = tokenizer.codec.decode(end_tokens, skip_special_tokens=False).rstrip()
        self.continues_answer = bool(options.template_arguments.get("continue_final_message"))
        self.starts_in_reasoning = bool(reasoning and prompt_end.endswith(reasoning.open.rstrip()))
        self.starts_after_reasoning = bool(reasoning and prompt_end.endswith(reasoning.close.rstrip()))
        follows_marker = bool(reasoning or response_template) and not self.continues_answer
        self._content, self._reasoning = TextChannel(options.stop, follows_marker), TextChannel()
        self._scanner = scanner = Scanner(self.marker_tokens)
        self._writer = writer = ToolCallWriter(options, prompt, self._output, lambda: self.is_done)
        sinks = (writer, self._write_content, self._write_reasoning)
        if response_template:
            prompt_text = tokenizer.codec.decode(list(prompt), skip_special_tokens=False)
            self._parse = ResponseTemplateParser(
                response_template, prompt_text, scanner, options, *sinks
            ).parse_reply()
        else:
            parser = ReplyParser(scanner, self.format, options, *sinks)
            self._parse = parser.parse_reply(self.starts_in_reasoning, self.continues_answer)

    @property
    def stop_string(self) -> str | None:
        return self._content.stop_string

    @property
    def is_done(self) -> bool:
        """Whether the reply must end here, although the model would continue."""
        return bool(self.stop_string) or (self._options.allows_one_call and self._writer.call_count > 0)

    def add_token(self, token: int) -> Delta:
        if token in self._spellings and token not in self._skipped_ids:
            text, character = self._detokenizer.flush(), self._scanner.encode_token(self._spellings[token])
            if token in self._hidden_ids and len(character) == 1:
                self._hidden_characters[ord(character)] = None
            self._scanner.text += text + character
        elif token not in self._skipped_ids:
            self._scanner.text += self._detokenizer.add(token)
        next(self._parse, None)
        self._writer.flush()
        return self._output.drain()

    def finish(self, stop_token: int | None) -> Delta:
        """Emit the withheld text. `stop_token` is None unless the model ended the reply."""
        scanner = self._scanner
        scanner.text += self._detokenizer.flush()
        scanner.stop_token = None if stop_token is None else self._spellings.get(stop_token, "")
        scanner.is_complete = True
        next(self._parse, None)
        rest = self._content.finish(precedes_marker=self._writer.call_count > 0)
        self._output.content += rest
        self._output.reasoning += self._reasoning.finish(precedes_marker=True)
        if violation := self._find_violation(self._answer + rest):
            if stop_token is not None:
                raise SchemaMismatchError(violation)
            self.is_truncated = True
        return self._output.drain()

    def _find_violation(self, answer: str) -> str | None:
        if self._writer.call_count or not self._options.is_constrained:
            return None
        if self._options.requires_call:
            return f"The model's tool call is invalid: {self._writer.violation or 'it is malformed'}."
        try:
            violation = self._options.schemas.response_schema.find_violation(json.loads(answer))
        except (ValueError, RecursionError) as error:
            violation = self._writer.violation or str(error)
        return violation and f"The model's answer violates json_schema: {violation}."

    def _write_content(self, text: str) -> None:
        if not self.is_done:
            text = self._content.write(self._decode(text))
            self._output.content += text
            if self._options.json_schema is not None:
                self._answer += text

    def _write_reasoning(self, text: str) -> None:
        if not self.is_done:
            self._output.reasoning += self._reasoning.write(self._decode(text))

    def _decode(self, text: str) -> str:
        return text.translate(self._hidden_characters).translate(self._scanner.spellings)
