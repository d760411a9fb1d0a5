"""What callers may rely on of a model's recurrent states."""

import numpy as np
import onnxruntime
import pytest
from graph_runs import (
    GRAPH_FILES,
    PARITY_TOLERANCE,
    empty_states,
    errors,
    open_exact_session,
    open_session,
    random_ids,
    run_graph,
)

IN_PLACE_FAMILIES = ["qwen3_next", "jamba", "nemotron_h", "lfm2_moe"]


def _step(session, ids, mask, states):
    names = [name.replace("past_key_values", "present") for name in states]
    logits, *presents = session.run(["logits", *names], {"input_ids": ids, "attention_mask": mask, **states})
    return logits, dict(zip(states, presents, strict=True))


@pytest.mark.parametrize("family", ["qwen3_next", "jamba", "granitemoehybrid", "minimax", "zaya"])
def test_a_mask_of_only_the_new_tokens_starts_a_new_sequence(tiny_export, family):
    earlier, ids = random_ids(2, 12), random_ids(2, 5, seed=1)
    for provider, file in [("qmoe", GRAPH_FILES[0]), *(("cpu", file) for file in GRAPH_FILES)]:
        session = open_exact_session(tiny_export(family), provider, file)
        _, used = _step(session, earlier, np.ones_like(earlier), empty_states(session, 2))
        logits, _ = _step(session, ids, np.ones_like(ids), used)
        assert errors(logits, run_graph(session, ids)).max() < PARITY_TOLERANCE, (provider, file)


def test_one_row_of_a_batch_restarts_while_the_other_continues(tiny_export):
    session, ids = open_exact_session(tiny_export("qwen3_next"), "qmoe"), random_ids(2, 13)
    _, used = _step(session, ids[:, :12], np.ones((2, 12), np.int64), empty_states(session, 2))
    logits, _ = _step(session, ids[:, 12:], np.array([[1] * 13, [0] * 12 + [1]]), used)
    expected = np.concatenate([run_graph(session, ids[:1])[:, 12:], run_graph(session, ids[1:, 12:])])
    assert errors(logits, expected).max() < PARITY_TOLERANCE


@pytest.mark.parametrize("family", IN_PLACE_FAMILIES)
def test_the_states_that_the_metadata_names_may_be_updated_in_place(tiny_export, family):
    session, ids = open_session(tiny_export(family) / "model.onnx", "qmoe"), random_ids(2, 12)
    _, states = _step(session, ids[:, :9], np.ones((2, 9), np.int64), empty_states(session, 2))
    expected, presents = _step(session, ids[:, 9:10], np.ones((2, 10), np.int64), states)

    named = session.get_modelmeta().custom_metadata_map["qmoe.in_place"].split(",")
    assert set(named) == {name for name in states if not name.endswith((".key", ".value"))}
    binding, inputs = (
        session.io_binding(),
        {"input_ids": ids[:, 9:10].copy(), "attention_mask": np.ones((2, 10), np.int64)},
    )
    for name, array in (inputs | states).items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("logits")
    for name in named:
        present = name.replace("past_key_values", "present")
        binding.bind_ortvalue_output(present, onnxruntime.OrtValue.ortvalue_from_numpy(states[name]))
    session.run_with_iobinding(binding)
    assert np.array_equal(binding.copy_outputs_to_cpu()[0], expected)
    assert all(np.array_equal(states[name], presents[name]) for name in named)
