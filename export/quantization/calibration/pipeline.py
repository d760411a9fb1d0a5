"""Passes the text through the model once, and fits each layer's matrices as it goes."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....custom_ops.errors import InputError
from ....runtime.progress import Progress
from ...checkpoint.parameters import Weights
from ...corpus import Document
from ...graph import build_meta_model
from ...plan import Plan
from ...verification.layerwise import LayerwiseModel, Observer, Routing, StreamedExperts
from ..weight_file import WEIGHT_FILE
from .dense import DenseCalibrator
from .experts import ExpertCalibrator, describe_fallbacks
from .text import get_calibration_tokens


def calibrate_weights(
    config: Any,
    weights: Weights,
    plan: Plan,
    documents: list[Document] | None,
    directory: Path,
    memory: str | int | None,
    progress: Progress,
) -> tuple[str, ...]:
    """Rewrite the codes and scales of the finished export in `directory`. Returns notes for the user."""
    meta_model = build_meta_model(config)
    tokens = get_calibration_tokens(
        documents, directory, getattr(config, "max_position_embeddings", None), memory, progress
    )
    if tokens.max() >= config.vocab_size:
        raise InputError("The tokenizer has more tokens than the model. Use the model's own tokenizer.")
    experts = ExpertCalibrator(plan, directory / WEIGHT_FILE)
    dense = DenseCalibrator(meta_model, weights, plan, directory / WEIGHT_FILE)
    with dense.record_inputs():
        result = LayerwiseModel(meta_model).run(
            weights,
            torch.from_numpy(tokens),
            _CalibrationObserver(experts, dense),
            lambda done, total: progress("Calibrating", done, total),
        )
    dense.fit_head(result.last_hidden_state)
    return (f"Calibrated on {tokens.size:,} tokens.", *describe_fallbacks(experts.fallbacks))


class _CalibrationObserver(Observer):
    def __init__(self, experts: ExpertCalibrator, dense: DenseCalibrator) -> None:
        self._experts, self._dense = experts, dense

    def run_experts(self, experts: StreamedExperts, weights: Weights, routing: Routing) -> Tensor:
        return self._experts.run_experts(experts, weights, routing)

    def finish_layer(self, layer: int, hidden: Tensor) -> None:
        self._dense.fit_recorded_modules()
