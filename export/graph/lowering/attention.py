"""Attention in fp16, for GPUs."""

import onnx_ir as ir

from .context import FLOAT16, Lowering

_ATTENTION_FLOATS = (0, 1, 2, 7, 8, 10, 11)  # GroupQueryAttention's float inputs, besides its cache


def cast_attention_to_fp16(lowering: Lowering, node: ir.Node) -> None:
    for index in _ATTENTION_FLOATS:
        if index < len(node.inputs) and (value := node.inputs[index]) is not None:
            node.replace_input_with(index, lowering.to_fp16(value))
    output, uses = node.outputs[0], list(node.outputs[0].uses())
    for value in (*node.inputs[3:5], *node.outputs):
        if value is not None:
            value.type = ir.TensorType(FLOAT16)
    wide = lowering.to_fp32(output)
    wide.shape = output.shape
    for user, index in uses:
        user.replace_input_with(index, wide)
