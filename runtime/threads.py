"""Background threads that neither keep the interpreter alive nor are killed inside native code."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class DaemonPool:
    """Unlike `ThreadPoolExecutor`, it works after the main thread has ended, and from `__del__`."""

    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self.is_shut_down = False

    @property
    def has_queued_tasks(self) -> bool:
        """Whether a task has been submitted and has not started."""
        return not self._tasks.empty()

    def ensure_threads(self, count: int) -> None:
        with self._lock:
            while len(self._threads) < count:
                thread = threading.Thread(target=self._run_tasks, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)

    def submit(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)

    def wait_until_idle(self) -> None:
        """For a pool with one thread: wait for the tasks that were submitted so far."""
        if self.is_shut_down:
            self.shut_down()
        elif self._threads:
            is_idle = threading.Event()
            self.submit(is_idle.set)
            is_idle.wait()

    def shut_down(self) -> None:
        """Wait for the tasks that were submitted so far."""
        self.is_shut_down = True
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _run_tasks(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # an idle thread must not keep the model alive
