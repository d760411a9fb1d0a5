"""For a tiny model of each family, compares logits with those of transformers on the export's weights."""

import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from qmoe.export import export_model, pipeline
from qmoe.export.dequantized import ExportedWeights
from qmoe.runtime.model import Model
from qmoe.tools import load

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
from family_sweep import EXPORTED as FAMILIES
from tiny_models import tiny_model

__all__ = ["FAMILIES", "check_family"]

# Bounds on the median relative error of a position's logits. A few positions differ by much more, where
# rounding swaps two almost tied experts. WebGPU rounds the experts' activations to int8, as the CPU does.
MAX_FP16_ERROR = 0.02
MAX_INT8_ERROR_RATIO = 2.0  # over the error of the CPU kernels

LONG_SEQUENCE, SHORT_SEQUENCE = (np.random.default_rng(n).integers(3, 120, n).tolist() for n in (63, 17))
PROMPT_LENGTH, BATCH_STEP_COUNT = 37, 10


def check_family(provider: str, family: str) -> dict[str, Any]:
    """Returns the median errors in prefill, in decode and in a batch, on `provider` and on the CPU."""
    with tempfile.TemporaryDirectory() as directory:
        source_directory, model_directory = Path(directory, "source"), Path(directory, "export")
        reference_model = tiny_model(family)
        reference_model.save_pretrained(source_directory)
        with mock.patch.object(pipeline, "self_check"):  # the test suite runs it
            export_model(source_directory, model_directory)
        ExportedWeights.open(model_directory).load_into(reference_model)
        expected = _compute_reference_logits(reference_model)
        cpu_errors, errors = (
            _compare_logits(load(model_directory, provider=name, threads=1), expected)
            for name in ("qmoe", provider)
        )
    int8_error = MAX_INT8_ERROR_RATIO * max(cpu_errors.values()) if provider == "webgpu" else 0
    passed = all(error <= max(MAX_FP16_ERROR, int8_error) for error in errors.values())
    return {provider: errors, "cpu": cpu_errors, "passed": passed}


@torch.no_grad()
def _compute_reference_logits(model: torch.nn.Module) -> dict[str, np.ndarray]:
    long, short = (
        model(torch.tensor([token_ids]), use_cache=False).logits[0].numpy()
        for token_ids in (LONG_SEQUENCE, SHORT_SEQUENCE)
    )
    return {
        "prefill": long[:PROMPT_LENGTH],
        "decode": long[PROMPT_LENGTH:-BATCH_STEP_COUNT],
        "batch": np.stack([long[-BATCH_STEP_COUNT:], short[-BATCH_STEP_COUNT:]], axis=1),
    }


def _compare_logits(model: Model, expected: dict[str, np.ndarray]) -> dict[str, float]:
    runner = model.runner
    first, second = runner.create_cache(), runner.create_cache()
    actual = {"prefill": runner.compute_logits(first, LONG_SEQUENCE[:PROMPT_LENGTH], PROMPT_LENGTH)}
    decode_tokens = LONG_SEQUENCE[PROMPT_LENGTH:-BATCH_STEP_COUNT]
    actual["decode"] = np.concatenate(
        [runner.decode_tokens([first], [token_id]) for token_id in decode_tokens]
    )
    runner.compute_logits(second, SHORT_SEQUENCE[:-BATCH_STEP_COUNT])
    steps = zip(LONG_SEQUENCE[-BATCH_STEP_COUNT:], SHORT_SEQUENCE[-BATCH_STEP_COUNT:], strict=True)
    actual["batch"] = np.stack([runner.decode_tokens([first, second], token_ids) for token_ids in steps])
    return {stage: _get_median_error(actual[stage], expected[stage]) for stage in expected}


def _get_median_error(actual: np.ndarray, expected: np.ndarray) -> float:
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return round(float(np.median(errors)), 4)
