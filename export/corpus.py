"""Reads the text for calibration and validation, and splits it into token windows."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from ..custom_ops.errors import InputError
from ..runtime.tokenization.tokenizer import Tokenizer, is_conversation

WINDOW_TOKENS = 512
# Far more than calibration or validation reads.
MAX_FILE_BYTES = 256 * 1024 * 1024
# Upper bound on the mean token length, which limits how much text is tokenized.
MAX_CHARACTERS_PER_TOKEN = 16
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")

# Plain text, or the messages of a conversation.
Document = str | list[dict[str, str]]


def read_documents(file: str | os.PathLike[str]) -> list[Document]:
    """A text file as one document; a JSON Lines file as one for each row's `text` or `messages`."""
    path = Path(file)
    try:
        with path.open(encoding="utf-8-sig") as stream:
            is_too_large = os.fstat(stream.fileno()).st_size > MAX_FILE_BYTES
            text = "" if is_too_large else stream.read(MAX_FILE_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a text or JSON Lines file.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    if is_too_large:
        raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB. Use a sample of it.")
    if not text.strip():
        raise InputError(f"{path} holds no text. Name a file that does.")
    return list(_parse_json_lines(path, text)) if _is_json_lines(path, text) else [text.rstrip()]


def _is_json_lines(path: Path, text: str) -> bool:
    """Detected from the suffix, or from the first line if there is none, as for a pipe."""
    if path.suffix:
        return path.suffix.lower() in JSON_LINES_SUFFIXES
    try:
        return bool([*_parse_json_lines(path, text.lstrip().partition("\n")[0])])
    except InputError:
        return False


def _parse_json_lines(path: Path, text: str) -> Iterator[Document]:
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"Line {line_number} of {path} is not JSON ({error}). Repair or remove it."
            ) from error
        if isinstance(row, dict) and isinstance(row.get("text"), str):
            yield row["text"]
        elif isinstance(row, dict) and is_conversation(row.get("messages")):
            yield row["messages"]
        else:
            raise InputError(
                f"Line {line_number} of {path} has neither `text` nor `messages` with a `role` and a "
                "`content` each. Repair or remove it."
            )


def split_into_windows(
    documents: list[Document], tokenizer: Tokenizer, count: int, length: int
) -> list[list[int]]:
    """The first `count` complete windows of `length` tokens, or one shorter window for a short text.

    The tokenizer's start tokens, if any, replace the first tokens of every window.
    """
    token_count, tokens = count * length, []
    for document in documents:
        if isinstance(document, str):
            text = ("\n\n" if tokens else "") + document[: token_count * MAX_CHARACTERS_PER_TOKEN]
            tokens += tokenizer.encode(text, add_special_tokens=not tokens)
        else:
            tokens += tokenizer.encode_chat(document, add_generation_prompt=False)
        if len(tokens) >= token_count:
            break
    start = tokenizer.start_tokens
    offsets = range(0, max(min(len(tokens), token_count) - length, 0) + 1, length)
    return [start + tokens[offset + len(start) : offset + length] for offset in offsets]
