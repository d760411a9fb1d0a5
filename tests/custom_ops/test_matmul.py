"""MatMulNBits on qmoe's provider."""

import numpy as np
import pytest
from moe_cases import (
    Projection,
    get_instruction_sets,
    make_matmul_model,
    open_ort_session,
    open_qmoe_session,
    relative_error,
)
from qmoe.custom_ops.graph.single_node import GraphInput, build_single_node_model

ISAS = get_instruction_sets()


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("level", "bound"), [(0, 2e-6), (4, 1e-2)])
@pytest.mark.parametrize(
    ("rows", "depth", "block", "extras"),
    [
        (1, 32, 32, False),
        (515, 2304, 128, False),
        (77, 80, 32, True),
        (300, 512, 256, True),
        (64, 48, 16, False),
    ],
)
def test_matches_float64_and_ort_cpu(rows, depth, block, extras, level, bound, bits, isa):
    rng = np.random.default_rng(0)
    weights = Projection(
        rng, (1, rows, depth), bits, block, np.float32, bias_type=extras and np.float32, zero_points=extras
    )
    model = make_matmul_model(weights, bits, block, level)
    session = open_qmoe_session(model, isa=isa)
    tokens = rng.normal(size=(1, 230, depth)).astype(np.float32)
    full_output = session.run(None, {"input": tokens})[0]
    assert relative_error(full_output, weights(0, tokens)) < bound
    assert relative_error(open_ort_session(model).run(None, {"input": tokens})[0], full_output) < 2 * bound
    for count in (0, 1, 5, 13):
        np.testing.assert_array_equal(
            session.run(None, {"input": tokens[0, :count]})[0], full_output[0, :count]
        )


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("bits", [4, 8])
def test_extreme_operands_do_not_saturate(bits, isa):
    signs = np.array([[1] * 128, [-1] * 128, [1, 1, -1, -1] * 32, [-1, -1, 1, 1] * 32, [1, -1] * 64])
    weights = Projection(np.random.default_rng(0), (1, 5, 128), bits, 128, np.float32)
    codes = np.where(signs > 0, 2**bits - 1, 0)
    weights.codes = (codes if bits == 8 else codes[:, 0::2] + 16 * codes[:, 1::2]).astype(np.uint8)
    weights.scales[:] = 1
    tokens = np.tile(signs, (4, 1)).astype(np.float32)
    session = open_qmoe_session(make_matmul_model(weights, bits, 128, 4), isa=isa)
    for count in (5, 20):
        actual = session.run(None, {"input": tokens[:count]})[0]
        np.testing.assert_allclose(actual, tokens[:count] @ (codes - 2 ** (bits - 1)).T, rtol=3e-7)


def make_narrow_model(levels, scales, block=32, bias=None):
    """8-bit codes for these levels, as an export stores narrow ones."""
    rows, depth = levels.shape
    codes = (levels + 128).astype(np.uint8).reshape(rows, -1, block)
    attributes = {"N": rows, "K": depth, "bits": 8, "block_size": block, "accuracy_level": 4}
    return build_single_node_model(
        "MatMulNBits", [GraphInput("input"), codes, scales, None, None, bias], attributes
    )


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("block", [32, 128])
@pytest.mark.parametrize(
    "runs",
    [
        [(5, 70)],
        [(6, 300)],
        [(6, 128), (8, 77)],
        [(8, 64), (4, 128), (5, 70), (0, 90)],
        [(bits, 64) for bits in (6, 4, 5, 4, 6, 5)],
        [(7, 20)],
    ],
    ids=str,
)
def test_narrow_levels_are_multiplied_exactly(runs, block, isa):
    """Inputs that every encoding holds exactly expose any misplaced bit."""
    rng, depth = np.random.default_rng(0), 640
    levels = np.concatenate(
        [rng.integers(-(2**bits // 2), max(2**bits // 2, 1), (rows, depth)) for bits, rows in runs]
    )
    scales = rng.choice([-2, -1, 0.5, 1], (len(levels), depth // block)).astype(np.float32)
    bias = rng.integers(-9, 9, len(levels)).astype(np.float32)
    tokens = rng.choice([-1, 0, 0, 0, 1], (40, depth)).astype(np.float32)
    tokens[:, 3::4] = 0  # with too many large values the step would grow
    tokens[1::2] = np.roll(tokens[1::2], 1, axis=1)
    tokens *= np.cumsum(tokens.reshape(40, -1, 32) != 0, axis=2).reshape(40, -1) <= 7
    session = open_qmoe_session(make_narrow_model(levels, scales, block, bias), isa=isa)
    full_output = session.run(None, {"input": tokens})[0]
    np.testing.assert_allclose(full_output, tokens @ (levels * scales.repeat(block, 1)).T + bias, atol=2e-3)
    for count in (1, 5, 13):
        np.testing.assert_array_equal(session.run(None, {"input": tokens[:count]})[0], full_output[:count])


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("bits", [5, 6])
def test_extreme_narrow_operands_do_not_overflow(bits, isa):
    signs = np.array([[1] * 128, [-1] * 128, [1, 1, -1, -1] * 32, [1, 1, 0, 0] * 32, [0, 0, 1, 1] * 32])
    levels = np.where(signs > 0, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    session = open_qmoe_session(make_narrow_model(levels, np.ones((5, 1), np.float32), 128), isa=isa)
    rng = np.random.default_rng(0)
    tokens = (np.tile(signs, (40, 1)) * rng.uniform(rng.random((200, 1)), 1, (200, 128))).astype(np.float32)
    # Each input is off by at most half of a step, which is 1 / 63 of the largest at worst.
    np.testing.assert_allclose(
        session.run(None, {"input": tokens})[0], tokens @ levels.T, atol=128 * 32 / 126
    )
