"""The fused router: qmoe's kernel and its standard-operator body, against float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from moe_cases import get_instruction_sets, open_ort_session, open_qmoe_session
from qmoe.custom_ops.schemas import reference
from qmoe.custom_ops.schemas.router import UNCHOSEN_SCORE, RouterSpec, build_router_model

ISAS = get_instruction_sets()
DEEPSEEK = RouterSpec(8, "sigmoid", groups=8, kept_groups=4, group_top=2, scale=2.5)


def create_sessions(spec, bias):
    model = build_router_model(spec, bias)
    return [open_ort_session(model), *(open_qmoe_session(model, isa=isa) for isa in ISAS)]


def assert_matches_reference(spec, logits, bias):
    expert_indices, weights = reference.route_grouped(spec, logits, bias)
    expected = np.zeros(logits.shape)
    np.put_along_axis(expected, expert_indices, weights, 1)
    for session in create_sessions(spec, bias):
        scores, totals = session.run(None, {"logits": logits})
        np.testing.assert_array_equal(scores != UNCHOSEN_SCORE, expected != 0)
        np.testing.assert_allclose(reference.softmax(scores) * totals, expected, rtol=1e-4, atol=1e-6)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_experts_groups_and_k(data):
    groups, size = data.draw(st.integers(1, 20)), data.draw(st.sampled_from([2, 3, 8, 17, 32, 96]))
    kept_group_count = data.draw(st.integers(1, groups))
    spec = RouterSpec(
        k=data.draw(st.integers(1, min(kept_group_count * size, 40))),
        scoring=data.draw(st.sampled_from(["softmax", "sigmoid"])),
        groups=groups,
        kept_groups=kept_group_count,
        group_top=data.draw(st.integers(1, 2)),
        normalize=data.draw(st.booleans()),
        scale=data.draw(st.sampled_from([1.0, 2.5])),
    )
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    logits = rng.normal(size=(9, groups * size)).astype(np.float32)
    assert_matches_reference(spec, logits, rng.normal(0, 0.1, groups * size).astype(np.float32))


def test_all_negative_scores_stay_in_the_kept_groups():
    rng = np.random.default_rng(0)
    assert_matches_reference(
        DEEPSEEK, rng.normal(size=(70, 256)).astype(np.float32), rng.normal(-3, 0.1, 256).astype(np.float32)
    )


@pytest.mark.parametrize("spec", [DEEPSEEK, RouterSpec(6)])
def test_ties_go_to_the_lowest_group_and_expert(spec):
    logits = np.random.default_rng(0).integers(0, 2, (20, 256)).astype(np.float32)
    logits[0] = 0
    assert_matches_reference(spec, logits, np.zeros(256, np.float32))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("spec", [DEEPSEEK, RouterSpec(6)])
def test_nan_logits_choose_distinct_experts_and_leave_other_rows(spec, isa):
    logits = np.random.default_rng(0).normal(size=(5, 256)).astype(np.float32)
    session = open_qmoe_session(build_router_model(spec, np.zeros(256, np.float32)), isa=isa)
    expected_outputs = session.run(None, {"logits": logits})
    logits[2, 200] = np.nan
    scores, totals = session.run(None, {"logits": logits})
    assert np.isnan(totals[2]) and (scores[2] != UNCHOSEN_SCORE).sum() == spec.k
    for actual, expected in zip((scores, totals), expected_outputs, strict=True):
        np.testing.assert_array_equal(np.delete(actual, 2, 0), np.delete(expected, 2, 0))


def test_no_tokens():
    for session in create_sessions(DEEPSEEK, np.zeros(256, np.float32)):
        outputs = session.run(None, {"logits": np.zeros((0, 256), np.float32)})
        assert [output.shape for output in outputs] == [(0, 256), (0, 1)]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (RouterSpec(9), "k is 9"),
        (RouterSpec(1, groups=3, kept_groups=3), "equal groups"),
        (RouterSpec(1, kept_groups=2), "kept_groups"),
    ],
)
def test_invalid_attributes_are_reported(spec, message):
    with pytest.raises(Exception, match=message):
        open_qmoe_session(build_router_model(spec, np.zeros(8, np.float32))).run(
            None, {"logits": np.zeros((1, 8), np.float32)}
        )
