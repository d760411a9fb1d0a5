"""How long jobs report their progress."""

from collections.abc import Callable

# (stage, done, total), with a total of 0 when it is unknown.
Progress = Callable[[str, int, int], None]


def ignore_progress(stage: str, done: int, total: int) -> None:
    """Report to nobody."""
