"""`qmoe::IndexScores`, with which sparse attention's indexer selects the keys that a token attends to."""

import onnx_ir as ir

from ..graph.function_builder import FunctionBuilder

INDEX_SCORES = "IndexScores"


def define_index_scores(call: ir.Node, opset: int) -> ir.Function:
    """`scale * weights @ relu(queries @ keys.T)`, which is `[batch, tokens, 1, keys]`.

    `queries` is `[batch, tokens, heads, size]` and `keys` is `[batch, keys, size]`. `weights` is
    `[batch, tokens, 1, heads]`, and all ones if it is omitted.
    """
    builder = FunctionBuilder(("queries", "keys", "weights")[: len(call.inputs)])
    op, scale, (queries, keys, *weights) = builder.op, call.attributes["scale"].as_float(), builder.inputs
    by_head = op(
        "Relu", op("MatMul", queries, op("Transpose", op("Unsqueeze", keys, [1]), perm=[0, 1, 3, 2]))
    )
    scores = op("MatMul", weights[0], by_head) if weights else op("ReduceSum", by_head, [2])
    return builder.build_function(call, [op("Mul", scores, scale)], opset)
