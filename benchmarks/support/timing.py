"""Interleaved timing, so that a machine whose speed drifts treats every contender alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

import onnx_ir as ir
import onnxruntime
from qmoe.custom_ops import create_session
from qmoe.runtime.model import Model
from qmoe.tools import load
from qmoe.tools.tuning.synthetic import open_copies, session_options


def load_resident(directory: Path, threads: int, provider: str = "qmoe") -> Model:
    """A model with all its experts in memory, as they are once it has run for a while."""
    model = load(directory, provider=provider, threads=threads)
    if model.experts:
        model.experts.load_all_experts(threads)
    return model


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def interleave(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of what each contender returns, taking turns and reversing the order every round."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name]())
    return {name: median(values) for name, values in results.items()}


def open_contender_sessions(
    model: ir.Model, copies: int, threads: int, *, ort_cpu: bool = True
) -> dict[str, onnxruntime.InferenceSession]:
    """Sessions on copies of a one-node model: qmoe's, and ONNX Runtime's own."""
    openers = {"qmoe": lambda path: create_session(path, session_options(threads))}
    if ort_cpu:
        openers["stock"] = lambda path: onnxruntime.InferenceSession(path, session_options(threads))
    return dict(zip(openers, open_copies(model, copies, *openers.values()), strict=True))
