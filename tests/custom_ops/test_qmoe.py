"""QMoE on qmoe's provider: every stored form, routing rule and activation, against float64 and ORT CPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from moe_cases import Case, get_instruction_sets, open_ort_session, open_qmoe_session, relative_error
from qmoe.custom_ops.schemas.experts import Activation

ISAS = get_instruction_sets()
FLOAT_ERROR = 5e-6
INT8_ERROR = 2.5e-2  # each of two roundings to 8 bits adds about 0.6%, and a product of sums doubles it
HALF_ERROR = 5e-4

ORT_CPU_CASES = {
    "default": {},
    "8 bits": {"bits": (8, 8, 8)},
    "block 16": {"block": 16},
    "block 64": {"block": 64},
    "block 128": {"block": 128, "inner": 128},
    "block 256": {"block": 256, "inner": 256, "hidden": 512},
    "row-wise": {"block": 0},
    "row-wise 8 bits": {"block": 0, "bits": (8, 8, 8)},
    "fp16 scales": {"scale_type": np.float16},
    "fp16": {"scale_type": np.float16, "dtype": np.float16, "bias": True},
    "bias": {"bias": True},
    "zero points": {"zero_points": True, "hidden": 96},
    "zero points 8 bits": {"zero_points": True, "bits": (8, 8, 8)},
    "zero points row-wise": {"zero_points": True, "block": 0},
    "clamped": {"activation": Activation(alpha=1.702, beta=1.0, limit=0.8), "bias": True},
    "router weights": {"mixing": True},
    "mxfp4": {"fp4": True},
}
QMOE_ONLY_CASES = {
    "odd sizes": {"block": 0, "hidden": 80, "inner": 48},
    "mixed widths": {"bits": (4, 8, 4)},
    "mixed gate and up": {"bits": (4, 4, 8), "fusion": 0, "zero_points": True, "bias": True},
    "fusion 0": {"fusion": 0},
    "fusion 2": {"fusion": 2, "bias": True},
    "silu with fc3": {"activation": Activation("silu"), "fc3": True},
    "clamp after": {"activation": Activation(limit=0.5, limit_after_activation=True)},
    "softmax over all": {"normalize": False},
    "negative router weights": {"mixing": True, "normalize": False},
    "sparse mixer": {"sparse_mixer": True, "normalize": False},
    "many experts": {"experts": 384, "k": 22, "hidden": 32, "inner": 32},
    "every expert": {"experts": 5, "k": 5},
    **{
        kind: {"activation": Activation(kind)}
        for kind in ("geglu", "relu2", "relu", "gelu", "silu", "identity")
    },
}
FORMS = ORT_CPU_CASES | QMOE_ONLY_CASES


def run(session, feeds):
    return session.run(None, feeds)[0]


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("level", [0, 1, 4])
@pytest.mark.parametrize("form", FORMS)
def test_matches_float64(form, level, isa):
    case = Case(**FORMS[form], level=level)
    session = open_qmoe_session(case.model(), isa=isa)
    bound = INT8_ERROR if level == 4 else HALF_ERROR if case.dtype == np.float16 else FLOAT_ERROR
    for tokens in (1, 7, 131):
        feeds = case.feeds(tokens)
        assert relative_error(run(session, feeds), case.expected(feeds)) < bound


@pytest.mark.parametrize("form", ORT_CPU_CASES)
def test_matches_ort_cpu_where_ort_cpu_is_right(form):
    case = Case(**FORMS[form])
    feeds = case.feeds(19)
    # ORT CPU rounds activations to int8 for 8-bit blocks at every level.
    bound = INT8_ERROR if case.bits[0] == 8 else 4 * HALF_ERROR if case.dtype == np.float16 else 1e-5
    expected = run(open_ort_session(case.model()), feeds).astype(np.float64)
    assert relative_error(run(open_qmoe_session(case.model()), feeds), expected) < bound


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_random_layers_match_float64(data):
    block = data.draw(st.sampled_from([32, 64, 128]))
    experts = data.draw(st.integers(1, 20))
    case = Case(
        hidden=block * data.draw(st.integers(1, 5)),
        inner=block * data.draw(st.integers(1, 5)),
        experts=experts,
        k=data.draw(st.integers(1, experts)),
        bits=(data.draw(st.sampled_from([4, 8])),) * 3,
        block=block,
        scale_type=data.draw(st.sampled_from([np.float16, np.float32])),
        bias=data.draw(st.booleans()),
        level=data.draw(st.sampled_from([0, 4])),
    )
    feeds = case.feeds(data.draw(st.integers(1, 250)))
    session = open_qmoe_session(
        case.model(), isa=data.draw(st.sampled_from(ISAS)), tiled_for=data.draw(st.integers(1, 96))
    )
    assert relative_error(run(session, feeds), case.expected(feeds)) < (
        INT8_ERROR if case.level else FLOAT_ERROR
    )


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block", [32, 128])
@pytest.mark.parametrize("tails", ["normal", "heavy", "outlier channels"])
def test_int8_error_stays_near_ort_cpus(tails, block, bits):
    case = Case(hidden=512, inner=256, bits=(bits,) * 3, block=block, level=4)
    feeds = case.feeds(64)
    if tails == "heavy":
        feeds["input"] = case.rng.standard_t(2, feeds["input"].shape).astype(np.float32)
    if tails == "outlier channels":
        feeds["input"][:, ::100] *= 100
    expected = case.expected(feeds)
    ort_error = relative_error(run(open_ort_session(case.model()), feeds), expected)
    for isa in ISAS:
        assert (
            relative_error(run(open_qmoe_session(case.model(), isa=isa), feeds), expected) < 1.1 * ort_error
        )


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("bits", [4, 8])
def test_same_bits_in_any_batch_and_on_any_threads(bits, level, isa):
    case = Case(hidden=1088, inner=192, bits=(bits,) * 3, k=3, level=level, bias=True, zero_points=True)
    feeds = case.feeds(450)
    full_output = run(open_qmoe_session(case.model(), threads=1, isa=isa), feeds)
    for threads, tiled_for in [(2, 2), (3, 96)]:
        session = open_qmoe_session(case.model(), threads, tiled_for, isa=isa)
        for rows in [slice(0, 450), slice(17, 18), slice(3, 12), slice(100, 141)]:
            part = {name: value[rows] for name, value in feeds.items()}
            np.testing.assert_array_equal(run(session, part), full_output[rows])


def test_concurrent_runs_on_one_session():
    case = Case(level=4)
    session = open_qmoe_session(case.model())
    batches = [case.feeds(tokens) for tokens in range(1, 120)]
    expected = [run(session, feeds) for feeds in batches]
    with ThreadPoolExecutor(4) as pool:
        for actual, expected_value in zip(
            pool.map(lambda feeds: run(session, feeds), batches), expected, strict=True
        ):
            np.testing.assert_array_equal(actual, expected_value)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("activation", [Activation(limit=1.0), Activation("relu2")])
@pytest.mark.parametrize(
    ("name", "columns", "value"),
    [
        ("input", 5, np.nan),
        ("input", 5, np.inf),
        ("logits", 1, np.nan),
        ("logits", 1, np.inf),
        ("logits", ..., np.nan),
    ],
)
def test_a_bad_value_spoils_its_row_alone(name, columns, value, activation, level, isa):
    case = Case(level=level, activation=activation)
    session = open_qmoe_session(case.model(), isa=isa)
    feeds = case.feeds(40)
    clean = run(session, feeds)
    feeds[name][9, columns] = value
    corrupted = run(session, feeds)
    assert np.isnan(corrupted[9]).all()
    np.testing.assert_array_equal(np.delete(corrupted, 9, 0), np.delete(clean, 9, 0))


@pytest.mark.parametrize("isa", ISAS)
def test_ties_go_to_the_lowest_expert(isa):
    case = Case(experts=70, k=3, hidden=32, inner=32)
    feeds = case.feeds(50)
    feeds["logits"] = np.round(feeds["logits"] / 2)
    feeds["logits"][0] = 0
    feeds["logits"][1, 3:] = -np.inf
    assert (
        relative_error(run(open_qmoe_session(case.model(), isa=isa), feeds), case.expected(feeds))
        < FLOAT_ERROR
    )


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("magnitude", [1e-20, 1e20])
def test_inputs_far_outside_fp16s_range(magnitude, isa):
    case = Case(level=4, activation=Activation("relu"), scale_type=np.float16)
    feeds = case.feeds(9)
    feeds["input"] *= magnitude
    feeds["input"][0] = 0
    assert (
        relative_error(run(open_qmoe_session(case.model(), isa=isa), feeds), case.expected(feeds))
        < INT8_ERROR
    )


def test_no_tokens_and_three_dimensions():
    case = Case()
    session = open_qmoe_session(case.model())
    assert run(session, case.feeds(0)).shape == (0, case.hidden)
    feeds = case.feeds(6)
    stacked = run(session, feeds | {"input": feeds["input"].reshape(2, 3, -1)})
    np.testing.assert_array_equal(stacked, run(session, feeds).reshape(2, 3, -1))


def test_the_session_can_allow_int8_where_the_node_is_silent():
    case = Case()
    feeds = case.feeds(5)
    int8 = run(open_qmoe_session(case.model(accuracy_level=4)), feeds)
    exact = run(open_qmoe_session(case.model()), feeds)
    assert not np.array_equal(int8, exact)
    np.testing.assert_array_equal(run(open_qmoe_session(case.model(), accuracy_level=4), feeds), int8)
    np.testing.assert_array_equal(
        run(open_qmoe_session(case.model(accuracy_level=1), accuracy_level=4), feeds), exact
    )
