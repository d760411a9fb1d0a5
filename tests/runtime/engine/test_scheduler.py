"""The scheduler's decisions, with mock caches and no model."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from engine_requests import make_request, make_tokens
from qmoe.runtime.cache.memory_manager import MemoryLimits, MemoryManager
from qmoe.runtime.cache.prefix_cache import PrefixCache
from qmoe.runtime.engine.scheduler import MAX_RUNNING, Scheduler
from qmoe.runtime.engine.sequence import MAX_UNREAD_OUTPUTS, Sequence
from qmoe.runtime.runners.forward_batch import RunnerTraits

TOKEN_BUDGET = 512
NATIVE = RunnerTraits(is_ragged=True, is_batch_invariant=True, is_paged=True, attention_parity_length=4096)
# A cache takes one byte per token.
FOOTPRINT = SimpleNamespace(get_cache_bytes=lambda length, _: length, spec=SimpleNamespace(vocabulary_size=0))


@dataclass
class MockCache:
    length: int = 0
    nbytes = property(lambda self: self.length)

    def copy(self):
        return replace(self)

    def compact(self):
        pass

    def get_rollback_length(self, length):
        return min(length, self.length)

    def truncate(self, length):
        self.length = length


class Simulation:
    def __init__(self, capacity_bytes=1 << 30, traits=NATIVE):
        limits = MemoryLimits(capacity_bytes, capacity_bytes // 4)
        memory = MemoryManager(limits, PrefixCache(limits.prefix_cache_bytes, traits.rope), FOOTPRINT, "int8")
        self.scheduler = Scheduler(traits, memory, MockCache, lambda _: TOKEN_BUDGET)
        self.peak_bytes = self.computed_count = 0

    def add(self, prompt, max_tokens=1, is_read=True, **options):
        sequence = Sequence(make_request(prompt, max_tokens, **{"script": [1] * max_tokens} | options))
        sequence.ignore_backpressure = is_read
        self.scheduler.sequences.append(sequence)
        return sequence

    def run_step(self):
        """Returns each scheduled sequence's token count."""
        batch = self.scheduler.schedule_step()
        for entry in batch.entries:
            entry.cache.length += len(entry.token_ids)
        self.computed_count += len(batch.token_ids)
        self.peak_bytes = max(self.peak_bytes, sum(x.cached_length for x in self.scheduler.sequences))
        self.scheduler.complete_step(batch, seconds=1 + 0.2 * len(batch.token_ids))
        for entry in batch.entries:
            entry.sequence.process_logits(entry, np.zeros((len(entry.logits_indices), 1)))
        return {entry.sequence: len(entry.token_ids) for entry in batch.entries}

    def run_all(self):
        return list(iter(self.run_step, {}))


def test_decode_tokens_and_prefill_chunks_share_a_pass():
    simulation = Simulation()
    decoding = simulation.add(make_tokens(5, 0), 9)
    simulation.run_step()
    first, second = simulation.add(make_tokens(600, 1)), simulation.add(make_tokens(600, 2))
    assert simulation.run_step() == {decoding: 1, first: 512}
    assert simulation.run_step() == {decoding: 1, first: 88, second: 424}


@pytest.mark.parametrize("traits", [NATIVE, RunnerTraits()], ids=["ragged", "rectangular"])
@pytest.mark.parametrize("step_count", [1, 50, 117])
def test_a_short_prompt_takes_under_three_times_its_own_work_beside_a_long_one(traits, step_count):
    simulation = Simulation(traits=traits)
    long = simulation.add(make_tokens(60_000, 0))
    for _ in range(step_count):
        simulation.run_step()
    short, work, long_start = simulation.add(make_tokens(700, 1)), 0, long.cached_length
    while not short.is_finished:
        work += sum(count * (4096 + x.cached_length) for x, count in simulation.run_step().items())
    assert work < 3 * 700 * (4096 + 350)
    assert len(long.token_ids) > 60_000 or long.cached_length > long_start


def test_short_prompts_do_not_starve_a_long_one():
    simulation = Simulation()
    long = simulation.add(make_tokens(2000, 0))
    for seed in range(1, 12):
        simulation.add(make_tokens(600, seed))
        simulation.run_step()
    assert long.is_finished


def test_a_prompt_waits_for_a_shared_prefix_but_not_behind_an_unrelated_prompt():
    simulation, system = Simulation(), make_tokens(300, 0)
    simulation.add(make_tokens(50_000, 1))
    simulation.add(system + make_tokens(60_000, 2))
    follower = simulation.add(system + make_tokens(20, 3))
    steps = [simulation.run_step() for _ in range(3)]
    assert follower.is_finished and sum(step.get(follower, 0) for step in steps) == 20


@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [
        ({"cache_salt": "a"}, {"cache_salt": "a"}, True),
        ({"cache_salt": "a"}, {"cache_salt": "b"}, False),
        ({"cache_salt": ""}, {}, False),
        ({"cache_prompt": False}, {}, False),
        ({}, {"cache_prompt": False}, False),
    ],
)
@pytest.mark.parametrize("step_count", [0, 1, 9], ids=["together", "during", "after"])
def test_a_prefix_is_shared_only_within_its_partition(first, second, is_shared, step_count):
    simulation, prompt = Simulation(), make_tokens(1000, 0)
    simulation.add(prompt, **first)
    for _ in range(step_count):
        simulation.run_step()
    simulation.add(prompt, **second)
    simulation.run_all()
    assert simulation.computed_count == (1001 if is_shared else 2000)


def test_drafts_come_from_the_sequences_own_tokens_and_share_a_pass():
    simulation, text = Simulation(), list(range(10, 60))
    owner, second_owner, other_tenant = (
        simulation.add(prompt, 50, script=text, speculate=True, cache_salt=str(index))
        for index, prompt in enumerate([text, text, [1, 2, 3]])
    )
    steps = simulation.run_all()[1:]
    assert any(step.get(owner, 0) > 1 and step.get(second_owner, 0) > 1 for step in steps)
    assert [step[other_tenant] for step in steps] == [1] * 49
    assert owner.token_ids == second_owner.token_ids == text * 2


def test_admission_and_preemption_keep_the_caches_within_the_capacity():
    simulation = Simulation(capacity_bytes=4 * 1400)
    sequences = [simulation.add(make_tokens(1000, seed), 600) for seed in range(12)]
    assert max(map(len, simulation.run_all())) == 4
    assert all(len(sequence.token_ids) == 1600 for sequence in sequences)
    assert simulation.scheduler.preemption_count > 0 and 4000 < simulation.peak_bytes <= 4 * 1400


def test_a_paused_sequence_yields_its_memory_to_a_waiting_one():
    simulation = Simulation(capacity_bytes=1500)
    unread = simulation.add(make_tokens(1000, 0), 200, is_read=False)
    waiting = simulation.add(make_tokens(1000, 1), 5)
    simulation.run_all()
    assert waiting.is_finished and len(unread.token_ids) == 1000 + MAX_UNREAD_OUTPUTS and not unread.cache


def test_at_most_max_running_sequences_share_a_pass():
    simulation = Simulation()
    sequences = [simulation.add([seed], 3) for seed in range(MAX_RUNNING + 5)]
    assert max(map(len, simulation.run_all())) == MAX_RUNNING
    assert all(sequence.is_finished for sequence in sequences)


@pytest.mark.parametrize("refused_count", [1, MAX_RUNNING], ids=["isolated", "full_batch"])
def test_sequences_refused_at_admission_do_not_stall_the_others(refused_count, monkeypatch):
    def check_prompt(_, length):
        if length > 50:
            raise MemoryError

    monkeypatch.setattr(MemoryManager, "check_prompt", check_prompt)
    simulation = Simulation()
    refused = [simulation.add(make_tokens(60, seed)) for seed in range(refused_count)]
    refused[0].is_isolated = refused_count == 1  # as after a failed pass
    other = simulation.add(make_tokens(5, 0), 3)
    simulation.run_all()
    assert len(other.token_ids) == 8 and all(isinstance(x.error, MemoryError) for x in refused)
    assert not simulation.scheduler.sequences
