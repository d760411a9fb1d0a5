"""The documented lm-eval command, on tasks of the test's own, against transformers on the original."""

import json
import os
import re
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from qmoe.export import export_model
from qmoe.tools import load
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
ROWS = [
    {"question": f"{'Why? ' * count}So:", "choices": ["yes", "not at all"], "label": 0} for count in (1, 5)
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 9},
    },
}


@pytest.fixture
def python(tmp_path):
    """An environment that adds lm-eval to this one's packages, whose imports it would slow."""
    directory = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": directory}))
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    pip = ["-m", "pip", "install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([directory / "bin/python", *pip, "lm_eval"], check=True)
    return directory / "bin/python"


@pytest.mark.slow
def test_it_scores_as_the_original_does_and_writes_what_generate_does(python, tiny_checkpoint, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    (tmp_path / "tasks").mkdir()
    for name, task in TASKS.items():
        task = {"task": name, "test_split": "test", "doc_to_text": "question", **data, **task}
        (tmp_path / "tasks" / f"{name}.yaml").write_text(json.dumps(task))
    # Its recurrent layers are beyond lm-eval's own ONNX back ends.
    # Every expert is selected and dense matrices stay float, so that rounding cannot change a route.
    source, export = tiny_checkpoint("qwen3_next", num_experts=4, num_experts_per_tok=4), tmp_path / "granite"
    export_model(source, export, bits=8, dense_bits=32)
    command = re.search(r"(?m)^python (-m qmoe\S+ .*) --tasks", (ROOT / "docs/running/chat.md").read_text())[
        1
    ].split()
    options = ["--tasks", "choose,write", "--include_path", "tasks", "--log_samples", "--output_path", "out"]
    environment = os.environ | {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([python, *command, *options], cwd=tmp_path, env=environment, check=True)

    def results(task):
        (path,) = tmp_path.glob(f"out/*/samples_{task}_*.jsonl")
        return [json.loads(line)["filtered_resps"] for line in path.read_text().splitlines()]

    original, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    model = load(export, threads=1)
    for row, scores, written in zip(ROWS, results("choose"), results("write"), strict=True):
        prompt = tokenizer.encode(row["question"])
        assert written == [model.generate(prompt, 9, stop="\n")]
        for choice, (score, _) in zip(row["choices"], scores, strict=True):
            tokens = torch.tensor(tokenizer.encode(f"{row['question']} {choice}"))
            logprobs = original(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
            assert float(score) == pytest.approx(logprobs[len(prompt) - 1 :].sum().item(), abs=0.2)
