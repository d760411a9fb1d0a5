import io
import json
import os
import signal
import subprocess
import sys

import pytest
from qmoe.custom_ops.native import library
from qmoe.tools import load
from qmoe.tools.cli.plain_text import escape_control_characters

FAMILY = "qwen3_moe"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROGRAM = [sys.executable, "-c", "from qmoe.tools.cli import main; main()"]


def get_imported_modules(*arguments):
    done = subprocess.run(
        [*PROGRAM, *map(str, arguments)],
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_and_run_import_nothing_heavy(tiny_export):
    assert not {"numpy", "onnxruntime", "torch"} & get_imported_modules("--help")
    modules = get_imported_modules("run", tiny_export(FAMILY), "Hi", "--max-tokens", 1)
    assert (
        "onnxruntime" in modules
        and not {"torch", "transformers", "onnx", "huggingface_hub", "llguidance", "prompt_toolkit"} & modules
    )


def test_export_passes_its_options_on_and_inspect_reads_them_back(qmoe, tiny_checkpoint, tmp_path):
    options = ["--block-size", 64, "--dense-bits", 32, "--override", "experts:1=8/64"]
    plan = qmoe("export", tiny_checkpoint(FAMILY), *options, "--dry-run", "-o", tmp_path / "out")
    assert plan.status == 0 and "Exported weights" in plan.out and not (tmp_path / "out").exists()
    done = qmoe("export", tiny_checkpoint(FAMILY), *options, "-o", tmp_path / "out")
    assert done.status == 0 and "Quantizing" in done.err and "Quantizing" not in done.out

    report = json.loads(qmoe("inspect", tmp_path / "out", "--json", "--provider", "qmoe").out)
    assert [form.split(", ", 1)[1] for form in report["experts"]] == [
        "4 bits, blocks of 64",
        "8 bits, blocks of 64",
    ]
    assert "MatMulNBits" not in report["operators"]
    assert report["claimed"]["QMoE"] == report["placement"]["qmoe"]["QMoE"] == report["qmoe_nodes"] == 2
    assert report["weight_bytes"] == (tmp_path / "out" / "model.onnx.data").stat().st_size


def test_inspect_describes_checkpoints_and_lone_graphs(qmoe, tiny_checkpoint, copy):
    assert FAMILY in qmoe("inspect", tiny_checkpoint(FAMILY)).out
    assert "[red]<b>" in "".join(qmoe("inspect", copy / "model.onnx").out.split())


@pytest.mark.parametrize("name", ["qmoe", "cpu"])
def test_run_prints_the_completion_and_nothing_else(qmoe, tiny_export, name):
    completion = load(tiny_export(FAMILY), provider=name, threads=1).generate("Hi", 12)
    arguments = ["run", tiny_export(FAMILY), "Hi", "--max-tokens", 12, "--provider", name, "--threads", 1]
    outcome = qmoe(*arguments)
    assert (outcome.status, outcome.out) == (0, escape_control_characters(completion) + "\n")
    assert outcome.err == "qmoe: the answer was cut at 12 tokens. Raise --max-tokens for more.\n"
    summary = json.loads(qmoe(*arguments, "--json").out)
    assert (summary["text"], summary["new_tokens"], summary["provider"]) == (completion, 12, name)


def test_raw_skips_the_chat_template(qmoe, tiny_export):
    assert (
        json.loads(qmoe("run", tiny_export(FAMILY), "abc", "--raw", "--json", "--max-tokens", 1).out)[
            "prompt_tokens"
        ]
        == 3
    )


def test_chat_remembers_earlier_turns(qmoe, tiny_export, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffOne\r\n\r\nTwo".encode())))
    outcome = qmoe("run", tiny_export(FAMILY), "--system", "Be brief", "--max-tokens", 6, "--json")
    first, second = (json.loads(line)["text"] for line in outcome.out.splitlines())
    turns = [("system", "Be brief"), ("user", "One"), ("assistant", first), ("user", "Two")]
    assert second == load(tiny_export(FAMILY)).generate([{"role": r, "content": c} for r, c in turns], 6)


def test_a_model_cannot_send_control_codes_to_the_terminal():
    assert escape_control_characters("a\x1b]52;c\x07\x9b\r\n\té") == "a\ufffd]52;c\ufffd\ufffd\n\té"


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_ends_a_chat_with_no_traceback(tiny_export):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A shell starts its background jobs with SIGINT ignored, and Python would inherit that.
    with subprocess.Popen(
        [*PROGRAM, "run", tiny_export(FAMILY), "--json", "--max-tokens", "2"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    ) as chat:
        chat.stdin.write(b"Hi\n")
        chat.stdin.flush()
        chat.stdout.readline()
        chat.send_signal(signal.SIGINT)
        assert chat.wait() == 130 and b"Traceback" not in chat.stderr.read()


@pytest.mark.parametrize("name", ["qmoe", "cpu"])
def test_bench_reports_speeds_and_where_the_experts_ran(qmoe, tiny_export, name):
    options = [
        "--prompt-tokens",
        20,
        "--new-tokens",
        3,
        "--context-tokens",
        5,
        "--batch",
        2,
        "--provider",
        name,
    ]
    result = json.loads(qmoe("bench", tiny_export(FAMILY), *options, "--json").out)
    assert result["prefill_tokens_per_s"] > 0 and result["decode_tokens_per_s"] > 0
    assert result["placement"][name]["QMoE"] == 2
    assert "tokens/s" in qmoe("bench", tiny_export(FAMILY), *options).out


def test_a_missing_native_library_is_an_error(qmoe, tiny_export, monkeypatch):
    directory = tiny_export(FAMILY)
    monkeypatch.setattr(library, "_LIBRARY_FILE", "absent.so")
    assert_refused(qmoe("run", directory, "Hi"), "absent.so is not in this install")


def assert_refused(outcome, cause):
    *progress, message = outcome.err.splitlines()
    assert (outcome.status, outcome.out, progress) in ((2, "", []), (2, "", ["Loading"]))
    assert message.startswith("qmoe: ") and cause in message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["export", "model"], "-o DIR"),
        (["run", "absent", "Hi"], "does not exist"),
        (["run", "DIR", ""], "empty"),
        (["run", "DIR", "word " * 9000], "context holds"),
        (["run", "DIR", "Hi", "--max-tokens", 0], "1 or more"),
        (["run", "DIR", "Hi", "--threads", 0], "threads"),
        (["run", "DIR", "Hi", "--steps", 4], "diffusion"),
        (["run", "DIR", "Hi", "--provider", "tpu"], "qmoe, cpu, cuda, webgpu"),
        (["run", "DIR", "Hi", "--experts-on", "cpu"], "cuda or webgpu"),
        (["bench", "DIR", "--prompt-tokens", 10**12], "context holds"),
        (["bench", "DIR", "--new-tokens", 0], "1 or more"),
        (["bench", "DIR", "--batch", 10**9], "batch"),
        (["validate", "DIR", "--text", "absent.txt"], "absent.txt"),
        (["validate", "DIR", "--report", "absent/report.html"], "directory that exists"),
        (["validate", "DIR", "--report", "model.onnx"], ".html"),
    ],
)
def test_bad_arguments_get_one_message(qmoe, tiny_export, arguments, cause):
    assert_refused(qmoe(*(tiny_export(FAMILY) if word == "DIR" else word for word in arguments)), cause)


@pytest.mark.parametrize("name", ["qmoe", "cpu"])
@pytest.mark.parametrize("damage", ["cut", "missing"])
@pytest.mark.parametrize("file", ["model.onnx", "model.onnx.data", "tokenizer.json"])
def test_a_damaged_directory_gets_one_message(qmoe, copy, file, damage, name):
    if damage == "cut":
        os.truncate(copy / file, (copy / file).stat().st_size // 2)
    else:
        (copy / file).unlink()
    assert_refused(qmoe("run", copy, "Hi", "--provider", name), file.removesuffix(".data"))


def test_a_broken_tuning_table_is_named_and_the_model_is_not_blamed(qmoe, tiny_export, tmp_path, monkeypatch):
    directory, table = tiny_export(FAMILY), tmp_path / "qmoe" / "tuning" / "mine.csv"
    table.parent.mkdir(parents=True)
    table.write_text("isa,cores\navx2,two\n")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    message = qmoe("run", directory, "Hi", "--max-tokens", 1).err
    assert f"tuning table {table}, line 2: cores is 'two'" in message and "damaged" not in message


def test_text_that_the_locale_lacks_is_escaped(copy):
    command = [*PROGRAM, "validate", copy, "--no-layers", "--windows", "1"]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert done.returncode == 0 and b"mod\\xe8le" in done.stdout


@pytest.mark.granite
@pytest.mark.slow
def test_granite_exports_generates_and_validates(qmoe, tmp_path):
    assert qmoe("export", GRANITE, "-o", tmp_path / "granite").status == 0
    report = json.loads(qmoe("inspect", tmp_path / "granite", "--json").out)
    assert report["qmoe_nodes"] == 24 and report["weight_bytes"] <= 822_000_000
    assert (
        "Paris" in qmoe("run", tmp_path / "granite", "What is the capital of France?", "--max-tokens", 16).out
    )
    result = json.loads(qmoe("validate", tmp_path / "granite", "--no-layers", "--json").out)
    assert result["passed"] and result["top1_agreement"] > 0.83
    # The figure of docs/validation.md. Instruction sets differ by about 3%.
    assert result["mean_kl"] == pytest.approx(0.056, rel=0.07)
