"""The default thread count, on synthetic machines and under a real affinity mask."""

import os
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
from qmoe.custom_ops import register

HERE = Path(__file__).parent
SOURCE = HERE.parents[1] / "cpp"
CPU, CGROUP, GROUPS = "sys/devices/system/cpu/cpu", "sys/fs/cgroup", "proc/self/cgroup"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's files")


def make_siblings(lists):
    return {f"{CPU}{number}/topology/thread_siblings_list": text for number, text in enumerate(lists)}


TWO_THREADS_PER_CORE = make_siblings(["0,4", "1,5", "2,6", "3,7"] * 2)
INTEL_HYBRID = make_siblings(["0-1", "0-1", "2-3", "2-3", *"4567"]) | {"sys/devices/cpu_atom/cpus": "4-6,7"}
ARM = {f"{CPU}{n}/cpu_capacity": size for n, size in enumerate([380] * 4 + [820] * 3 + [1024])}
NESTED = {GROUPS: "0::/a/b", f"{CGROUP}/a/b/cpu.max": "max 100000", f"{CGROUP}/a/cpu.max": "350000 100000"}
VERSION_1 = {GROUPS: "3:cpuset:/\n2:cpu,cpuacct:/docker/1f", f"{CGROUP}/cpu/cpu.cfs_period_us": 100000}
COMOUNTED = {
    GROUPS: "2:cpu,cpuacct:/docker/1f/job",
    "proc/self/mountinfo": "37 36 0:33 /docker/1f /cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct",
    "cgroup/cpu,cpuacct/job/cpu.cfs_period_us": 100000,
    "cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": 500000,
}

MACHINES = {
    "no files": ({}, range(8), (8, 8)),
    "two threads per core": (TWO_THREADS_PER_CORE, range(8), (4, 8)),
    "a mask of three threads on two cores": (TWO_THREADS_PER_CORE, [0, 4, 5], (2, 3)),
    "efficiency cores": (INTEL_HYBRID, range(8), (2, 8)),
    "only efficiency cores allowed": (INTEL_HYBRID, [4, 5, 7], (3, 3)),
    "little, middle and big cores": (ARM, range(8), (4, 8)),
    "a parent group's quota": (NESTED, range(8), (3, 3)),
    "half a processor": ({GROUPS: "0::/", f"{CGROUP}/cpu.max": "50000 100000"}, range(8), (1, 1)),
    "a version 1 quota": (VERSION_1 | {f"{CGROUP}/cpu/cpu.cfs_quota_us": 200000}, range(8), (2, 2)),
    "a version 1 quota at another mount point": (COMOUNTED, range(8), (5, 5)),
    "version 1 with no quota": (VERSION_1 | {f"{CGROUP}/cpu/cpu.cfs_quota_us": -1}, range(8), (8, 8)),
}


@pytest.fixture(scope="module")
def count_cores(tmp_path_factory):
    program = tmp_path_factory.mktemp("cores") / "count_cores"
    # One translation unit parses the standard headers once.
    sources = [f"-include{SOURCE}/system/{name}.cc" for name in ("cores", "cgroup")]
    subprocess.run(
        ["g++", "-std=c++20", f"-I{SOURCE}", *sources, HERE / "count_cores.cc", "-o", program], check=True
    )
    return program


def run_counter(program, root, files, allowed):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return tuple(map(int, subprocess.check_output([program, root, *map(str, allowed)]).split()))


@pytest.mark.parametrize("machine", MACHINES)
def test_cores_and_processors(machine, count_cores, tmp_path):
    files, allowed, expected = MACHINES[machine]
    assert run_counter(count_cores, tmp_path, files, allowed)[:2] == expected


@pytest.mark.parametrize(("allowed", "nodes"), [(range(8), 0b101), ([0, 5], 0b001), ([7], 0b100)])
def test_weights_go_to_the_numa_nodes_of_the_allowed_processors(allowed, nodes, count_cores, tmp_path):
    lists = {"online": "0-2", "node0/cpulist": "0-1,4-5", "node1/cpulist": "", "node2/cpulist": "2-3,6-7"}
    files = {f"sys/devices/system/node/{name}": text for name, text in lists.items()}
    assert run_counter(count_cores, tmp_path, files, allowed)[2] == nodes


@pytest.mark.parametrize("provider", ["qmoe", "cpu"])
def test_a_model_starts_no_thread_outside_the_affinity_mask(provider, tiny_export):
    processor = min(os.sched_getaffinity(0))
    program = f"""
import os, sys; os.sched_setaffinity(0, [{processor}])
from qmoe.tools import load
model = load(sys.argv[1], provider=sys.argv[2]); list(model.stream_tokens([5, 6, 7], 4))
print(*set().union(*(os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task"))))"""
    used = subprocess.check_output([sys.executable, "-c", program, tiny_export(), provider])
    assert used.split() == [str(processor).encode()]


def test_the_planner_gets_the_sessions_count_and_too_many_threads_do_not_spin():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads = len(os.sched_getaffinity(0)) + 1
    register(options)
    assert options.get_session_config_entry("qmoe.threads") == str(threads)
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
