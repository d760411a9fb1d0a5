"""The first operators of a forward pass: they check the graph's inputs, and derive what all layers need."""

import onnx_ir as ir

from ..graph.function_builder import FunctionBuilder

PLACE_TOKENS, ATTENTION_LENGTHS = "PlaceTokens", "AttentionLengths"

# ONNX Runtime quotes the name of a failing node, so these names are the error messages.
_BAD_INPUT = (
    "attention_mask must hold a 0 or 1 for every cached and new token of every row, "
    "and input_ids must lie in the vocabulary"
)
_BAD_CACHE = "the cache must be as long as attention_mask less the new tokens, or have room for them too"


def define_place_tokens(call: ir.Node, opset: int) -> ir.Function:
    """Moves each row's non-padding tokens to its start.

    From `input_ids`, `attention_mask` and `logits_positions` it gives the moved ids, their positions,
    `real_count`, `cached_count`, `total` and the new indices of the tokens at `logits_positions`.
    """
    builder = FunctionBuilder(["input_ids", "attention_mask", "logits_positions"])
    op, (ids, mask, logits_indices) = builder.op, builder.inputs
    width, total = (op("Shape", value, start=1) for value in (ids, mask))
    offsets = op("Range", 0, op("Squeeze", width), 1)

    is_real = op("Slice", mask, op("Sub", total, width), total, [1])
    ids = op("Mul", ids, is_real)
    max_id = call.attributes["vocab_size"].as_int() - 1
    error_count = op("Add", _flag_out_of_range(builder, mask, 1), _flag_out_of_range(builder, ids, max_id))
    ids = _assert_shape(builder, _BAD_INPUT, ids, op("Add", op("Shape", is_real), error_count))

    real_count = op("ReduceSum", is_real, [1])
    cached_count = op("Sub", op("ReduceSum", mask, [1]), real_count)
    real_prefix_count = op("CumSum", is_real, 1)
    padding_indices = op("Add", real_count, op("Sub", offsets, real_prefix_count))
    new_indices = op("Where", op("Equal", is_real, 1), op("Sub", real_prefix_count, 1), padding_indices)

    default_count = op("Where", op("Equal", op("Shape", logits_indices), 0), width, 0)
    logits_indices = op("Concat", logits_indices, op("Slice", offsets, [0], default_count), axis=0)
    outputs = [
        op("ScatterElements", ids, new_indices, ids, axis=1),
        op("Add", cached_count, offsets),
        real_count,
        cached_count,
        op("Squeeze", total),
        op("Unsqueeze", op("Gather", new_indices, logits_indices, axis=1), [2]),
    ]
    return builder.build_function(call, outputs, opset)


def define_attention_lengths(call: ir.Node, opset: int) -> ir.Function:
    """`(positions, real_count, cached_count, total, past_key?) -> (seqlens_k, total_sequence_length)`.

    With a cache, padding counts as tokens: that puts the new ones right after the row's cached ones, and the
    next step overwrites it. Without one, attention is bidirectional and must exclude it.
    """
    input_names = ("positions", "real_count", "cached_count", "total", "past_key")
    builder = FunctionBuilder(input_names[: len(call.inputs)])
    op, (positions, real_count, cached_count, total, *past_key) = builder.op, builder.inputs
    width = op("Shape", positions, start=1)
    if past_key:
        length, capacity = op("Add", cached_count, width), op("Shape", past_key[0], start=2, end=3)
        is_valid = op(
            "Or", op("Equal", op("Add", capacity, width), total), op("GreaterOrEqual", capacity, total)
        )
    else:
        length, is_valid = op("Max", op("Add", cached_count, real_count), 1), op("Equal", width, total)
    last_positions = op("Reshape", op("Sub", length, 1), [-1])
    total = op("Squeeze", _assert_shape(builder, _BAD_CACHE, total, op("Where", is_valid, 1, 2)))
    return builder.build_function(
        call, [op("Cast", x, to=ir.DataType.INT32) for x in (last_positions, total)], opset
    )


def _flag_out_of_range(builder: FunctionBuilder, values: ir.Value, max_value: int) -> ir.Value:
    """1 if any value is outside 0..max_value, else 0."""
    op = builder.op
    excess = op("Abs", op("Sub", values, op("Clip", values, 0, max_value)))
    return op("Min", op("ReduceMax", excess, keepdims=0), 1)


def _assert_shape(builder: FunctionBuilder, message: str, value: ir.Value, shape: ir.Value) -> ir.Value:
    """Fail the run unless `value` has as many elements as `shape`: every provider checks a Reshape."""
    node = builder.add_node("Reshape", value, shape)
    node.name = message
    return node.outputs[0]
