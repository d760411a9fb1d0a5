"""Model runners, which execute a `ForwardBatch` on an ONNX Runtime session."""
