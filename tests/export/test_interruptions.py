"""Kills, resumption, two exports at once, and a cluster that loses a worker."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from checkpoint_editing import copy_checkpoint, edit_tensors
from qmoe.custom_ops import InputError
from qmoe.export import export_model
from qmoe.export.quantization import executors, tasks

FAMILY = "qwen3_moe"
KILLED_EXPORT = """
import os, signal, sys
from qmoe.export import export_model

def kill_midway(stage, done, total):
    if stage == "Quantizing" and done > total / 3:
        os.kill(os.getpid(), signal.SIGKILL)

export_model(*sys.argv[1:], progress=kill_midway)
"""


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def export_and_get_initial_progress(source, output, **options):
    """Export, and return the share of the weights that was already done at the start."""
    fractions = []
    export_model(
        source, output, progress=lambda _, done, total: total and fractions.append(done / total), **options
    )
    return fractions[0]


def interrupt_export(source, output, **options):
    def raise_midway(stage, done, total):
        if stage == "Quantizing" and done > total / 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_model(source, output, progress=raise_midway, **options)


def test_a_killed_export_leaves_no_model_and_resumes_to_the_same_bytes(
    tiny_checkpoint, tiny_export, tmp_path
):
    source, output = tiny_checkpoint(FAMILY), tmp_path / "out"
    killed = subprocess.run([sys.executable, "-c", KILLED_EXPORT, source, output])
    assert killed.returncode == -signal.SIGKILL and not output.exists()

    assert 1 / 3 < export_and_get_initial_progress(source, output) < 1

    assert read_files(output) == read_files(tiny_export(FAMILY))
    assert list(tmp_path.iterdir()) == [output]


def test_a_lack_of_space_does_not_lose_earlier_work(tiny_checkpoint, tmp_path, monkeypatch):
    interrupt_export(tiny_checkpoint(FAMILY), tmp_path / "out")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="disk space"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
        export_model(tiny_checkpoint(FAMILY), tmp_path / "out")
    assert export_and_get_initial_progress(tiny_checkpoint(FAMILY), tmp_path / "out") > 0


def test_a_changed_quantization_config_restarts(tiny_checkpoint, tiny_export, tmp_path):
    interrupt_export(tiny_checkpoint(FAMILY), tmp_path / "out", bits=8)
    assert export_and_get_initial_progress(tiny_checkpoint(FAMILY), tmp_path / "out") == 0
    assert read_files(tmp_path / "out") == read_files(tiny_export(FAMILY))


def test_a_changed_source_restarts_even_with_its_old_size_and_date(tiny_checkpoint, tmp_path):
    source = copy_checkpoint(tiny_checkpoint(FAMILY), tmp_path)
    with edit_tensors(source):
        pass
    before = (source / "model.safetensors").stat()
    interrupt_export(source, tmp_path / "out")
    with edit_tensors(source) as tensors:
        tensors["model.norm.weight"] *= 2
    os.utime(source / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert export_and_get_initial_progress(source, tmp_path / "out") == 0


def test_an_interrupted_export_does_not_touch_an_earlier_one(tiny_checkpoint, tiny_export, tmp_path):
    output = shutil.copytree(tiny_export(FAMILY), tmp_path / "out")
    interrupt_export(tiny_checkpoint(FAMILY), output, bits=8, force=True)
    assert read_files(output) == read_files(tiny_export(FAMILY))


def test_a_kill_between_renames_never_mixes_two_exports(tiny_checkpoint, tiny_export, tmp_path, monkeypatch):
    output = shutil.copytree(tiny_export(FAMILY, bits=8), tmp_path / "out")
    old, new, rename = read_files(output), read_files(tiny_export(FAMILY)), Path.rename

    def rename_then_raise(path, target):
        rename(path, target)
        if target.parent == output:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename_then_raise)
    for _ in new:  # each run finishes one more rename
        with pytest.raises(KeyboardInterrupt):
            export_model(tiny_checkpoint(FAMILY), output, force=True)
        actual = read_files(output)
        if "model.onnx" in actual:
            assert actual["model.onnx"] == new["model.onnx"] != old["model.onnx"]
            assert actual["model.onnx.data"] == new["model.onnx.data"]
    assert read_files(output) == new


def test_a_second_export_to_the_same_directory_is_rejected(tiny_checkpoint, tiny_export, tmp_path):
    errors_raised = []

    def start_another(stage, done, total):
        with pytest.raises(InputError, match="Another export is writing") as refusal:
            export_model(tiny_checkpoint(FAMILY), tmp_path / "." / "out", bits=8, force=True)
        errors_raised.append(refusal)

    export_model(tiny_checkpoint(FAMILY), tmp_path / "out", progress=start_another)
    assert errors_raised and read_files(tmp_path / "out") == read_files(tiny_export(FAMILY))


def test_an_unreachable_scheduler_is_named_and_loses_no_work(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "CONNECT_TIMEOUT_SECONDS", 0.2)
    interrupt_export(tiny_checkpoint(FAMILY), tmp_path / "out")
    with socket.socket() as closed_socket:  # bound and never listening
        closed_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed_socket.getsockname()[1]}"
        with pytest.raises(InputError, match=f"Cannot reach a Dask scheduler at {address}"):
            export_model(tiny_checkpoint(FAMILY), tmp_path / "out", scheduler=address)
    assert export_and_get_initial_progress(tiny_checkpoint(FAMILY), tmp_path / "out") > 0


@pytest.fixture
def cluster():
    """A scheduler and two worker processes on loopback. A killed worker stays dead."""
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=0, host="127.0.0.1", scheduler_port=0, dashboard_address="127.0.0.1:0"
    ) as local:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address, "--no-nanny"]
        command += ["--nthreads=1", "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        workers = [subprocess.Popen(command) for _ in range(2)]
        try:
            local.wait_for_workers(2)
            yield local, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_a_cluster_that_loses_a_worker_writes_the_same_bytes(
    cluster, tiny_checkpoint, tiny_export, tmp_path, monkeypatch
):
    (local, workers), expected, busy_at_kill = cluster, read_files(tiny_export(FAMILY)), []
    monkeypatch.setattr(tasks, "TASK_WEIGHTS", 4096)

    def kill_a_worker(stage, done, total):
        if stage == "Quantizing" and done > total / 10 and not busy_at_kill:
            busy_at_kill.extend(bool(worker.processing) for worker in local.scheduler.workers.values())
            workers[0].kill()

    export_model(
        tiny_checkpoint(FAMILY), tmp_path / "out", scheduler=local.scheduler_address, progress=kill_a_worker
    )

    assert busy_at_kill == [True, True] and len(local.scheduler.workers) == 1
    assert read_files(tmp_path / "out") == expected
