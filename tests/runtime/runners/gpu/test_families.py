"""Every family as on CUDA. The real provider shows what a card is asked to do, and the CPU what results."""

import pytest
from cuda_mock.cpu_decoding import measure_cuda_rewrite_error
from family_sweep import EXPORTED
from graph_runs import PARITY_TOLERANCE, count_operators, read_graph

# Latent attention, a recurrence with its own rotation, a sparse indexer, and weights that are not normalized.
QUICK = {"deepseek_v3", "qwen3_next", "deepseek_v32", "olmoe"}
DECODING = ("later token", "later batch step")


@pytest.mark.parametrize(
    "family", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in EXPORTED]
)
def test_the_results_stay_the_same(family_export, family):
    assert measure_cuda_rewrite_error(family_export(family)) < PARITY_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("family", EXPORTED)
def test_alone(on_cuda, family_export, family):
    directory = family_export(family)
    result, counts = on_cuda("run_scenario", directory), count_operators(directory, "model_fp16.onnx")
    assert_no_faults(result)
    assert result.placement["cuda"]["QMoE"] == counts["QMoE"]
    assert (
        not {"MatMul", "MatMulNBits", "GroupQueryAttention", "LinearAttention"}
        & result.placement["cpu"].keys()
    )

    for rows, name in enumerate(DECODING, 1):
        step = result.steps[name]
        assert step.downloads == [rows * result.vocabulary * 4] and len(step.waits) == 1, name
    for name in ("prefill", "longer prompt", "short prompt"):
        assert result.steps[name].downloads == [result.vocabulary * 4], f"{name} brings a state to the host"
    assert not result.steps["stack"].downloads

    states = [x for x in read_graph(directory).graph.input if x.name.startswith("past")]
    others = [x.type.tensor_type.shape.dim[1:] for x in states if not x.name.endswith((".key", ".value"))]
    has_history = any(size.dim_param for shape in others for size in shape)  # a new tensor at every step
    assert (result.steps["later token"].launches == ["graph"]) == (not has_history)


@pytest.mark.slow
@pytest.mark.parametrize("family", EXPORTED)
def test_with_the_experts_on_the_cpu(on_cuda, family_export, family):
    directory = family_export(family)
    result, layers = (
        on_cuda("run_scenario", directory, experts_on="cpu"),
        count_operators(directory, "model_fp16.onnx")["QMoE"],
    )
    assert_no_faults(result)
    assert result.placement["qmoe"] == {"QMoE": layers} and "QMoE" not in result.placement["cuda"]
    for name in DECODING:  # each layer's input and scores, then the logits
        assert len(result.steps[name].downloads) <= 2 * layers + 1, name


def assert_no_faults(result):
    for name, step in result.steps.items():
        assert step.launches and not step.faults, name
