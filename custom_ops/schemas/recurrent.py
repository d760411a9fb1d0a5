"""The stateful qmoe operators, defined in standard ones. docs/reference/layer-operators.md describes them.

Each takes `past`, `positions` and `real_count`, then its own inputs, and gives `output` and `present`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.domains import ORT_DOMAIN
from ..graph.function_builder import FunctionBuilder

CONVOLUTION, LINEAR_RECURRENCE, SELECTIVE_SCAN = "CausalConvolution", "LinearRecurrence", "SelectiveScan"
SHARED_INPUTS = ("past", "positions", "real_count")

RESET_LOG_DECAY = -104.0
"""A logarithmic decay whose exponential is 0 in fp32. A larger one would cost precision in sums."""

_FLOAT = ir.DataType.FLOAT
OutputAndState = tuple[ir.Value, ir.Value]


class _RecurrenceBuilder(FunctionBuilder):
    """Builds one call's body. ONNX Runtime computes the masks once for all layers, as they are equal."""

    def __init__(self, call: ir.Node, own_inputs: tuple[str, ...]) -> None:
        super().__init__((*SHARED_INPUTS, *own_inputs)[: len(call.inputs)])
        self.attributes: dict[str, Any] = {name: attr.value for name, attr in call.attributes.items()}
        self.named_inputs = {str(value.name): value for value in self.graph.inputs}

    def get_token_input(self, name: str, width: int) -> ir.Value:
        """An input with a row for each token, or the columns of it that `NAME_offset` points at."""
        offset = self.attributes.get(f"{name}_offset")
        return (
            self.named_inputs[name]
            if offset is None
            else self.add_slice(self.named_inputs[name], offset, offset + width, 2)
        )

    @cached_property
    def positions(self) -> ir.Value:
        """`[batch, tokens, 1]`."""
        return self.op("Unsqueeze", self.named_inputs["positions"], [2])

    @cached_property
    def real_count(self) -> ir.Value:
        """`[batch, 1, 1]`."""
        return self.op("Unsqueeze", self.named_inputs["real_count"], [2])

    @cached_property
    def is_real(self) -> ir.Value:
        """`[batch, tokens, 1]`: 1.0, or 0.0 for padding."""
        end = self.op("Add", self.add_slice(self.positions, 0, 1, 1), self.real_count)
        return self.op("Cast", self.op("Less", self.positions, end), to=_FLOAT)

    def get_initial_state(self) -> ir.Value:
        continues = self.op("Greater", self.add_slice(self.positions, 0, 1, 1), [0])
        return self.op("Mul", self.named_inputs["past"], self.op("Cast", continues, to=_FLOAT))


def _build_convolution(builder: _RecurrenceBuilder) -> OutputAndState:
    """A sum of shifted copies is faster on a CPU than CausalConvWithState, whose state takes in padding."""
    op, state_length = builder.op, builder.attributes["width"] - 1
    x = builder.get_token_input("x", builder.attributes["channels"])
    window = op("Concat", builder.get_initial_state(), x, axis=1)
    state_indices = op("Add", builder.real_count, builder.add_constant(np.arange(state_length)[:, None]))
    taps = [*(builder.add_slice(window, start, start - state_length, 1) for start in range(state_length)), x]
    terms = [
        op("Mul", tap, builder.add_slice(builder.named_inputs["weights"], i, i + 1, 0))
        for i, tap in enumerate(taps)
    ]
    terms += [builder.named_inputs["bias"]] if "bias" in builder.named_inputs else []
    output = reduce(lambda total, term: op("Add", total, term), terms)
    if builder.attributes["silu"]:
        output = op("Mul", output, op("Sigmoid", output))
    return output, op("GatherND", window, state_indices, batch_dims=1)


def _build_linear_recurrence(builder: _RecurrenceBuilder) -> OutputAndState:
    op, attributes = builder.op, builder.attributes
    heads, key_heads, key_size = attributes["heads"], attributes["key_heads"], attributes["key_size"]

    def repeat_heads(x: ir.Value) -> ir.Value:
        if heads == key_heads:
            return x
        shared = op("Reshape", x, [0, 0, key_heads, 1, key_size])
        repeated = op("Expand", shared, [heads // key_heads, 1])
        return op("Reshape", repeated, [0, 0, heads * key_size])

    query, key = (builder.get_token_input(name, key_heads * key_size) for name in ("query", "key"))
    # Padding writes nothing and does not decay, so it leaves the state as it is.
    beta = (
        [op("Mul", builder.get_token_input("beta", heads), builder.is_real)]
        if "beta" in builder.named_inputs
        else []
    )
    key = key if beta else op("Mul", key, builder.is_real)
    decay = op(
        "Mul",
        builder.get_token_input("decay", heads * (key_size if attributes["decay_by_key"] else 1)),
        builder.is_real,
    )
    # A full decay at position 0 costs less than a pass that clears the state.
    starts = op("Cast", op("Equal", builder.positions, [0]), to=_FLOAT)
    output, present = builder.add_node(
        f"{ORT_DOMAIN}::LinearAttention",
        repeat_heads(query),
        repeat_heads(key),
        builder.get_token_input("value", heads * attributes["value_size"]),
        builder.named_inputs["past"],
        op("Add", decay, op("Mul", starts, RESET_LOG_DECAY)),
        *beta,
        outputs=2,
        q_num_heads=heads,
        kv_num_heads=heads,
        scale=attributes["scale"],
        update_rule="gated_delta" if beta else "gated",
    ).outputs
    return output, present


def _build_selective_scan(builder: _RecurrenceBuilder) -> OutputAndState:
    """Every element of the state decays at its own rate, which LinearAttention can only do slowly."""
    op, size, channels = builder.op, builder.attributes["size"], builder.attributes["channels"]
    step = op("Mul", builder.get_token_input("step", channels), builder.is_real)
    rows = [step, op("Mul", builder.get_token_input("x", channels), step), builder.get_token_input("c", size)]
    present, _rates, output = builder.add_node(
        "Scan",
        builder.get_initial_state(),
        builder.named_inputs["rates"],
        *(op("Unsqueeze", row, [2]) for row in rows),
        op("Unsqueeze", builder.get_token_input("b", size), [3]),
        outputs=3,
        body=_build_selective_step(size, channels),
        num_scan_inputs=4,
        scan_input_axes=[1] * 4,
        scan_output_axes=[1],
    ).outputs
    return op("Squeeze", output, [2]), present


def _build_selective_step(size: int, channels: int) -> ir.Graph:
    builder = FunctionBuilder(f"scan_{name}" for name in ("state", "rates", "step", "x", "c", "b"))
    op, (state, rates, step, x, c, b) = builder.op, builder.inputs
    for value in builder.graph.inputs:
        value.dtype = _FLOAT
    state = op("Add", op("Mul", state, op("Exp", op("Mul", rates, step))), op("Mul", b, x))
    outputs = [state, op("Identity", rates), op("MatMul", c, state)]
    for index, node in enumerate(builder.graph):  # names must differ from those of the outer graph
        node.outputs[0].name, node.outputs[0].dtype = f"scan_{index}", _FLOAT
    for output, shape in zip(
        outputs, ([None, size, channels], [size, channels], [None, 1, channels]), strict=True
    ):
        output.shape = ir.Shape(shape)
    builder.graph.outputs.extend(outputs)
    builder.graph.name = "selective_step"
    return builder.graph


@dataclass(frozen=True)
class RecurrentOperator:
    by_token: tuple[str, ...]  # the inputs with a row for each token, which may have an offset
    weights: tuple[str, ...]
    build: Callable[[_RecurrenceBuilder], OutputAndState]


OPERATORS = {
    CONVOLUTION: RecurrentOperator(("x",), ("weights", "bias"), _build_convolution),
    LINEAR_RECURRENCE: RecurrentOperator(
        ("query", "key", "value", "decay", "beta"), (), _build_linear_recurrence
    ),
    SELECTIVE_SCAN: RecurrentOperator(("x", "step", "b", "c"), ("rates",), _build_selective_scan),
}


def define_recurrent(call: ir.Node, opset: int) -> ir.Function:
    """The definition of a node of one of these operators. It sets the node's overload to match."""
    operator = OPERATORS[call.op_type]
    builder = _RecurrenceBuilder(call, operator.by_token + operator.weights)
    results = operator.build(builder)
    return builder.build_function(call, list(results), opset)
