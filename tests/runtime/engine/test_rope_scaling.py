"""RoPE that depends on the length, through chunked prefill, cached prefixes and decode."""

import numpy as np
import pytest
import torch
from engine_requests import make_request
from graph_runs import PARITY_TOLERANCE, errors, load_eager_model, make_exact_copy, run_eager
from qmoe.export import export_model
from qmoe.tools import load
from tiny_models import save_tiny_checkpoint

SWITCH = 20
TOKENS = np.random.default_rng(0).integers(3, 259, 60).tolist()
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": SWITCH, "factor": 8.0}
LONGROPE |= {"short_factor": [1.0] * 16, "long_factor": np.linspace(1, 8, 16).tolist()}
KINDS = {
    "longrope": {"rope_parameters": LONGROPE | {"rope_theta": 1e4}, "max_position_embeddings": 8 * SWITCH},
    "dynamic": {
        "rope_parameters": {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4},
        "max_position_embeddings": SWITCH,
    },
}


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    """An export with float activations, and its original."""
    root = tmp_path_factory.mktemp(request.param)
    save_tiny_checkpoint("mixtral", root / "source", sliding_window=None, **KINDS[request.param])
    export_model(root / "source", root / "export")
    return make_exact_copy(root / "export", root / "exact"), load_eager_model(
        root / "source", root / "export"
    )


def generate_logits(model, prompt, script):
    model.engine.generate_all([request := make_request(prompt, len(script), script, speculate=True)])
    return np.array(request.sample_token.logits)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("provider", ["qmoe", "cpu"])
def test_a_prompt_gets_the_frequencies_of_its_whole_length_whatever_is_cached(pair, provider):
    directory, original = pair
    model = load(directory, provider=provider, threads=1, cache="float32")
    for length in (40, 10, SWITCH, SWITCH + 1, 50, 30, 30, 15):
        logits = generate_logits(model, TOKENS[:length], [5])
        assert errors(logits, run_eager(original, TOKENS[:length])[-1:]).max() < PARITY_TOLERANCE, length


@pytest.mark.usefixtures("small_chunks")
@torch.no_grad()
def test_a_completion_that_crosses_the_switch(pair):
    """LongRoPE's keys are computed again, as in Phi-3.5's own code. Dynamic NTK's stay."""
    directory, original = pair
    model, tokens = load(directory, threads=1, cache="float32"), TOKENS[:6] * 6  # which invites drafts
    ends = range(12, len(tokens))
    if model.runner.traits.rope.is_dynamic:
        expected = run_eager(original, tokens[:-1], list(ends))[11:]
    else:
        expected = np.array([run_eager(original, tokens[:end])[-1] for end in ends])
    assert errors(generate_logits(model, tokens[:12], tokens[12:]), expected).max() < PARITY_TOLERANCE


def test_a_sequence_that_is_recomputed_past_the_switch_keeps_its_bits(pair):
    model, script = load(pair[0], threads=1), TOKENS[12:40]
    expected, execute_batch = generate_logits(model, TOKENS[:12], script), model.runner.execute_batch

    def fail_once(batch):
        if batch.entries[0].cache.length == 30:
            model.runner.execute_batch = execute_batch
            raise MemoryError
        return execute_batch(batch)

    model.runner.execute_batch = fail_once
    requests = [make_request(TOKENS[:12], len(script), script) for _ in range(2)]
    model.engine.generate_all(requests)
    assert model.runner.execute_batch == execute_batch
    np.testing.assert_array_equal(requests[0].sample_token.logits, expected)
