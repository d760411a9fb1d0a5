"""Builds and edits ONNX graphs, on top of onnx-ir."""
