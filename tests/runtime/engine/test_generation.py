import json

import numpy as np
import onnxruntime
import pytest
import torch
from graph_runs import PARITY_TOLERANCE, errors, load_eager_model, make_exact_copy
from qmoe.custom_ops import InputError, create_session
from qmoe.runtime.model_format.spec import StateKind
from qmoe.tools import load

# Attention alone; with convolution and recurrent state; with a further state that grows.
FAMILIES = ["qwen3_moe", "qwen3_next", "deepseek_v32"]
TOKENS = np.random.default_rng(0).integers(3, 259, 60).tolist()
DEFAULT_CACHE_TOLERANCE = 0.02


def compute_in_one_pass(directory, provider, tokens):
    """The logits from a plain session that starts with empty state."""
    path = directory / "model.onnx"
    session = create_session(path) if provider == "qmoe" else onnxruntime.InferenceSession(path)
    inputs = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
    for node in session.get_inputs()[2:]:
        shape = [1] + [size if isinstance(size, int) else 0 for size in node.shape[1:]]
        inputs[node.name] = np.zeros(shape, np.float32)
    return session.run(["logits"], inputs)[0][0]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("provider", "cache_type"), [("qmoe", None), ("qmoe", "float32"), ("cpu", None)])
@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_and_steps_give_the_logits_of_one_pass(tiny_export, family, provider, cache_type, tmp_path):
    directory = make_exact_copy(tiny_export(family), tmp_path / "exact")
    runner = load(directory, provider=provider, threads=1, cache=cache_type).runner
    cache = runner.create_cache()
    actual = [runner.compute_logits(cache, TOKENS[:24], 12)]
    actual += [runner.decode_tokens([cache], [token]) for token in TOKENS[24:]]
    error = errors(np.concatenate(actual), compute_in_one_pass(directory, provider, TOKENS)[12:])
    if (provider, cache_type) == ("qmoe", None):  # rounding may change a few tokens' experts
        assert np.quantile(error, 0.8) < DEFAULT_CACHE_TOLERANCE
    else:
        assert error.max() < PARITY_TOLERANCE


def test_greedy_generation_is_that_of_transformers(tiny_checkpoint, tiny_export):
    original = load_eager_model(tiny_checkpoint("qwen3_moe"), tiny_export("qwen3_moe"))
    tokens = list(load(tiny_export("qwen3_moe"), threads=1).stream_tokens(TOKENS[:5], 20))
    logits = original(torch.tensor([TOKENS[:5] + tokens])).logits[0, 4:-1]
    # Each token is the original's choice, or as near a tie with it as 8-bit activations can blur.
    assert len(set(tokens)) > 5
    assert (logits.amax(-1) - logits[range(20), tokens]).max() < 0.1


def test_the_cache_stays_in_one_buffer_on_the_cpu_provider(tiny_export):
    runner = load(tiny_export("qwen3_moe"), provider="cpu", threads=1).runner
    runner.compute_logits(cache := runner.create_cache(), TOKENS)
    values = list(cache.group.states[StateKind.KV_CACHE].values)
    for token in TOKENS:
        runner.decode_tokens([cache], [token])
    assert cache.group.states[StateKind.KV_CACHE].values == values


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_generates_as_its_rows_would_alone(tiny_export, family, passes):
    model = load(tiny_export(family), threads=1)
    prompts = ["Hi", "A rather longer question?", TOKENS[:1]]
    model.stop_tokens = frozenset()
    first, *others = (list(model.stream_tokens(p, 8, temperature=1, seed=s)) for s, p in enumerate(prompts))
    # Only one row ends early, and not at once.
    other_tokens = {first[0], *others[0], *others[1]}
    model.stop_tokens = frozenset([next(token for token in first[:6] if token not in other_tokens)])
    unbatched = [load(tiny_export(family), threads=1) for _ in prompts]
    for single in unbatched:
        single.stop_tokens = model.stop_tokens
    assert model.generate_batch(prompts, 12, temperature=1, seed=[0, 1, 2]) == [
        unbatched[seed].generate(prompt, 12, temperature=1, seed=seed) for seed, prompt in enumerate(prompts)
    ]
    assert [1, 1] in passes and max(map(len, passes)) == 3


@pytest.mark.parametrize("family", FAMILIES)
def test_the_next_turn_costs_only_its_new_tokens(tiny_export, family, passes):
    model = load(tiny_export(family), threads=1)
    second = TOKENS[:20] + list(model.stream_tokens(TOKENS[:20], 4)) + TOKENS[20:25]
    passes.clear()
    completion = list(model.stream_tokens(second, 6))
    assert passes[0] == [6]
    assert completion == list(load(tiny_export(family), threads=1).stream_tokens(second, 6))


@pytest.mark.parametrize(("family", "prefilled"), [("qwen3_moe", 5), ("qwen3_next", 15)])
def test_an_edited_prompt_truncates_attention_and_restarts_recurrent_state(
    tiny_export, family, prefilled, passes
):
    model, edited = load(tiny_export(family), threads=1), TOKENS[:10] + TOKENS[40:45]
    model.generate(TOKENS[:20], 3)
    passes.clear()
    model.generate(edited, 1)
    assert sum(map(sum, passes)) == prefilled
    completion = model.generate(edited, 6)
    assert completion == load(tiny_export(family), threads=1).generate(edited, 6)


def test_streams_that_overlap_or_are_dropped_do_not_disturb_each_other(tiny_export):
    model = load(tiny_export("qwen3_moe"), threads=1)
    expected = [list(model.stream_tokens(prompt, 6)) for prompt in ("one", "two")]
    pairs = zip(model.stream_tokens("one", 6), model.stream_tokens("two", 6), strict=True)
    assert [list(tokens) for tokens in zip(*pairs, strict=True)] == expected
    next(model.stream_tokens("one", 6))
    assert list(model.stream_tokens("one", 6)) == expected[0]


def test_a_seed_repeats_a_sample_and_stream_gives_the_same_text(tiny_export):
    model = load(tiny_export("qwen3_moe"), threads=1)
    first = model.generate("Hi", 20, temperature=1, seed=1)
    assert "".join(model.stream("Hi", 20, temperature=1, seed=1)) == first
    assert model.generate("Hi", 20, temperature=1, seed=2) != first


def test_generation_ends_at_a_stop_token_or_with_the_context(copy):
    tokens = list(load(copy, threads=1).stream_tokens(TOKENS[:10], 9))
    (copy / "genai_config.json").unlink()
    (copy / "config.json").write_text(json.dumps({"max_position_embeddings": 14}))
    assert list(load(copy, threads=1).stream_tokens(TOKENS[:10], 9)) == tokens[:4]
    with pytest.raises(InputError, match="context holds 14"):
        load(copy, threads=1).generate(TOKENS[:14])
    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, tokens[2]]}))
    assert list(load(copy, threads=1).stream_tokens(TOKENS[:10], 9)) == tokens[: tokens.index(tokens[2])]


@pytest.mark.parametrize("prompt", ["", " \n", [], [259], [-1], ["text"], [{"role": "user"}], "\udce9"])
def test_bad_prompts_are_refused(tiny_export, prompt):
    with pytest.raises(InputError):
        load(tiny_export("qwen3_moe"), threads=1).stream(prompt)
