"""Spreads PyTorch's work over threads that never spin.

PyTorch's intra-op threads busy-wait after every operation, which is up to 100 times slower when other
processes occupy some cores. Here each operation is single-threaded, and several run in parallel.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

Wait = Callable[[], None]


class WorkerPool:
    """At most `count` threads compute at any time. A blocked thread releases its permit."""

    def __init__(self, count: int, pool: ThreadPoolExecutor) -> None:
        self.count, self._pool, self._semaphore = count, pool, threading.Semaphore(count)

    @classmethod
    @contextmanager
    def start(cls, count: int) -> Iterator["WorkerPool"]:
        previous_thread_count, pool = torch.get_num_threads(), ThreadPoolExecutor(count)
        torch.set_num_threads(1)
        try:
            workers = cls(count, pool)
            workers._semaphore.acquire()  # the calling thread's permit
            yield workers
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(previous_thread_count)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """`function` must not call `map` itself."""
        with self._release_permit():
            return list(self._pool.map(lambda item: self._call_with_permit(function, item), items))

    def run(self, jobs: Iterable[Callable[[], Result]]) -> list[Result]:
        return self.map(lambda job: job(), jobs)

    def run_in_lockstep(
        self, passes: Sequence[Callable[[Wait], Result]], on_barrier: Callable[[], None]
    ) -> list[Result]:
        """Run `passes`, whose argument waits on a shared barrier. `on_barrier` runs at each release."""
        barrier = threading.Barrier(len(passes), lambda: self._call_with_permit(lambda _: on_barrier(), None))

        def wait() -> None:
            with self._release_permit():
                barrier.wait()

        def run(run_pass: Callable[[Wait], Result]) -> Result:
            try:
                return self._call_with_permit(run_pass, wait)
            except BaseException:
                barrier.abort()
                raise

        with self._release_permit(), ThreadPoolExecutor(len(passes)) as threads:
            try:
                futures = [threads.submit(run, run_pass) for run_pass in passes]
                errors = [error for future in futures if (error := future.exception())]
            finally:
                barrier.abort()  # on Ctrl-C, the passes end at their next barrier
        if causes := [error for error in errors if not isinstance(error, threading.BrokenBarrierError)]:
            raise causes[0]
        return [future.result() for future in futures]

    def _call_with_permit(self, function: Callable[[Item], Result], item: Item) -> Result:
        with self._semaphore, torch.no_grad():
            return function(item)

    @contextmanager
    def _release_permit(self) -> Iterator[None]:
        self._semaphore.release()
        try:
            yield
        finally:
            self._semaphore.acquire()
