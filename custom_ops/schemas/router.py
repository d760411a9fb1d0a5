"""`qmoe::GroupedTopK`, the fused router."""

from dataclasses import asdict, dataclass
from typing import Literal, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..graph.domains import DOMAIN, OPSET
from ..graph.function_builder import FunctionBuilder
from ..graph.single_node import wrap_node

ROUTER = "GroupedTopK"

UNCHOSEN_SCORE = -1e4
"""Far below any logarithm of a weight, and still finite in fp16."""

SMALLEST_WEIGHT = 1e-30
"""Keeps the logarithm of an underflowed weight above `UNCHOSEN_SCORE`."""

NORMALIZE_EPSILON = 1e-20
"""Added to the sum of the weights before renormalizing."""


@dataclass(frozen=True)
class RouterSpec:
    """A grouped top-k router.

    Scores are the softmax or sigmoid of the logits. With the bias added, each of `groups` groups is
    ranked by the sum of its `group_top` best scores, and `k` experts are chosen inside the
    `kept_groups` best. Their weights are the unbiased scores, renormalized if `normalize`, times `scale`.
    """

    k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    kept_groups: int = 1
    group_top: int = 1
    normalize: bool = True
    scale: float = 1.0

    @classmethod
    def from_node(cls, node: ir.Node) -> Self:
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        return cls(normalize=bool(attributes.pop("normalize")), **attributes)

    @property
    def overload(self) -> str:
        """Distinguishes the functions of a model whose layers have different routers."""
        return "_".join(str(value) for value in asdict(self).values())


def make_router_node(spec: RouterSpec, logits: ir.Value, bias: ir.Value) -> ir.Node:
    """`(logits [T, E], bias [E]) -> (scores [T, E], total [T, 1])`, all fp32.

    `scores` feeds QMoE, and `total` multiplies its output. The model must hold `define_router(spec)`
    and import version 1 of `DOMAIN`.
    """
    attributes = asdict(spec) | {"normalize": int(spec.normalize), "scale": float(spec.scale)}
    return ir.node(ROUTER, [logits, bias], attributes, domain=DOMAIN, overload=spec.overload, num_outputs=2)


def define_router(spec: RouterSpec, opset: int, batched: bool = False) -> ir.Function:
    """The router's definition in standard operators, which runs where qmoe's kernel is absent.

    If `batched`, `logits` and `total` have the axes `[batch, tokens]` where `scores` has `T`.
    """
    builder = FunctionBuilder(["logits", "bias"])
    op, (input_logits, bias) = builder.op, builder.inputs
    logits = op("Flatten", input_logits, axis=2) if batched else input_logits
    scores = op("Softmax" if spec.scoring == "softmax" else "Sigmoid", logits)
    biased_scores = op("Add", scores, bias)
    if spec.kept_groups < spec.groups:
        biased_scores = _mask_dropped_groups(builder, spec, biased_scores, bias)
    _, expert_indices = builder.add_top_k(biased_scores, spec.k)
    weights = op("GatherElements", scores, expert_indices, axis=1)

    total = op("ReduceSum", weights, [1])
    if spec.normalize:
        total = op("Div", total, op("Add", total, NORMALIZE_EPSILON))
    total = op("Mul", total, float(spec.scale))
    if batched:
        total = op("Reshape", total, op("Concat", op("Shape", input_logits, end=2), [1], axis=0))
    log_weights = op("Log", op("Max", weights, SMALLEST_WEIGHT))
    unchosen = builder.add_full_like(logits, UNCHOSEN_SCORE)
    routed_scores = op("ScatterElements", unchosen, expert_indices, log_weights, axis=1)
    return builder.build_function(
        make_router_node(spec, ir.val("logits"), ir.val("bias")), [routed_scores, total], opset
    )


def build_router_model(spec: RouterSpec, bias: NDArray[np.float32]) -> ir.Model:
    """A model of one router, with the input `logits`."""
    logits, constant = ir.val("logits", ir.DataType.FLOAT), ir.val("bias", const_value=ir.tensor(bias))
    return wrap_node(make_router_node(spec, logits, constant), [define_router(spec, OPSET)])


def _mask_dropped_groups(
    builder: FunctionBuilder, spec: RouterSpec, scores: ir.Value, bias: ir.Value
) -> ir.Value:
    """The mask is minus infinity, because zero would exceed the negative scores that a bias can produce."""
    op = builder.op
    # The group size comes from the bias, because -1 is ambiguous when there are no tokens.
    group_shape = op("Shape", op("Reshape", bias, [spec.groups, -1]))
    grouped_scores = op("Reshape", scores, op("Concat", [0], group_shape, axis=0))
    top_scores, _ = builder.add_top_k(grouped_scores, spec.group_top)
    group_scores = op("ReduceSum", top_scores, [2], keepdims=0)
    _, group_indices = builder.add_top_k(group_scores, spec.kept_groups)
    mask = builder.add_full_like(group_scores, -np.inf)
    mask = op("ScatterElements", mask, group_indices, builder.add_full_like(group_indices, 0), axis=1)
    return op("Flatten", op("Add", grouped_scores, op("Unsqueeze", mask, [2])))
