"""What a validation says about itself, and several exports at once."""

import html
import json
import re
import weakref
from datetime import UTC, datetime
from importlib.metadata import version

import onnxruntime
import pytest
import torch
from qmoe.custom_ops import InputError
from qmoe.export import export_model
from qmoe.tools import validate, validate_all
from qmoe.tools.sample_text import SAMPLE_TEXT
from qmoe.tools.validation.reporting.formatting import escape_whitespace
from sources.adapters import save_adapter
from transformers import AutoModelForCausalLM, AutoTokenizer

FAMILY = "qwen3_moe"
OPTIONS = {"windows": 1, "threads": 1}


def test_json_has_the_recipe_source_versions_and_date(qmoe, tiny_checkpoint, tiny_export):
    before = datetime.now(UTC).replace(microsecond=0)
    result = json.loads(qmoe("validate", tiny_export(FAMILY, bits=8), "--windows", 1, "--json").out)
    assert (result["recipe"]["bits"], result["provider"]) == (8, "qmoe")
    assert (result["source"], result["revision"]) == (tiny_checkpoint(FAMILY).name, None)
    assert result["text"] == "the built-in sample"
    assert result["versions"]["torch"] == result["export_versions"]["torch"] == version("torch")
    assert before <= datetime.fromisoformat(result["date"]) <= datetime.now(UTC)


def test_the_worst_token_has_the_probabilities_of_both_models(tiny_checkpoint, tiny_export):
    worst = validate(tiny_export(FAMILY), layers=False, **OPTIONS).worst_tokens[0]
    tokens = AutoTokenizer.from_pretrained(tiny_checkpoint(FAMILY))(SAMPLE_TEXT).input_ids[:64]
    end = SAMPLE_TEXT.index(worst.context) + len(
        worst.context
    )  # the sample starts in ASCII: a token a letter
    logits = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(FAMILY))(
        torch.tensor([tokens[:end]])
    ).logits
    assert worst.original_probability == pytest.approx(logits[0, -1].softmax(-1).max().item(), rel=1e-3)
    assert worst.original_probability >= worst.exported_probability_in_original
    assert worst.exported_probability >= worst.original_probability_in_export
    assert worst.original_probability != worst.original_probability_in_export


def test_whitespace_and_invisible_characters_are_escaped():
    assert escape_whitespace(" a\n\t\r\xa0\u200bé") == "·a↵→\\r\\xa0\\u200bé"


def test_the_report_is_self_contained_and_text_stays_text(copy, tmp_path):
    (tmp_path / "text.txt").write_text("<script> {{7*7}}" * 20)
    result = validate(copy, text=tmp_path / "text.txt", report=tmp_path / "report.html", **OPTIONS)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script" not in page and "<b>" not in page
    worst = result.worst_tokens[0]
    shown = [str(copy), "--bits 4", "text.txt", result.date, f"onnxruntime {version('onnxruntime')}"]
    shown += [worst.context.replace(" ", "·"), f"{worst.original_probability_in_export:.1%}"]
    assert [text for text in shown if text not in html.unescape(page)] == []
    assert [link[:18] for link in re.findall(r'(?:src|href)="([^"]*)', page)] == ["data:image/svg+xml"] * 2


def test_several_exports_have_the_same_metrics_as_separately(qmoe, tiny_export, tmp_path):
    directories = [tiny_export(FAMILY, bits=8), tiny_export(FAMILY)]
    separate_results = [validate(directory, **OPTIONS) for directory in directories]
    for result, combined_result in zip(separate_results, validate_all(directories, **OPTIONS), strict=True):
        for metric in ("mean_kl", "quantization_kl", "decode_kl", "long_run_kl"):
            assert getattr(combined_result, metric) == pytest.approx(getattr(result, metric), rel=1e-2)

    max_kl = (separate_results[0].mean_kl * separate_results[1].mean_kl) ** 0.5
    options = ("--windows", 1, "--no-layers", "--max-kl", max_kl, "--report", tmp_path / "report.html")
    outcome = qmoe("validate", *directories, *options)
    assert outcome.status == 1 and f"{directories[1]} failed on: mean KL" in outcome.out
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(
        f"{result.mean_kl:.4f}" in shown for result in separate_results for shown in (outcome.out, page)
    )
    assert "Failed: 1 of 2 exports" in re.search("<h1>(.*)</h1>", page)[1]
    printed = json.loads(qmoe("validate", *directories, *options, "--json").out)
    assert [printed["passed"], *(result["passed"] for result in printed["results"])] == [False, True, False]


def test_exports_of_different_models_are_not_put_in_one_table(tiny_export):
    with pytest.raises(InputError, match="different sources"):
        validate_all([tiny_export(FAMILY), tiny_export("granitemoe")])


def test_another_export_can_be_the_reference(tiny_export):
    four, eight = tiny_export(FAMILY), tiny_export(FAMILY, bits=8, dense_bits=8)
    assert validate(four, reference=four, **OPTIONS).mean_kl == 0
    result = validate(four, reference=eight, **OPTIONS)
    assert result.passed and result.reference == str(eight)
    assert result.mean_kl == pytest.approx(validate(four, layers=False, **OPTIONS).mean_kl, rel=0.3)
    assert not validate(four, reference=tiny_export("granitemoe"), max_kl=0.1, **OPTIONS).passed


@pytest.mark.parametrize("against_an_export", [False, True])
def test_no_two_sessions_are_open_at_once(tiny_export, monkeypatch, against_an_export):
    directory, sessions, create = tiny_export(FAMILY), [], onnxruntime.InferenceSession.__init__

    def spy(session, *arguments, **options):
        assert all(earlier() is None for earlier in sessions)
        sessions.append(weakref.ref(session))
        create(session, *arguments, **options)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", spy)
    validate_all([directory, directory], reference=directory if against_an_export else None, **OPTIONS)
    assert len(sessions) >= 3


def test_adapter_is_named_in_every_output_and_the_verdict_says_its_reading_was_not_checked(
    qmoe, tiny_checkpoint, tmp_path
):
    save_adapter(tiny_checkpoint(FAMILY), tmp_path / "invoice-lora")
    export_model(tiny_checkpoint(FAMILY), tmp_path / "export", adapter=tmp_path / "invoice-lora")
    terminal = qmoe("validate", tmp_path / "export", "--windows", 1, "--report", tmp_path / "report.html").out
    for output in (terminal, (tmp_path / "report.html").read_text("utf-8")):
        assert "invoice-lora" in output and "Passed, but the reading of checkpoints with an adapter" in output

    without_adapter = validate(tmp_path / "export", reference=tiny_checkpoint(FAMILY), **OPTIONS)
    assert (without_adapter.adapter, without_adapter.passed) == ("invoice-lora", False)
    assert "merged the adapter invoice-lora" in without_adapter.advice[0]
