"""Measures an export's divergence from the original model, and attributes it to a component."""

from .encoders import TaskValidation
from .pipeline import validate, validate_all
from .results import Validation

__all__ = ["TaskValidation", "Validation", "validate", "validate_all"]
