"""Measures tile and task sizes for a model's shapes, and saves those that beat the library's rule."""

from .command import compare_threads, tune

__all__ = ["compare_threads", "tune"]
