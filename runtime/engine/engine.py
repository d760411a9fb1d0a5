"""The engine: one thread per model, which schedules, executes and samples for every caller."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from ...custom_ops.errors import InputError
from ..cache.disk_cache import DiskPrefixCache
from ..cache.memory_manager import MemoryLimits, MemoryManager, plan_memory_limits
from ..cache.prefix_cache import PrefixCache
from ..runners.model_runner import ModelRunner
from ..threads import DaemonPool
from .diffusion import DiffusionScheduler
from .scheduler import Scheduler
from .sequence import EndOfStream, GenerationRequest, ScheduledEntry, Sequence
from .stream import OutputStream

# The next pass waits this long for slow samplers. A sequence whose sampler takes longer misses that pass.
SAMPLER_TIMEOUT_SECONDS = 0.005


@dataclass(frozen=True)
class EngineStats:
    running_count: int
    waiting_count: int
    preemption_count: int
    prefix_cache_bytes: int


class Engine:
    """Any thread may call it. Its own thread starts with the first request, and ends when it is freed."""

    def __init__(
        self,
        runner: ModelRunner,
        limits: MemoryLimits | None = None,
        disk_cache: DiskPrefixCache | None = None,
    ) -> None:
        self._runner, self._disk_cache = runner, disk_cache
        free_bytes = runner.layout.device.get_free_bytes()
        self.limits = limits or plan_memory_limits(
            runner.budget, free_bytes, partial(_get_unloaded_bytes, runner)
        )
        self._is_forked_unsafely = False
        self._initialize_process()
        _engines.add(self)

    def create_stream(self, request: GenerationRequest | Sequence) -> OutputStream[Any]:
        """The output tokens, up to a stop token or `max_tokens`. Close the stream to cancel the request."""
        sequence = request if isinstance(request, Sequence) else Sequence(request)
        return OutputStream(sequence, self._submit, self._wake)

    def iterate_ready(self, streams: list[OutputStream[Any]]) -> Generator[int, None, None]:
        """Submit streams together, and yield the index of one whose `next` will not block, until all end."""
        ready_indices: SimpleQueue[int] = SimpleQueue()
        open_indices = set(range(len(streams)))
        for index, stream in enumerate(streams):
            stream.sequence.listener, stream.sequence.ignore_backpressure = (
                partial(ready_indices.put, index),
                True,
            )
        try:
            self._submit(*(stream.sequence for stream in streams))
            while open_indices:
                stream = streams[index := ready_indices.get()]
                while not stream.is_closed and stream.poll():
                    yield index
                if stream.is_closed:
                    open_indices.discard(index)
        finally:
            for stream in streams:
                stream.close()

    def generate_all(self, requests: Iterable[GenerationRequest]) -> list[list[int]]:
        """The output tokens of several requests, which run together."""
        streams = list(map(self.create_stream, requests))
        outputs: list[list[int]] = [[] for _ in streams]
        with closing(self.iterate_ready(streams)) as ready_indices:
            for index in ready_indices:
                outputs[index] += islice(streams[index], 1)
        return outputs

    def clear_prefix_cache(self) -> None:
        """Returns once that is done. It includes the sequences that have ended or were cancelled so far."""
        is_done = threading.Event()

        def clear() -> None:
            try:
                self._scheduler.update_sequences()
                self._prefix_cache.clear()
            finally:
                is_done.set()

        self._send_command(clear)
        is_done.wait()

    def get_stats(self) -> EngineStats:
        sequences = list(self._scheduler.sequences)
        running_count = sum(sequence.cache is not None for sequence in sequences)
        preemption_count, prefix_bytes = self._scheduler.preemption_count, self._prefix_cache.nbytes
        return EngineStats(running_count, len(sequences) - running_count, preemption_count, prefix_bytes)

    def _initialize_process(self) -> None:
        """Create the state that does not survive a fork."""
        runner, traits, cache_type = self._runner, self._runner.traits, self._runner.layout.cache_type
        is_cheap_to_copy = traits.is_paged or traits.is_recurrent  # or must be kept, as a checkpoint
        if self._disk_cache:  # first, so that at exit its writer stops after the engine's thread
            self._disk_cache.initialize_process()
        self._prefix_cache = PrefixCache(
            self.limits.prefix_cache_bytes, traits.rope, is_cheap_to_copy, self._disk_cache
        )
        if runner.budget:
            runner.budget.set_release_callback(self._prefix_cache.clear)
        memory = MemoryManager(self.limits, self._prefix_cache, runner.footprint, cache_type, runner.budget)
        policy = Scheduler if runner.spec.states else DiffusionScheduler
        self._scheduler = policy(traits, memory, runner.create_cache, runner.get_token_budget)
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._pass_lock = threading.Lock()  # `fork` holds it, so that no child inherits a running pass
        self._thread, self._samplers = DaemonPool("qmoe-engine"), DaemonPool("qmoe-sampler")
        for pool in (self._samplers, self._thread):
            weakref.finalize(self, pool.shut_down)

    def _reset_after_fork(self) -> None:
        self._is_forked_unsafely |= self._pass_lock.locked() or self._runner.traits.is_gpu
        self._initialize_process()

    def _submit(self, *sequences: Sequence) -> None:
        self._send_command(lambda: self._scheduler.sequences.extend(sequences))
        for sequence in sequences:
            sequence.process_id = os.getpid()

    def _send_command(self, command: Callable[[], None]) -> None:
        if self._is_forked_unsafely:
            raise InputError(
                "The process forked during a pass, or with a GPU. Load the model after the fork."
            )
        if self._thread.is_shut_down:
            raise RuntimeError("Cannot generate: the interpreter is exiting.")
        self._thread.ensure_threads(1)
        self._commands.put(command)
        self._wake()

    def _wake(self) -> None:
        if not self._thread.has_queued_tasks:
            self._thread.submit(self._run_until_idle)

    def _run_until_idle(self) -> None:
        try:
            while not self._thread.is_shut_down and self._run_step():
                pass
        except BaseException as error:  # no reader may wait forever
            for sequence in self._scheduler.sequences:
                sequence.emit(EndOfStream(error))
            self._scheduler.sequences = []

    def _run_step(self) -> bool:
        """One forward pass. Returns False if there is nothing to run."""
        while not self._commands.empty():
            self._commands.get()()
        batch = self._scheduler.schedule_step()
        if not batch.entries:
            return False
        start_time = time.perf_counter()
        try:
            with self._pass_lock:
                logits = self._runner.execute_batch(batch)
        except Exception as error:
            self._scheduler.abort_step(batch, error)
            return True
        self._scheduler.complete_step(batch, time.perf_counter() - start_time)
        slow_entries = []
        for entry, rows in zip(batch.entries, logits, strict=True):
            if entry.sequence.request.has_slow_sampler and entry.is_complete:
                slow_entries.append((entry, rows))
            else:
                _process_logits(entry, rows)
        if slow_entries:
            self._sample_on_workers(slow_entries)
        return True

    def _sample_on_workers(self, entries: list[tuple[ScheduledEntry, np.ndarray]]) -> None:
        completions: SimpleQueue[None] = SimpleQueue()

        def sample(entry: ScheduledEntry, logits: np.ndarray) -> None:
            _process_logits(entry, logits)
            # Cleared between steps only: a step must not run a sequence whose cache it has not updated.
            self._commands.put(partial(setattr, entry.sequence, "is_sampling", False))
            completions.put(None)
            self._wake()

        self._samplers.ensure_threads(len(entries) + sum(x.is_sampling for x in self._scheduler.sequences))
        for entry, logits in entries:
            entry.sequence.is_sampling = True
            self._samplers.submit(partial(sample, entry, logits))
        with suppress(Empty):
            for _ in entries:
                completions.get(timeout=SAMPLER_TIMEOUT_SECONDS)


def _process_logits(entry: ScheduledEntry, logits: np.ndarray) -> None:
    """An exception ends this sequence alone."""
    try:
        if not entry.sequence.is_finished:
            entry.sequence.process_logits(entry, logits)
    except BaseException as error:
        entry.sequence.fail(error)


def _get_unloaded_bytes(runner: ModelRunner) -> int:
    native = runner.native_session
    return max(0, runner.spec.expert_bytes - native.get_expert_cache_stats().bytes_held) if native else 0


def _acquire_fork_locks() -> None:
    """Wait for the running passes: an engine runs ahead of its readers, even of one that has just closed."""
    _held_fork_locks.enter_context(_fork_lock)
    for engine in list(_engines):
        _held_fork_locks.enter_context(engine._pass_lock)


def _release_fork_locks() -> None:
    _held_fork_locks.pop_all().close()


def _reset_engines_after_fork() -> None:
    _release_fork_locks()
    for engine in _engines:
        engine._reset_after_fork()


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_fork_lock, _held_fork_locks = threading.Lock(), ExitStack()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_fork_locks,
        after_in_parent=_release_fork_locks,
        after_in_child=_reset_engines_after_fork,
    )
