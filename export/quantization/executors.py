"""Run an export's tasks on this machine's cores, or on a Dask cluster."""

import logging
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice

from ...custom_ops.errors import InputError
from ...custom_ops.native.library import get_default_thread_count
from .requantize import RequantizationStats
from .tasks import QuantizationTask

CONNECT_TIMEOUT_SECONDS = 20
MAX_IO_THREADS = 8
# Saturates a large cluster without overloading its scheduler.
MAX_PENDING_TASKS = 1024


class ClusterError(InputError):
    """A cluster failure. The finished tasks remain valid."""


def get_local_thread_count() -> int:
    """One thread per available core, plus threads that run while others block on I/O."""
    cores = get_default_thread_count()
    return cores + min(cores, MAX_IO_THREADS)


@contextmanager
def open_executor(scheduler: str | None) -> Iterator[Executor]:
    if scheduler is None:
        with ThreadPoolExecutor(get_local_thread_count(), "qmoe-export") as threads:
            yield threads
    else:
        with _suppress_dask_tracebacks(), _connect_cluster(scheduler) as cluster:
            yield cluster


def run_tasks(
    executor: Executor, tasks: Iterable[QuantizationTask]
) -> Generator[tuple[QuantizationTask, RequantizationStats], None, None]:
    """Yield each task and its result, in order of completion."""
    waiting = iter(tasks)
    running: dict[Future[RequantizationStats], QuantizationTask] = {}
    try:
        while True:
            for task in islice(waiting, MAX_PENDING_TASKS - len(running)):
                running[executor.submit(QuantizationTask.run_durably, task)] = task
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    finally:
        for future in running:
            future.cancel()


@contextmanager
def _suppress_dask_tracebacks() -> Iterator[None]:
    """Dask logs a traceback per lost connection. `ClusterError` reports the relevant failures."""
    logger = logging.getLogger("distributed.client")

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    logger.addFilter(has_no_traceback)
    try:
        yield
    finally:
        logger.removeFilter(has_no_traceback)


@contextmanager
def _connect_cluster(scheduler: str) -> Iterator[Executor]:
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise ClusterError(
            "A scheduler needs Dask. Install it with: pip install 'dask[distributed]'"
        ) from error
    # Constructed in two steps: a client that failed to connect must be closed, or it delays the process's
    # exit.
    client = Client.__new__(Client)
    try:
        client.__init__(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        client.close()
        raise ClusterError(
            f"Cannot reach a Dask scheduler at {scheduler} ({error}). Check the address."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise ClusterError(
                f"The scheduler at {scheduler} has no workers. Start some, and try again."
            ) from error
        try:
            yield client.get_executor(pure=False)
        except (KilledWorker, CancelledError, ConnectionError, FileNotFoundError, ImportError) as error:
            raise ClusterError(
                f"The cluster at {scheduler} failed ({error!r}). Check that each worker has this qmoe, and "
                "sees the checkpoint and the output at the same paths; the same command then continues."
            ) from error
