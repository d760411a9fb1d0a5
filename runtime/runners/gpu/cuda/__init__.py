"""ONNX Runtime's CUDA provider, driven on a dedicated stream."""
