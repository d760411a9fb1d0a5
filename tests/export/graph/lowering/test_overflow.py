"""The fp16 graph stays finite and right when a product passes 65,504."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from cuda_mock.cpu_device import define_residual_norms
from graph_runs import errors, load_eager_model, open_session, read_graph, run_graph
from qmoe.export import export_model
from qmoe.runtime.runners.gpu.graph import DeviceCapabilities, rewrite_for_device
from tiny_models import tiny_model

FP16_MAX = 65504
LAYER = "model.layers.1."
IDS = np.random.default_rng(0).integers(3, 256, (1, 12))
# Every expert is chosen, so that rounding cannot change a route.
EVERY_EXPERT = {"num_experts_per_tok": 8}


@pytest.mark.parametrize(
    ("family", "watched", "factors", "bits"),
    [
        ("mixtral", LAYER + "mlp.experts", {".down_proj": 2e5}, 4),
        ("mixtral", LAYER + "mlp.experts", {".gate_up_proj": 1e3}, 8),
        ("gpt_oss", LAYER + "mlp.experts", {".down_proj": 2e5, ".down_proj_bias": 2e5}, 4),
        ("nemotron_h", LAYER + "mixer.experts", {".up_proj": 1e3}, 4),
        ("qwen2_moe", LAYER + "mlp.shared_expert", {".gate_proj.weight": 1e3, ".up_proj.weight": 1e3}, 4),
        ("mixtral", LAYER + "self_attn.o_proj", {".weight": 2e5}, 4),
        ("mixtral", LAYER + "self_attn.v_proj", {".weight": 1e5}, 4),
        ("mixtral", "lm_head", {".weight": 1e5}, 4),
    ],
)
def test_a_product_past_the_range_of_fp16_gives_the_right_logits(tmp_path, family, watched, factors, bits):
    model = tiny_model(family, **EVERY_EXPERT)
    for name, factor in factors.items():
        model.get_parameter(watched + name).data *= factor
    model.save_pretrained(tmp_path / "source")
    directory = export_model(tmp_path / "source", tmp_path / "export", bits=bits).folder

    reference, peaks = load_eager_model(tmp_path / "source", directory), []
    reference.get_submodule(watched).register_forward_hook(lambda *call: peaks.append(call[-1].abs().max()))
    with torch.no_grad():
        expected = reference(torch.from_numpy(IDS)).logits.numpy()
    assert max(peaks) > FP16_MAX
    as_on_cuda = ir.from_proto(read_graph(directory, "model_fp16.onnx"))
    rewrite_for_device(as_on_cuda, DeviceCapabilities(cuda=True, has_qmoe_kernels=True))
    define_residual_norms(as_on_cuda)
    for edited in (None, ir.to_proto(as_on_cuda)):
        logits = run_graph(
            open_session(directory / "model_fp16.onnx", "qmoe", edited), IDS, ends=[10, 11, 12]
        )
        assert errors(logits, expected).max() < 0.01


def test_ordinary_weights_keep_every_product_in_fp16_and_unscaled(tiny_export):
    graph = read_graph(tiny_export("qwen3_moe"), "model_fp16.onnx").graph
    stored = {tensor.name for tensor in graph.initializer}
    scales = {"MatMulNBits": [2], "QMoE": [3, 6]}
    read = [node.input[index] for node in graph.node for index in scales.get(node.op_type, [])]
    assert read and stored.issuperset(read)
