"""Progress on the standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...runtime.progress import Progress


@contextmanager
def open_progress_bars() -> Iterator[Progress]:
    """A bar for the current stage on a terminal; elsewhere, a line as each stage starts."""
    from rich import progress  # here, so that `qmoe run` need not wait for it
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    bars = progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)

    def report(stage: str, done: int, total: int) -> None:
        if not bars.tasks or bars.tasks[0].description != stage:
            for task in bars.task_ids:
                bars.remove_task(task)
            bars.add_task(stage, total=None)
            if bars.disable:
                console.print(stage)
        bars.update(bars.task_ids[0], completed=done, total=total or None)

    with bars:
        yield report
