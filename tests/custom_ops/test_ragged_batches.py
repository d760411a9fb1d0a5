"""One run over the flat tokens of several sequences gives each token the bits that it has alone."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from family_sweep import EXPORTED
from qmoe.custom_ops import create_session
from qmoe.custom_ops.native.sequence_cache import EMPTY_STATE_LENGTH, SequenceCache
from qmoe.custom_ops.native.session import NativeSession, SequenceInput

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOKENS = np.random.default_rng(0).integers(3, 259, (4, 150))
# The token count of each sequence in each run: prefill chunks, decode tokens and drafts, across page and
# convolution-span boundaries.
SCHEDULE = [(70, 1, 0, 5), (1, 3, 17, 0), (1, 1, 1, 1), (4, 66, 1, 2), (0, 1, 0, 0), (60, 2, 9, 1)]
# Attention with windows, sinks, chunks, latents and an indexer; the delta rules; both Mambas; a convolution.
LAYER_KINDS = ["qwen3_moe", "gpt_oss", "llama4_text", "deepseek_v3", "deepseek_v32"]
LAYER_KINDS += ["qwen3_next", "kimi_linear", "jamba", "nemotron_h", "lfm2_moe"]
# Standard operators keep some of their states.
UNSUPPORTED = {"deepseek_v4", "qwen4_exp_text", "qwen4_moe_text", "zaya"}
# An ORT CPU MatMul rounds differently for each row count.
NOT_BATCH_INVARIANT = {"jetmoe"}


class Graph:
    def __init__(self, directory, thread_count=1):
        self.native, options = NativeSession(), onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = thread_count, 4
        options.add_session_config_entry(*self.native.config_entries.popitem())
        self.session = create_session(directory / "model.onnx", options)
        self.empty_states = self.create_states(0, EMPTY_STATE_LENGTH)

    def create_states(self, row_count, length):
        return {
            state.name: np.zeros(
                [row_count, *(size if isinstance(size, int) else length for size in state.shape[1:])], "f"
            )
            for state in self.session.get_inputs()
            if state.name.startswith("past")
        }

    def run_ragged(self, caches, chunks, logits_indices=(), keep_snapshot=False):
        sequences = [
            SequenceInput(cache, len(chunk), keep_snapshot)
            for cache, chunk in zip(caches, chunks, strict=True)
        ]
        feeds = {
            "input_ids": np.concatenate(chunks)[None],
            "attention_mask": np.empty((1, 0), np.int64),
            "logits_positions": np.array(logits_indices, np.int64),
        }
        with self.native.prepare_run(sequences) as options:
            return self.session.run(["logits"], feeds | self.empty_states, options)[0][0]

    def run_alone(self, chunks, cache_type):
        """The reference keeps its states in the graph's tensors, and with float32 uses no request at all.

        Other types need KV pages. So does sparse attention, which sums in another order on tensors.
        """
        states, cache, length, logits = self.create_states(1, 0), SequenceCache(cache_type), 0, []
        is_paged = cache_type != "float32" or any("index_key" in name for name in states)
        states = {
            name: x for name, x in states.items() if not (is_paged and name.endswith((".key", ".value")))
        }
        output_names = ["logits", *(name.replace("past_key_values", "present") for name in states)]
        for chunk in chunks:
            length += len(chunk)
            feeds = {"input_ids": chunk[None], "attention_mask": np.ones((1, length), np.int64)}
            with self.native.prepare_run([SequenceInput(cache, len(chunk))] if is_paged else []) as options:
                chunk_logits, *presents = self.session.run(
                    output_names, self.empty_states | feeds | states, options
                )
            states = dict(zip(states, presents, strict=True))
            logits.append(chunk_logits[0])
        return np.concatenate(logits)


def check_schedule(directory, cache_type):
    graph, reference = Graph(directory, thread_count=2), Graph(directory)
    assert graph.native.get_ragged_unsupported_reason() is None
    ends = np.cumsum(SCHEDULE, axis=0)
    starts = ends - SCHEDULE
    expected = [
        reference.run_alone(
            [tokens[a:b] for a, b in zip(row_starts, row_ends, strict=True) if b > a], cache_type
        )
        for tokens, row_starts, row_ends in zip(TOKENS, starts.T, ends.T, strict=True)
    ]
    caches, random = [SequenceCache(cache_type) for _ in TOKENS], np.random.default_rng(1)
    for start, end in zip(starts, ends, strict=True):
        order = random.permutation(np.flatnonzero(end > start))
        flat_expected = np.concatenate([expected[i][start[i] : end[i]] for i in order])
        logits_indices = random.permutation(len(flat_expected))[: 1 + len(flat_expected) * 3 // 4]
        chunks = [TOKENS[i, start[i] : end[i]] for i in order]
        actual = graph.run_ragged([caches[i] for i in order], chunks, logits_indices)
        assert np.isfinite(actual).all()
        np.testing.assert_array_equal(actual, flat_expected[logits_indices])
    assert [cache.length for cache in caches] == ends[-1].tolist()


@pytest.mark.parametrize(
    "family",
    [
        name if name in LAYER_KINDS else pytest.param(name, marks=pytest.mark.slow)
        for name in EXPORTED
        if name not in NOT_BATCH_INVARIANT
    ],
)
def test_every_token_has_the_bits_that_it_has_alone(tiny_export, family):
    if family in UNSUPPORTED:
        assert "node reads" in Graph(tiny_export(family)).native.get_ragged_unsupported_reason()
    else:
        check_schedule(tiny_export(family), "float32")


@pytest.mark.parametrize("cache_type", ["int8", "float16", "float32"])
def test_a_stored_export_of_format_2_runs_ragged_batches(cache_type):
    check_schedule(FIXTURES / "format-2", cache_type)


@pytest.mark.parametrize("rope_type", ["longrope", "dynamic"])
def test_length_dependent_rope_uses_the_length_of_each_sequence(tmp_path, rope_type):
    from qmoe.export import export_model
    from tiny_models import save_tiny_checkpoint

    rope = {"rope_type": rope_type, "factor": 8.0, "rope_theta": 1e4}
    if rope_type == "longrope":
        rope |= {"original_max_position_embeddings": 20, "short_factor": [1.0] * 16}
        rope |= {"long_factor": np.linspace(1, 8, 16).tolist()}
    max_length = 160 if rope_type == "longrope" else 20
    save_tiny_checkpoint(
        "mixtral", tmp_path / "source", rope_parameters=rope, max_position_embeddings=max_length
    )
    export_model(tmp_path / "source", tmp_path / "export")
    check_schedule(tmp_path / "export", "float32")


def test_bidirectional_attention_sees_only_its_own_sequence(tmp_path):
    from qmoe.export import export_model
    from tiny_llada import save_tiny_llada

    (tmp_path / "source").mkdir()
    export_model(save_tiny_llada(tmp_path / "source"), tmp_path / "export")
    graph, chunks = Graph(tmp_path / "export"), [TOKENS[0, :70], TOKENS[1, :1], TOKENS[2, :9]]
    actual = graph.run_ragged([SequenceCache("int8") for _ in chunks], chunks)
    np.testing.assert_array_equal(
        actual, np.concatenate([graph.run_alone([chunk], "float32") for chunk in chunks])
    )


def test_a_graph_without_support_reports_it_and_refuses_a_ragged_batch():
    graph = Graph(FIXTURES / "format-1")
    assert "PlaceTokens" in graph.native.get_ragged_unsupported_reason()
    feeds = {"input_ids": TOKENS[:1, :5], "attention_mask": np.ones((1, 5), np.int64)} | graph.empty_states
    sequences = [SequenceInput(SequenceCache("int8"), token_count) for token_count in (2, 3)]
    with pytest.raises(Exception, match="must fill one row"), graph.native.prepare_run(sequences) as options:
        graph.session.run(["logits"], feeds, options)


@pytest.fixture(scope="module")
def hybrid():
    """Has a convolution, a linear recurrence and latent attention."""
    return Graph(FIXTURES / "format-2")


def test_a_snapshot_rolls_back_rejected_drafts(hybrid):
    cache, expected = SequenceCache("float32"), hybrid.run_alone([TOKENS[0, :30]], "float32")
    hybrid.run_ragged([cache], [TOKENS[0, :10]])
    assert (cache.get_rollback_length(10), cache.get_rollback_length(9)) == (10, 0)
    for start in (10, 15):
        hybrid.run_ragged([cache], [TOKENS[1, :4]], keep_snapshot=True)
        assert cache.get_rollback_length(start + 3) == start
        with pytest.raises(ValueError, match=f"nearest valid length is {start}"):
            cache.truncate(start + 3)
        cache.truncate(start)
        for branch in (cache.copy(), cache):
            actual = hybrid.run_ragged([branch], [TOKENS[0, start : start + 5]], keep_snapshot=True)
            np.testing.assert_array_equal(actual, expected[start : start + 5])
    cache.truncate(0)
    np.testing.assert_array_equal(hybrid.run_ragged([cache], [TOKENS[0, :30]]), expected)


def test_copies_share_memory_until_they_diverge_in_one_batch(hybrid):
    original = SequenceCache("float32")
    hybrid.run_ragged([original], [TOKENS[0, :10]])
    unshared_bytes, copy = original.nbytes, original.copy()
    assert original.nbytes + copy.nbytes == unshared_bytes
    actual = hybrid.run_ragged([original, copy], [TOKENS[1, :3], TOKENS[2, :3]])
    expected = [hybrid.run_alone([TOKENS[0, :10], TOKENS[i, :3]], "float32")[10:] for i in (1, 2)]
    np.testing.assert_array_equal(actual, np.concatenate(expected))
    assert original.nbytes == copy.nbytes == unshared_bytes


def test_indexer_keys_survive_copies_and_truncation(tiny_export):
    graph, original = Graph(tiny_export("deepseek_v32")), SequenceCache("int8")
    graph.run_ragged([original], [TOKENS[0, :110]])
    copy = original.copy()
    copy.truncate(60)
    actual = graph.run_ragged([copy, original], [TOKENS[1, :45], TOKENS[2, :3]])
    expected = [
        graph.run_alone([TOKENS[0, :60], TOKENS[1, :45]], "int8")[60:],
        graph.run_alone([TOKENS[0, :110], TOKENS[2, :3]], "int8")[110:],
    ]
    np.testing.assert_array_equal(actual, np.concatenate(expected))


def test_concurrent_runs_with_and_without_requests_do_not_see_each_other(hybrid):
    def decode(task):
        return hybrid.run_alone(TOKENS[task % 4, :20, None], "float32" if task % 2 else "int8")

    expected = [decode(task) for task in range(6)]
    with ThreadPoolExecutor(6) as executor:
        np.testing.assert_array_equal(list(executor.map(decode, range(6))), expected)


def test_invalid_requests_fail_and_leave_the_cache_usable(hybrid):
    cache, chunk = SequenceCache("float32"), TOKENS[0, :3]
    hybrid.run_ragged([cache], [chunk])
    with pytest.raises(ValueError, match="the same cache"):
        hybrid.run_ragged([cache, cache], [chunk, chunk])
    with pytest.raises(ValueError, match="token_count 0"):
        hybrid.run_ragged([cache, SequenceCache("float32")], [chunk, chunk[:0]])
    with pytest.raises(Exception, match="outside the vocabulary"):
        hybrid.run_ragged([cache], [chunk + 10**6])
    with pytest.raises(Exception, match="logits_positions holds 3"):
        hybrid.run_ragged([cache], [chunk], [3])
    feeds = {"input_ids": chunk[None], "attention_mask": np.empty((1, 0), np.int64)} | hybrid.empty_states
    with (
        pytest.raises(Exception, match="sequences have 2"),
        hybrid.native.prepare_run([SequenceInput(cache, 2)]) as options,
    ):
        hybrid.session.run(["logits"], feeds, options)
    with pytest.raises(Exception, match="was freed"):
        hybrid.session.run(["logits"], feeds, options)
    expected = hybrid.run_alone([chunk, chunk], "float32")[3:]
    np.testing.assert_array_equal(hybrid.run_ragged([cache], [chunk]), expected)
