"""Reads prompts from the standard input."""

import sys
from collections.abc import Iterator

from ....custom_ops.errors import InputError
from ....runtime.optional import require_packages

MAX_PROMPT_BYTES = 16 << 20  # about four million tokens


def read_all_input() -> str:
    return _decode_prompt(sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)).replace("\r\n", "\n")


def read_piped_lines() -> Iterator[str]:
    while line := sys.stdin.buffer.readline(MAX_PROMPT_BYTES + 1):
        yield _decode_prompt(line)


def read_typed_lines() -> Iterator[str]:
    """With line editing. The up arrow brings back earlier messages, which are never written to disk."""
    with require_packages("A chat in the terminal", "prompt_toolkit"):
        from prompt_toolkit import PromptSession
        from prompt_toolkit.output import create_output

    print("Type a message. Ctrl-C ends an answer, and Ctrl-D the chat.", file=sys.stderr)
    session: PromptSession[str] = PromptSession(output=create_output(sys.stderr))
    while True:
        try:
            yield session.prompt("> ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _decode_prompt(data: bytes) -> str:
    if len(data) > MAX_PROMPT_BYTES:
        raise InputError(f"The prompt is larger than {MAX_PROMPT_BYTES >> 20} MB. Send less.")
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # as PowerShell saves text
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError("The standard input holds bytes that are not UTF-8. Convert it to UTF-8.") from error
