"""Compares the logits of exports with the reference's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch

from ...export.quantization.config import FLOAT_BITS
from ...export.verification.weights import WeightError
from .results import LayerResult
from .runs import ValidationRun
from .windows import Window
from .workers import WorkerPool

Logits = torch.Tensor | np.ndarray


@dataclass(frozen=True)
class ReferenceResults:
    """The reference model's outputs and comparisons for one export."""

    reference_logits: Callable[[Window], Logits]  # the same function for all the exports
    dequantized_logits: Callable[[Window], Logits] | None = None  # from its dequantized weights
    layers: tuple[LayerResult, ...] = ()
    weights: tuple[WeightError, ...] = ()
    tied_layers: tuple[int, ...] = ()
    has_shape_mismatch: bool = False  # the reference has other layers or sizes
    reference_bits: int = FLOAT_BITS
    unchecked_reader: str | None = None


@dataclass(frozen=True)
class Comparison:
    """One value, or one pair of values, for each scored position."""

    kl: np.ndarray
    top_tokens: np.ndarray  # the likeliest token of the reference, and of the other model
    reference_probabilities: np.ndarray  # of those two tokens
    probabilities: np.ndarray
    reference_loss: np.ndarray
    loss: np.ndarray

    @classmethod
    def from_logprobs(cls, p: torch.Tensor, q: torch.Tensor, targets: np.ndarray) -> Self:
        """From the reference's log-probabilities `p`, and the other model's `q`."""
        rows, top_tokens = torch.arange(len(targets)), torch.stack([p.argmax(-1), q.argmax(-1)], -1)
        kl = (p - q).mul_(p.exp()).masked_fill_(p.isneginf(), 0).sum(-1).clamp(min=0)
        values = (
            kl,
            top_tokens,
            p.gather(1, top_tokens).exp(),
            q.gather(1, top_tokens).exp(),
            -p[rows, targets],
            -q[rows, targets],
        )
        return cls(*(value.numpy() for value in values))

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class Scores:
    """The comparisons of one export, by window."""

    total: dict[Window, Comparison] = field(default_factory=dict)  # the reference against the export
    quantization: dict[Window, Comparison] = field(default_factory=dict)  # ... the dequantized weights
    implementation: dict[Window, Comparison] = field(default_factory=dict)  # those weights against the export
    cache: dict[Window, Comparison] = field(default_factory=dict)  # the export's prefill against its decode


def score_runs(
    runs: Sequence[ValidationRun], reference_results: Sequence[ReferenceResults], workers: WorkerPool
) -> list[Scores]:
    scores = [Scores() for _ in runs]

    def compare(window: Window) -> None:
        expected, targets = _compute_logprobs(reference_results[0].reference_logits(window)), window.targets
        for run, results, run_scores in zip(runs, reference_results, scores, strict=True):
            if window not in run.windows:
                continue
            exported = _compute_logprobs(run.logits(window))
            run_scores.total[window] = Comparison.from_logprobs(expected, exported, targets)
            if window in run.generations:
                run_scores.cache[window] = Comparison.from_logprobs(
                    _compute_logprobs(run.prefilled(window)), exported, targets
                )
            elif results.dequantized_logits and window in run.text.dequantized_windows:
                dequantized = _compute_logprobs(results.dequantized_logits(window))
                run_scores.quantization[window] = Comparison.from_logprobs(expected, dequantized, targets)
                run_scores.implementation[window] = Comparison.from_logprobs(dequantized, exported, targets)

    workers.map(compare, dict.fromkeys(window for run in runs for window in run.windows))
    return scores


def compute_kl(expected: Logits, actual: Logits, window: Window) -> float:
    logprobs = _compute_logprobs(expected), _compute_logprobs(actual)
    return float(Comparison.from_logprobs(*logprobs, window.targets).kl.mean(dtype=np.float64))


def compute_mean_kl(comparisons: dict[Window, Comparison], windows: Iterable[Window | None]) -> float | None:
    """The mean over those `windows` that are in `comparisons`; None if there are none."""
    divergences = [comparisons[window].kl for window in windows if window and window in comparisons]
    return float(np.concatenate(divergences).mean(dtype=np.float64)) if divergences else None


def compute_perplexity(losses: np.ndarray) -> float:
    return float(torch.tensor(losses, dtype=torch.float64).mean().exp())


def _compute_logprobs(logits: Logits) -> torch.Tensor:
    return torch.as_tensor(logits).float().log_softmax(-1)
