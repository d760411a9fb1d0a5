import ml_dtypes
import numpy as np
import pytest
from qmoe.custom_ops import InputError
from qmoe.custom_ops.formats.quantize import quantize


def make_weights(rows=64, columns=1024):
    return np.random.default_rng(0).standard_t(8, (rows, columns)).astype(np.float32) * 0.02


def compute_error_for_peak_level(matrix, level, bits, block_size):
    """Each block's squared error when its largest weight is mapped to `level`."""
    blocks = matrix.reshape(-1, block_size).astype(np.float64)
    scale = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / level
    rounded = np.clip(np.round(blocks / scale), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return ((rounded * scale - blocks) ** 2).sum(1)


def compute_error(matrix, bits, block_size):
    return ((quantize(matrix, bits, block_size).dequantize() - matrix) ** 2).sum()


@pytest.mark.parametrize("block_size", [32, 64, 128])
@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_error_is_below_round_to_nearest(bits, block_size):
    nearest_error = compute_error_for_peak_level(make_weights(), -(2 ** (bits - 1)), bits, block_size).sum()
    assert compute_error(make_weights(), bits, block_size) < 0.95 * nearest_error


def test_is_within_a_percent_of_an_exhaustive_search():
    levels = [*np.linspace(-12, -4, 400), *np.linspace(4, 12, 400)]
    min_error = np.min(
        [compute_error_for_peak_level(make_weights(16), level, 4, 32) for level in levels], axis=0
    ).sum()
    assert compute_error(make_weights(16), 4, 32) < 1.01 * min_error


@pytest.mark.parametrize("bits", [5, 6])
def test_narrow_levels_fill_the_middle_of_8_bit_codes(bits):
    matrix = quantize(make_weights(), bits, 32)
    assert matrix.bits == 8
    assert np.unique(matrix.get_codes()).tolist() == list(range(128 - 2 ** (bits - 1), 128 + 2 ** (bits - 1)))


def test_wider_codes_hold_the_same_weights():
    matrix = quantize(make_weights(), 4, 32)
    assert matrix.widen_codes(8).bits == 8
    np.testing.assert_array_equal(matrix.widen_codes(8).dequantize(), matrix.dequantize())


def test_codes_are_offset_and_the_even_column_is_the_low_nibble():
    row = np.zeros((1, 32), np.float32)
    row[0, :4] = [4.0, -3.5, 0.5, 0.0]
    matrix = quantize(row, 4, 32)
    assert matrix.scales.tolist() == [[-0.5]]
    assert matrix.packed[0, :3].tolist() == [0xF0, 0x87, 0x88]


@pytest.mark.parametrize("bits", [4, 8])
def test_slices_and_source_types_give_the_same_bytes(bits):
    matrix = make_weights(200).astype(ml_dtypes.bfloat16)
    expected = quantize(matrix, bits, 32)
    for rows in (slice(0, 1), slice(7, 133)):
        actual = quantize(np.asfortranarray(matrix[rows].astype(np.float32)), bits, 32)
        assert np.array_equal(actual.packed, expected.packed[rows])
        assert np.array_equal(actual.scales, expected.scales[rows])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, 1e-30])
def test_blocks_too_small_for_a_scale_become_zeros(value):
    assert not quantize(np.full((2, 64), value, np.float32), 4, 32).dequantize().any()


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e9, "too large")])
def test_refuses_weights_that_it_cannot_store(value, message):
    matrix = make_weights()
    matrix[60, 5] = value
    with pytest.raises(InputError, match=message):
        quantize(matrix, 4, 32)
