"""LLaDA-MoE in its published layout, against a plain PyTorch reference."""

import numpy as np
import pytest
import torch
from checking.forced_routes import ForcedRoutes
from graph_runs import (
    GRAPH_FILES,
    PARITY_TOLERANCE,
    count_operators,
    errors,
    open_exact_session,
    open_session,
    random_ids,
    run_graph,
)
from qmoe.export import export_model
from qmoe.tools import load
from tiny_llada import reference_logits, rounded_weights, save_tiny_llada
from tiny_models import VOCAB_SIZE


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny_llada(tmp_path_factory.mktemp("llada"))


@pytest.fixture(scope="module")
def export(checkpoint, tmp_path_factory):
    return export_model(checkpoint, tmp_path_factory.mktemp("llada-export"), dense_bits=32).folder


@pytest.fixture(scope="module")
def dequantized(checkpoint, export):
    return rounded_weights(checkpoint, export)


def test_the_graph_has_experts_and_no_state(export):
    assert count_operators(export)["QMoE"] == 2
    assert [x.name for x in open_session(export / "model.onnx").get_inputs()] == [
        "input_ids",
        "attention_mask",
    ]
    assert not (export / "genai_config.json").exists()


@pytest.mark.parametrize("provider", ["cpu", "qmoe"])
def test_rows_padded_on_either_side_match_the_reference(export, dequantized, provider):
    ids, mask = random_ids(3), np.ones((3, 24), np.int64)
    mask[1, :9], mask[2, 5:] = 0, 0
    logits = run_graph(open_exact_session(export, provider), ids, mask)
    for row, real, actual in zip(ids, mask.astype(bool), logits, strict=True):
        expected = reference_logits(dequantized, torch.tensor(row[real])).numpy()
        assert errors(actual[real], expected).max() < PARITY_TOLERANCE


def test_eight_bit_graphs_as_written_stay_close_at_every_position(checkpoint, tmp_path):
    export_model(checkpoint, tmp_path, bits=8)
    ids, weights = random_ids(2), rounded_weights(checkpoint, tmp_path)
    expected = np.stack([reference_logits(weights, torch.tensor(row)).numpy() for row in ids])
    for file in GRAPH_FILES:
        assert errors(ForcedRoutes(tmp_path, file, ids).logits("qmoe"), expected).max() < 0.05


def test_the_mask_token_is_found_though_the_config_lacks_it(export, tmp_path):
    assert load(export).mask_token == VOCAB_SIZE
    save_tiny_llada(
        tmp_path / "in", vocab_size=157184, hidden_size=32, num_attention_heads=1, num_key_value_heads=1
    )
    for path in (tmp_path / "in").glob("tokenizer*"):
        path.unlink()
    assert load(export_model(tmp_path / "in", tmp_path / "out").folder).mask_token == 156895
