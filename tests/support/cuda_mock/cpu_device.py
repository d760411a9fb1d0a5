"""A GPU backend that runs on the CPU. Unlike the mock runtime it computes, so results can be compared."""

import numpy as np
import onnxruntime
from qmoe.custom_ops import register
from qmoe.custom_ops.graph.builder import GraphBuilder
from qmoe.custom_ops.graph.passes import remove_unused
from qmoe.runtime.model_format.providers import PROVIDERS
from qmoe.runtime.runners.gpu.backend import Backend
from qmoe.runtime.runners.gpu.graph.editing import replace

FLOAT, FLOAT16 = 1, 10


class CpuBackend(Backend):
    """It pads prompts and fixes the shapes of a decoding step, as CUDA does."""

    max_captured_batch_size, token_counts = 64, (1, 4, 16)

    def __init__(self):
        super().__init__(PROVIDERS["cpu"])

    def add_provider(self, options):
        options.add_session_config_entry("qmoe.experts_only", "all")  # ORT CPU experts route unlike a GPU's
        register(options)

    def open_session(self, model):
        model = model.clone()
        define_residual_norms(model)
        return super().open_session(model)

    def allocate(self, session, shape, dtype):
        return self.upload(session, np.full(shape, 77, dtype))  # so that what is never written shows

    def upload(self, session, array):
        return onnxruntime.OrtValue.ortvalue_from_numpy(array.copy())


def define_residual_norms(model):
    """Decompose this node, which only qmoe's CUDA library implements. Returns the node count."""
    op, nodes = GraphBuilder(model.graph).op, [node for node in model.graph if node.op_type == "ResidualNorm"]
    for node in nodes:
        residual, branch, gain = node.inputs
        factor, epsilon = (node.attributes[name].value for name in ("factor", "epsilon"))
        total = op("Add", residual, op("Mul", op("Cast", branch, to=FLOAT), np.float32(factor)))
        normed = op("RMSNormalization", total, gain, epsilon=epsilon)
        for old, new in zip(node.outputs, [op("Cast", normed, to=FLOAT16), normed, total], strict=True):
            replace(old, new)
    remove_unused(model.graph)
    return len(nodes)
