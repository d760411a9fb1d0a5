"""The start-up check accepts a device that is right, and names the operator on one that is not."""

import numpy as np
import onnx_ir as ir
import pytest
from cuda_mock.cpu_device import CpuBackend
from graph_runs import read_graph
from qmoe.custom_ops import InputError
from qmoe.runtime.runners.gpu.graph import DeviceCapabilities, rewrite_for_device
from qmoe.runtime.runners.gpu.kernel_check import check_device
from qmoe.tools import load


def get_rewritten_nodes(directory, use_qmoe_kernels):
    model = ir.from_proto(read_graph(directory, "model_fp16.onnx"))
    rewrite_for_device(
        model, DeviceCapabilities(cuda=True, has_group_router=True, has_qmoe_kernels=use_qmoe_kernels)
    )
    return list(model.graph)


class FaultyBackend(CpuBackend):
    def __init__(self, operator, fault):
        super().__init__()
        self._operator, self._fault = operator, fault

    def open_session(self, model):
        model = model.clone()
        for node in (node for node in model.graph if node.op_type == self._operator):
            self._fault(node)
        return super().open_session(model)


def transform_input(index, change):
    def fault(node):
        node.inputs[index].const_value = ir.tensor(change(node.inputs[index].const_value.numpy()))

    return fault


def set_attribute(name, value):
    return lambda node: node.attributes.add(ir.convenience.convert_attribute(name, value))


def round_to_tf32(matrix):
    return (matrix.view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32)


@pytest.mark.parametrize(
    ("family", "operator", "fault"),
    [
        ("olmoe", "QMoE", transform_input(6, np.abs)),  # the signs of scales are lost
        ("olmoe", "QMoE", transform_input(2, lambda codes: codes << 4 | codes >> 4)),
        ("olmoe", "QMoE", set_attribute("normalize_routing_weights", 1)),
        ("gpt_oss", "QMoE", set_attribute("swiglu_limit", 1e4)),
        ("nemotron_h", "QMoE", set_attribute("activation_type", "relu")),
        ("olmoe", "MatMulNBits", transform_input(2, np.abs)),
        ("olmoe", "MatMulNBits", transform_input(2, lambda scales: scales * np.nan)),
        ("olmoe", "MatMul", transform_input(1, round_to_tf32)),
        ("olmoe", "ResidualNorm", set_attribute("factor", 1.1)),
        ("gpt_oss", "GroupQueryAttention", set_attribute("local_window_size", -1)),
        ("gpt_oss", "GroupQueryAttention", set_attribute("rotary_interleaved", 1)),
        ("gpt_oss", "GroupQueryAttention", transform_input(11, lambda sinks: sinks - 30)),
        ("deepseek_v3", "MoEGroupRouter", transform_input(1, np.zeros_like)),
        ("deepseek_v2", "GroupedTopK", transform_input(1, np.zeros_like)),
        ("deepseek_v2", "FusedMatMul", set_attribute("alpha", 1.0)),
        ("qwen3_next", "LinearAttention", set_attribute("scale", 1.0)),
    ],
)
def test_a_wrong_kernel_is_named(family_export, family, operator, fault):
    nodes = get_rewritten_nodes(family_export(family), use_qmoe_kernels=operator != "MoEGroupRouter")
    check_device(CpuBackend(), nodes)
    with pytest.raises(InputError, match=rf"computes {operator} \(off by [^)]*\) wrongly"):
        check_device(FaultyBackend(operator, fault), [node for node in nodes if node.op_type == operator])


def test_the_entry_that_skips_it_takes_only_0_or_1(tiny_export):
    with pytest.raises(InputError, match=r"qmoe\.device_check is 'no'"):
        load(tiny_export("qwen3_moe"), provider="webgpu", session_config={"qmoe.device_check": "no"})
