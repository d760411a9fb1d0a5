"""Encodes text and conversations, and decodes tokens."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers

from ...custom_ops.errors import InputError
from ..model_format.config_files import ModelConfigFiles
from ..output_parsers.known_formats import BARE_JSON, detect_format
from .chat_template import ChatTemplate, read_template_sources
from .conversation import ConversationRenderer
from .detokenizer import get_token_bytes
from .escaping import Escaper
from .messages import (
    Message,
    Messages,
    get_function,
    get_text,
    parse_arguments,
    to_json_data,
    validate_messages,
    validate_tools,
)
from .messages import is_conversation as is_conversation
from .sandbox import limit_lookups
from .vocabulary import build_codec, get_named_tokens, read_tokenizer_config

_CHUNK_CHARACTERS = 1 << 16


class Tokenizer:
    def __init__(self, source: ModelConfigFiles | Path, chat_template: str | None = None) -> None:
        """`chat_template` is Jinja source that replaces the model's templates."""
        config_files = source if isinstance(source, ModelConfigFiles) else ModelConfigFiles.read(source)
        self.config = read_tokenizer_config(config_files)
        self.codec = build_codec(config_files, self.config)
        self.named_tokens = get_named_tokens(self.config)
        self.templates = (
            {"default": chat_template} if chat_template else read_template_sources(config_files, self.config)
        )
        added = self.codec.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._added = {token.content: token_id for token_id, token in added.items()}
        self.format = detect_format("\0".join(self.templates.values()), self._added)
        self._renderers: dict[str, ConversationRenderer] = {}

    def get_named_token_id(self, name: str) -> int | None:
        """The id of `eos_token`, `mask_token` and so on."""
        return self.codec.token_to_id(self.named_tokens[name]) if name in self.named_tokens else None

    @property
    def start_tokens(self) -> list[int]:
        """The special token that every text starts with, if there is one."""
        return [token for token in self.encode("")[:1] if token == self.encode("a")[0]]

    @property
    def stop_tokens(self) -> frozenset[int]:
        """A chat model's tokenizer often names an end-of-turn token that its config does not."""
        stops = self.format.calls.stop_tokens if self.format.calls else ()
        tokens = [self.get_named_token_id("eos_token"), *map(self._added.get, stops)]
        return frozenset(token for token in tokens if token is not None)

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """The tokens that delimit the parts of a conversation, including those not flagged as special."""
        used = "\0".join([*self.templates.values(), *self.format.markers])
        listed = self.config.get("chat_control_tokens") or ()
        return {
            text: token_id
            for text, token_id in self._added.items()
            if token_id in self.special_ids or text in listed or (text in used and not text.isspace())
        }

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The token ids of `text`. Special tokens in it are encoded as such."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("The text contains bytes that are not UTF-8. Convert it to UTF-8.") from error
        # Unlike `encode`, this releases the GIL and computes no offsets.
        return self.codec.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def exceeds_token_count(self, text: str, max_count: int) -> bool:
        """Whether a long text has more than about `max_count` tokens. Encoding stops at that count."""
        if len(text) <= max(_CHUNK_CHARACTERS, 2 * max_count):  # the caller can encode all of it quickly
            return False
        chunks = (text[start : start + _CHUNK_CHARACTERS] for start in range(0, len(text), _CHUNK_CHARACTERS))
        return any(count > max_count for count in accumulate(len(self.encode(chunk)) for chunk in chunks))

    def encode_chat(self, messages: Messages, /, **arguments: Any) -> list[int]:
        """The prompt for a reply to `messages`. The template receives `arguments`, such as `tools`."""
        messages = validate_messages(messages)
        arguments = {"add_generation_prompt": True} | to_json_data(arguments, "A template argument")
        if arguments.get("tools") is not None:
            validate_tools(arguments["tools"])
        renderer = self._get_renderer(bool(arguments.get("tools")))
        if arguments.get("documents") and not (renderer and "documents" in renderer.template.variables):
            raise InputError("The model's chat template does not read `documents`. Put them into a message.")
        if renderer is None:  # a base model reads the concatenated messages
            if arguments.get("tools"):
                raise InputError("The model has no chat template, so it cannot use `tools`.")
            text = "".join(map(get_text, messages))
            escaper = Escaper(self.special_tokens, text)
            pieces = escaper.split(escaper.escape(text))
            return self.encode(text) if len(pieces) == 1 else self.start_tokens + self._encode_pieces(pieces)
        calls = [
            parse_arguments(get_function(call)) for item in messages for call in item.get("tool_calls", [])
        ]
        escaper = Escaper(self.special_tokens, [messages, list(map(get_text, messages)), calls, arguments])
        arguments = {k: v if k in self.named_tokens else escaper.escape(v) for k, v in arguments.items()}
        messages = [self._escape_message(message, escaper, renderer) for message in messages]
        with limit_lookups():
            return self._encode_pieces(escaper.split(renderer.render(messages, arguments)))

    def has_template_variable(self, name: str) -> bool:
        renderers = (self._get_renderer(has_tools) for has_tools in (False, True))
        return any(renderer and name in renderer.template.variables for renderer in renderers)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, without special tokens."""
        return self.codec.decode(list(tokens))

    def get_token_bytes(self, token: int) -> bytes:
        """The UTF-8 bytes of a token, which may be an incomplete character."""
        return get_token_bytes(self.codec, token)

    def _get_renderer(self, has_tools: bool) -> ConversationRenderer | None:
        if not self.templates:
            return None
        name = "tool_use" if has_tools and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise InputError(f"None of the model's chat templates is named {name!r}. Rename the one to use.")
        if name not in self._renderers:
            template = ChatTemplate(self.templates[name], self.named_tokens)
            self._renderers[name] = ConversationRenderer(template, self.format.calls or BARE_JSON)
        return self._renderers[name]

    def _escape_message(self, message: Message, escaper: Escaper, renderer: ConversationRenderer) -> Message:
        for function in map(get_function, message.get("tool_calls", [])):
            text, parsed = function.get("arguments"), parse_arguments(function)
            # JSON escapes could hide a special token until the string is parsed.
            is_safe = isinstance(text, str) and text.strip() and escaper.escape(parsed) == parsed
            function["arguments"] = text if is_safe and renderer.accepts_json_arguments else parsed
        text = get_text(message)
        has_token = escaper.escape(text) != text
        content = text if has_token else message["content"]  # a token may span two parts
        exempt = self._get_reply_markers(text) if has_token and message["role"] == "assistant" else ()
        return escaper.escape(message) | {"content": escaper.escape(content, exempt)}

    def _get_reply_markers(self, reply: str) -> set[str]:
        """The special tokens to preserve in an assistant's content, which may be the model's raw output."""
        reasoning, markers = self.format.reasoning, set(self.format.markers)
        if reasoning and reasoning.next_header:  # these markers also delimit turns
            return set()
        if reasoning and not (
            reply.lstrip().startswith(reasoning.open) and reply.count(reasoning.close) == 1
        ):
            markers -= {reasoning.open, reasoning.close}  # templates delete the text before `close`
        joined = "\0".join(markers)
        return {token for token in self.special_tokens if token in joined}

    def _encode_pieces(self, pieces: list[str]) -> list[int]:
        """The pieces at odd indices are special tokens to encode as ordinary text."""
        encode_markup = partial(self.encode, add_special_tokens=False)
        tokens, newline = encode_markup(pieces[0]), encode_markup("\n") if pieces[1:] else []
        for index, piece in enumerate(pieces[1:], 1):
            encode = self._encode_as_text if index % 2 else encode_markup
            # SentencePiece prepends a space to a text, but this piece continues one.
            prefixed = encode("\n" + piece)
            tokens += prefixed[len(newline) :] if prefixed[: len(newline)] == newline else encode(piece)
        return tokens

    def _encode_as_text(self, text: str) -> list[int]:
        tokens = self._plain_codec.encode(text).ids
        if set(tokens).isdisjoint(self.special_tokens.values()):
            return tokens
        # The base vocabulary also contains the special token.
        return [token for character in text for token in self._plain_codec.encode(character).ids]

    @cached_property
    def _plain_codec(self) -> tokenizers.Tokenizer:
        """The same vocabulary, with no added tokens."""
        plain = tokenizers.Tokenizer(self.codec.model)
        plain.normalizer, plain.pre_tokenizer = self.codec.normalizer, self.codec.pre_tokenizer
        return plain
