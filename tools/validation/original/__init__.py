"""Runs the original model in PyTorch, a layer at a time, and compares each export's layers with it."""

from .model import ReferenceModel

__all__ = ["ReferenceModel"]
