"""HeadMatMul: a product with a separate quantized matrix for each attention head.

`(input [batch, tokens, heads * size], codes, scales) -> [batch, tokens, N]`. The codes and fp16 scales are
those of an 8-bit MatMulNBits with `N` rows of `K` weights, and each head has `N / heads` of the rows. A head
multiplies the first `K` values of its input.
"""

import onnx_ir as ir

from ..graph.builder import GraphBuilder
from ..graph.function_builder import FunctionBuilder

HEAD_MATMUL = "HeadMatMul"


def multiply_by_head(
    builder: GraphBuilder, x: ir.Value, weights: ir.Value, shape: tuple[int, ...]
) -> ir.Value:
    """The product in standard operators, for float `weights` whose `shape` is `[heads, outputs, inputs]`."""
    op, (head_count, output_size, input_size) = builder.op, shape
    by_head = op("Slice", op("Reshape", x, [0, 0, head_count, -1]), [0], [input_size], [3])
    # The tokens are the rows of each head's matrix product.
    product = op(
        "MatMul", op("Transpose", by_head, perm=[0, 2, 1, 3]), op("Transpose", weights, perm=[0, 2, 1])
    )
    return op("Reshape", op("Transpose", product, perm=[0, 2, 1, 3]), [0, 0, head_count * output_size])


def define_head_matmul(call: ir.Node, opset: int) -> ir.Function:
    """Without qmoe's kernel, ONNX Runtime dequantizes the weights once, as it loads the model."""
    head_count, n, k = (call.attributes[name].as_int() for name in ("heads", "N", "K"))
    builder, shape = FunctionBuilder(["input", "codes", "scales"]), (head_count, n // head_count, k)
    op, (x, codes, scales) = builder.op, builder.inputs
    levels = op("Sub", op("Cast", codes, to=ir.DataType.FLOAT), 128.0)
    float_scales = op("Unsqueeze", op("Cast", scales, to=ir.DataType.FLOAT), [2])
    weights = op("Reshape", op("Mul", levels, float_scales), shape)
    return builder.build_function(call, [multiply_by_head(builder, x, weights, shape)], opset)
