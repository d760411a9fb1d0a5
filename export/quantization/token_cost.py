"""The bytes of weights that one decoded token reads on qmoe's kernels, from a graph and its plan."""

import math

import onnx_ir as ir

from ...runtime.model_format.nodes import describe_experts
from ..plan import SCALE_BYTES, Entry, Plan, QuantizedEntry

# Greedy and top-k generation read a 4-bit copy of a wider head, and then a few of its rows exactly.
APPROXIMATE_HEAD_BITS, APPROXIMATE_HEAD_BLOCK_SIZE = 4, 64
# Float matrices are packed in 16 bits where that changes no value, as it does not for published checkpoints.
FLOAT_MATRIX_BYTES = 2


def compute_weight_bytes_per_token(graph: ir.Graph, plan: Plan) -> int:
    """A token reads only its chosen experts, and next to nothing of a table that it is looked up in."""
    initializers = ((entry, graph.initializers.get(entry.name)) for entry in plan.entries)
    return round(
        sum(
            _count_bytes_read(entry, node)
            for entry, value in initializers
            if value
            for node in value.consumers()
        )
    )


def get_approximate_head_format(entry: QuantizedEntry, node: ir.Node) -> tuple[int, int] | None:
    """The bits and the block size of the approximate copy, if `node` is an LM head that gets one."""
    has_copy = (
        node.outputs[0].name == "logits" and min(bits for _, bits in entry.runs) > APPROXIMATE_HEAD_BITS + 1
    )
    return (
        (APPROXIMATE_HEAD_BITS, math.gcd(APPROXIMATE_HEAD_BLOCK_SIZE, entry.columns))
        if has_copy and not entry.zero_points
        else None
    )


def _count_bytes_read(entry: Entry, node: ir.Node) -> float:
    stored = entry.count * entry.rows * sum(entry.row_bytes.values())
    if node.op_type.startswith("Gather"):
        return 0
    if node.op_type == "QMoE":
        experts = describe_experts(node)
        return stored * experts.top_k / experts.experts
    if not isinstance(entry, QuantizedEntry):
        is_matrix = node.op_type in ("Transpose", "MatMul", "Gemm")
        return math.prod(entry.shape) * FLOAT_MATRIX_BYTES if is_matrix else stored
    if head_format := get_approximate_head_format(entry, node):
        bits, block_size = head_format
        return entry.rows * entry.columns * (bits / 8 + SCALE_BYTES / block_size)
    unused_bits = sum(len(rows) * (entry.bits - bits) for rows, bits in entry.runs) * entry.columns
    return stored - entry.count * unused_bits / 8
