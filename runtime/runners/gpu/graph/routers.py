"""Replaces `GroupedTopK`, whose body takes 11 to 19 launches, where ONNX Runtime computes the same in one."""

import numpy as np
import onnx_ir as ir

from .....custom_ops.graph.builder import GraphBuilder
from .....custom_ops.graph.domains import ORT_DOMAIN
from .....custom_ops.schemas.router import ROUTER, UNCHOSEN_SCORE, RouterSpec
from .editing import get_inline_constant, replace

GROUP_ROUTER = "MoEGroupRouter"
GROUP_ROUTER_MAX_EXPERTS = 512


def simplify_routers(graph: ir.Graph, has_group_router: bool) -> None:
    """Any other router stays, for qmoe's CUDA kernel or else for its body."""
    builder = GraphBuilder(graph)
    for node in [node for node in graph if node.op_type == ROUTER]:
        spec, (logits, bias) = RouterSpec.from_node(node), node.inputs
        assert logits is not None and bias is not None
        if _is_plain_softmax(spec, bias):
            users = [] if spec.normalize else _get_expert_consumers(node.outputs[0])
            if any(x is not None and x.is_graph_output() for experts in users for x in experts.inputs):
                continue  # a caller that reads the scores expects the stored graph's values
            for experts in users:  # GPUs then weigh by the softmax over all experts
                experts.attributes.add(ir.AttrInt64("normalize_routing_weights", 0))
            scores = logits
        elif has_group_router and _fits_group_router(spec, bias):
            scores = builder.op(
                f"{ORT_DOMAIN}::{GROUP_ROUTER}",
                logits,
                bias,
                top_k=spec.k,
                n_group=spec.groups,
                topk_group=spec.kept_groups,
                group_topk=spec.group_top,
                router_sentinel=UNCHOSEN_SCORE,
            )
        elif spec.normalize:
            scores = node.outputs[0]
        else:
            continue
        replace(node.outputs[0], scores)
        _multiply_by_constant(builder, node.outputs[1], spec.scale)


def _is_plain_softmax(spec: RouterSpec, bias: ir.Value) -> bool:
    constant = get_inline_constant(bias)
    unbiased = constant is not None and not constant.any()
    return spec.scoring == "softmax" and spec.kept_groups == spec.groups and unbiased


def _fits_group_router(spec: RouterSpec, bias: ir.Value) -> bool:
    while (node := bias.producer()) and node.inputs[0] is not None:  # a parameter may have been reshaped
        bias = node.inputs[0]
    experts = bias.const_value.size if bias.const_value is not None else np.inf
    return spec.scoring == "sigmoid" and spec.normalize and experts <= GROUP_ROUTER_MAX_EXPERTS


def _get_expert_consumers(scores: ir.Value) -> list[ir.Node]:
    users = scores.consumers()
    casts = [
        experts
        for user in users
        if user.op_type == "Cast"
        for experts in _get_expert_consumers(user.outputs[0])
    ]
    return casts + [user for user in users if user.op_type == "QMoE"]


def _multiply_by_constant(builder: GraphBuilder, total: ir.Value, scale: float) -> None:
    """QMoE now applies the whole weights but for `scale`. `total` is reshaped, then multiplies its output."""
    for reshape in total.consumers():
        for product in reshape.outputs[0].consumers():
            (experts_output,) = (value for value in product.inputs if value is not reshape.outputs[0])
            assert experts_output is not None and product.op_type == "Mul"
            replace(
                product.outputs[0],
                experts_output if scale == 1 else builder.op("Mul", experts_output, np.float32(scale)),
            )
