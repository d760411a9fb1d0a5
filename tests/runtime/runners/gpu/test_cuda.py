"""ONNX Runtime's real CUDA provider on the mock: what it is asked to do, and what it refuses."""

import shutil
from pathlib import Path

import pytest
from cuda_mock.worker import Worker
from qmoe.custom_ops import InputError
from qmoe.custom_ops.schemas.router import RouterSpec
from qmoe.runtime.cache.kv_cache import SPARE_TOKENS
from qmoe.runtime.runners.gpu.cuda.graph_cache import EAGER_RUN_COUNT, MAX_GRAPH_COUNT

pytestmark = pytest.mark.slow
# Granite 1B has 24 such layers. The sizes decide which kernels run; the number of experts and tokens do not.
GRANITE = {"hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16, "num_key_value_heads": 8}
GRANITE |= {
    "num_local_experts": 8,
    "num_experts_per_tok": 8,
    "vocab_size": 8195,
    "max_position_embeddings": 4096,
}
GRANITE_LAYERS = 24


@pytest.fixture(scope="module")
def granite(family_export):
    return lambda layers: family_export("granitemoe", num_hidden_layers=layers, **GRANITE)


@pytest.fixture(scope="module")
def granite_results(on_cuda, granite):
    """An earlier scenario grows the pool of cache memory, which all models in a process share."""
    return [on_cuda("run_scenario", granite(layers)) for layers in (2, 2, 3)][1:]


def test_granites_launches_and_waits_for_a_token(granite_results):
    two, three = (result.steps["second token"] for result in granite_results)
    for_each_layer = len(three.launches) - len(two.launches)
    assert len(two.launches) + (GRANITE_LAYERS - 2) * for_each_layer <= 350
    assert len(three.waits) == 1 and len(three.downloads) == 1
    assert not any("TopK" in name or "top_k" in name for name in three.launches)


def test_the_device_holds_the_weights_once(granite, granite_results):
    """The difference between two models leaves out the workspaces, which do not grow with the model."""
    (small, small_file), (large, large_file) = (
        (result.device_bytes, (granite(layers) / "model.onnx.data").stat().st_size)
        for layers, result in enumerate(granite_results, 2)
    )
    assert 0.9 < (large - small) / (large_file - small_file) < 1.1


def test_no_large_matrix_is_expanded_and_no_size_is_new_after_loading(granite_results):
    steps = granite_results[0].steps
    for name in ("second token", "prefill"):  # only the head's last three rows are
        assert sum("Dequantize" in kernel for kernel in steps[name].launches) == 1
    for name in ("prefill", "first token", "longer prompt", "short prompt"):
        assert "cudaEventSynchronize" not in steps[name].waits, f"kernels are being timed in the {name}"


def test_generation_replays_one_graph_for_each_token(on_cuda, family_export):
    completions, activity = on_cuda("generate", family_export("qwen3_moe"), [[5, 6, 7]], 9)
    assert len(completions[0]) == 9 and not activity.faults
    assert activity.captures == 1 and activity.launches.count("graph") == 8 - EAGER_RUN_COUNT


def test_threads_share_a_sequences_graph_and_the_oldest_graphs_are_freed(on_cuda, family_export):
    activity = on_cuda("decode_many_batches", family_export("qwen3_moe"), MAX_GRAPH_COUNT + 3)
    assert (activity.captures, activity.releases) == (MAX_GRAPH_COUNT + 3, 3) and not activity.faults
    assert activity.launches.count("graph") == 2 * activity.captures


@pytest.mark.parametrize("call", ["upload", "wait"])
def test_work_in_which_the_host_takes_part_is_run_and_never_replayed(on_cuda, call):
    is_replayable, last = on_cuda("repeat", call)
    assert is_replayable == [True] * EAGER_RUN_COUNT + [False]
    assert last.captures == 1 and not last.launches and len(last.uploads + last.waits) == 1


def test_weights_that_do_not_fit_are_refused_with_what_would(on_cuda, granite):
    directory, experts = granite(3), 8 * 3 * 512 * 1024 * 9 // 16  # the bytes of one layer's
    weights = (directory / "model.onnx.data").stat().st_size
    for free, advice in [(weights - experts // 10, "--experts-on cpu:1"), (experts, "--provider qmoe")]:
        with pytest.raises(InputError, match=rf"The weights take .* free\. .* {advice}\."):
            on_cuda("load_with_free_memory", directory, free)
    with pytest.raises(InputError, match=r"--experts-on cpu:3\."):
        on_cuda("load_with_free_memory", directory, weights - 2 * experts, experts_on="cpu:1")


def test_earlier_prompts_are_kept_in_a_share_of_the_cards_memory(on_cuda, family_export):
    """A quarter of the 1 GiB, less the few MB that loading takes."""
    limit_bytes = on_cuda("load_with_free_memory", family_export("qwen3_moe"), 1 << 30)
    assert 0.2 * (1 << 30) < limit_bytes < 0.25 * (1 << 30)


@pytest.mark.parametrize(
    ("spec", "experts"),
    [(RouterSpec(6, groups=8, kept_groups=3, normalize=False), 160), (RouterSpec(16, "sigmoid"), 896)],
)
def test_the_qmoe_router_is_one_launch(on_cuda, spec, experts):
    (kernel,) = on_cuda("route", spec, experts).launches
    assert "grouped_top_k" in kernel


@pytest.mark.parametrize(
    ("family", "use_qmoe_kernels", "kernel"),
    [
        ("deepseek_v3", True, "grouped_top_k"),
        ("deepseek_v3", False, "MoEGroupRouter"),
        ("deepseek_v2", True, "grouped_top_k"),
    ],
)
def test_a_models_router_is_one_launch(on_cuda, family_export, family, use_qmoe_kernels, kernel):
    result = on_cuda("run_scenario", family_export(family), use_qmoe_kernels=use_qmoe_kernels)
    launches = result.steps["second token"].launches
    assert sum(kernel in name for name in launches) == result.placement["cuda"]["QMoE"]
    assert "TopK" not in result.placement["cuda"]
    cache_bytes = SPARE_TOKENS * 576 * 2  # at the least
    assert max(result.steps["second token"].device_copies) < cache_bytes, "latent attention copies its cache"


def test_without_the_qmoe_library_a_router_runs_as_its_body(on_cuda, family_export):
    result = on_cuda("run_scenario", family_export("deepseek_v2"), use_qmoe_kernels=False)
    assert "TopK" in result.placement["cuda"] and "ResidualNorm" not in result.placement["cuda"]
    assert not any(step.faults for step in result.steps.values())


def test_a_directory_of_the_first_release_runs_as_lean(on_cuda):
    directory = Path(__file__).parents[3] / "fixtures" / "format-1"
    result = on_cuda("run_scenario", directory)
    assert result.steps["later token"].launches == ["graph"] and len(result.steps["later token"].waits) == 1
    assert "TopK" not in result.placement["cuda"] and "ResidualNorm" in result.placement["cuda"]


@pytest.mark.parametrize(
    "quantization", [{"bits": 8}, {"dense_bits": 4}, {"dense_bits": 32}, {"block_size": 128}], ids=str
)
def test_other_quantization_configs(on_cuda, tiny_export, quantization):
    steps = on_cuda("run_scenario", tiny_export("gpt_oss", **quantization)).steps
    assert not any(step.faults for step in steps.values()) and steps["later token"].launches == ["graph"]


def test_the_commands_work(on_cuda, tiny_export):
    directory, sizes = tiny_export("qwen3_moe"), ("--prompt-tokens", 8, "--new-tokens", 4, "--rounds", 1)
    assert on_cuda("command", "run", directory, "Hi", "--max-tokens", 5) == 0
    assert on_cuda("command", "bench", directory, *sizes, "--batch", 2) == 0
    assert on_cuda("command", "inspect", directory) == 0


@pytest.mark.parametrize(
    ("family", "operators"),
    [
        ("deepseek_v3", ["QMoE", "MatMulNBits", "MatMul", "FusedMatMul", "GroupedTopK", "ResidualNorm"]),
        ("qwen3_next", ["GroupQueryAttention", "LinearAttention"]),
    ],
)
def test_the_start_up_check_notices_that_no_kernel_runs(on_cuda, family_export, family, operators):
    with pytest.raises(InputError, match="wrongly on this GPU") as refusal:
        on_cuda("generate", family_export(family), [], 1, session_config={})
    assert all(f" {operator} (off by" in str(refusal.value) for operator in operators)


@pytest.mark.parametrize("capability", [80, 120])
def test_other_cards(mock_directory, granite, capability):
    """An A100 and an RTX 50. The second has too little shared memory for the others' attention kernel."""
    with Worker(mock_directory, capability=capability) as worker:
        steps = worker("run_scenario", granite(2)).steps
    assert not any(step.faults for step in steps.values()) and steps["later token"].launches == ["graph"]
    assert any("flash_fwd" in kernel for kernel in steps["second token"].launches) == (capability == 120)


def test_an_old_card_is_refused(mock_directory, family_export):
    with (
        Worker(mock_directory, capability=75) as worker,
        pytest.raises(InputError, match=r"capability 7\.5.*8\.0"),
    ):
        worker("run_scenario", family_export("qwen3_moe"))


def test_a_missing_library_is_named_with_what_to_install(mock_directory, family_export, tmp_path):
    partial = shutil.copytree(
        mock_directory, tmp_path / "partial", symlinks=True, ignore=shutil.ignore_patterns("*cudnn*")
    )
    with (
        Worker(partial) as worker,
        pytest.raises(InputError, match=r"libcudnn.*onnxruntime-gpu\[cuda,cudnn\]"),
    ):
        worker("run_scenario", family_export("qwen3_moe"))
