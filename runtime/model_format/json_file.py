"""Reads a model directory's files, and raises InputError for unreadable or malformed ones."""

import json
from pathlib import Path
from typing import Any

from ...custom_ops.errors import InputError


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Check that the directory is complete."
        ) from error


def parse_json(contents: bytes, path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it, or fetch it again.") from error
    if not isinstance(fields, dict):
        raise InputError(f"{path} does not hold a JSON object. Correct it, or fetch it again.")
    return fields


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_file(path), path)


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
