import json
import sys

import pytest
import torch
from graph_runs import PARITY_TOLERANCE, errors, open_exact_session
from qmoe.custom_ops import InputError, create_session
from qmoe.export import export_model
from qmoe.runtime.engine.diffusion import DenoisingSchedule
from qmoe.runtime.runners.model_runner import ModelRunner
from qmoe.tools import load, validate
from qmoe.tools.cli.chat.reply_renderer import MASK_SYMBOL
from tiny_llada import reference_logits, rounded_weights, save_tiny_llada

PROMPT = [10, 50, 90, 130, 170]
MASK = 259


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny_llada(tmp_path_factory.mktemp("llada"))


@pytest.fixture(scope="module")
def directory(source, tmp_path_factory):
    return export_model(source, tmp_path_factory.mktemp("llada-export") / "model", bits=8).folder


@pytest.mark.parametrize(
    ("length", "steps", "block_length", "blocks"),
    [
        (4, None, 2, ((1, 1), (1, 1))),
        (16, 6, 8, ((3, 3, 2), (3, 3, 2))),
        (9, 3, 4, ((4,), (4,), (1,))),
        (9, 5, 4, ((2, 2), (2, 2), (1,))),
        (3, 99, 32, ((1, 1, 1),)),
    ],
)
def test_the_schedule_spreads_each_block_over_its_steps(length, steps, block_length, blocks):
    assert DenoisingSchedule.plan(length, steps, block_length).blocks == blocks


@pytest.mark.parametrize(("steps", "block_length"), [(1, 4), (0, 8), (4, 0)])
def test_impossible_schedules_are_refused(steps, block_length):
    with pytest.raises(InputError):
        DenoisingSchedule.plan(8, steps, block_length)


def test_each_step_commits_the_most_confident_tokens_of_the_current_block(source, directory):
    weights, before = rounded_weights(source, directory), [None] * 12
    session, float_session = create_session(directory / "model.onnx"), open_exact_session(directory, "qmoe")
    drafts = list(load(directory, threads=1).drafts(PROMPT, 12, steps=6, block_length=6))
    assert len(drafts) == 6
    for step, after in enumerate(drafts):
        ids = torch.tensor([PROMPT + [MASK if token is None else token for token in before]])
        inputs = {"input_ids": ids.numpy(), "attention_mask": torch.ones_like(ids).numpy()}
        exact = reference_logits(weights, ids[0]).numpy()
        assert errors(float_session.run(None, inputs)[0][0], exact).max() < PARITY_TOLERANCE
        logits = torch.tensor(session.run(None, inputs)[0][0])
        confidence, predictions = logits[len(PROMPT) :, :MASK].softmax(-1).max(-1)
        masked = [index for index in range(step // 3 * 6, step // 3 * 6 + 6) if before[index] is None]
        for index in sorted(masked, key=lambda index: -confidence[index])[:2]:
            before[index] = predictions[index].item()
        assert after == before


def test_logits_are_computed_only_for_the_masked_positions_of_the_block(directory, monkeypatch):
    logits_counts, execute_batch = [], ModelRunner.execute_batch

    def record(runner, batch):
        logits_counts.extend(len(entry.logits_indices) for entry in batch.entries)
        return execute_batch(runner, batch)

    monkeypatch.setattr(ModelRunner, "execute_batch", record)
    load(directory, threads=1).generate(PROMPT, 8, steps=4, block_length=4)
    assert logits_counts == [4, 2, 4, 2]


def test_the_completion_ends_before_a_stop_token_and_later_blocks_never_run(directory):
    model = load(directory, threads=1)
    tokens = list(model.stream_tokens(PROMPT, 12, block_length=4))
    model.stop_tokens = frozenset([tokens[2]])
    assert list(model.stream_tokens(PROMPT, 12, block_length=4)) == tokens[: tokens.index(tokens[2])]
    assert len(list(model.drafts(PROMPT, 12, block_length=4))) == 4


def test_a_terminal_shows_the_text_filling_in(qmoe, directory, monkeypatch):
    arguments = ("run", directory, "Hi", "--max-tokens", 8, "--steps", 4, "--temperature", 1, "--seed", 0)
    piped = qmoe(*arguments)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    shown = qmoe(*arguments)
    assert shown.out == piped.out and MASK_SYMBOL not in piped.err
    assert {6, 4, 2} <= {frame.count(MASK_SYMBOL) for frame in shown.err.split("\r")}


def test_validate_and_bench_understand_it(qmoe, directory):
    result = validate(directory, windows=1, threads=1)
    assert result.passed and result.mean_kl < 0.005 and result.decode_kl is None and len(result.layers) == 2
    timing = json.loads(qmoe("bench", directory, "--prompt-tokens", 16, "--new-tokens", 8, "--json").out)
    assert timing["decode_tokens_per_s"] > 0
