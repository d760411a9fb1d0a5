"""The constraints of each provider, and of old versions of ONNX Runtime."""

from dataclasses import replace

import onnx
import onnxruntime
import pytest
from qmoe.custom_ops import InputError
from qmoe.export import export_model
from qmoe.runtime.model_format.directory import ModelDirectory
from qmoe.runtime.model_format.nodes import AttentionNode, DenseNode, LinearAttentionNode
from qmoe.runtime.model_format.onnx_file import read_graph
from qmoe.runtime.model_format.providers import PROVIDERS
from qmoe.tools import load
from tiny_models import save_tiny_checkpoint


def test_an_onnxruntime_too_old_for_the_experts_is_reported(tiny_export, tmp_path, monkeypatch):
    source = save_tiny_checkpoint("bailing_hybrid", tmp_path / "source", expert_swiglu_limit_list=[4.0, 4.0])
    result = export_model(source, tmp_path / "export")
    assert any("clamp" in note and "qmoe's kernels" in note for note in result.notes)
    monkeypatch.setattr(onnxruntime, "__version__", "1.31.1")
    with pytest.raises(InputError, match=r"needs onnxruntime 1\.32"):
        load(result.folder)
    with pytest.raises(InputError, match=r"needs onnxruntime 1\.32"):
        export_model(source, tmp_path / "again")
    load(tiny_export("qwen3_moe"))


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="CUDA is here")
def test_a_missing_provider_is_an_error_that_says_what_to_install(qmoe, tiny_export):
    outcome = qmoe("run", tiny_export("qwen3_moe"), "Hi", "--provider", "cuda")
    assert (outcome.status, outcome.out) == (2, "") and "onnxruntime-gpu[cuda,cudnn]" in outcome.err


@pytest.mark.parametrize("provider", ["cpu", "webgpu"])
def test_experts_that_a_provider_lacks_are_refused_with_the_reason(qmoe, tiny_export, provider):
    outcome = qmoe("run", tiny_export("nemotron_h"), "Hi", "--provider", provider)
    assert outcome.status == 2 and "ReLU²" in outcome.err and "--provider qmoe" in outcome.err


@pytest.mark.parametrize(
    ("change", "unsupported_providers"),
    [
        ({}, set()),
        ({"normalizes": False}, {"cpu"}),
        ({"sparse_mixer": True}, {"cpu"}),
        ({"has_router_weights": True}, {"cuda"}),
        ({"hidden_size": 96}, {"cuda"}),
        ({"block_size": 16}, {"cuda"}),
        ({"has_zero_points": True}, {"webgpu"}),
        ({"limit_after_activation": True}, {"cpu", "webgpu"}),
        ({"quant_type": "fp4", "prepacked": 1}, {"cuda", "webgpu"}),
    ],
)
def test_constraints_reject_experts_that_a_provider_computes_incorrectly(
    tiny_export, change, unsupported_providers
):
    node = replace(ModelDirectory.open(tiny_export("qwen3_moe")).get_spec(gpu=True).experts[0], **change)
    assert {
        name for name, provider in PROVIDERS.items() if provider.get_unsupported_reason([node])
    } == unsupported_providers


@pytest.mark.parametrize(
    ("family", "bits"), [("qwen3_moe", 4), ("qwen3_moe", 8), ("gpt_oss", 4), ("nemotron_h", 4)]
)
def test_gpu_graphs_satisfy_the_cuda_kernels_documented_limits(tiny_export, family, bits):
    directory = tiny_export(family, **({"bits": 8} if bits == 8 else {}))
    graph = onnx.load(directory / "model_fp16.onnx", load_external_data=False).graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type == "QMoE"]
    assert nodes
    for node in nodes:
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        assert attributes["weights_prepacked"] == 0 and attributes["normalize_routing_weights"] == 1
        assert attributes["block_size"] in (32, 64, 128) and "accuracy_level" not in attributes
        assert attributes["swiglu_fusion"] == (attributes["activation_type"] in (b"swiglu", b"geglu"))
        assert not any(node.input[8:])  # no fc3, zero points or router weights
        for codes, scales in (node.input[2:4], node.input[5:7]):
            experts, rows, row_bytes = tensors[codes].dims
            columns = row_bytes * 8 // bits
            assert rows % 64 == columns % 64 == columns % attributes["block_size"] == 0
            assert tensors[scales].data_type == onnx.TensorProto.FLOAT16
            assert list(tensors[scales].dims) == [experts, rows, columns // attributes["block_size"]]


LATENT = AttentionNode(16, 1, 576, is_packed=False, rotates=False, has_bias=False, has_sinks=False)


@pytest.mark.parametrize(
    ("node", "unsupported_providers"),
    [
        (LATENT, set()),
        (replace(LATENT, rotates=True), {"cuda"}),
        (replace(LATENT, head_size=512, rotates=True, has_bias=True), set()),
        (replace(LATENT, head_size=64, is_packed=True, has_bias=True, has_sinks=True), {"cuda"}),
        (DenseNode(bits=8, block_size=256), set()),
        (DenseNode(bits=4, block_size=256), {"cuda"}),
        (DenseNode(bits=6, block_size=32), {"cuda", "webgpu"}),
        (LinearAttentionNode(128, 512), set()),
        (LinearAttentionNode(256, 64), set()),
        (LinearAttentionNode(256, 128), {"cuda"}),
    ],
)
def test_constraints_cover_the_other_operators(node, unsupported_providers):
    assert {
        name for name, provider in PROVIDERS.items() if provider.get_unsupported_reason([node])
    } == unsupported_providers


def test_a_recurrence_is_described_through_its_function(tiny_export):
    directory = tiny_export("qwen3_next")
    (state,) = (x for x in read_graph(directory / "model_fp16.onnx").graph.input if "recurrent" in x.name)
    sizes = [size.dim_value for size in state.type.tensor_type.shape.dim[-2:]]
    assert LinearAttentionNode(*sizes) in ModelDirectory.open(directory).get_spec(gpu=True).linear_attention
