"""Builds the native code under each sanitizer and for each CPU that this machine is not, and runs it."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1]
SUPPORT = TESTS / "support"
ROOT = TESTS.parent
CHECKS = "tests/kernel_checks"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's tools")]
x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 host")


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout.split()


def build(preset):
    """Builds a preset of cpp/CMakePresets.json, unless it is up to date, and returns its directory."""
    run("make", "-C", ROOT, f"checks-{preset}", f"CHECKS_PYTHON={sys.executable}")
    return ROOT / "build" / preset


def run_without_aslr(*command):
    """Sanitizers cannot map their shadow memory under recent kernels' address randomization."""
    return run("setarch", platform.machine(), "--addr-no-randomize", *command)


def test_address_and_undefined_behaviour():
    assert "portable" in run_without_aslr(build("asan") / CHECKS, "150")


def test_damaged_nodes_run_or_are_refused_under_sanitizers():
    # Python has no sanitizer, so the runtime must come first, and the C++ library for its exceptions.
    runtimes = [run("g++", f"-print-file-name={name}")[0] for name in ("libasan.so", "libstdc++.so")]
    sanitized = ["env", f"LD_PRELOAD={':'.join(runtimes)}", "ASAN_OPTIONS=detect_leaks=0"]
    program = [sys.executable, SUPPORT / "node_fuzz.py", build("asan") / "libqmoe.so", "5000"]
    counts = json.loads(" ".join(run_without_aslr(*sanitized, *program)))
    assert len(counts) == 13
    assert all(count["ran"] > 10 and count["refused"] > 10 for count in counts.values()), counts


def test_a_thousand_varied_runs_under_the_thread_sanitizer():
    # A round runs a layer three times, on at least two instruction sets.
    assert "portable" in run_without_aslr(build("tsan") / CHECKS, "170")


@x86
def test_vnni_sets_with_software_intrinsics():
    assert run_without_aslr(build("asan") / CHECKS, "60", "emulated") == ["avx_vnni", "avx512_vnni"]


@x86
def test_arm_under_emulation():
    assert shutil.which("aarch64-linux-gnu-g++"), "install g++-aarch64-linux-gnu and qemu-user"
    checks = build("arm") / CHECKS
    emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
    assert run(*emulator, "cortex-a76", checks, "40") == ["neon_dot", "portable"]
    assert run(*emulator, "cortex-a53", checks, "1") == ["portable"]


@x86
@pytest.mark.parametrize(("cpu", "sets"), [("Haswell", ["avx2", "portable"]), ("Nehalem", ["portable"])])
def test_the_installed_library_on_an_older_cpu(cpu, sets):
    program = (
        "from moe_cases import *; case = Case(level=4); feeds = case.feeds(30)\n"
        "session = open_qmoe_session(case.model())\n"
        "assert relative_error(session.run(None, feeds)[0], case.expected(feeds)) < 0.025\n"
        "print(*get_instruction_sets())"
    )
    # NumPy's OpenBLAS would follow a setting made for the host's CPU.
    environment = f"PYTHONPATH={SUPPORT},OPENBLAS_CORETYPE={cpu}"
    assert run("qemu-x86_64", "-E", environment, "-cpu", cpu, sys.executable, "-c", program) == sets
