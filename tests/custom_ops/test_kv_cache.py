"""GroupQueryAttention over the library's paged cache."""

import itertools

import numpy as np
import pytest
from attention_cases import Layer
from moe_cases import get_instruction_sets, open_qmoe_session, relative_error
from qmoe.custom_ops.native.sequence_cache import SequenceCache, get_head_bytes_per_token
from qmoe.custom_ops.native.session import NativeSession, SequenceInput

TOLERANCES = {"int8": 0.025, "float16": 1e-3, "float32": 3e-6}
LAYERS = {
    "plain": {"size": 64},
    "window and sinks": {"window": 100, "sinks": True},
    "softcap": {"softcap": 3.0, "size": 40},
    "latent": {"heads": 10, "kv_heads": 1, "size": 144},
    "sparse latent": {"heads": 10, "kv_heads": 1, "size": 144, "bias_heads": 1},
    "sparse": {"bias_heads": 1},
}


class Sequence:
    """Random queries, keys and values, which can be fed in any chunks."""

    def __init__(self, layer, length, seed=0):
        self.layer, rng = layer, np.random.default_rng(seed)
        shapes = [(length, heads, layer.size) for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]
        self.queries, self.keys, self.values = (rng.normal(0, 1, shape).astype("f") for shape in shapes)
        if layer.kv_heads == 1:
            self.values = self.keys
        dropped = (rng.random((length, length)) < 0.1) & ~np.eye(length, dtype=bool)
        self.bias = np.where(dropped & bool(layer.bias_heads), -1e4, 0).astype("f")

    def compute_expected(self):
        queries, keys = (self.layer._turn(x, np.arange(len(x))) for x in (self.queries, self.keys))
        keys, values = (x.astype(float).swapaxes(0, 1) for x in (keys, self.values))
        return self.layer.attend(queries, keys, values, bias=self.bias)

    def feed(self, session, cache, *bounds):
        empty, outputs = np.zeros((0, self.layer.kv_heads, 0, self.layer.size), "f"), []
        for start, end in itertools.pairwise(bounds):
            rows = (x[start:end].reshape(1, end - start, -1) for x in (self.queries, self.keys, self.values))
            feeds = dict(zip(("query", "key", "value"), rows, strict=True))
            feeds |= {"past_key": empty, "past_value": empty, "total": np.array(end, np.int32)}
            feeds["lengths"] = np.array([end - 1], np.int32)
            feeds |= {"bias": self.bias[None, None, start:end, :end]} if self.layer.bias_heads else {}
            cache.length = start
            with NativeSession().prepare_run([SequenceInput(cache, end - start)]) as options:
                outputs.append(session.run(None, feeds, options)[0][0])
        return np.concatenate(outputs)


def compute_max_token_error(actual, expected):
    return max(map(relative_error, actual, expected))


@pytest.mark.parametrize("isa", get_instruction_sets())
@pytest.mark.parametrize("cache_type", TOLERANCES)
@pytest.mark.parametrize("name", LAYERS)
def test_matches_float64_with_the_same_bits_in_any_chunks_and_threads(name, cache_type, isa):
    layer = Layer(**LAYERS[name])
    sequence = Sequence(layer, 620)
    unchunked = sequence.feed(
        open_qmoe_session(layer.model(), threads=1, isa=isa), SequenceCache(cache_type), 0, 620
    )
    assert compute_max_token_error(unchunked, sequence.compute_expected()) < TOLERANCES[cache_type]
    bounds = [0, 1, 2, 63, 64, 65, 300, 510, 511, 512, 513, 516, 600, *range(610, 621)]
    chunked = sequence.feed(
        open_qmoe_session(layer.model(), tiled_for=16, isa=isa), SequenceCache(cache_type), *bounds
    )
    np.testing.assert_array_equal(chunked, unchunked)


@pytest.mark.parametrize("isa", get_instruction_sets())
def test_keys_with_large_biases_in_a_few_channels_lose_no_more_than_others(isa):
    """Qwen2's key biases are hundreds of times the rest of a key."""
    layer = Layer(size=128)
    sequence = Sequence(layer, 300)
    expected = sequence.compute_expected()  # a constant added to every key changes no weight
    sequence.keys[:, :, [7, 60, 63, 127]] += [120, -300, 80, 400]
    output = sequence.feed(open_qmoe_session(layer.model(), isa=isa), SequenceCache("int8"), 0, 300)
    assert compute_max_token_error(output, expected) < 1.5 * TOLERANCES["int8"]


@pytest.mark.parametrize("isa", get_instruction_sets())
def test_hadamard_rotation_reduces_the_error_of_an_outlier_channel(isa):
    layer = Layer(size=128)
    sequence = Sequence(layer, 300)
    sequence.keys[:, :, 5] *= 30
    sequence.queries[:, :, 5] /= 30
    output = sequence.feed(open_qmoe_session(layer.model(), isa=isa), SequenceCache("int8"), 0, 300)
    expected, step = sequence.compute_expected(), np.abs(sequence.keys).max(-1, keepdims=True) / 127
    sequence.keys = np.round(sequence.keys / step) * step
    assert relative_error(output, expected) < 0.5 * relative_error(sequence.compute_expected(), expected)


def scale_key_channels(channels, factor=128):
    def apply(sequence):
        sequence.keys[:, :, channels] *= factor
        sequence.queries[:, :, channels] /= factor

    return apply


def scale_tensor(name, factor, channels=slice(None)):
    def apply(sequence):
        getattr(sequence, name)[:, :, channels] *= factor

    return apply


ROTARY = {"size": 64, "rotary_dim": 64}
LATENT = {"heads": 4, "kv_heads": 1, "size": 144}
CALIBRATION_CASES = {
    "no outliers": (ROTARY, scale_tensor("keys", 1), "int8"),
    "outlier key pair": (ROTARY, scale_key_channels([3, 35, 30, 62]), "int8"),
    "outlier query pair": (ROTARY, scale_key_channels([3, 35], 1 / 128), "int8"),
    "interleaved pair": (ROTARY | {"interleaved": True}, scale_key_channels([60, 61]), "int8"),
    "unrotated channel": (ROTARY | {"rotary_dim": 32}, scale_key_channels([40]), "int8"),
    "unknown pairs": ({"size": 64}, scale_key_channels([3, 35]), "float16"),
    "outlier values": (ROTARY, scale_tensor("values", 128, [5, 9]), "int8"),
    "small values": (ROTARY, scale_tensor("values", 1 / 128, [5, 9]), "int8"),
    "zero values": (ROTARY, scale_tensor("values", 0, slice(48, None)), "int8"),
    "outlier latent": (LATENT, scale_key_channels([5, 9]), "int8"),
    "outlier rotary key of a latent": (LATENT, scale_key_channels([130, 131]), "float16"),
    "large scores": (ROTARY, scale_tensor("keys", 8), "float16"),
    "very large scores": (ROTARY, scale_tensor("queries", 500), "float32"),
    "keys beyond float16": ({"size": 64}, scale_key_channels([3], 1e5), "float32"),
}


def calibrate_session(session, sequence, *bounds):
    cache = SequenceCache("auto")
    return cache.calibrate(lambda: sequence.feed(session, cache, *bounds), 1)


@pytest.mark.parametrize("name", CALIBRATION_CASES)
def test_calibrated_cache_is_accurate_in_every_channel_and_chunk_invariant(name):
    options, modify, expected_type = CALIBRATION_CASES[name]
    layer = Layer(**options)
    probe, sequence = Sequence(layer, 16, seed=1), Sequence(layer, 300)
    modify(probe), modify(sequence)
    session, other_session = open_qmoe_session(layer.model()), open_qmoe_session(layer.model(), tiled_for=16)
    assert calibrate_session(session, probe, 0, 16) == (expected_type,)
    actual, expected = sequence.feed(session, SequenceCache("auto"), 0, 300), sequence.compute_expected()
    channel_errors, channel_norms = (np.linalg.norm(x, axis=0) for x in (actual - expected, expected))
    assert (
        channel_errors <= 0.04 * np.where(channel_norms > 0, channel_norms, np.median(channel_norms))
    ).all()

    calibrate_session(other_session, probe, 0, 5, 16)
    chunked = sequence.feed(other_session, SequenceCache("auto"), 0, 1, 70, 298, 299, 300)
    np.testing.assert_array_equal(chunked, actual)


def test_calibration_scales_both_channels_of_a_rotary_pair_alike():
    """The slowest pair does not rotate during calibration, but does within 300 positions."""
    layer = Layer(size=32, rotary_dim=32)
    probe, sequence = Sequence(layer, 16, seed=1), Sequence(layer, 300)
    for case in (probe, sequence):
        scale_key_channels([15, 31])(case)
        case.keys[:, :, 31] /= 128
    session = open_qmoe_session(layer.model())
    assert calibrate_session(session, probe, 0, 16) == ("int8",)
    actual = sequence.feed(session, SequenceCache("auto"), 0, 300)
    assert compute_max_token_error(actual, sequence.compute_expected()) < 1.5 * TOLERANCES["int8"]


def apply_inverse_rotation(codes):
    """The vectors that the cache's rotation turns into these."""
    size, index = codes.shape[-1], np.arange(1, codes.shape[-1] + 1, dtype=np.uint32)
    hadamard = np.where(np.bitwise_count((index[:, None] - 1) & (index - 1)) % 2, -1, 1) / size**0.5
    return (codes @ hadamard * np.where((index * index * np.uint32(0x9E3779B9)) >> 31, -1, 1)).astype("f")


@pytest.mark.parametrize("isa", get_instruction_sets())
@pytest.mark.parametrize("channels", [slice(None), slice(2), slice(1)])
def test_extreme_codes_overflow_no_sum(isa, channels):
    """Every key and value has the largest codes, with the signs of the queries, and weights are uniform."""
    layer = Layer(heads=2, kv_heads=1, size=512)
    sequence, query = Sequence(layer, 200), np.zeros(512)
    query[channels] = 1
    signs = np.where(np.arange(200) % 16 == 5, -1, 1)
    sequence.keys[:] = apply_inverse_rotation(np.ones(512)) * signs[:, None, None]
    sequence.queries[:] = apply_inverse_rotation(query * 512**0.5 / query.sum())
    output = sequence.feed(open_qmoe_session(layer.model(), isa=isa), SequenceCache("int8"), 0, 200)
    assert compute_max_token_error(output, sequence.compute_expected()) < TOLERANCES["int8"]


@pytest.mark.parametrize("cache_type", TOLERANCES)
def test_a_copy_and_its_original_are_independent(cache_type):
    layer = Layer()
    session, first, second = (
        open_qmoe_session(layer.model()),
        Sequence(layer, 150),
        Sequence(layer, 150, seed=1),
    )
    for name in ("keys", "values"):
        getattr(second, name)[:90] = getattr(first, name)[:90]
    original = SequenceCache(cache_type)
    first.feed(session, original, 0, 100)
    unshared_bytes = original.nbytes
    copy = original.copy()
    assert original.nbytes + copy.nbytes == unshared_bytes
    for sequence, cache, start in ((second, copy, 90), (first, original, 100)):
        expected = sequence.feed(session, SequenceCache(cache_type), 0, 150)
        np.testing.assert_array_equal(sequence.feed(session, cache, start, 150), expected[start:])


def test_a_windowed_layer_keeps_only_its_window():
    layer = Layer(window=100)
    session, sequence, cache = open_qmoe_session(layer.model()), Sequence(layer, 1000), SequenceCache("int8")
    expected = sequence.feed(session, cache, 0, 500, 990, *range(991, 1001))
    assert cache.nbytes <= 3 * 64 * layer.kv_heads * get_head_bytes_per_token("int8", layer.size, False)
    min_length = min(length for length in range(1, 1001) if cache.get_rollback_length(length) == length)
    np.testing.assert_array_equal(
        sequence.feed(session, cache.copy(), min_length, 1000), expected[min_length:]
    )
    for start in (min_length - 1, 1001):
        with pytest.raises(Exception, match="can resume from"):
            Sequence(layer, 1002).feed(session, cache.copy(), start, 1002)


def test_the_latent_is_stored_once():
    layer = Layer(heads=4, kv_heads=1, size=576)
    cache = SequenceCache("int8")
    Sequence(layer, 128).feed(open_qmoe_session(layer.model()), cache, 0, 128)
    assert cache.nbytes == 128 * (576 + 8) == 128 * get_head_bytes_per_token("int8", 576, True)


@pytest.mark.parametrize("cache_type", TOLERANCES)
def test_dropped_keys_of_sparse_attention_are_not_read(cache_type):
    layer = Layer(**LAYERS["sparse latent"])
    sequence = Sequence(layer, 200)
    sequence.bias[150:, 70] = -1e4
    expected = sequence.compute_expected()
    sequence.keys[70] = np.nan
    output = sequence.feed(open_qmoe_session(layer.model()), SequenceCache(cache_type), 0, 200)
    assert np.isnan(output[70]).all()
    assert compute_max_token_error(output[150:], expected[150:]) < TOLERANCES[cache_type]


@pytest.mark.parametrize("cache_type", TOLERANCES)
@pytest.mark.parametrize("name", ["queries", "keys", "values"])
def test_nan_propagates_to_the_output(name, cache_type):
    layer = Layer()
    sequence = Sequence(layer, 80)
    getattr(sequence, name)[79, 0, 3] = np.nan
    assert np.isnan(
        sequence.feed(open_qmoe_session(layer.model()), SequenceCache(cache_type), 0, 79, 80)[79]
    ).any()
