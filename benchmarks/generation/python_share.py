"""Python's share of a decode step, with a large vocabulary.

python benchmarks/generation/python_share.py DIR [--make CHECKPOINT TOKENIZER]

Models with a large vocabulary are large, and their slow steps would hide Python. So `--make` first exports a
small model to DIR with another's tokenizer and as many embeddings. It writes nonsense, at a true speed.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from qmoe.runtime.cache.device import Binding
from qmoe.runtime.model import Model
from qmoe.tools import load

SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1, "presence_penalty": 1.5}
# Strings are the dear part of a schema, since nearly every token may come next.
ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "note": {"type": "string"}},
    "required": ["name", "note"],
    "additionalProperties": False,
}
CASES = {
    "greedy": {"temperature": 0},
    "top-k and penalties": SAMPLING,
    "the same with a schema": SAMPLING | {"json_schema": {"type": "array", "items": ITEM, "minItems": 9}},
    "top-p alone": {"temperature": 1, "top_k": 0, "top_p": 0.95},
}


def make_export(checkpoint: str, tokenizer_name: str, directory: Path) -> None:
    from qmoe.export import export_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="auto")
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=128, mean_resizing=False)
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        tokenizer.save_pretrained(source)
        export_model(source, directory)


def measure_step_times(model: Model, tokens: int, options: dict[str, Any]) -> tuple[float, float]:
    """The mean seconds of a step within ONNX Runtime, and outside it, from tokens to text."""
    runs, run = [], Binding.run

    def run_timed(*arguments: Any) -> None:
        start = time.perf_counter()
        run(*arguments)
        runs.append((start, time.perf_counter()))

    with patch.object(Binding, "run", run_timed):
        model.chat("List some rivers.", tokens, speculate=False, enable_thinking=False, **options)
    inside, steps = sum(end - start for start, end in runs[1:]), len(runs) - 1
    return inside / steps, (runs[-1][1] - runs[0][1] - inside) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--make", nargs=2, metavar=("CHECKPOINT", "TOKENIZER"))
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    if options.make:
        make_export(*options.make, options.directory)
    model = load(options.directory, threads=options.threads)
    print(f"A vocabulary of {model.runner.spec.vocabulary_size:,}")
    for name, case in CASES.items():
        rounds = [
            measure_step_times(model, options.tokens, case | {"seed": seed}) for seed in range(options.rounds)
        ]
        inside, outside = map(median, zip(*rounds, strict=True))
        step = inside + outside
        print(f"{name:24}{outside * 1e3:6.2f} of {step * 1e3:5.1f} ms: {outside / step:.1%}")


if __name__ == "__main__":
    main()
