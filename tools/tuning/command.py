"""`qmoe tune`."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from ...custom_ops import InputError
from ...export.manifest import read_manifest
from ...runtime.model_format.directory import ModelDirectory
from ...runtime.model_format.onnx_file import read_graph
from ...runtime.progress import Progress, ignore_progress
from .search import Timer, find_rows, get_anchors
from .table import Machine, Row, format_table, save
from .threads import ThreadSpeed, time_threads
from .workloads import Workload, WorkloadTimer, get_workloads


@dataclass(frozen=True)
class TuningResult:
    workload: Workload
    rows: list[Row]
    path: Path


def tune(
    directory: str | os.PathLike[str], *, threads: int | None = None, progress: Progress = ignore_progress
) -> list[TuningResult]:
    """Tune every shape of an exported model for this CPU, and save the rows in the user's cache."""
    machine = Machine.detect()
    if threads is not None:
        if not 1 <= threads <= machine.processors:
            raise InputError(f"Cannot tune for {threads} threads. Use 1 to {machine.processors}.")
        machine = replace(machine, cores=threads)
    return [tune_workload(workload, machine, progress) for workload in _load_workloads(directory)]


def compare_threads(
    directory: str | os.PathLike[str], *, progress: Progress = ignore_progress
) -> list[ThreadSpeed]:
    """Time a layer of the model's experts on several thread counts. The default count comes first."""
    workloads = _load_workloads(directory)
    return time_threads(workloads[0].get_sample(), Machine.detect(), progress) if workloads else []


def _load_workloads(directory: str | os.PathLike[str]) -> list[Workload]:
    model_directory = ModelDirectory.open(directory)
    plan = read_manifest(model_directory.path).plan if model_directory.is_qmoe_export else None
    return get_workloads(read_graph(model_directory.get_graph_path(False)), plan)


def tune_workload(workload: Workload, machine: Machine, progress: Progress = ignore_progress) -> TuningResult:
    first = workload.gemm_shapes[0]
    stage, total = f"Tuning {first.op} {first.n} x {first.k}", len(get_anchors(workload.max_m))
    progress(stage, 0, total)
    rows = []
    for done, row in enumerate(find_rows(make_timer(workload.get_sample(), machine), workload.max_m), 1):
        rows += [row] if row else []
        progress(stage, done, total)
    try:
        return TuningResult(workload, rows, save(machine, workload.gemm_shapes, rows))
    except OSError as error:
        raise InputError(
            f"Cannot save in {machine.directory}: {error.strerror}. Set XDG_CACHE_HOME."
        ) from error


def make_timer(workload: Workload, machine: Machine) -> Timer:
    workload_timer = WorkloadTimer(workload, machine.cores)
    return lambda tiling, m: workload_timer.seconds(
        format_table(machine, workload.gemm_shapes, [Row(m, m, tiling)]), m
    )
