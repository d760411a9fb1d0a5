"""GroupQueryAttention on qmoe's provider, against a float64 reference and the ORT CPU kernel."""

import numpy as np
import onnxruntime
import pytest
from attention_cases import POSITIONS, Layer
from moe_cases import get_instruction_sets, open_ort_session, open_qmoe_session, relative_error

LAYERS = {
    "plain": {},
    "packed rotary": {"packed": True, "rotary_dim": 32},
    "partial interleaved": {"rotary_dim": 16, "interleaved": True, "size": 48},
    "positions": {"rotary_dim": 32, "positions": True},
    "window": {"window": 37},
    "long window": {"window": 700, "sinks": True},
    "softcap": {"softcap": 3.0},
    "sinks": {"sinks": True},
    "shared bias": {"bias_heads": 1},
    "bias and softcap": {"bias_heads": 4, "softcap": 3.0},
    "bidirectional": {"causal": False},
    "one head each": {"heads": 3, "kv_heads": 3, "size": 40},
    "one shared head": {"heads": 20, "kv_heads": 1, "size": 128},
}
# Each row's past, the new length, and how many new tokens of each row are not padding.
STEPS = [
    ([0], 1, None),
    ([0], 150, None),
    ([0, 0], 60, [60, 13]),
    ([45], 70, None),
    ([9], 3, None),
    ([1200, 4], 1, None),
    ([600], 4, None),
]


def select_real_rows(output, counts):
    return np.concatenate([rows[:count] for rows, count in zip(output, counts, strict=True)])


@pytest.mark.parametrize("isa", get_instruction_sets())
@pytest.mark.parametrize("name", LAYERS)
def test_matches_float64_and_ort_cpu(name, isa):
    layer = Layer(**LAYERS[name])
    session, peer = open_qmoe_session(layer.model(), isa=isa), open_ort_session(layer.model())
    for step in STEPS:
        feeds, expected, counts = layer.case(*step)
        output, *caches = session.run(None, feeds)
        assert relative_error(select_real_rows(output, counts), expected) < 3e-6
        ort_output, *ort_caches = peer.run(None, feeds)
        assert relative_error(select_real_rows(ort_output, counts), expected) < 1e-5
        for cache, ort_cache in zip(caches, ort_caches, strict=True):
            assert cache.shape == ort_cache.shape
            for row, last in enumerate(feeds["lengths"]):
                np.testing.assert_allclose(
                    cache[row, :, : last + 1], ort_cache[row, :, : last + 1], atol=1e-5
                )


def test_padded_chunks_with_a_past():
    layer = Layer(query_lengths=True, rotary_dim=32)
    feeds, expected, counts = layer.case([30, 5, 8], 20, [20, 7, 0])
    output = open_qmoe_session(layer.model()).run(None, feeds)[0]
    assert relative_error(select_real_rows(output, counts), expected) < 3e-6
    assert not output[2].any()


@pytest.mark.parametrize("past", [0, 5])
def test_beside_query_lengths_the_total_marks_no_first_prompt(past):
    layer = Layer(query_lengths=True, rotary_dim=32, positions=True)
    feeds, expected, counts = layer.case([past, past], 20, [7, 3])
    feeds["total"] = np.array(20, np.int32)
    for name in ("past_key", "past_value"):
        feeds[name] = np.pad(feeds[name], [(0, 0), (0, 0), (0, 30), (0, 0)])
    for session in (open_qmoe_session(layer.model()), open_ort_session(layer.model())):
        assert relative_error(select_real_rows(session.run(None, feeds)[0], counts), expected) < 1e-5


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("window", [-1, 37])
def test_a_layer_with_no_keys_of_its_own_reads_another_layers_cache(step, window):
    layer = Layer(rotary_dim=32, window=window)
    feeds, expected, counts = layer.case(*step)
    _, keys, values = open_ort_session(layer.model()).run(None, feeds)
    feeds |= {
        "key": feeds["key"][:, :0],
        "value": feeds["value"][:, :0],
        "past_key": keys,
        "past_value": values,
    }
    for session in (open_qmoe_session(layer.model()), open_ort_session(layer.model())):
        assert relative_error(select_real_rows(session.run(None, feeds)[0], counts), expected) < 1e-5


def test_a_shared_cache_is_extended_in_place():
    layer = Layer(rotary_dim=32)
    feeds, expected, _ = layer.case([50], 1)
    session = open_qmoe_session(layer.model())
    grown = session.run(None, feeds)
    binding = session.io_binding()
    buffers = {
        name: np.pad(feeds[name], [(0, 0), (0, 0), (0, 30), (0, 0)], constant_values=np.nan)
        for name in ("past_key", "past_value")
    }
    values = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in (feeds | buffers).items()
    }
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("output0")
    binding.bind_ortvalue_output("output1", values["past_key"])
    binding.bind_ortvalue_output("output2", values["past_value"])
    session.run_with_iobinding(binding)
    assert relative_error(binding.get_outputs()[0].numpy()[0], expected) < 3e-6
    np.testing.assert_array_equal(buffers["past_key"][:, :, :51], grown[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": np.array([99], np.int32)}, "seqlens_k"),
        ({"lengths": np.array([-5], np.int32)}, "seqlens_k"),
        ({"lengths": np.array([1], np.int32)}, "new tokens"),
        ({"lengths": np.array([40], np.int32), "total": np.array(41, np.int32)}, "past_key holds 10"),
        ({"total": np.array(2, np.int32)}, "total_sequence_length"),
        ({"positions": np.array([[0, 1, POSITIONS]])}, "outside cos_cache"),
        ({"key": np.zeros((1, 2, 64), np.float32)}, "key is"),
        ({"past_value": np.zeros((1, 2, 10, 16), np.float32)}, "past_value is"),
    ],
)
def test_bad_lengths_and_shapes_are_named(change, message):
    layer = Layer(rotary_dim=32, positions=True)
    feeds, _, _ = layer.case([10], 3)
    with pytest.raises(Exception, match=message):
        open_qmoe_session(layer.model()).run(None, feeds | change)


def test_a_batch_of_chunks_without_lengths_is_refused():
    layer = Layer()
    with pytest.raises(Exception, match="query_seqlens"):
        open_qmoe_session(layer.model()).run(None, layer.case([10, 10], 3)[0])
