"""Fits an export's codes and scales to sample text, which reduces the error at the same size."""

from .pipeline import calibrate_weights
from .preconditions import check_can_calibrate

__all__ = ["calibrate_weights", "check_can_calibrate"]
