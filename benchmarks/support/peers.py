"""The systems that whole_model.py compares. Each times one round of a test in tokens a second."""

from __future__ import annotations

import json
import re
import shlex
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
from gguf import GGUFReader
from qmoe.tools import validate
from qmoe.tools.benchmark import measure_weight_bytes_per_token, time_decode, time_prefill

from .timing import load_resident, seconds

NEW_TOKENS = 48

_TIMING_SERVER = """
import sys
from qmoe.tools import load
from qmoe.tools.benchmark import time_decode, time_prefill

model = load(sys.argv[1], threads=int(sys.argv[2]))
for line in sys.stdin:
    decode, tokens = map(int, line.split())
    print(time_decode(model, int(sys.argv[3]), tokens) if decode else time_prefill(model, tokens))
"""


@dataclass(frozen=True)
class Test:
    """Prefill of `tokens`, or decode after that many."""

    decode: bool
    tokens: int

    def __str__(self) -> str:
        return f"decode after {self.tokens}" if self.decode else f"prefill {self.tokens}"


class System(Protocol):
    @property
    def weight_bytes(self) -> float:
        """That a decode step reads, or NaN if that is not known."""
        ...

    def speed(self, test: Test) -> float: ...
    def mean_kl(self, text: Path) -> float: ...


class OnnxRuntime:
    """An export through qmoe's own generation loop, on qmoe's kernels or on ORT CPU's."""

    def __init__(self, directory: Path, provider: str, threads: int) -> None:
        self.directory, self.provider = directory, provider
        self.model = load_resident(directory, threads, provider)
        self.weight_bytes = measure_weight_bytes_per_token(self.model) or np.nan
        time_decode(self.model, 4, 64)

    def speed(self, test: Test) -> float:
        return (
            time_decode(self.model, NEW_TOKENS, test.tokens)
            if test.decode
            else time_prefill(self.model, test.tokens)
        )

    def mean_kl(self, text: Path) -> float:
        return validate(self.directory, text=text, provider=self.provider, layers=False).mean_kl


class OtherInstall:
    """An export on another version of qmoe, which waits in a process of its own between the tests."""

    weight_bytes = np.nan

    def __init__(self, python: str, directory: Path, threads: int) -> None:
        command = [python, "-I", "-u", "-c", _TIMING_SERVER, str(directory), str(threads), str(NEW_TOKENS)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.speed(Test(True, 64))

    def speed(self, test: Test) -> float:
        assert self.process.stdin and self.process.stdout
        print(int(test.decode), test.tokens, file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())

    def mean_kl(self, text: Path) -> float:
        return np.nan

    def __del__(self) -> None:
        self.process.communicate()


class Genai:
    """The same export in onnxruntime-genai, on the ORT CPU kernels."""

    weight_bytes = np.nan

    def __init__(self, directory: Path, threads: int) -> None:
        import onnxruntime_genai as genai

        config = genai.Config(str(directory))
        config.overlay(
            json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}})
        )
        self.genai, self.model = genai, genai.Model(config)
        self.vocabulary = json.loads((directory / "genai_config.json").read_bytes())["model"]["vocab_size"]
        self.speed(Test(True, 16))

    def speed(self, test: Test) -> float:
        parameters = self.genai.GeneratorParams(self.model)
        length = test.tokens + NEW_TOKENS + 3
        parameters.set_search_options(max_length=length, min_length=length)
        generator = self.genai.Generator(self.model, parameters)
        prompt = np.random.default_rng(0).integers(self.vocabulary, size=max(test.tokens, 1))
        prefill = seconds(lambda: generator.append_tokens(prompt))
        if not test.decode:
            return test.tokens / prefill
        generator.generate_next_token()  # from the prompt's logits, with no run
        return NEW_TOKENS / seconds(lambda: [generator.generate_next_token() for _ in range(NEW_TOKENS)])

    def mean_kl(self, text: Path) -> float:
        """Not measured apart: it runs the file and the kernels of ONNX Runtime's CPU provider."""
        return np.nan


class LlamaBench:
    """Any `llama-bench` program, with `llama-perplexity` beside it. Options may follow its path."""

    def __init__(self, command: str, gguf: Path, reference: Path | None, threads: int) -> None:
        program, *self.options = shlex.split(command)
        self.program, self.gguf, self.reference, self.threads = Path(program), gguf, reference, threads
        self.has_depth = "--n-depth" in self._run(self.program, gguf, "--help")
        self.weight_bytes = compute_gguf_bytes_per_token(gguf)

    def speed(self, test: Test) -> float:
        sizes = ["-p", 0, "-n", NEW_TOKENS] if test.decode else ["-p", test.tokens, "-n", 0]
        if test.decode and test.tokens:
            ik_llama = ["-p", 0, "-n", 0, "-gp", f"{test.tokens},{NEW_TOKENS}"]
            sizes = [*sizes, "-d", test.tokens] if self.has_depth else ik_llama
        report = self._run(self.program, self.gguf, *self.options, *sizes, "-r", 1, "-o", "json")
        return json.loads(report)[0]["avg_ts"]

    def mean_kl(self, text: Path) -> float:
        if self.reference is None:
            return np.nan
        perplexity = self.program.with_name("llama-perplexity")
        # Forks do not read each other's logits.
        logits = perplexity.with_name(f"{self.reference.stem}.{text.stem}.logits")
        method = ["-c", 512, "--chunks", 8, "-f", text, "--kl-divergence-base", logits]
        if not logits.exists():
            self._run(perplexity, self.reference, *method)
        report = self._run(perplexity, self.gguf, *method, "--kl-divergence", errors=subprocess.STDOUT)
        return float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", report)[0])

    def _run(self, program: Path, model: Path, *arguments: object, errors: int = subprocess.DEVNULL) -> str:
        command = [str(part) for part in (program, "-m", model, "-t", self.threads, *arguments)]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, text=True, check=True).stdout


@cache
def compute_gguf_bytes_per_token(path: Path) -> float:
    """A token reads its share of the experts, and the embedding only where that is the LM head too."""
    reader = GGUFReader(path)
    family = reader.fields["general.architecture"].contents()
    used, experts = (reader.fields[f"{family}.expert_{key}"].contents() for key in ("used_count", "count"))
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in reader.tensors}
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    return sum(size * (used / experts if "_exps" in name else 1) for name, size in sizes.items())
