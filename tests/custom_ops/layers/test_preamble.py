"""The operators that open a step, on qmoe's kernels and as their bodies."""

import numpy as np
import pytest
from layer_cases.preambles import VOCAB_SIZE, attention_lengths, place_tokens, rotary_tables
from moe_cases import open_ort_session, open_qmoe_session

pytestmark = pytest.mark.parametrize("open_model", [open_qmoe_session, open_ort_session])


def make_cases(make, count):
    return [make(np.random.default_rng(seed)) for seed in range(count)]


def test_real_tokens_move_to_the_front(open_model):
    for model, feeds in make_cases(place_tokens, 20):
        ids, positions, real_count, cached_count, total, slots = open_model(model).run(None, feeds)
        input_ids, mask, logits_positions = feeds.values()
        tokens = input_ids.shape[1]
        is_real = mask[:, -tokens:]
        order = np.argsort(-is_real, axis=1, kind="stable")
        assert np.array_equal(ids, np.take_along_axis(input_ids * is_real, order, 1))
        assert np.array_equal(real_count, is_real.sum(1, keepdims=True))
        assert np.array_equal(cached_count, mask[:, :-tokens].sum(1, keepdims=True))
        assert np.array_equal(positions, cached_count + np.arange(tokens))
        assert np.array_equal(total, mask.shape[1])
        assert np.array_equal(
            slots, order.argsort(1)[:, logits_positions if len(logits_positions) else slice(None), None]
        )


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("attention_mask", [[2, 1, 1]], "attention_mask must hold a 0 or 1"),
        ("attention_mask", [[1, 1, -1]], "attention_mask must hold a 0 or 1"),
        ("attention_mask", [[1]], "attention_mask must hold a 0 or 1"),
        ("input_ids", [[1, VOCAB_SIZE]], "input_ids must lie in the vocabulary"),
        ("input_ids", [[-1, 1]], "input_ids must lie in the vocabulary"),
        ("logits_positions", [2], "out of data bounds"),
        ("logits_positions", [-3], "out of data bounds"),
    ],
)
def test_bad_tokens_masks_and_positions_fail_the_run(open_model, name, value, message):
    ((model, _),) = make_cases(place_tokens, 1)
    feeds = {"input_ids": [[1, 2]], "attention_mask": [[1, 1, 1]], "logits_positions": [0], name: value}
    with pytest.raises(Exception, match=message):
        open_model(model).run(None, {key: np.array(item) for key, item in feeds.items()})


def test_attention_counts_padding_only_with_a_cache(open_model):
    for model, feeds in make_cases(attention_lengths, 20):
        session = open_model(model)
        last, total = session.run(None, feeds)
        real_last = np.maximum(feeds["real_count"][:, 0] - 1, 0)
        assert np.array_equal(last, feeds["positions"][:, -1] if "past_key" in feeds else real_last)
        assert np.array_equal(total, feeds["total"])
        with pytest.raises(Exception, match="the cache must be as long as attention_mask"):
            session.run(None, feeds | {"total": np.array(100)})


def test_rotary_tables_have_each_tokens_row(open_model):
    for model, feeds in make_cases(rotary_tables, 4):
        rows, scale = feeds["positions"].ravel(), model.graph[0].attributes["scale"].value
        angles = (rows[:, None].astype(np.float32) * feeds["rates"]).astype(np.float64)
        for table, function in zip(open_model(model).run(None, feeds), (np.cos, np.sin), strict=True):
            assert table.shape == (feeds["total"], len(feeds["rates"]))
            assert np.abs(table[rows] - scale * function(angles)).max() < 1e-6
