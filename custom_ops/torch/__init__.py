"""Speed up the experts of a live PyTorch model."""

from .optimizer import optimize

__all__ = ["optimize"]
