"""The LM head that estimates every logit from a 4-bit copy, and computes only the largest exactly."""

import numpy as np
import onnxruntime
import pytest
from moe_cases import get_instruction_sets, open_qmoe_session
from qmoe.custom_ops.formats.quantize import quantize
from qmoe.custom_ops.graph.single_node import GraphInput, build_single_node_model
from qmoe.custom_ops.native.session import NativeSession

# The head rescores whole panels, so the widest instruction set needs this many tokens to skip most of them.
VOCABULARY = 40_001


def create_head_session(weights, bits=8, bias=None, name="logits", **entries):
    matrix, (rows, hidden_size) = quantize(weights, bits, 32), weights.shape
    inputs = [
        GraphInput("input"),
        matrix.packed.reshape(rows, -1, 32),
        matrix.scales.astype(np.float32),
        None,
        None,
        bias,
    ]
    model = build_single_node_model(
        "MatMulNBits", inputs, {"N": rows, "K": hidden_size, "bits": 8, "block_size": 32, "accuracy_level": 4}
    )
    model.graph.outputs[0].name = name
    return open_qmoe_session(model, **{"coarse_head": 1} | entries)


def compute_logits(session, tokens, top_k=None):
    options = onnxruntime.RunOptions()
    if top_k is not None:
        options.add_run_config_entry("qmoe.top_logits", str(top_k))
    return session.run(None, {"input": tokens.astype(np.float32)}, options)[0]


def check_top_logits(session, tokens, top_k):
    """Returns the fraction of the logits that were only estimated."""
    estimated = []
    for rows in np.array_split(tokens, len(tokens) * 2 // 3):
        approximate, exact = compute_logits(session, rows, top_k), compute_logits(session, rows)
        top_indices = np.argsort(-exact, kind="stable")[:, :top_k]
        np.testing.assert_array_equal(np.argsort(-approximate, kind="stable")[:, :top_k], top_indices)
        np.testing.assert_array_equal(*(np.take_along_axis(x, top_indices, 1) for x in (approximate, exact)))
        estimated.append((approximate != exact).mean())
    return np.mean(estimated)


@pytest.mark.parametrize("isa", get_instruction_sets())
@pytest.mark.parametrize(("bits", "hidden_size", "top_k"), [(8, 128, 1), (8, 96, 20), (6, 128, 5)])
def test_the_largest_logits_are_exact_and_most_others_are_not_computed(bits, hidden_size, top_k, isa):
    random = np.random.default_rng(0)
    weights = random.normal(size=(VOCABULARY, hidden_size)) + 3 * random.normal(size=hidden_size)
    bias = random.normal(0, 5, VOCABULARY).astype(np.float32)
    session = create_head_session(weights, bits, bias, isa=isa)
    assert check_top_logits(session, random.normal(size=(60, hidden_size)), top_k) > 0.1


def test_outliers_in_the_weights_and_the_input_change_nothing():
    random = np.random.default_rng(1)
    weights = random.standard_t(3, (VOCABULARY, 128)) * random.lognormal(0, 0.5, (VOCABULARY, 1))
    weights[::7] *= 1e-6
    assert check_top_logits(create_head_session(weights), random.standard_t(1.5, (90, 128)), 5) > 0.5


def test_rows_that_the_estimates_cannot_separate_fall_back_to_the_exact_head():
    random = np.random.default_rng(2)
    weights = np.tile(random.normal(size=(3, 128)), (2000, 1)) + 0.02 * random.normal(size=(6000, 128))
    assert check_top_logits(create_head_session(weights), random.normal(size=(6, 128)), 3) == 0


@pytest.mark.parametrize("value", [0, np.nan, np.inf, 1e30])
def test_degenerate_inputs_give_what_the_exact_head_gives(value):
    session = create_head_session(np.random.default_rng(3).normal(size=(4000, 64)))
    tokens = np.full((1, 64), value)
    np.testing.assert_array_equal(compute_logits(session, tokens, 1), compute_logits(session, tokens))


@pytest.mark.parametrize("options", [{"coarse_head": 0}, {"name": "hidden"}])
def test_only_the_logits_node_of_an_enabled_session_is_approximate(options):
    random = np.random.default_rng(4)
    assert (
        check_top_logits(
            create_head_session(random.normal(size=(4000, 64)), **options), random.normal(size=(3, 64)), 1
        )
        == 0
    )


def test_each_row_has_the_bits_that_it_has_alone_whatever_the_other_rows_need():
    random = np.random.default_rng(5)
    session = create_head_session(random.normal(size=(VOCABULARY, 128)))
    inputs = random.normal(size=(48, 128)).astype(np.float32)
    inputs[3], inputs[4] = np.nan, 0  # the first is never estimated, and the second has only ties
    top_logits = [1, 0, 5, 1, 1, VOCABULARY, 2, 0] + [0] * 32 + [3] * 8

    with NativeSession().prepare_run(top_logits=top_logits) as options:
        actual = session.run(None, {"input": inputs}, options)[0]
    expected = [
        compute_logits(session, row[None], top_k)[0] for row, top_k in zip(inputs, top_logits, strict=True)
    ]
    np.testing.assert_array_equal(actual, expected)
    is_estimated = ~np.isclose(actual, compute_logits(session, inputs), 0, 0, equal_nan=True).all(axis=1)
    assert np.flatnonzero(is_estimated).tolist() == [0, 2, 6, *range(40, 48)]
    np.testing.assert_array_equal(compute_logits(session, inputs, 1)[0], expected[0])

    with (
        pytest.raises(Exception, match="2 values for 48 logits rows"),
        NativeSession().prepare_run(top_logits=[1, 2]) as options,
    ):
        session.run(None, {"input": inputs}, options)
