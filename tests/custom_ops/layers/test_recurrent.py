"""Convolutions, delta nets and Mamba: the kernels, and the function bodies that ORT CPU kernels run."""

import itertools

import numpy as np
import onnxruntime
import pytest
from layer_cases.recurrences import CASES, CausalConvolution, LinearRecurrence
from moe_cases import get_instruction_sets, open_ort_session, open_qmoe_session

TOLERANCE = 2e-5  # of the largest value; float32 leaves about 1e-6
each_case = pytest.mark.parametrize("case", CASES, ids=repr)


def assert_close(actual, expected):
    assert np.abs(actual - expected).max() <= TOLERANCE * np.abs(expected).max()


def slice_tokens(case, feeds, rows, start, end):
    cut = {name: feeds[name][rows, start:end].copy() for name in (*case.widths, "positions")}
    return feeds | cut | {"past": feeds["past"][rows], "real_count": np.full((len(rows), 1), end - start)}


@each_case
@pytest.mark.parametrize("kernels", [*get_instruction_sets(), "stock"])
def test_matches_the_reference_with_padding_and_restarts(case, kernels):
    session = (
        open_ort_session(case.model()) if kernels == "stock" else open_qmoe_session(case.model(), isa=kernels)
    )
    for real_counts, tokens, first in [([70, 2, 0, 33], 70, [0, 5, 5, 0]), ([1, 1, 0], 1, [3, 0, 3])]:
        feeds = case.feeds(real_counts, tokens, first)
        output, present = session.run(None, feeds)
        assert np.isfinite(output).all()
        for row, (outputs, state) in enumerate(case.expected(feeds)):
            assert_close(present[row], state)
            if len(outputs):
                assert_close(output[row, : len(outputs)], outputs)


@each_case
@pytest.mark.parametrize("isa", get_instruction_sets())
def test_a_token_has_the_same_bits_in_any_chunk_batch_and_thread_count(case, isa):
    tokens = 150
    feeds = case.feeds([tokens] * 3, tokens, [4, 0, 9])
    full_output, last_state = open_qmoe_session(case.model(), threads=1, isa=isa).run(None, feeds)
    session = open_qmoe_session(case.model(), tiled_for=7, isa=isa)
    for ends in ([1, 3, 20, 21, 90, tokens], range(1, tokens + 1)):
        state = feeds["past"][[1]]
        for start, end in itertools.pairwise([0, *ends]):
            output, state = session.run(None, slice_tokens(case, feeds, [1], start, end) | {"past": state})
            assert np.array_equal(output[0], full_output[1, start:end])
        assert np.array_equal(state[0], last_state[1])


@each_case
@pytest.mark.parametrize(("real_counts", "tokens"), [([1, 1, 0], 1), ([2, 2, 1], 2), ([140, 3, 0], 140)])
def test_past_and_present_may_be_one_buffer(case, real_counts, tokens):
    session, feeds = open_qmoe_session(case.model()), case.feeds(real_counts, tokens, [6, 0, 6])
    output, present = session.run(None, feeds)
    binding, state = session.io_binding(), feeds["past"].copy()
    for name, array in (feeds | {"past": state}).items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("output0")
    binding.bind_ortvalue_output("output1", onnxruntime.OrtValue.ortvalue_from_numpy(state))
    session.run_with_iobinding(binding)
    assert np.array_equal(binding.copy_outputs_to_cpu()[0], output)
    assert np.array_equal(state, present)


@each_case
def test_a_restart_reads_nothing_of_the_past_and_padding_nothing_of_its_tokens(case):
    session, feeds = open_qmoe_session(case.model()), case.feeds([3], 5, [0])
    expected = session.run(None, feeds)
    feeds["past"][:] = np.nan
    for name in case.widths:
        feeds[name][:, 3:] = np.nan
    assert all(map(np.array_equal, session.run(None, feeds), expected))


@pytest.mark.parametrize("width", [1, 2, 80])
def test_convolutions_of_unusual_widths(width):
    case = CausalConvolution(width=width)
    feeds = case.feeds([200], 200)
    assert_close(open_qmoe_session(case.model()).run(None, feeds)[0][0], case.expected(feeds)[0][0])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("past", lambda x: x[:, 1:], r"past is \[1, 3, 24, 64\], not \[1, 4, 24, 64\]"),
        ("value", lambda x: x[..., :-4], r"value is \[1, 2, 257\], not \[1, 2, 258\]"),
        ("key", lambda x: x[:, :1], r"key is \[1, 1, 53\], not \[1, 2, 53\]"),
        ("real_count", lambda x: x + 1, r"real_count\[0\] is 3 with 2 tokens"),
    ],
)
def test_inputs_that_do_not_fit_are_named(name, damage, message):
    case = LinearRecurrence(offset=2)
    feeds = case.feeds([2], 2)
    with pytest.raises(Exception, match=message):
        open_qmoe_session(case.model()).run(None, feeds | {name: damage(feeds[name]).copy()})
