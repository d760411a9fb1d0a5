"""What a release promises: its symbols, use without Python, stored directories, and the manual's examples."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from qmoe.custom_ops import get_library_path
from qmoe.custom_ops.native.library import _SIGNATURES
from qmoe.runtime.model_format.manifest import FORMAT_VERSION
from qmoe.tools import load
from qmoe.tools.inspection import inspect

ROOT = Path(__file__).resolve().parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Their examples need a server or another kind of model. test_manual.py and test_heads.py run them.
RUN_ELSEWHERE = ("chat", "clients", "serving", "encoders")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's tools")


def get_output(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


@linux
def test_the_library_exports_only_its_entry_points_and_links_only_the_system():
    symbols = get_output("nm", "--dynamic", "--defined-only", "--format=just-symbols", get_library_path())
    assert set(symbols.split()) == {
        "CreateEpFactories",
        "ReleaseEpFactory",
        "RegisterCustomOps",
        *_SIGNATURES,
    }
    needed = re.findall(r"NEEDED.*\[(?:lib)?([\w+]+)", get_output("readelf", "--dynamic", get_library_path()))
    assert needed and set(needed) <= {"c", "m", "stdc++", "gcc_s", "dl", "pthread", "ld"}


ENVIRONMENT = "  const Ort::Env env(ORT_LOGGING_LEVEL_ERROR);\n"
REGISTRATION = "  options.RegisterCustomOpsLibrary(arguments[1]);\n"


@linux
@pytest.mark.parametrize("environment_first", [True, False])
def test_a_cpp_program_runs_an_export(environment_first, tiny_export, tmp_path):
    directory = tiny_export("nemotron_h")  # whose experts ORT CPU kernels refuse
    runtime = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    program, source = tmp_path / "next_token", (ROOT / "examples/next_token.cc").read_text()
    assert source.index(ENVIRONMENT) < source.index(REGISTRATION)
    if not environment_first:
        source = source.replace(ENVIRONMENT, "").replace(REGISTRATION, REGISTRATION + ENVIRONMENT)
    program.with_suffix(".cc").write_text(source)
    flags = ["-std=c++20", f"-I{ROOT / 'cpp/ort/include'}", f"-Wl,-rpath,{tmp_path}", "-o", program]
    get_output("g++", program.with_suffix(".cc"), runtime, *flags)
    model = load(directory)
    for tokens in ([5, 9, 17], [40, 3, 77, 8, 21]):
        predicted = get_output(program, get_library_path(), directory / "model.onnx", *tokens)
        assert int(predicted) == model.runner.compute_logits(model.runner.create_cache(), tokens).argmax()


LEAK_PROGRAM = """
import sys, numpy as np, psutil
from qmoe.tools import load
runner, rng = load(sys.argv[1], threads=1).runner, np.random.default_rng(0)
for runs in (2_000, 10_000):
    for _ in range(runs // 4):
        cache = runner.create_cache()
        for length in (*rng.integers(1, 60, 2), 1, 1):
            runner.compute_logits(cache, rng.integers(runner.spec.vocabulary_size, size=length))
    print(psutil.Process().memory_info().rss)
"""


@pytest.mark.slow
def test_ten_thousand_runs_of_varied_lengths_leak_nothing(tiny_export):
    warm, after = map(int, get_output(sys.executable, "-c", LEAK_PROGRAM, tiny_export()).split())
    assert after - warm < 1e6  # 100 bytes a run


@pytest.mark.parametrize("provider", ["qmoe", "cpu"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_directory_of_each_format_gives_its_logits(version, provider):
    """A fixture is never exported again. Its logits are transformers', on the directory's own weights."""
    directory = ROOT / f"tests/fixtures/format-{version}"
    stored = np.load(directory.with_suffix(".npz"))
    runner = load(directory, provider=provider).runner
    logits = runner.compute_logits(runner.create_cache(), stored["tokens"], len(stored["tokens"]))
    assert np.linalg.norm(logits - stored["logits"]) < 0.04 * np.linalg.norm(stored["logits"])
    assert inspect(directory).recipe.bits == 4


@pytest.mark.parametrize(
    "page",
    [page for page in MANUAL if "```python" in page.read_text() and page.stem not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_manuals_examples_run(page, tiny_checkpoint, tiny_export, tmp_path, monkeypatch):
    """A page's Python blocks run in order, with a tiny model in Granite's place."""
    from transformers import AutoModelForCausalLM

    monkeypatch.chdir(tmp_path)
    Path("granite").symlink_to(tiny_export("granitemoe"))
    names = {"model": AutoModelForCausalLM.from_pretrained(tiny_checkpoint())}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        if "onnxruntime_genai" not in block:  # it registers for the whole process; test_genai.py runs it
            exec(block.replace("ibm-granite/granite-3.1-1b-a400m-instruct", str(tiny_checkpoint())), names)


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)(?:#([^)]+))?\)", page.read_text()):
        text = (page.parent / target).read_text()
        headings = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in headings
