"""Finds the experts whose routing weights may be negative.

QMoE takes routing weights as logarithms, so those experts need a lowering that applies them outside it.
"""

from dataclasses import replace

import onnx_ir as ir

from .specs import EXPERTS, PARAMETER, TOKEN_ZEROS, ExpertSpec
from .values import get_operands

_NON_NEGATIVE_OPS = {
    "Abs",
    "Exp",
    "HardSigmoid",
    "Relu",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Sqrt",
    TOKEN_ZEROS,
}
_UNARY_OPS = (
    *("Cast", "CastLike", "CumSum", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("Pow", "Reciprocal", "ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"),
    *("Reshape", "Slice", "Split", "Squeeze", "Tanh", "Tile", "TopK", "Transpose", "Unsqueeze"),
)
# {op_type: the inputs whose non-negativity implies that of the outputs}
_SIGN_INPUTS = {
    **dict.fromkeys(_UNARY_OPS, slice(1)),
    **dict.fromkeys(("Add", "Clip", "Concat", "Div", "Max", "Min", "Mul", "Sum"), slice(None)),
    "OneHot": slice(2, None),
    **dict.fromkeys(("ScatterElements", "ScatterND"), slice(0, None, 2)),
    "Where": slice(1, None),
}
_COMPARISON_OPS = {"And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or"}


def mark_signed_routing(graph: ir.Graph) -> set[str]:
    """Set `has_signed_weights` where the weights are not provably non-negative.

    Returns the parameters that the proofs assume to be non-negative, which the caller must check.
    """
    assumed_names: set[str] = set()
    for node in graph:
        if node.op_type == EXPERTS and (spec := node.meta["spec"]).router is None:
            assert isinstance(spec, ExpertSpec)
            if (names := _prove_non_negative(get_operands(node)[2])) is None:
                node.meta["spec"] = replace(spec, has_signed_weights=True)
            else:
                assumed_names |= names
    return assumed_names


def _prove_non_negative(weights: ir.Value) -> set[str] | None:
    """The parameters whose non-negativity implies that of `weights`, or None if there is no proof."""
    parameter_names, pending, visited = set(), [weights], set()
    while pending:
        value = pending.pop()
        if value in visited:
            continue
        visited.add(value)
        node = value.producer()
        if (constant := ir.convenience.get_const_tensor(value)) is not None:
            if (constant.numpy() < 0).any():
                return None
        elif node is None:
            return None
        elif node.op_type == PARAMETER and node.meta["spec"].scale > 0:
            parameter_names.add(node.meta["spec"].name)
        elif node.op_type in _SIGN_INPUTS:
            pending += [operand for operand in node.inputs[_SIGN_INPUTS[node.op_type]] if operand is not None]
        elif node.op_type not in _NON_NEGATIVE_OPS | _COMPARISON_OPS:
            return None
    return parameter_names
