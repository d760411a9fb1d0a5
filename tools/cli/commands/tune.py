"""`qmoe tune`"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..display import show_lines
from ..options import ModelDirectoryArgument, Threads
from ..progress_bars import open_progress_bars

if TYPE_CHECKING:
    from ...tuning.command import TuningResult
    from ...tuning.threads import ThreadSpeed


def tune(directory: ModelDirectoryArgument, threads: Threads = None) -> None:
    """Find a model's fastest tile sizes on this CPU and save them, and compare thread counts."""
    from ...tuning import compare_threads, tune

    with open_progress_bars() as progress:
        results = tune(directory, threads=threads, progress=progress)
        speeds = compare_threads(directory, progress=progress) if threads is None else []
    show_tuning(results)
    if len(speeds) > 1:
        show_threads(speeds)


def show_threads(speeds: "list[ThreadSpeed]") -> None:
    from ...tuning.threads import choose_thread_count

    default, best = speeds[0].threads, choose_thread_count(speeds)
    for speed in speeds[1:]:
        show_lines(
            f"--threads {speed.threads}: decode is {speed.decode:.2f}x and prefill {speed.prefill:.2f}x "
            f"as fast as on {default}"
        )
    advice = f"Add --threads {best} when you run or tune this model."
    show_lines(f"The default of {default} threads is best." if best == default else advice)


def show_tuning(results: "Iterable[TuningResult]") -> None:
    for result in results:
        first = result.workload.gemm_shapes[0]
        show_lines(
            f"{first.op} {first.n} x {first.k}: {len(result.rows)} rows beat the rule, in {result.path}"
        )
