"""The structure of an export: from a config to ONNX graphs and a plan of their weights."""

from .forward_pass import build_meta_model
from .pipeline import Graphs, build_graphs

__all__ = ["Graphs", "build_graphs", "build_meta_model"]
