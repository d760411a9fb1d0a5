"""A token's logits depend on its tokens alone, for every family that exports."""

import itertools

import numpy as np
import pytest
from family_sweep import EXPORTED
from qmoe.export import export_model
from qmoe.runtime.runners.forward_batch import BatchEntry, ForwardBatch
from qmoe.tools import load

TOKENS = np.random.default_rng(0).integers(3, 259, 80).tolist()
# One of each kind of layer: attention, windows and sinks, latent, sparse, the delta rules, both Mambas,
# and a convolution.
KINDS = "qwen3_moe gpt_oss deepseek_v3 deepseek_v32 qwen3_next kimi_linear jamba nemotron_h lfm2_moe".split()  # noqa: SIM905
# docs/running/generation.md lists these.
NOT_BATCH_INVARIANT = {"deepseek_v4", "jetmoe", "zaya"}


def compute_in_chunks(runner, bounds):
    cache = runner.create_cache()
    return np.concatenate(
        [runner.compute_logits(cache, TOKENS[a:b], b - a) for a, b in itertools.pairwise(bounds)]
    )


@pytest.mark.parametrize(
    "family", [name if name in KINDS else pytest.param(name, marks=pytest.mark.slow) for name in EXPORTED]
)
def test_whole_chunked_single_and_ragged_passes_give_equal_bits(tiny_export, family):
    model = load(tiny_export(family), threads=1)
    assert model.decoder.repeatable == (family not in NOT_BATCH_INVARIANT)
    if not model.decoder.repeatable:
        return
    expected = compute_in_chunks(model.runner, [0, len(TOKENS)])
    threaded = load(tiny_export(family), threads=3).runner
    bounds = np.sort(np.random.default_rng(1).choice(np.arange(1, len(TOKENS)), 9, replace=False))
    np.testing.assert_array_equal(compute_in_chunks(threaded, [0, *bounds, len(TOKENS)]), expected)
    np.testing.assert_array_equal(compute_in_chunks(model.runner, range(len(TOKENS) + 1)), expected)

    caches = [threaded.create_cache() for _ in range(3)]
    for counts in [(60, 3, 21), (1, 1, 1), (1, 30, 1), (5, 1, 2), (1, 1, 1), (1, 1, 1)]:
        spans = [slice(cache.length, cache.length + n) for cache, n in zip(caches, counts, strict=True)]
        entries = list(map(BatchEntry, caches, (TOKENS[span] for span in spans), map(range, counts)))
        for actual, span in zip(threaded.execute_batch(ForwardBatch(entries)), spans, strict=True):
            np.testing.assert_array_equal(actual, expected[span])


def test_a_ragged_pass_with_too_many_indexer_scores_is_split(tiny_export, monkeypatch):
    runner, passes = load(tiny_export("deepseek_v32"), threads=1).runner, []
    prepare_run = runner.native_session.prepare_run

    def record_run(sequences, top_logits):
        passes.append([sequence.token_count for sequence in sequences])
        return prepare_run(sequences, top_logits)

    monkeypatch.setattr(runner.native_session, "prepare_run", record_run)

    def compute_entries():
        passes.clear()
        entries = [BatchEntry(runner.create_cache(), TOKENS[:count], range(count)) for count in (30, 2, 3)]
        return np.concatenate(runner.execute_batch(ForwardBatch(entries)))

    expected = compute_entries()
    assert passes == [[30, 2, 3]]
    monkeypatch.setattr("qmoe.runtime.runners.native.MAX_RAGGED_SCORED_PAIRS", 30 * 35 - 1)
    np.testing.assert_array_equal(compute_entries(), expected)
    assert passes == [[30], [2, 3]]


def test_the_approximate_lm_head_gives_a_row_the_same_bits_beside_any_other(tiny_checkpoint, tmp_path):
    export_model(tiny_checkpoint("qwen3_moe", vocab_size=32_768, hidden_size=256), tmp_path / "model")
    runner = load(tmp_path / "model", threads=1).runner

    def compute_rows(*top_logits):
        entries = [BatchEntry(runner.create_cache(), TOKENS[:3], [2], top) for top in top_logits]
        return runner.execute_batch(ForwardBatch(entries))

    (approximate,), (exact,) = compute_rows(1), compute_rows(None)
    assert not np.array_equal(approximate, exact), "the approximate head did not run"
    assert (approximate.argmax(), approximate.max()) == (exact.argmax(), exact.max())
    for others in ([None], [40], [1] * 40):
        np.testing.assert_array_equal(compute_rows(*others, 1)[-1], approximate)
        np.testing.assert_array_equal(compute_rows(*others, None)[-1], exact)
