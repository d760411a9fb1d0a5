"""MatMul and Gemm with constant float weights, on qmoe's provider."""

import ml_dtypes
import numpy as np
import pytest
from moe_cases import get_instruction_sets, open_qmoe_session, relative_error
from qmoe.custom_ops.graph.single_node import GraphInput, build_single_node_model, serialize_model
from qmoe.custom_ops.native.provider import get_node_placements


def make_standard_model(operator, inputs, **attributes):
    model = build_single_node_model(operator, inputs, attributes)
    model.graph[0].domain = ""
    return model


def random(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype).astype(np.float32)


@pytest.mark.parametrize("isa", get_instruction_sets())
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (37, 19), (1024, 300)])
def test_no_weight_is_rounded_and_a_row_has_the_same_bits_in_any_batch(depth, columns, dtype, isa):
    weights, tokens = random(depth, columns, dtype=dtype), random(2, 110, depth)
    session = open_qmoe_session(make_standard_model("MatMul", [GraphInput("input"), weights]), isa=isa)
    full_output = session.run(None, {"input": tokens})[0]
    assert relative_error(full_output, tokens @ weights.astype(np.float64)) < 1e-6
    for count in (0, 1, 5, 13):
        np.testing.assert_array_equal(
            session.run(None, {"input": tokens[1, :count]})[0], full_output[1, :count]
        )


@pytest.mark.parametrize("matrices", [1, 3])
@pytest.mark.parametrize("shape", [(20,), (5, 20), (3, 5, 20), (2, 3, 7, 20), (2, 1, 7, 20), (2, 3, 0, 20)])
def test_a_stack_of_matrices_broadcasts(shape, matrices):
    weights, tokens = random(matrices, 20, 18), random(*shape)
    (actual,) = open_qmoe_session(make_standard_model("MatMul", [GraphInput("input"), weights])).run(
        None, {"input": tokens}
    )
    np.testing.assert_allclose(actual, tokens @ weights, atol=1e-5, strict=True)


@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm_adds_its_bias(transposed):
    weights, bias, tokens = random(40, 18), random(18), random(9, 40)
    model = make_standard_model(
        "Gemm", [GraphInput("input"), weights.T.copy() if transposed else weights, bias], transB=transposed
    )
    np.testing.assert_allclose(
        open_qmoe_session(model).run(None, {"input": tokens})[0], tokens @ weights + bias, atol=1e-5
    )


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "reason"),
    [
        ("MatMul", [GraphInput("other")], {}, "not constant"),
        ("MatMul", [random(4)], {}, "its weights are [4]"),
        ("Gemm", [random(4, 4)], {"alpha": 2.0}, "scales"),
        ("Gemm", [random(4, 4), random(4, 1)], {}, "bias"),
    ],
)
def test_other_forms_are_left_to_onnx_runtime(operator, inputs, attributes, reason):
    (node,) = get_node_placements(
        serialize_model(make_standard_model(operator, [GraphInput("input"), *inputs], **attributes))
    )
    assert reason in node.reason
