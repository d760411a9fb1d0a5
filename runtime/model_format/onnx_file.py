"""Loads a whole ONNX graph without its weights, for code that rewrites it. Importing this module is slow."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ...custom_ops.errors import InputError


def read_graph(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, load_external_data=False)
    except (OSError, DecodeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Export the model again.") from error
