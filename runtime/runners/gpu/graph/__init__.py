"""Rewrites a graph for a GPU provider at load time, in memory, so that stored exports need no change."""

from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass, RemoveUnusedFunctionsPass

from .....custom_ops.graph.passes import remove_unused
from .....custom_ops.schemas.router import ROUTER
from .attention import decompose_attention
from .matmuls import split_unaligned_matmuls
from .norms import fuse_residual_norms
from .routers import simplify_routers
from .uploads import slice_uneven_splits


@dataclass(frozen=True)
class DeviceCapabilities:
    """The operators that a device has in addition to those of every GPU provider."""

    cuda: bool = False
    has_group_router: bool = False  # ONNX Runtime's MoEGroupRouter
    has_qmoe_kernels: bool = False  # qmoe's CUDA library


def rewrite_for_device(model: ir.Model, capabilities: DeviceCapabilities) -> None:
    """Rewrite `model` in place, to the same results in fewer launches."""
    InlinePass(lambda function: function.name != ROUTER)(model)  # so that each can be split
    graph = model.graph
    # MoEGroupRouter picks the k best on one thread of a block, and qmoe's kernel on all of them.
    simplify_routers(graph, capabilities.has_group_router and not capabilities.has_qmoe_kernels)
    if capabilities.cuda:
        decompose_attention(graph)
        split_unaligned_matmuls(graph)
        slice_uneven_splits(graph)
    if capabilities.has_qmoe_kernels:
        fuse_residual_norms(graph)
    remove_unused(graph)
    RemoveUnusedFunctionsPass()(model)
    NameFixPass()(model)
