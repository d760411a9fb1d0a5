"""Fill the weight file, skipping the tasks that an earlier run finished."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing

from ...runtime.model_format.file_names import WEIGHT_FILE
from ...runtime.progress import Progress
from ..checkpoint import Checkpoint, Source
from ..checkpoint.fetching.streaming import ShardStream
from ..checkpoint.tensors import LazyTensor
from ..plan import Plan
from ..quantization.executors import run_tasks
from ..quantization.requantize import RequantizationStats
from ..quantization.tasks import QuantizationTask, make_tasks
from .staging import StagingDirectory


def fill_weight_file(
    plan: Plan,
    source: Source,
    checkpoint: Checkpoint,
    staging: StagingDirectory,
    executor: Executor,
    progress: Progress,
) -> RequantizationStats:
    """Also runs the checkpoint's deferred checks, which read shards, as tasks -1, -2, ..."""
    path = staging.files / WEIGHT_FILE
    if not path.exists():
        staging.clear_finished_tasks()
        path.touch()
    os.truncate(path, plan.size)
    tasks = {task.index: task for task in make_tasks(plan, checkpoint.tensors, path)}
    checks = {-index: check for index, check in enumerate(checkpoint.checks, 1)}
    finished = staging.read_finished_tasks()

    def get_inputs(index: int) -> Iterable[LazyTensor]:
        return checks[index].tensors if index in checks else _list_views(tasks[index])

    remaining = [index for index in (*checks, *tasks) if index not in finished]
    stream = ShardStream(source, staging.downloads, checkpoint.headers, remaining, get_inputs)
    total_bytes, remaining_bytes = (
        _sum_bytes(task_list) for task_list in (tasks.values(), _select_tasks(tasks, remaining))
    )
    staging.check_space(remaining_bytes + stream.peak_bytes)
    progress("Quantizing", total_bytes - remaining_bytes, total_bytes)
    for batch in stream:
        for index in filter(checks.__contains__, batch):
            checks[index].run()
            staging.record_task(index, RequantizationStats())
        with closing(run_tasks(executor, _select_tasks(tasks, batch))) as results:
            for task, stats in results:
                source.change_detector.check()
                staging.record_task(task.index, stats)
                finished[task.index] = stats
                remaining_bytes -= task.byte_count
                progress("Quantizing", total_bytes - remaining_bytes, total_bytes)
    return sum((finished[index] for index in tasks), RequantizationStats())


def _select_tasks(tasks: dict[int, QuantizationTask], indices: Sequence[int]) -> list[QuantizationTask]:
    return [tasks[index] for index in indices if index in tasks]


def _sum_bytes(tasks: Iterable[QuantizationTask]) -> int:
    return sum(task.byte_count for task in tasks)


def _list_views(task: QuantizationTask) -> Iterator[LazyTensor]:
    return (view for job in task.jobs for view in job.views.values())
