"""The engine on real models: concurrent sequences, cached prefixes, drafts, failures and its thread."""

import asyncio
import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from engine_requests import RecordingSampler, make_request, make_tokens
from qmoe.custom_ops import InputError
from qmoe.runtime.cache.memory_manager import MemoryLimits
from qmoe.runtime.engine.engine import Engine
from qmoe.runtime.engine.scheduler import REWRITTEN_TAIL
from qmoe.runtime.engine.sequence import MAX_UNREAD_OUTPUTS
from qmoe.runtime.runners import model_runner
from qmoe.runtime.runners.model_runner import ModelRunner
from qmoe.runtime.speculative.cost_model import CostModel
from qmoe.tools import load

# Plain attention, a sliding window, recurrent state, and an indexer whose states rule out ragged passes.
FAMILIES = ["qwen3_moe", "gpt_oss", "qwen3_next", "qwen4_exp_text"]
TIMEOUT_SECONDS = 60

each_family = pytest.mark.parametrize("runner", FAMILIES, indirect=True)


@pytest.fixture
def runner(tiny_export, request):
    return load(tiny_export(getattr(request, "param", "qwen3_moe")), threads=1).runner


@pytest.fixture
def model(tiny_export):
    model = load(tiny_export("qwen3_moe"), threads=1)
    model.stop_tokens = frozenset()
    return model


def assert_same_logits_alone(runner, finished):
    unbatched = make_request(finished.prompt, finished.max_tokens, finished.sample_token.script)
    Engine(runner).generate_all([unbatched])
    np.testing.assert_array_equal(finished.sample_token.logits, unbatched.sample_token.logits)


def count_tokens(passes):
    return sum(map(sum, passes))


@each_family
def test_sequences_that_join_and_leave_get_the_logits_that_they_get_alone(runner, passes, monkeypatch):
    monkeypatch.setattr(model_runner, "PREFILL_CHUNK", 16)
    sizes = ((5, 30), (90, 4), (1, 12), (70, 20))
    requests = [make_request(make_tokens(length, length), count) for length, count in sizes]
    Engine(runner).generate_all(requests)
    assert [1, 1, 1] in passes and any(len(x) > 2 and x[:2] == [1, 1] and x[2] > 1 for x in passes)
    assert runner.traits.is_ragged != runner.traits.has_indexer
    for request in requests:
        assert_same_logits_alone(runner, request)


def test_prefill_chunks_shrink_beside_decode_tokens(runner, passes):
    Engine(runner).generate_all([make_request([5], 3), make_request(make_tokens(1400, 0), 1)])
    assert passes[:4] == [[1, 511], [1, 160], [1, 160], [512]]  # 32 rows for each of 10 experts, 2 per token


@each_family
def test_threads_with_shared_prefixes_drafts_and_cancellations_under_memory_pressure(runner, monkeypatch):
    monkeypatch.setattr(model_runner, "PREFILL_CHUNK", 48)
    monkeypatch.setattr("qmoe.runtime.engine.scheduler.RESERVATION_STEP", 8)
    capacity_bytes = 4 * runner.footprint.get_cache_bytes(200, runner.layout.cache_type)
    engine = Engine(runner, MemoryLimits(capacity_bytes, capacity_bytes // 2))

    def generate(seed):
        random = np.random.default_rng(seed)
        prompt = make_tokens(200, seed % 2)[: random.integers(1, 200)] + make_tokens(
            random.integers(20), seed
        )
        script = (prompt * 30)[:20] + make_tokens(2, seed) + (prompt * 30)[22:30]
        options = {"speculate": True, "has_slow_sampler": seed % 3 == 0, "cache_salt": str(seed % 5 // 4)}
        stream = engine.create_stream(request := make_request(prompt, 30, script, **options))
        count = 30 if seed % 4 else 3
        assert list(islice(stream, count)) == script[:count]
        stream.close()
        return request

    with ThreadPoolExecutor(8) as pool:
        requests = list(pool.map(generate, range(24)))
    engine.clear_prefix_cache()
    for request in requests:
        tokens, actual = request.prompt + request.sample_token.script[:-1], list(request.sample_token.logits)
        expected = runner.compute_logits(runner.create_cache(), tokens, 30)
        np.testing.assert_array_equal(actual, expected[: len(actual)])


@each_family
def test_a_second_turn_after_seven_other_users_prefills_only_its_new_tokens(runner, passes):
    engine, prompts = Engine(runner), [make_tokens(80, seed) for seed in range(8)]
    completions = engine.generate_all(map(make_request, prompts))
    passes.clear()
    second = make_request(prompts[0] + completions[0] + make_tokens(10, 99), 1)
    engine.generate_all([second])
    assert count_tokens(passes) == 11
    assert_same_logits_alone(runner, second)


@each_family
def test_a_template_that_rewrites_the_last_turn_does_not_prefill_the_chat_again(runner, passes):
    engine, chat = Engine(runner), make_tokens(200, 0)
    engine.generate_all([make_request(chat, 150)])
    passes.clear()
    rewritten = make_request(chat[:-3] + make_tokens(20, 1), 1)
    engine.generate_all([rewritten])
    assert count_tokens(passes) <= 20 + REWRITTEN_TAIL
    assert_same_logits_alone(runner, rewritten)


@each_family
def test_a_shared_system_prompt_is_computed_once(runner, passes):
    requests = [make_request(make_tokens(300, 0) + make_tokens(20, user), 1) for user in range(1, 7)]
    Engine(runner).generate_all(requests)
    assert count_tokens(passes) == 300 + 6 * 20
    assert_same_logits_alone(runner, requests[-1])


def test_the_prefix_cache_stays_within_its_limit(runner, passes):
    runner.compute_logits(cache := runner.create_cache(), make_tokens(100, 0))
    engine = Engine(runner, MemoryLimits(1 << 30, prefix_cache_bytes=3 * cache.nbytes))
    for seed in (*range(6), 3, 4, 5, 0):
        engine.generate_all([make_request(make_tokens(100, seed), 1)])
    assert passes[1:] == [[100]] * 6 + [[1], [1], [1], [100]]


def test_cache_salt_partitions_the_prefix_cache(model):
    replies = [model.chat(make_tokens(100, 0), 2, cache_salt=salt) for salt in ("a", "b", None, "a")]
    assert [reply.cached_tokens for reply in replies] == [0, 0, 0, 99]


@pytest.mark.parametrize("provider", ["qmoe", "cpu"])
@pytest.mark.parametrize("family", FAMILIES)
def test_two_identical_calls_have_the_same_bits(tiny_export, family, provider):
    engine, start = load(tiny_export(family), provider=provider, threads=1).engine, make_tokens(30, 0)
    (answer,) = engine.generate_all([make_request(start)])
    for prompt in (start, start + answer + make_tokens(20, 1), start[:20] + make_tokens(5, 2)):
        first, second = make_request(prompt), make_request(prompt)
        engine.generate_all([first]), engine.generate_all([second])
        np.testing.assert_array_equal(first.sample_token.logits, second.sample_token.logits)


@each_family
@pytest.mark.parametrize("batch_size", [1, 3])
def test_drafts_change_no_logit_and_save_passes(runner, batch_size, passes, monkeypatch):
    monkeypatch.setattr(CostModel, "record_pass", lambda *_: None)
    requests = []
    for prompt in (make_tokens(150, seed) for seed in range(batch_size)):
        edited = prompt[10:60] + make_tokens(3, 11) + prompt[62:100] + make_tokens(1, 12) + prompt[101:140]
        requests.append(make_request(prompt, len(edited), edited, speculate=True))
    assert Engine(runner).generate_all(requests) == [request.sample_token.script for request in requests]
    if batch_size == 1 or runner.traits.is_ragged:
        assert len(passes) < len(edited) * (1 / 3 if batch_size == 1 else 2 / 3)
    for request in requests:
        assert_same_logits_alone(runner, request)


@each_family
def test_a_sequence_that_stops_inside_a_draft_leaves_a_valid_cache(runner):
    engine, prompt = Engine(runner), make_tokens(60, 0)
    stopping = make_request(prompt, 50, [*prompt[:30], -1], stop_tokens=frozenset([-1]), speculate=True)
    assert engine.generate_all([stopping]) == [prompt[:30]]
    later = make_request(prompt + prompt[:30] + make_tokens(5, 1))
    engine.generate_all([later])
    assert_same_logits_alone(runner, later)


def test_the_cpu_provider_drafts_nothing(tiny_export, passes):
    prompt, engine = make_tokens(60, 0), load(tiny_export("qwen3_moe"), provider="cpu", threads=1).engine
    engine.generate_all([make_request(prompt, 40, prompt, speculate=True)])
    assert passes[1:] == [[1]] * 39


@each_family
def test_preempted_sequences_get_the_logits_that_they_get_alone(runner, monkeypatch):
    monkeypatch.setattr("qmoe.runtime.engine.scheduler.RESERVATION_STEP", 8)
    logits_bytes = 8 * runner.spec.vocabulary_size
    capacity_bytes = 3 * (runner.footprint.get_cache_bytes(40, runner.layout.cache_type) + logits_bytes)
    engine = Engine(runner, MemoryLimits(capacity_bytes, capacity_bytes // 4))
    requests = [make_request(make_tokens(30, seed), 110) for seed in range(4)]
    engine.generate_all(requests)
    assert engine.get_stats().preemption_count > 0
    for request in requests:
        assert_same_logits_alone(runner, request)


def test_a_reader_that_stops_delays_nobody_and_loses_nothing(runner):
    engine, slow = Engine(runner), make_request(make_tokens(5, 0), 3 * MAX_UNREAD_OUTPUTS)
    stream = engine.create_stream(slow)
    next(stream)
    engine.generate_all([make_request(make_tokens(5, 1), 2 * MAX_UNREAD_OUTPUTS)])
    assert len(slow.sample_token.logits) - MAX_UNREAD_OUTPUTS in (0, 1)
    assert len(list(stream)) == 3 * MAX_UNREAD_OUTPUTS - 1
    assert_same_logits_alone(runner, slow)


def test_a_dropped_stream_frees_its_sequence(runner):
    engine = Engine(runner)
    next(engine.create_stream(make_request(make_tokens(5, 0), 200)))
    engine.generate_all([make_request(make_tokens(5, 1))])
    assert engine.get_stats().running_count == 0


@pytest.mark.parametrize(
    ("callback", "is_slow"), [("sample_token", False), ("sample_token", True), ("on_prefill", False)]
)
def test_an_exception_ends_only_its_own_sequence(runner, callback, is_slow):
    def fail(*_):
        raise InputError("only this one")

    engine, healthy = Engine(runner), make_request(make_tokens(5, 0), 100)
    stream = engine.create_stream(healthy)
    next(stream)
    with pytest.raises(InputError, match="only this one"):
        engine.generate_all([make_request(make_tokens(5, 1), has_slow_sampler=is_slow, **{callback: fail})])
    assert len(list(stream)) == 99
    assert_same_logits_alone(runner, healthy)


@each_family
def test_a_blocked_sampler_delays_no_other_sequence(runner):
    is_blocked, is_released = threading.Event(), threading.Event()

    class BlockingSampler(RecordingSampler):
        def __call__(self, logits):
            if len(self.logits) == 3:
                is_blocked.set()
                assert is_released.wait(TIMEOUT_SECONDS)
            return super().__call__(logits)

    engine = Engine(runner)
    blocked = make_request(make_tokens(9, 0), sample_token=BlockingSampler(), has_slow_sampler=True)
    other = make_request(make_tokens(9, 1), 100)
    streams = [engine.create_stream(other), engine.create_stream(blocked)]
    next(streams[0]), next(streams[1])
    assert is_blocked.wait(TIMEOUT_SECONDS) and len(list(streams[0])) == 99
    is_released.set()
    assert len(list(streams[1])) == 5
    assert_same_logits_alone(runner, blocked), assert_same_logits_alone(runner, other)


@each_family
def test_a_pass_that_fails_ends_only_the_sequence_at_fault(runner, monkeypatch):
    execute_batch = ModelRunner.execute_batch

    def fail_on_token_zero(runner, batch):
        logits = execute_batch(runner, batch)
        if 0 in batch.token_ids:
            raise MemoryError
        return logits

    monkeypatch.setattr(ModelRunner, "execute_batch", fail_on_token_zero)
    engine = Engine(runner)
    requests = [make_request(make_tokens(9, 0), 10, [5, 6, token, *range(7, 14)]) for token in (0, 1)]
    faulty, healthy = streams = list(map(engine.create_stream, requests))
    next(ready_indices := engine.iterate_ready(streams))
    assert len(list(healthy)) == 10
    with pytest.raises(MemoryError):
        list(faulty)
    ready_indices.close()
    assert_same_logits_alone(runner, requests[1])


def test_many_replies_are_awaited_without_a_thread_each(model):
    prompts = [make_tokens(9, seed) for seed in range(20)]
    expected = [list(model.stream_tokens(prompt, 8)) for prompt in prompts]
    threads = set(threading.enumerate())

    async def read_tokens(prompt):
        tokens = [token async for delta in model.stream_chat(prompt, 8) for token in delta.tokens]
        assert set(threading.enumerate()) <= threads
        return tokens

    async def read_all():
        return await asyncio.wait_for(asyncio.gather(*map(read_tokens, prompts)), TIMEOUT_SECONDS)

    assert asyncio.run(read_all()) == expected


def test_prompt_logprobs_are_those_of_one_pass_even_for_a_cached_prompt(model):
    prompt = make_tokens(150, 0)
    logits = model.runner.compute_logits(model.runner.create_cache(), prompt, 150).astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    tokens = model.chat(prompt, 3).tokens
    reply = model.chat(prompt, 3, prompt_logprobs=1)
    assert reply.tokens == tokens and [entry.token for entry in reply.prompt_logprobs] == prompt[1:]
    actual = [entry.logprob for entry in reply.prompt_logprobs]
    np.testing.assert_allclose(actual, expected[range(149), prompt[1:]], atol=1e-4)
    assert [next(iter(entry.top)) for entry in reply.prompt_logprobs] == logits[:-1].argmax(-1).tolist()


def test_a_top_k_beyond_the_vocabulary_keeps_every_token(model):
    replies = [model.chat([5, 6], 6, temperature=1, seed=0, top_k=top_k) for top_k in (0, 2**32 - 1, 2**63)]
    assert replies[0] == replies[1] == replies[2]


def test_ignore_eos_continues_past_a_stop_token(model):
    tokens = list(model.stream_tokens([5, 6], 6))
    model.stop_tokens = frozenset(tokens[:1])
    assert list(model.stream_tokens([5, 6], 6)) == []
    assert list(model.stream_tokens([5, 6], 6, ignore_eos=True)) == tokens


def test_the_thread_ends_when_the_model_is_freed(tiny_export):
    threads, model = set(threading.enumerate()), load(tiny_export("qwen3_moe"), threads=1)
    model.generate([5, 6], 3)
    (thread,) = (x for x in set(threading.enumerate()) - threads if x.name.startswith("qmoe"))
    runner = weakref.ref(model.runner)
    del model
    gc.collect()
    thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive() and runner() is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_generates_and_refuses_an_inherited_stream(model):
    stream, context = model.stream_tokens([5, 6], 200), multiprocessing.get_context("fork")
    next(stream)
    expected = list(model.stream_tokens([7, 8], 2 * MAX_UNREAD_OUTPUTS))  # by its end, `stream` has paused

    def generate_in_child():
        assert list(model.stream_tokens([7, 8], len(expected))) == expected
        with pytest.raises(InputError, match="before a fork"):
            list(stream)

    (child := context.Process(target=generate_in_child)).start()
    child.join(TIMEOUT_SECONDS)
    child.kill()
    assert child.exitcode == 0 and len(list(stream)) == 199


def test_a_thread_generates_after_the_main_thread_has_ended_and_the_process_exits(tiny_export):
    program = """if True:
        import sys, threading
        from qmoe.tools import load
        model = load(sys.argv[1], threads=1)
        def generate():
            threading.main_thread().join()
            print(len(model.generate("Hi", 2, json_schema={"type": "object"})) > 0)
            model.unfinished = model.stream_tokens([5], 200, ignore_eos=True)
            next(model.unfinished)
        threading.Thread(target=generate).start()"""
    command = [sys.executable, "-c", program, tiny_export("qwen3_moe")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert (result.returncode, result.stdout, result.stderr) == (0, "True\n", "")


def test_each_sequences_memory_follows_its_own_length(runner):
    caches = [runner.create_cache() for _ in range(3)]
    for cache, length in zip(caches, (639, 5, 5), strict=True):
        runner.compute_logits(cache, make_tokens(length, length))
    page_bytes = caches[1].nbytes
    runner.decode_tokens(caches, [3, 4, 5])
    assert [cache.nbytes for cache in caches] == [10 * page_bytes, page_bytes, page_bytes]


def test_an_unavailable_cache_type_is_refused(tiny_export):
    with pytest.raises(InputError, match="no cache type 'int4'"):
        load(tiny_export("qwen3_moe"), cache="int4")
    with pytest.raises(InputError, match="the graph's own, in float32"):
        load(tiny_export("qwen3_moe"), cache="int8", provider="cpu")
