"""The names that the manual shows. Users' programs rely on them, so removing one needs an upgrade step."""

import inspect
import pkgutil
import re
import subprocess
import sys

import pytest

SIGNATURES = {
    "qmoe.custom_ops:InputError": "",
    "qmoe.custom_ops:create_session": "",
    "qmoe.custom_ops:get_library_path": "",
    "qmoe.custom_ops:register": "options accuracy_level",
    "qmoe.custom_ops.torch:optimize": "model bits block_size",
    "qmoe.export:Experts": "num_experts hidden_size expert_size",
    "qmoe.export:estimate_export": "",
    "qmoe.export:export_model": "",
    "qmoe.export:export_module": "bits block_size force",
    "qmoe.export.dequantized:ExportedWeights": "",
    "qmoe.tools:bench": "prompt_tokens new_tokens context_tokens batch rounds",
    "qmoe.tools:load": "provider threads cache experts_on accuracy_level session_config",
    "qmoe.tools:validate": "folder",
    "qmoe.tools:validate_all": "reference text windows max_kl layers report",
    "qmoe.tools:Model.chat": "messages max_tokens",
    "qmoe.tools:Model.drafts": "max_tokens",
    "qmoe.tools:Model.encode": "prompt",
    "qmoe.tools:Model.generate": "prompt max_tokens",
    "qmoe.tools:Model.generate_batch": "prompts max_tokens",
    "qmoe.tools:Model.stream": "prompt max_tokens",
    "qmoe.tools:Model.stream_chat": "messages max_tokens",
    "qmoe.tools:Model.stream_tokens": "prompt max_tokens",
}

WHERE = "provider threads experts-on accuracy-level"
OPTIONS = {
    "export": "bits block-size dense-bits override calibration keep-mxfp4 dry-run force scheduler "
    "trust-remote-code adapter revision",
    "run": f"{WHERE} cache max-tokens temperature top-k top-p seed system raw steps block-length stop think "
    "no-think no-speculate json",
    "validate": f"{WHERE} reference text windows max-kl no-layers report json",
    "bench": f"{WHERE} cache prompt-tokens new-tokens context-tokens batch rounds json",
    "inspect": "provider json",
    "tune": "threads",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_keeps_its_name_and_keywords(name):
    resolved = pkgutil.resolve_name(name)
    assert callable(resolved)
    if keywords := SIGNATURES[name].split():
        assert set(keywords) <= inspect.signature(resolved).parameters.keys()


@pytest.mark.parametrize("command", OPTIONS)
def test_a_command_keeps_its_options(qmoe, command):
    assert set(OPTIONS[command].split()) <= set(re.findall(r"--([\w-]+)", qmoe(command, "--help").out))


def test_running_a_model_imports_neither_the_exporter_nor_its_libraries(tiny_export):
    command = ["-X", "importtime", "-c", "from qmoe.tools.cli import main; main()"]
    arguments = ["run", tiny_export("qwen3_moe"), "Hi", "--max-tokens", "2"]
    log = subprocess.run([sys.executable, *command, *arguments], check=True, capture_output=True).stderr
    modules = set(re.findall(r"(?m)^import time:.*\| +(\S+)$", log.decode()))
    assert "qmoe.runtime.model" in modules
    assert not modules & {"qmoe.export", "torch", "transformers", "onnx"}
