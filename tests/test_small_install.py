"""The install for running only, made by the command that the README gives."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small") / "venv"
    subprocess.run([sys.executable, "-m", "venv", directory], check=True)
    command = re.search(
        r"(?m)^pip install --no-deps .*requirements-run\.txt", (ROOT / "README.md").read_text()
    )
    pip = [directory / "bin/python", "-m", *command[0].split(), "--quiet", "--constraint", "constraints.txt"]
    # The objects that `make install` compiled, if there are any.
    subprocess.run(pip, cwd=ROOT, check=True, env=os.environ | {"SKBUILD_BUILD_DIR": "build/install"})
    return directory


def run(environment, program, *arguments, stdin=""):
    command = [environment / "bin" / program, *map(str, arguments)]
    return subprocess.run(command, cwd=environment, input=stdin, capture_output=True, text=True)


def test_it_runs_chats_and_benches_within_200_mb(environment, tiny_export):
    directory = tiny_export("qwen3_next")
    completion = run(environment, "qmoe", "run", directory, "Hi", "--max-tokens", 5, "--json")
    assert json.loads(completion.stdout)["provider"] == "qmoe", completion.stderr
    assert run(environment, "qmoe", "run", directory, "--max-tokens", 2, stdin="One\nTwo\n").returncode == 0
    timing = run(environment, "qmoe", "bench", directory, "--prompt-tokens", 4, "--new-tokens", 2)
    assert "tokens/s" in timing.stdout, timing.stderr
    program = (
        f"import prompt_toolkit; from qmoe.tools import load; load({str(directory)!r}).generate('Hi', 3)"
    )
    assert run(environment, "python", "-c", program).returncode == 0
    for version in (1, 2):  # their specs are derived from the graphs
        stored = ROOT / f"tests/fixtures/format-{version}"
        assert (
            run(environment, "qmoe", "bench", stored, "--prompt-tokens", 4, "--new-tokens", 2).returncode == 0
        )
    assert (
        run(environment, "qmoe", "run", directory, "Hi", "--max-tokens", 2, "--provider", "cpu").returncode
        == 0
    )
    assert sum(path.lstat().st_size for path in environment.rglob("*")) <= 200e6


@pytest.mark.parametrize(
    "command",
    ["export model -o out", "validate {}", "inspect {}", "tune {}", "serve {}"],
)
def test_a_command_that_needs_more_says_what_to_install(environment, tiny_export, command):
    result = run(environment, "qmoe", *command.format(tiny_export("qwen3_next")).split())
    assert result.returncode == 2 and re.fullmatch(r"qmoe: .* needs .*pip install .*\n", result.stderr), (
        result.stderr
    )


def test_so_does_a_function(environment):
    assert "pip install ." in run(environment, "python", "-c", "from qmoe.export import export_model").stderr
