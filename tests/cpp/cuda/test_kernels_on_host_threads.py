"""The CUDA kernels' own source, run on host threads under sanitizers, against float64."""

import platform
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
from qmoe.custom_ops.schemas import reference
from qmoe.custom_ops.schemas.router import UNCHOSEN_SCORE, RouterSpec

HERE = Path(__file__).parent
DEEPSEEK = RouterSpec(8, "sigmoid", groups=8, kept_groups=4, group_top=2, scale=2.5)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's tools")]


@pytest.fixture(scope="module", params=["address,undefined", "thread"])
def kernel(request, tmp_path_factory):
    program = tmp_path_factory.mktemp("kernels") / "run_kernels"
    flags = ["-std=c++20", "-O1", f"-fsanitize={request.param}", "-fno-sanitize-recover=all"]
    include = f"-I{HERE.parents[2] / 'cpp'}"
    subprocess.run(["g++", *flags, include, HERE / "run_kernels.cc", "-o", program], check=True)

    def run(name, settings, *arrays):
        # Sanitizers cannot place their shadow memory under recent kernels' address randomization.
        command = ["setarch", platform.machine(), "-R", program, name, *arrays[0].shape, *settings]
        stdin = b"".join(array.tobytes() for array in arrays)
        result = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, timeout=300)
        assert result.returncode == 0, result.stderr.decode()[-3000:]
        return result.stdout

    return run


def route(kernel, spec, logits, bias):
    values = np.frombuffer(kernel("router", astuple(spec), np.float32(logits), np.float32(bias)), np.float32)
    return values[: logits.size].reshape(logits.shape), values[logits.size :, None]


def assert_routes_as_the_reference(spec, logits, bias, scores, totals):
    chosen, weights = reference.route_grouped(spec, np.float32(logits), np.float32(bias))
    expected, is_chosen = np.zeros(logits.shape), np.zeros(logits.shape, bool)
    np.put_along_axis(expected, chosen, weights, 1)
    np.put_along_axis(is_chosen, chosen, True, 1)
    np.testing.assert_array_equal(scores != UNCHOSEN_SCORE, is_chosen)
    np.testing.assert_allclose(reference.softmax(scores) * totals, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("experts", "spec", "mean_bias"),
    [
        (1, RouterSpec(1), 0),
        (7, RouterSpec(7, normalize=False), 0),
        (160, RouterSpec(6, groups=8, kept_groups=3, normalize=False, scale=16), 0),
        (256, DEEPSEEK, -3),  # all biased scores are negative, and must still stay in the kept groups
        (384, RouterSpec(8, "sigmoid", scale=2.8), 0),
        (384, RouterSpec(10, "sigmoid", groups=2, kept_groups=1, group_top=2), 0),
        (896, RouterSpec(16, "sigmoid", normalize=False), 0),
        (896, RouterSpec(33, groups=448, kept_groups=20, group_top=2), 0),  # more groups than threads
    ],
)
def test_any_experts_groups_and_k(kernel, experts, spec, mean_bias):
    random = np.random.default_rng(experts)
    logits, bias = random.normal(size=(3, experts)), random.normal(mean_bias, 0.1, experts)
    assert_routes_as_the_reference(spec, logits, bias, *route(kernel, spec, logits, bias))


@pytest.mark.parametrize("spec", [DEEPSEEK, RouterSpec(6)])
def test_ties_go_to_the_lowest_and_nan_stays_in_its_row(kernel, spec):
    logits, bias = np.random.default_rng(0).integers(0, 2, (5, 256)).astype(float), np.zeros(256)
    logits[0], logits[1, 200], logits[3] = 0, np.nan, np.nan
    scores, totals = route(kernel, spec, logits, bias)
    assert np.isnan(totals[1::2]).all() and ((scores[1::2] != UNCHOSEN_SCORE).sum(1) == spec.k).all()
    assert_routes_as_the_reference(spec, logits[::2], bias, scores[::2], totals[::2])


@pytest.mark.parametrize("width", [5, 700])
def test_the_residual_norm(kernel, width):
    random, factor, epsilon = np.random.default_rng(0), 4096, 1e3
    residual, branch = (
        np.float32(random.normal(0, 1e5, (2, width))),
        np.float16(random.normal(0, 30, (2, width))),
    )
    residual[1], branch[1] = residual[1] / 1e4, branch[1] / 1e4  # here epsilon counts
    gain = np.float32(random.normal(size=width))
    output = kernel("norm", (factor, epsilon), residual, branch, gain)
    fp32_output, total = np.frombuffer(output, np.float32, 2 * residual.size).reshape(2, 2, width)
    fp16_output = np.frombuffer(output, np.float16, offset=2 * residual.nbytes).reshape(2, width)

    exact = residual + factor * np.float64(branch)
    np.testing.assert_allclose(total, exact, rtol=1e-6)
    np.testing.assert_allclose(
        fp32_output, exact / np.sqrt((exact**2).mean(1, keepdims=True) + epsilon) * gain, rtol=1e-5
    )
    np.testing.assert_array_equal(fp16_output, np.float16(fp32_output))
