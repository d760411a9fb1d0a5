"""The wheel workflow cannot run here, so check it against the files that it depends on."""

import re
import tomllib
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
WHEEL_CONFIG = PYPROJECT["tool"]["cibuildwheel"]


def test_each_configured_platform_has_a_runner():
    workflow = yaml.safe_load((ROOT / ".github/workflows/wheels.yml").read_text())
    runners = workflow["jobs"]["wheel"]["strategy"]["matrix"]["os"]
    configured_platforms = {name for name, value in WHEEL_CONFIG.items() if isinstance(value, dict)}
    assert {runner.partition("-")[0] for runner in runners} == configured_platforms | {"ubuntu"}


def test_wheels_are_built_on_the_oldest_supported_python():
    oldest_version = PYPROJECT["project"]["requires-python"].removeprefix(">=")
    assert WHEEL_CONFIG["build"] == f"cp{oldest_version.replace('.', '')}-*"


def test_the_wheel_test_command_names_existing_files():
    paths = re.findall(r"\{project\}/(\S+)", WHEEL_CONFIG["test-command"])
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
