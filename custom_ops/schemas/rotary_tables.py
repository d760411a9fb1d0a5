"""`qmoe::RotaryTables`, which gives GroupQueryAttention the cosines and sines of a step's tokens."""

import onnx_ir as ir

from ..graph.function_builder import FunctionBuilder

ROTARY_TABLES = "RotaryTables"


def define_rotary_tables(call: ir.Node, opset: int) -> ir.Function:
    """`(positions [batch, tokens], total [], rates [pairs]) -> (cos, sin)`, both `[total, pairs]`.

    Row `p` is `scale` times the cosine or sine of `p * rates`. Only the rows in `positions` are defined.
    """
    builder, scale = FunctionBuilder(["positions", "total", "rates"]), call.attributes["scale"].as_float()
    op, (positions, total, rates) = builder.op, builder.inputs
    first_position = op("ReduceMin", positions, keepdims=0)
    row_positions = op("Unsqueeze", op("Range", first_position, total, 1), [1])
    angles = op("Mul", op("Cast", row_positions, to=ir.DataType.FLOAT), rates)
    pads = op("Mul", first_position, [1, 0, 0, 0])

    def build_table(function: str) -> ir.Value:
        values = op(function, angles)
        return op("Pad", values if scale == 1 else op("Mul", values, scale), pads)

    return builder.build_function(call, [build_table("Cos"), build_table("Sin")], opset)
