"""Every dependency has a lower bound, and a sample of the tests passes with all of them at that version."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [texts for name, texts in PROJECT["optional-dependencies"].items() if name not in ("test", "lint")]
# {test file or directory under tests/: a pytest -k expression, or "" for all its tests}
SAMPLE = {
    "export/graph/test_families.py": "test_both_graphs_match and (deepseek_v3] or gpt_oss] or qwen3_next])",
    "export/checkpoint/test_layouts.py": "test_qwen3_vl[True]",
    "export/checkpoint/test_lora.py": "test_every_way_to_name",
    "export/checkpoint/test_source.py": "rate_limit or shared_blob or hub_id or streaming_resumes",
    "export/writer/test_tokenizer.py": "",
    "export/writer/test_vocabularies.py": "",
    "custom_ops/torch/test_optimize.py": "test_transformers_models_generate",
    "runtime/output_parsers/test_formats.py": "test_a_turn_in_another_syntax",
    "runtime/output_parsers/test_schemas.py": "not extreme",
    "tools/cli/test_run.py": "options_reach or terminal",
    "tools/server/test_manual.py": "",
    "tools/validation/test_reports.py": "self_contained",
}


def get_lower_bounds(requirement_texts):
    """{canonical name: the version after `>=`, or None}"""
    return {
        canonicalize_name(requirement.name): next(
            (clause.version for clause in requirement.specifier if clause.operator == ">="), None
        )
        for requirement in map(Requirement, requirement_texts)
    }


LOWER_BOUNDS = get_lower_bounds(text for texts in (PROJECT["dependencies"], *EXTRAS) for text in texts)


def read_requirements(file_name):
    lines = (line.partition("#")[0].strip() for line in (ROOT / file_name).read_text().splitlines())
    return list(filter(None, lines))


def test_every_dependency_has_a_lower_bound():
    assert [name for name, bound in LOWER_BOUNDS.items() if bound is None] == []


def test_the_minimal_install_has_the_same_lower_bounds():
    bounds = get_lower_bounds(read_requirements("requirements-run.txt"))
    shared_names = bounds.keys() & LOWER_BOUNDS.keys()
    assert {name: bounds[name] for name in shared_names} == {
        name: LOWER_BOUNDS[name] for name in shared_names
    }


@pytest.mark.slow
def test_a_sample_passes_with_the_oldest_versions(tmp_path):
    tested_versions = {
        canonicalize_name(name): version
        for name, version in (text.split("==") for text in read_requirements("constraints.txt"))
    } | {canonicalize_name(package.name): package.version for package in distributions()}
    pins = [Requirement(f"{name}=={bound}") for name, bound in LOWER_BOUNDS.items()]
    older_pins = [str(pin) for pin in pins if tested_versions[pin.name] not in pin.specifier]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", tmp_path, *older_pins], check=True)
    # The newer distributions stay visible, and may declare pytest plugins that the older packages lack.
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run_tests(*arguments):
        command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", *arguments]
        subprocess.run(command, cwd=ROOT / "tests", env=environment, check=True)

    selection = " or ".join(
        f"({Path(path).name} and ({expression}))" if expression else Path(path).name
        for path, expression in SAMPLE.items()
    )
    run_tests("-k", selection, *SAMPLE)
    shutil.rmtree(tmp_path / "onnxruntime")  # Step needs onnxruntime 1.32
    run_tests("export/checkpoint/test_layouts.py::test_step[True]")
