"""Run QMoE models on qmoe's native CPU kernels."""

import os

# Read when ONNX Runtime is imported. Its telemetry thread makes a forked child hang at exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from .errors import InputError
from .native.library import get_library_path
from .native.provider import create_session, register

__all__ = ["InputError", "create_session", "get_library_path", "register"]
