"""qmoe's exports in onnxruntime-genai, and its builder's exports in qmoe's tools."""

import json
import shutil
import subprocess
import sys

import pytest
from qmoe.custom_ops import get_library_path
from qmoe.custom_ops.native.provider import PROVIDER
from qmoe.export.writer.auxiliary_files import add_generation_settings
from qmoe.runtime.sampling.params import SamplingParams
from qmoe.tools import load, validate
from sources.formats import to_mxfp4

og = pytest.importorskip("onnxruntime_genai")

PROMPT = [10, 50, 90, 130, 170]


def generate_in_genai(config, count):
    model = og.Model(config)
    settings = og.GeneratorParams(model)
    settings.set_search_options(max_length=len(PROMPT) + count, do_sample=False)
    generator = og.Generator(model, settings)
    generator.append_tokens(PROMPT)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0)[len(PROMPT) :].tolist()


def test_an_export_runs_in_genai_as_written(tiny_export):
    directory = tiny_export("qwen3_moe")
    expected = list(load(directory, provider="cpu").stream_tokens(PROMPT, 12))
    assert generate_in_genai(og.Config(str(directory)), 12) == expected


def test_a_model_with_no_stop_token_does_not_stop_at_its_padding_in_genai(copy):
    expected = list(load(copy, provider="cpu").stream_tokens(PROMPT, 12))
    settings = json.loads((copy / "genai_config.json").read_text())
    settings["model"] |= {"eos_token_id": [], "pad_token_id": expected[3]}
    (copy / "genai_config.json").write_text(
        json.dumps(add_generation_settings(settings, frozenset(), SamplingParams()))
    )
    assert generate_in_genai(og.Config(str(copy)), 12) == expected


def test_genai_runs_it_on_qmoe_kernels(tiny_export, tmp_path):
    directory = tiny_export("qwen3_moe")
    og.register_execution_provider_library(PROVIDER, get_library_path())
    config = og.Config(str(directory))
    config.append_provider(PROVIDER)
    options = {"intra_op_num_threads": 2, "enable_profiling": str(tmp_path / "profile")}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    assert generate_in_genai(config, 12) == list(load(directory, cache="float32").stream_tokens(PROMPT, 12))
    [profile] = tmp_path.glob("profile*")
    events = [event["args"] for event in json.loads(profile.read_bytes())]
    assert {event["provider"] for event in events if event.get("op_name") == "QMoE"} == {PROVIDER}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "lfm2_moe"])
def test_the_commands_take_a_directory_from_genais_builder(qmoe, tiny_checkpoint, tmp_path, family):
    source, directory = shutil.copytree(tiny_checkpoint(family), tmp_path / "source"), tmp_path / "built"
    if family == "gpt_oss":  # the builder reads its experts only as they are published
        to_mxfp4(source)
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    options = ["-i", source, "-o", directory, "-c", tmp_path / "cache", "--extra_options", "hf_token=false"]
    subprocess.run([*builder, *options], check=True)

    assert list(load(directory, provider="cpu").stream_tokens(PROMPT, 8)) == generate_in_genai(
        og.Config(str(directory)), 8
    )
    assert qmoe("run", directory, "Hi", "--max-tokens", 3, "--accuracy-level", 4).status == 0
    timing = qmoe("bench", directory, "--prompt-tokens", 8, "--new-tokens", 2, "--batch", 2, "--json")
    assert json.loads(timing.out)["placement"]["qmoe"]["QMoE"] > 0
    assert "--reference" in qmoe("validate", directory).err
    qmoe_result, ort_result = (
        validate(directory, reference=source, windows=1, provider=name) for name in ("qmoe", "cpu")
    )
    assert qmoe_result.passed and qmoe_result.layers and qmoe_result.quantization_kl is None
    assert qmoe_result.mean_kl == pytest.approx(ort_result.mean_kl, rel=0.1)
