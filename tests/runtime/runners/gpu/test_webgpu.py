"""The WebGPU provider, which needs a Vulkan driver. Mesa's software one will do."""

import json
import os
import shutil

import numpy as np
import onnx_ir as ir
import pytest
from checking.forced_routes import ForcedRoutes
from engine_requests import make_request, record_passes
from graph_runs import errors, make_exact_graph, open_exact_session, run_graph
from qmoe.custom_ops import InputError
from qmoe.runtime.cache import kv_cache
from qmoe.runtime.model_format.providers import PROVIDERS
from qmoe.runtime.model_format.spec import StateKind
from qmoe.runtime.runners.gpu.opening import open_backend
from qmoe.runtime.runners.sessions import get_node_assignment
from qmoe.tools import load

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("webgpu")]
FILE = "model_fp16.onnx"
# Each routes in its own way: renormalized, plain softmax, with expert biases, grouped by the best,
# sigmoid with a bias and groups, and sigmoid with a bias beside convolution state.
ROUTERS = ["qwen3_moe", "olmoe", "gpt_oss", "deepseek_v2", "glm4_moe", "lfm2_moe"]
ROUTED_BY_QMOE = {"qwen3_moe", "olmoe", "gpt_oss"}
IDS = np.random.default_rng(0).integers(3, 259, (1, 20))
PROMPT = 14
ENDS = range(PROMPT, IDS.size + 1)
# WebGPU's experts always round their activations to int8, even in a float32 graph.
INT8_TOLERANCE, FLOAT_TOLERANCE = 0.02, 1e-3


@pytest.fixture(scope="module")
def webgpu():
    """Where a driver has been set up on purpose, a missing device is a failure."""
    try:
        return open_backend(PROVIDERS["webgpu"])
    except InputError as error:
        if "VK_DRIVER_FILES" in os.environ:
            raise
        pytest.skip(str(error))


@pytest.fixture
def in_float32(tiny_export, tmp_path):
    """An export whose GPU graph is in float32, so that rounding flips no routing decision."""

    def copy(family):
        directory = shutil.copytree(tiny_export(family), tmp_path / family)
        (directory / FILE).write_bytes(make_exact_graph(directory, FILE).SerializeToString())
        return directory

    return copy


def assert_matches_the_cpu(model, original, tolerance=INT8_TOLERANCE):
    runner, cache = model.runner, model.runner.create_cache()
    logits = [runner.compute_logits(cache, IDS[0, :PROMPT], PROMPT)]
    logits += [runner.decode_tokens([cache], [token]) for token in IDS[0, PROMPT:-2]]
    caches = [cache.copy(), cache]
    logits += [runner.decode_tokens(caches, [0, token])[1:] for token in IDS[0, -2:]]
    expected = run_graph(open_exact_session(original, "qmoe"), IDS, ends=ENDS)[0]
    assert errors(np.concatenate(logits), expected).max() < tolerance
    return cache


@pytest.mark.parametrize("family", ROUTERS)
@pytest.mark.parametrize(("experts_on", "where"), [(None, "webgpu"), ("cpu", "qmoe")])
def test_it_matches_the_cpu_alone_and_split(in_float32, tiny_export, family, experts_on, where):
    model = load(in_float32(family), provider="webgpu", experts_on=experts_on, threads=1)
    assert_matches_the_cpu(model, tiny_export(family), FLOAT_TOLERANCE if experts_on else INT8_TOLERANCE)
    nodes = get_node_assignment(model.runner.session)
    assert [name for name, counts in nodes.items() if "QMoE" in counts] == [where]
    assert any("TopK" in counts for counts in nodes.values()) == (family not in ROUTED_BY_QMOE)


@pytest.mark.parametrize("family", ROUTERS)
def test_its_fp16_kernels_match_the_cpu_on_the_same_routes(webgpu, tiny_export, family, monkeypatch):
    directory = tiny_export(family)
    routes = ForcedRoutes(directory, FILE, IDS, ENDS)
    model = ir.from_proto(routes.graph)
    ir.external_data.set_base_dir(model.graph, directory)
    logits = routes.logits_of(webgpu.open_session(ir.external_data.load_to_model(model)))
    assert errors(logits, run_graph(open_exact_session(directory, "qmoe"), IDS, ends=ENDS)).max() < 0.04


def test_only_the_first_layers_experts_stay_in_ram(in_float32, tiny_export, monkeypatch):
    monkeypatch.setattr(kv_cache, "SPARE_TOKENS", 2)  # so that the cache grows on the device
    model = load(in_float32("qwen3_moe"), provider="webgpu", experts_on="cpu:1", threads=1)
    cache = assert_matches_the_cpu(model, tiny_export("qwen3_moe"))
    parts = model.runner.session.get_provider_graph_assignment_info()
    experts = {
        node.name: part.ep_name for part in parts for node in part.get_nodes() if node.op_type == "QMoE"
    }
    in_order = [
        node.name
        for node in make_exact_graph(model.directory.path, FILE).graph.node
        if node.op_type == "QMoE"
    ]
    assert [experts[name] for name in in_order] == [PROVIDERS[name].ort_name for name in ("qmoe", "webgpu")]
    assert {value.device_name() for value in cache.group.states[StateKind.KV_CACHE].values} == {"webgpu"}


def test_drafts_are_verified_and_a_memory_limit_works_beside_cpu_experts(in_float32):
    directory, prompt = in_float32("qwen3_moe"), IDS[0].tolist() * 3
    model = load(directory, provider="webgpu", experts_on="cpu", memory="64GB", threads=1)
    assert model.runner.budget.limit_bytes == 64e9
    requests = [make_request(prompt, 30, prompt[:25] + [7] * 5, speculate=x) for x in (True, False)]
    with record_passes() as passes:
        model.engine.generate_all(requests[:1])
    model.engine.generate_all(requests[1:])
    assert len(passes) < 15 and model.experts.get_expert_cache_stats().uses > 0
    assert errors(*(np.array(request.sample_token.logits) for request in requests)).max() < FLOAT_TOLERANCE


def test_the_commands_work(qmoe, tiny_export):
    directory, options = tiny_export("qwen3_moe"), ("--provider", "webgpu", "--json")
    assert json.loads(qmoe("run", directory, "Hi", "--max-tokens", 3, *options).out)["new_tokens"] == 3
    sizes = ("--prompt-tokens", 8, "--new-tokens", 2, "--batch", 2, "--rounds", 1)
    assert json.loads(qmoe("bench", directory, *sizes, *options).out)["placement"]["webgpu"]["QMoE"] == 2
