"""Exports a model whose graph another tool writes: a PyTorch module of the user's own, or an ONNX file."""
