"""The scores of sparse attention's indexer."""

import numpy as np
import pytest
from layer_cases.calls import index_scores
from moe_cases import get_instruction_sets, open_ort_session, open_qmoe_session

TOLERANCE = 1e-5  # of the largest score


@pytest.mark.parametrize("kernels", [*get_instruction_sets(), "stock"])
@pytest.mark.parametrize("seed", range(6))
def test_matches_the_reference(seed, kernels):
    model, feeds = index_scores(np.random.default_rng(seed), weighted=seed % 2)
    (scores,) = (
        open_ort_session(model) if kernels == "stock" else open_qmoe_session(model, isa=kernels)
    ).run(None, feeds)
    by_head = np.einsum("bthd,bkd->bthk", feeds["queries"].astype(float), feeds["keys"]).clip(min=0)
    expected = 0.3 * (feeds["weights"] @ by_head if "weights" in feeds else by_head.sum(2, keepdims=True))
    assert scores.shape == expected.shape
    assert np.abs(scores - expected).max() < TOLERANCE * np.abs(expected).max()


@pytest.mark.parametrize("isa", get_instruction_sets())
def test_a_score_has_the_same_bits_beside_any_tokens_and_keys(isa):
    model, feeds = index_scores(np.random.default_rng(0), weighted=True)
    session = open_qmoe_session(model, isa=isa)
    sliced_feeds = {
        name: x[1:, 3:6].copy() if name == "keys" else x[1:, -1:].copy() for name, x in feeds.items()
    }
    assert np.array_equal(session.run(None, sliced_feeds)[0], session.run(None, feeds)[0][1:, -1:, :, 3:6])
