"""The memory limit of the process's control groups, on synthetic cgroup trees."""

import sys

import pytest
from qmoe.custom_ops.native.library import get_cgroup_available_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX paths")

GROUPS, MOUNTS, V2, V1 = "proc/self/cgroup", "proc/self/mountinfo", "sys/fs/cgroup", "sys/fs/cgroup/memory"
UNLIMITED, V1_UNLIMITED = 2**63 - 1, 9223372036854771712
SLURM_JOB = "slurm/uid_7/job_42"


def format_mount(group, directory, options=None):
    """A line of mountinfo: cgroup v1 with `options`, else v2."""
    kind = f"cgroup cgroup rw,{options}" if options else "cgroup2 cgroup2 rw"
    return f"40 36 0:36 {group} /{directory} rw,relatime shared:9 - {kind}\n"


def make_v2_group(directory, limit="max", anon=0, high="max"):
    stat = f"anon {anon}\nfile 3000\nshmem 0"
    return {f"{directory}/memory.{k}": v for k, v in {"max": limit, "high": high, "stat": stat}.items()}


def make_v1_group(directory, limit=V1_UNLIMITED, rss=0, inherited=V1_UNLIMITED, shmem=0):
    stat = f"rss 1\nhierarchical_memory_limit {inherited}\ntotal_rss {rss}\ntotal_shmem {shmem}"
    return {f"{directory}/memory.limit_in_bytes": limit, f"{directory}/memory.stat": stat}


V2_HOST = {MOUNTS: format_mount("/", V2)}
V1_HOST = {MOUNTS: format_mount("/", f"{V2}/cpu", "cpu") + format_mount("/", V1, "memory")}
SYSTEMD = V2_HOST | {GROUPS: "0::/user.slice/app.scope"}
TREES = {
    "no files": ({}, UNLIMITED),
    "v2 container": (V2_HOST | {GROUPS: "0::/"} | make_v2_group(V2, 5000, 1000), 4000),
    "v2 without mountinfo": ({GROUPS: "0::/"} | make_v2_group(V2, 5000, 1000), 4000),
    "v2 without a limit": (SYSTEMD | make_v2_group(f"{V2}/user.slice/app.scope", anon=1000), UNLIMITED),
    "systemd MemoryMax": (SYSTEMD | make_v2_group(f"{V2}/user.slice/app.scope", 2**40, 1), 2**40 - 1),
    "systemd MemoryHigh": (SYSTEMD | make_v2_group(f"{V2}/user.slice/app.scope", 9000, 1000, 6000), 5000),
    "siblings use the parent's limit": (
        SYSTEMD
        | make_v2_group(f"{V2}/user.slice", 9000, 8000)
        | make_v2_group(f"{V2}/user.slice/app.scope", 5000, 1000)
        | make_v2_group(f"{V2}/user.slice/other.scope", 10),
        1000,
    ),
    "usage above the limit": (SYSTEMD | make_v2_group(f"{V2}/user.slice", high=500, anon=1000), 0),
    "v1 without a limit": (V1_HOST | {GROUPS: "4:memory:/"} | make_v1_group(V1, rss=1000), UNLIMITED),
    "Slurm on v1": (
        V1_HOST
        | {GROUPS: f"4:memory:/{SLURM_JOB}/step_0\n1:cpu:/"}
        | make_v1_group(f"{V1}/{SLURM_JOB}", 5000, 1000, shmem=500)
        | make_v1_group(f"{V1}/{SLURM_JOB}/step_0", rss=10),
        3500,
    ),
    "v1 container with a nested group": (
        {MOUNTS: format_mount("/docker/1f", V1, "memory"), GROUPS: "4:memory:/docker/1f/job"}
        | make_v1_group(V1, 9000, 1000)
        | make_v1_group(f"{V1}/job", 5000, 1000),
        4000,
    ),
    "v1 limit of a hidden ancestor": (
        {MOUNTS: format_mount("/pod/1f", V1, "memory"), GROUPS: "4:memory:/pod/1f"}
        | make_v1_group(V1, rss=1000, inherited=5000),
        4000,
    ),
    "hybrid, mounted elsewhere": (
        {MOUNTS: format_mount("/", r"my\040groups", "cpu,memory") + format_mount("/", f"{V2}/unified")}
        | {GROUPS: "4:cpu,memory:/a:b\n0::/"}
        | make_v1_group("my groups/a:b", 5000, 1000),
        4000,
    ),
    "a mount of another subtree": (
        {MOUNTS: format_mount("/other", V2), GROUPS: "0::/own"} | make_v2_group(V2, 5000),
        UNLIMITED,
    ),
}


@pytest.mark.parametrize("tree", TREES)
def test_available_memory(tree, tmp_path):
    files, expected = TREES[tree]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert get_cgroup_available_memory(tmp_path) == expected
