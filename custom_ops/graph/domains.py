"""The operator domains and the ONNX versions of the graphs that qmoe writes."""

DOMAIN = "qmoe"
ORT_DOMAIN = "com.microsoft"
IR_VERSION = 11
OPSET = 23  # the first with RMSNormalization and RotaryEmbedding
