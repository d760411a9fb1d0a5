"""Runs a PyTorch model on tensors that have no data, and records it as ONNX nodes."""

from . import arithmetic, indexing, layout, products
from .tensor import TOKEN_COUNT, TracedTensor, Tracer, get_tracer, make_parameter, to_onnx_value

__all__ = [
    "TOKEN_COUNT",
    "TracedTensor",
    "Tracer",
    "arithmetic",
    "get_tracer",
    "indexing",
    "layout",
    "make_parameter",
    "products",
    "to_onnx_value",
]
