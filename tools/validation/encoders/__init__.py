"""Validates classifiers, embedding models and encoder-decoders."""

from .metrics import TaskValidation
from .pipeline import validate_task

__all__ = ["TaskValidation", "validate_task"]
