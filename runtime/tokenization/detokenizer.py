"""Decodes tokens incrementally."""

import re

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")

# Byte-level vocabularies represent a printable byte as itself, and the others as code points from 256.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(character): byte for character, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 256)
}


def get_token_bytes(codec: tokenizers.Tokenizer, token: int) -> bytes:
    token_text = codec.id_to_token(token) or ""
    if _BYTE_TOKEN.fullmatch(token_text):
        return bytes.fromhex(token_text[3:5])
    detokenizer = Detokenizer(codec, follows_text=True)
    text = detokenizer.add(token) + detokenizer.flush()
    if "\N{REPLACEMENT CHARACTER}" in text and all(character in _BYTES for character in token_text):
        return bytes(_BYTES[character] for character in token_text)
    return text.encode()


class Detokenizer:
    """The concatenated outputs equal the text of all tokens decoded at once."""

    def __init__(self, codec: tokenizers.Tokenizer, follows_text: bool = False) -> None:
        """SentencePiece drops the space before a text's first word, but not if that `follows_text`."""
        self._codec = codec
        letter_id = codec.token_to_id("a") if follows_text else None
        self._context: list[int] = [] if letter_id is None else [letter_id]
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """The newly decoded text, which is empty inside a multi-byte character."""
        token_text = self._codec.id_to_token(token)
        if token_text is None:  # a model's vocabulary is often padded beyond its tokenizer's
            return ""
        self._pending.append(token)
        # A run of SentencePiece's byte tokens is decoded together, and one invalid byte replaces all of it.
        if _BYTE_TOKEN.fullmatch(token_text):
            return ""
        text = self._decode_pending()
        return "" if text.endswith("\N{REPLACEMENT CHARACTER}") else self._release(text)

    def flush(self) -> str:
        """The text of the pending tokens, even if a character is incomplete."""
        return self._release(self._decode_pending()) if self._pending else ""

    def _decode_pending(self) -> str:
        context_text = self._codec.decode(self._context, skip_special_tokens=False)
        return self._codec.decode(self._context + self._pending, skip_special_tokens=False)[
            len(context_text) :
        ]

    def _release(self, text: str) -> str:
        # Invalid bytes could combine with those after a flush, so they cannot serve as context.
        if not text.endswith("\N{REPLACEMENT CHARACTER}") and not self._ends_with_byte():
            self._context = self._pending
        self._pending = []
        return text

    def _ends_with_byte(self) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self._codec.id_to_token(self._pending[-1]) or ""))
