"""Locate a checkpoint, and read row ranges of it under transformers' parameter names."""

from .fetching.source import Source, fetch_checkpoint, open_source
from .reader import Checkpoint

__all__ = ["Checkpoint", "Source", "fetch_checkpoint", "open_source"]
