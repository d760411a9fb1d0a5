"""Estimates, from the weights alone, how large each value of a graph can become.

A value's estimate is the length (L2 norm) of one token's vector, which no element of it exceeds. A norm
resets the length to that of its gain. A product is assumed to meet the input that lines up with its longest
row, which is how a model's few massive activations come about, and about 100 times what other tokens give.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from ...plan import Plan, QuantizedEntry
from ..values import get_constant

_UNIT_BOUNDED_OPS = frozenset({"Sigmoid", "Softmax", "Tanh", "Erf", "Exp", "Sin", "Cos", "GroupedTopK"})
_WITHOUT_MAGNITUDE = frozenset({"Shape", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"})
_SLICE_SCALES = 1 << 22  # read at once
_PEAK_TO_RMS = 2.3  # of a block of 32 normally distributed weights
_CEILING = 1e30  # keeps products of estimates finite


@dataclass(frozen=True)
class MatrixNorms:
    """Of a quantized matrix, or of a layer's experts."""

    max_row_norm: float  # with every code at its extreme
    max_pair_product: float  # the product of two neighbouring rows' lengths: a neuron's gate and up
    typical_scale: float


class Magnitudes:
    """The estimates for a lowered graph whose weights have been written to `weight_file`."""

    def __init__(self, graph: ir.Graph, plan: Plan, weight_file: Path) -> None:
        self._plan, self._weight_file = plan, weight_file
        self._quantized = {entry.name: entry for entry in plan.entries if isinstance(entry, QuantizedEntry)}
        self._matrices: dict[str, MatrixNorms] = {}
        self._lengths: dict[ir.Value, float] = {}
        self._from_tokens = set(graph.inputs)
        for node in graph:
            self._lengths |= dict.fromkeys(node.outputs, min(self._estimate(node), _CEILING))
            if node.op_type == "SkipSimplifiedLayerNormalization":  # its last output is the plain sum
                self._lengths[node.outputs[-1]] = self.get_norm(node.inputs[0]) + self.get_norm(
                    node.inputs[1]
                )
            if not self._from_tokens.isdisjoint(node.inputs):
                self._from_tokens.update(node.outputs)

    def get_norm(self, value: ir.Value | None) -> float:
        if value is not None and value not in self._lengths:
            self._lengths[value] = float(np.linalg.norm(self._read_floats(value), axis=-1).max())
        return 0.0 if value is None else self._lengths[value]

    def get_matrix_norms(self, codes: ir.Value | None) -> MatrixNorms:
        assert codes is not None and codes.name
        if codes.name not in self._matrices:
            self._matrices[codes.name] = self._measure(self._quantized[codes.name])
        return self._matrices[codes.name]

    def estimate_activation_norm(self, node: ir.Node) -> float:
        """What a QMoE node's activation gives to its second product."""
        x, _, codes, _, bias = node.inputs[:5]
        matrix, attributes = self.get_matrix_norms(codes), node.attributes
        is_gated = attributes.get_int("swiglu_fusion")
        # Both factors of a neuron seldom peak at once, so here the rows count with their likely length.
        row = (math.sqrt(matrix.max_pair_product) if is_gated else matrix.max_row_norm) / _PEAK_TO_RMS
        projected = min(
            self.get_norm(x) * row + self.get_norm(bias), attributes.get_float("swiglu_limit") or math.inf
        )
        return projected**2 if is_gated or attributes.get_string("activation_type") == "relu2" else projected

    def _estimate(self, node: ir.Node) -> float:
        kind, inputs = node.op_type, [*node.inputs, *[None] * 8]
        if kind in _WITHOUT_MAGNITUDE:
            return 0.0
        if kind in _UNIT_BOUNDED_OPS:
            return 1.0
        if "Norm" in kind:
            return max([1.0, *(self.get_norm(x) for x in node.inputs if x not in self._from_tokens)])
        match kind:
            case "MatMulNBits" | "HeadMatMul":
                return self.get_norm(inputs[0]) * self.get_matrix_norms(
                    inputs[1]
                ).max_row_norm + self.get_norm(inputs[5])
            case "GatherBlockQuantized":
                return self.get_matrix_norms(inputs[0]).max_row_norm
            case "QMoE":
                return self.estimate_activation_norm(node) * self.get_matrix_norms(
                    inputs[5]
                ).max_row_norm + self.get_norm(inputs[7])
            case "GroupQueryAttention":  # an average of the values, which may be packed with the queries
                return self.get_norm(inputs[2] or inputs[0])
            case "MatMul" | "Einsum":
                return math.prod(map(self.get_norm, node.inputs))
            case "Mul":
                return math.prod(map(self._get_factor_bound, node.inputs))
            case "Add" | "Sub":
                return sum(map(self.get_norm, node.inputs))
            case "Div" if (divisor := get_constant(inputs[1])) is not None:
                return self.get_norm(inputs[0]) / max(float(np.abs(divisor).min()), 1 / _CEILING)
            case "Sqrt":
                return math.sqrt(self.get_norm(inputs[0]))
            case "Reciprocal":
                return 1 / max(self.get_norm(inputs[0]), 1.0)
            case "Pow" if (power := get_constant(inputs[1])) is not None:
                return max(self.get_norm(inputs[0]), 1.0) ** min(float(power.max()), 4.0)
        return max(map(self.get_norm, node.inputs), default=0.0)

    def _get_factor_bound(self, value: ir.Value | None) -> float:
        """Element by element, a weight stretches a vector by no more than its largest element."""
        if value is not None and value.is_initializer():
            return float(np.abs(self._read_floats(value)).max())
        return self.get_norm(value)

    def _read_floats(self, value: ir.Value) -> np.ndarray:
        """A float32 initializer's finite values. Integers, masks and the graph's inputs count as zero."""
        array = get_constant(value)
        if value.dtype == ir.DataType.FLOAT and (extent := self._plan.extents.get(value.name or "")):
            assert value.shape is not None
            array = np.fromfile(self._weight_file, np.float32, extent.length // 4, offset=extent.offset)
            array = array.reshape(value.shape.numpy())
        if array is None or array.dtype != np.float32 or not array.size:
            return np.zeros(1)
        return np.atleast_1d(np.where(np.abs(array) < _CEILING, array, 0)).astype(np.float64)

    def _measure(self, entry: QuantizedEntry) -> MatrixNorms:
        blocks, offset = entry.columns // entry.block_size, self._plan.extents[entry.scales_name].offset
        rows, chunk_rows = entry.count * entry.rows, max(_SLICE_SCALES // blocks, 1)
        norms = []
        for first in range(0, rows, chunk_rows):
            count, start = (
                min(chunk_rows, rows - first) * blocks,
                offset + first * entry.row_bytes[entry.scales_name],
            )
            scales = torch.from_numpy(np.fromfile(self._weight_file, np.float16, count, offset=start))
            norms.append(scales.view(-1, blocks).float().norm(dim=1))
        by_row = torch.cat(norms)
        extremes = torch.cat([torch.full([len(run)], 2.0 ** (bits - 1)) for run, bits in entry.runs])
        lengths = by_row.double() * math.sqrt(entry.block_size) * extremes.repeat(entry.count)
        pairs = lengths[0::2][: rows // 2] * lengths[1::2]
        typical = float(by_row[by_row > 0].median()) / math.sqrt(blocks) if by_row.any() else 0.0
        return MatrixNorms(float(lengths.max()), float(pairs.max()), typical)
