"""Loading the provider, which nodes it takes, and what it says about malformed ones."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from moe_cases import (
    Case,
    get_instruction_sets,
    open_ort_session,
    open_qmoe_session,
    relative_error,
    session_options,
)
from qmoe.custom_ops import InputError, create_session, get_library_path, register
from qmoe.custom_ops.graph.single_node import GraphInput, build_single_node_model, serialize_model
from qmoe.custom_ops.native.provider import PROVIDER, get_node_placements


def run_in_subprocess(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1] / "support", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "way", [register, lambda options: options.register_custom_ops_library(get_library_path())]
)
def test_a_plain_session_runs_on_qmoe_kernels(way):
    case = Case(fusion=2)  # which ORT CPU refuses
    options = session_options()
    way(options)
    session = onnxruntime.InferenceSession(serialize_model(case.model()), options)
    feeds = case.feeds(3)
    assert session.get_providers()[0] == PROVIDER
    assert relative_error(session.run(None, feeds)[0], case.expected(feeds)) < 1e-5


def test_one_options_object_serves_many_sessions_each_at_its_own_accuracy():
    case, options = Case(), session_options()
    model, feeds = serialize_model(case.model()), case.feeds(3)
    register(options)
    sessions = [create_session(model, options, accuracy_level=level) for level in (None, 4, None)]
    exact, rounded, exact_again = (session.run(None, feeds)[0] for session in sessions)
    assert relative_error(exact, case.expected(feeds)) < 1e-5 < relative_error(rounded, exact)
    assert np.array_equal(exact_again, exact)


def test_the_library_is_a_plugin_provider_too():
    program = """
from moe_cases import *
from qmoe.custom_ops import get_library_path
onnxruntime.register_execution_provider_library("mine", get_library_path())
options = session_options()
options.add_provider_for_devices([d for d in onnxruntime.get_ep_devices() if d.ep_vendor == "qmoe"], {})
model = serialize_model(Case(fusion=2).model())
for session in onnxruntime.InferenceSession(model, options), create_session(model):
    print(session.get_providers()[0])
"""
    assert run_in_subprocess(program).split() == [PROVIDER] * 2


def test_weights_are_packed_at_the_first_run_when_prepacking_is_off():
    case = Case()
    options = session_options()
    options.add_session_config_entry("session.disable_prepacking", "1")
    feeds = case.feeds(3)
    output = create_session(serialize_model(case.model()), options).run(None, feeds)[0]
    assert relative_error(output, case.expected(feeds)) < 1e-5


@pytest.mark.parametrize(
    ("replace", "attributes", "reason"),
    [
        ({}, {"expert_weight_bits": 2}, "2 bits"),
        ({}, {"weights_prepacked": 1}, "laid out for a GPU"),
        ({}, {"quant_type": "nvfp4"}, "nvfp4"),
        ({2: GraphInput("weights", np.uint8)}, {}, "weights is not constant"),
        (
            {0: GraphInput("input", ml_dtypes.bfloat16), 1: GraphInput("logits", ml_dtypes.bfloat16)},
            {},
            "input is bf16",
        ),
    ],
)
def test_other_forms_stay_with_onnxruntime(replace, attributes, reason):
    scale_type = ml_dtypes.bfloat16 if "bf16" in reason else np.float32
    (node,) = get_node_placements(serialize_model(Case(scale_type=scale_type).model(replace, **attributes)))
    assert not node.claimed and reason in node.reason


def test_a_node_left_to_onnxruntime_still_runs():
    case = Case()
    model = case.model({2: GraphInput("weights", np.uint8)})
    feeds = case.feeds(3)
    output = create_session(serialize_model(model)).run(None, feeds | {"weights": case.fc1.codes})[0]
    assert relative_error(output, case.expected(feeds)) < 1e-5


@pytest.mark.parametrize(
    ("replace", "attributes", "message"),
    [
        ({3: None}, {}, "fc1_scales is missing"),
        ({6: None}, {}, "fc2_scales is missing"),
        ({3: np.ones((6, 128, 3), np.float32)}, {}, r"fc1_scales is \[6, 128, 3\], not \[6, 128, 4\]"),
        ({7: np.ones((6, 64), np.float32)}, {}, r"fc2_experts_bias is \[6, 64\], not \[6, 128\]"),
        ({11: np.ones((6, 128, 4), np.uint8)}, {}, "fc1_zero_points is"),
        ({5: np.ones((6, 64, 64), np.uint8)}, {}, r"fc1_experts_weights is \[6, 128, 64\].*\[6, 64, 64\]"),
        ({}, {"k": 7}, "k is 7 with 6 experts"),
        ({}, {"k": 0}, "k is 0"),
        ({}, {"block_size": 48}, "block_size is 48"),
        ({}, {"swiglu_fusion": 0}, "needs fc3_experts_weights"),
        ({}, {"use_sparse_mixer": 1, "k": 3}, "needs k = 2"),
    ],
)
def test_a_malformed_node_fails_at_load(replace, attributes, message):
    with pytest.raises(Exception, match=message):
        open_qmoe_session(Case().model(replace, **attributes))


@pytest.mark.parametrize(("name", "shape"), [("input", (3, 96)), ("logits", (3, 5)), ("logits", (2, 6))])
def test_a_misshapen_input_fails_the_run(name, shape):
    case = Case()
    with pytest.raises(Exception, match=r"input has rows of 96|router_probs is"):
        open_qmoe_session(case.model()).run(None, case.feeds(3) | {name: np.zeros(shape, np.float32)})


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_resized_constant_is_refused(data):
    case = Case(bias=True, zero_points=True, fusion=0, hidden=64, inner=32, experts=2)
    index = data.draw(st.integers(2, 13))
    array = case.inputs()[index]
    shape = list(array.shape)
    axis = data.draw(st.integers(0, len(shape) - 1))
    shape[axis] = data.draw(
        st.sampled_from([0, shape[axis] // 2, shape[axis] - 1, shape[axis] + 1, shape[axis] * 2])
    )
    with pytest.raises(Exception, match=r"qmoe QMoE|fallback to CPU EP"):
        open_qmoe_session(case.model({index: np.resize(array, shape)}))


def test_bad_settings_are_named():
    with pytest.raises(InputError, match="accuracy_level is 9"):
        register(session_options(), accuracy_level=9)
    with pytest.raises(Exception, match=r"qmoe\.experts_only is 'some'"):
        open_qmoe_session(Case().model(), experts_only="some")


@pytest.mark.parametrize("isa", get_instruction_sets())
@pytest.mark.parametrize(("width", "skip_batch"), [(64, 3), (37, 3), (64, 1)])
def test_skip_and_normalize(width, skip_batch, isa):
    rng = np.random.default_rng(0)
    gain = rng.normal(size=width).astype(np.float32)
    feeds = {"input": rng.normal(size=(3, 70, width)), "skip": rng.normal(size=(skip_batch, 70, width))}
    total = feeds["input"] + feeds["skip"]
    expected = total / np.sqrt((total**2).mean(-1, keepdims=True) + 0.1) * gain
    feeds = {name: value.astype(np.float32) for name, value in feeds.items()}
    model = build_single_node_model(
        "SkipSimplifiedLayerNormalization",
        [GraphInput("input"), GraphInput("skip"), gain],
        {"epsilon": 0.1},
        4,
    )
    for unused in model.graph.outputs[1:3]:
        model.graph.outputs.remove(unused)
        unused.name = ""
    for session in (open_qmoe_session(model, isa=isa), open_ort_session(model)):
        normalized, summed = session.run(None, feeds)
        assert relative_error(normalized, expected) < 1e-6 and relative_error(summed, total) < 1e-6


MEMORY_PROGRAM = """
import sys, numpy as np
from moe_cases import *
def status(field):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(field))
create_session(serialize_model(Case().model()))
before = status("VmRSS")
session = create_session(sys.argv[1], session_options())
print(status("VmRSS") - before)
feeds = {"input": np.ones((50_000, 1024), np.float32), "logits": np.ones((50_000, 64), np.float32)}
before = status("VmRSS")
open("/proc/self/clear_refs", "w").write("5")
(output,) = session.run(None, feeds)
print(status("VmHWM") - before - output.nbytes)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_one_copy_of_the_weights_and_bounded_scratch(tmp_path):
    import onnx_ir as ir

    case = Case(hidden=1024, inner=512, experts=1, k=8, level=4, scale_type=np.float16)
    inputs = {i: item.repeat(64, 0) for i, item in enumerate(case.inputs()) if isinstance(item, np.ndarray)}
    ir.save(case.model(inputs), tmp_path / "layer.onnx", external_data="layer.data")
    loaded, scratch = map(int, run_in_subprocess(MEMORY_PROGRAM, tmp_path / "layer.onnx").split())
    assert loaded < 1.1 * (tmp_path / "layer.data").stat().st_size
    assert scratch < 256e6
