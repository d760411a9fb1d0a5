"""Removes local paths, which may contain the user name, from an export's files."""

import json
import re
from typing import Any

# The other JSON files hold vocabularies and templates, in which a token may look like a path.
_SETTINGS_FILES = ("config.json", "generation_config.json", "tokenizer_config.json")
_PATH_FIELD = re.compile(r"(name_or_path|_(file|path|dir|directory))$")
_TEXT_FIELD = re.compile(r"(^|_)(tokens?|tokens_decoder|template|strings)$")
_ROOT = r"(?:(?:file://|~|\.\.?)?/|[A-Za-z]:[\\/]|\\\\)"
_PATH = re.compile(rf"{_ROOT}[^\n]+")
_PATH_IN_TEXT = re.compile(rf"(?<![\w/:.]){_ROOT}(?:[^\s'\"/\\]+[/\\])+")


def redact_file_paths(name: str, contents: bytes) -> bytes:
    """Remove the model and dataset paths that trainers record in config files. No loader reads them."""
    if name not in _SETTINGS_FILES:
        return contents
    fields = json.loads(contents)
    redacted = _redact_value(fields)
    return contents if redacted == fields else json.dumps(redacted, indent=2).encode() + b"\n"


def redact_text_paths(text: str) -> str:
    """Reduce each path in a message to its base name."""
    return _PATH_IN_TEXT.sub("", text)


def _redact_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_redact_value(item) for item in value if not _is_path("", item)]
    if isinstance(value, dict):
        return {
            key: item if _TEXT_FIELD.search(key) else _redact_value(item)
            for key, item in value.items()
            if _TEXT_FIELD.search(key) or not _is_path(key, item)
        }
    return value


def _is_path(key: str, value: Any) -> bool:
    return isinstance(value, str) and bool(value and (_PATH_FIELD.search(key) or _PATH.fullmatch(value)))
