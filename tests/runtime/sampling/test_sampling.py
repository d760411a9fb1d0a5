import json

import numpy as np
import pytest
import torch
from chatting.models import dictate
from qmoe.custom_ops import InputError
from qmoe.runtime.sampling.params import SamplingParams, get_unsupported_settings
from qmoe.runtime.sampling.sampler import Sampler
from qmoe.runtime.sampling.top_k import find_top_k
from qmoe.tools import load
from tiny_models import tiny_tokenizer
from transformers import AutoModelForCausalLM, GenerationConfig, StopStringCriteria

ODDS = np.array([0.05, 0.5, 0.15, 0.3, 0.0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-60}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, ODDS),
        ({"temperature": 0.5}, ODDS**2 / (ODDS**2).sum()),
        ({"temperature": 1, "top_k": 2}, [0, 5 / 8, 0, 3 / 8, 0]),
        ({"temperature": 1, "top_k": 99}, ODDS),
        ({"temperature": 1, "top_p": 0.9}, [0, 10 / 19, 3 / 19, 6 / 19, 0]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "min_p": 0.5}, [0, 5 / 8, 0, 3 / 8, 0]),
        ({"temperature": 1, "min_p": 0.5, "top_p": 0.99}, [0, 5 / 8, 0, 3 / 8, 0]),
        ({"temperature": 1e300}, [0.25, 0.25, 0.25, 0.25, 0]),
    ],
)
@pytest.mark.parametrize("run", [2, 256])
def test_draws_follow_the_distribution(options, expected, run, monkeypatch):
    monkeypatch.setattr("qmoe.runtime.sampling.sampler.BLOCK_SIZE", run)
    with np.errstate(divide="ignore"):
        logits = np.log(ODDS).astype(np.float32) + 100
    sampler = Sampler(SamplingParams(**options, seed=0))
    shares = np.bincount([sampler(logits) for _ in range(3000)], minlength=5) / 3000
    np.testing.assert_allclose(shares, expected, atol=0.03)
    assert not shares[np.array(expected) == 0].any()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": -1},
        {"top_p": 0},
        {"top_p": 2},
        {"seed": -1},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"presence_penalty": np.inf},
        {"top_k": True},
    ],
)
def test_refuses_settings_that_mean_nothing(options):
    with pytest.raises(InputError):
        SamplingParams(**options)


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_k": 3}])
@pytest.mark.parametrize(("index", "value"), [(7, np.nan), (-1, np.nan), (slice(None), np.nan), (7, np.inf)])
def test_nan_logits_are_an_error_and_not_a_token(options, index, value):
    logits = np.arange(9000, dtype=np.float32)
    logits[index] = value
    with pytest.raises(InputError, match="not finite"):
        Sampler(SamplingParams(**options))(logits)


@pytest.mark.parametrize("k", [1, 20, 512, 2000])
@pytest.mark.parametrize("allowed", [5, 13000])
def test_top_k_keeps_the_largest_and_their_ties(k, allowed):
    scores = np.random.default_rng(k).normal(size=13000).round(2).astype(np.float32)
    scores[-1] = 9  # in the part that fills no whole row
    scores[:-allowed] = -np.inf
    expected = np.flatnonzero((scores >= np.sort(scores)[-k]) & np.isfinite(scores))
    np.testing.assert_array_equal(find_top_k(scores, k), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5, "top_k": 3},  # without do_sample, these do nothing
        {"repetition_penalty": 3.0},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3},
        {"do_sample": True, "temperature": 1.5, "top_k": 0, "min_p": 0.3},
        {"do_sample": True, "top_k": 0, "top_p": 0.3, "min_p": 0.1},
    ],
)
def test_a_checkpoints_settings_give_the_distribution_of_transformers(tiny_checkpoint, settings):
    model, prompt = AutoModelForCausalLM.from_pretrained(tiny_checkpoint("qwen3_moe")), list(range(3, 200, 2))
    model.generation_config = GenerationConfig(**settings)
    step = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=1,
        return_dict_in_generate=True,
        output_logits=True,
        output_scores=True,
    )
    logits, expected = step.logits[0][0].numpy(), step.scores[0][0].softmax(-1).numpy()
    if not settings.get("do_sample"):
        expected = expected == expected.max()
    draws = [
        Sampler(SamplingParams.from_generation_config(settings, seed=seed), prompt)(logits)
        for seed in range(1500)
    ]
    shares = np.bincount(draws, minlength=len(logits)) / len(draws)
    assert not shares[expected == 0].any()
    assert (abs(shares - expected) <= 4.5 * np.sqrt(expected / len(draws))).all()


def test_penalties_count_the_completions_tokens_and_repetition_the_prompts_too():
    logits, prompt = np.random.default_rng(0).normal(size=12).astype(np.float32), [0, 1, 2, 3, 3]
    sampler = Sampler(
        SamplingParams(repetition_penalty=1.5, presence_penalty=0.4, frequency_penalty=0.15), prompt
    )
    completion = []
    for _ in range(60):
        scores = [
            (logit if token not in prompt + completion else logit / 1.5 if logit > 0 else logit * 1.5)
            - 0.4 * (token in completion)
            - 0.15 * completion.count(token)
            for token, logit in enumerate(logits.tolist())
        ]
        completion.append(sampler(logits))
        assert completion[-1] == np.argmax(scores)


def test_a_logit_bias_comes_before_the_repetition_penalty_as_in_transformers():
    logits, sampling = np.float32([1, 2.2, 0]), SamplingParams(logit_bias={0: 3}, repetition_penalty=2)
    assert [Sampler(sampling, prompt)(logits) for prompt in ([], [0])] == [0, 1]


def test_log_probabilities_are_the_models_own():
    logits = np.random.default_rng(0).normal(size=3000).astype(np.float32) * 4
    sampler = Sampler(
        SamplingParams(temperature=3, repetition_penalty=2, seed=0), [int(logits.argmax())], None, 3
    )
    token, expected = sampler(logits), torch.from_numpy(logits).log_softmax(-1)
    [recorded], best = sampler.logprobs, expected.topk(3)
    assert (recorded.token, list(recorded.top)) == (token, best.indices.tolist())
    assert [recorded.logprob, *recorded.top.values()] == pytest.approx(
        [expected[token].item(), *best.values.tolist()], abs=1e-5
    )


def test_the_checkpoints_sampling_is_the_default(copy):
    greedy = load(copy, threads=1).generate("Hi", 12)
    sampled = load(copy, threads=1).generate("Hi", 12, temperature=2, top_k=7, seed=1)
    (copy / "generation_config.json").write_text(
        json.dumps({"do_sample": True, "temperature": 2, "top_k": 7})
    )
    model = load(copy, threads=1)
    assert (model.generate("Hi", 12, seed=1), model.generate("Hi", 12, temperature=0)) == (sampled, greedy)
    assert sampled != greedy


@pytest.mark.parametrize("stop", [None, ["a", "e", "\N{REPLACEMENT CHARACTER}1"]])
def test_each_row_of_a_batch_can_have_its_own_seed(tiny_export, stop):
    model, options = load(tiny_export("qwen3_moe"), threads=1), {"temperature": 1, "stop": stop}
    unbatched = [model.generate("Hi", 60, seed=seed, **options) for seed in (1, 2, 3)]
    assert (
        model.generate_batch(["Hi"] * 3, 60, seed=[1, 2, 3], **options) == unbatched
        and len(set(unbatched)) == 3
    )
    assert model.generate_batch(["Hi"] * 2, 60, seed=1, **options) == [unbatched[0]] * 2
    with pytest.raises(InputError, match="seed"):
        model.generate_batch(["Hi"] * 3, 1, seed=[1, 2])


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 0.7, "presence_penalty": -0.5, "frequency_penalty": 0.01},
        {"temperature": 0.05, "min_p": 0.1, "seed": 1, "top_logprobs": 2},
    ],
)
def test_drafting_changes_no_reply(tiny_export, options):
    model, prompt = load(tiny_export("qwen3_moe"), threads=1), "one two three " * 5
    assert model.chat(prompt, 80, **options) == model.chat(prompt, 80, speculate=False, **options)


def test_a_stop_string_ends_with_the_token_that_it_does_in_transformers(tiny_export):
    model, reference_tokenizer = load(tiny_export("qwen3_moe"), threads=1), tiny_tokenizer()
    tokens = reference_tokenizer.encode("one two, three two.")
    for stop in ("two", "o, t", "."):
        criteria = StopStringCriteria(reference_tokenizer, stop)
        end = next(n for n in range(1, 99) if criteria(torch.tensor([tokens[:n]]), None))
        assert list(dictate(model, tokens).stream_tokens([5], stop=stop)) == tokens[:end]


def test_each_unapplied_setting_that_changes_the_output_is_named():
    changing = {"sequence_bias": [[[5], -1.0]], "min_new_tokens": 6, "forced_eos_token_id": 0, "top_h": 0.5}
    changing |= {"guidance_scale": 2.0, "max_new_tokens": 9, "num_beams": 4, "token_healing": True}
    assert get_unsupported_settings(changing | {"temperature": 0.5}) == sorted(changing)
    assert (
        get_unsupported_settings({"num_beams": 1, "min_length": 0, "suppress_tokens": [], "top_h": None})
        == []
    )
