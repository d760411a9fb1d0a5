"""The metrics of each non-generative task, and their thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ....export.sentence_modules import read_module_directories
from ....runtime.model_format.file_names import CONFIG_FILE
from ....runtime.model_format.json_file import read_optional_json
from ....runtime.model_format.spec import ModelTask
from ..results import Check
from ..thresholds import MAX_KL, MAX_OUTPUT_ERROR, get_bit_class

Outputs = Sequence[np.ndarray]  # a matrix for each text

# One minus the mean cosine, by the fewest bits in the model. It is half the square of a relative error.
MAX_COSINE_DISTANCE = {bits: error**2 / 2 for bits, error in MAX_OUTPUT_ERROR.items()}
# Through a whole model, 8-bit activations give a few percent. A wrong graph or kernel gives far more.
MAX_ARITHMETIC_ERROR = 0.15


@dataclass(frozen=True, kw_only=True)
class TaskValidation:
    """Errors are relative, and KL is in nats. A metric that does not apply to the task is None."""

    model: str
    task: ModelTask
    adapter: str | None  # merged into the weights
    reference: str
    text: str
    texts: int
    provider: str
    # Of the median output vector, since one flipped route moves a vector as far as a bug would.
    output_error: float  # against the original
    implementation_error: float | None  # the same against the dequantized weights in PyTorch
    mean_kl: float | None = None  # over the labels, or the next tokens
    top1_agreement: float | None = None
    mean_cosine: float | None = None  # between the two embeddings of a text
    worst_cosine: float | None = None
    neighbour_agreement: float | None = (
        None  # the fraction of texts whose most similar other text is the same
    )
    unchecked_reader: str | None = None  # as in Validation
    notes: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    advice: tuple[str, ...] = ()
    passed: bool = False

    def create_loss_check(self, bits: int, max_kl: float | None) -> Check:
        bit_class = get_bit_class(bits)
        if self.mean_kl is not None:
            return Check("mean KL", self.mean_kl, max_kl or MAX_KL[bit_class])
        if self.mean_cosine is not None:
            return Check("1 - mean cosine", 1 - self.mean_cosine, MAX_COSINE_DISTANCE[bit_class])
        return Check("output error", self.output_error, MAX_OUTPUT_ERROR[bit_class])


def has_distribution(task: ModelTask, config: Any) -> bool:
    """Whether the outputs go through a softmax. A reward model's score, or independent labels, do not."""
    if task == ModelTask.CLASSIFICATION:
        return config.num_labels > 1 and config.problem_type in (None, "single_label_classification")
    return task != ModelTask.EMBEDDING


def compare_distributions(actual: Outputs, expected: Outputs) -> dict[str, float]:
    kl, agreements = [], []
    for pair in zip(actual, expected, strict=True):
        actual_values, expected_values = (torch.tensor(logits).double().log_softmax(-1) for logits in pair)
        kl += (expected_values.exp() * (expected_values - actual_values)).sum(-1).tolist()
        agreements += (actual_values.argmax(-1) == expected_values.argmax(-1)).tolist()
    return {"mean_kl": float(np.mean(kl)), "top1_agreement": float(np.mean(agreements))}


def compare_embeddings(actual: Outputs, expected: Outputs, directory: Path) -> dict[str, float]:
    """Pooled as the model's own settings say, or else by the mean."""
    tokens = _get_pooled_tokens(directory)
    pooled = (np.stack([vectors[tokens].mean(0) for vectors in outputs]) for outputs in (actual, expected))
    actual_values, expected_values = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in pooled)
    cosines = (actual_values * expected_values).sum(1)
    metrics = {"mean_cosine": float(cosines.mean()), "worst_cosine": float(cosines.min())}
    if len(actual_values) > 2:
        first, second = (
            (rows @ rows.T - 3 * np.eye(len(rows))).argmax(1) for rows in (actual_values, expected_values)
        )
        metrics["neighbour_agreement"] = float((first == second).mean())
    return metrics


def _get_pooled_tokens(directory: Path) -> slice:
    names = [name for name, kind in read_module_directories(directory).items() if kind == "Pooling"]
    settings = read_optional_json(directory / names[0] / CONFIG_FILE) if names else {}
    if settings.get("pooling_mode") == "lasttoken" or settings.get("pooling_mode_lasttoken"):
        return slice(-1, None)
    if settings.get("pooling_mode") == "cls" or settings.get("pooling_mode_cls_token"):
        return slice(1)
    return slice(None)
