"""MoE layers of published models' sizes, with random weights."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Shape:
    hidden: int
    inner: int
    experts: int
    k: int
    gated: bool = True

    @property
    def expert_weights(self) -> int:
        return self.hidden * self.inner * (3 if self.gated else 2)

    def logits(self, rng: np.random.Generator, tokens: int, *, skewed: bool) -> NDArray[np.float32]:
        """Skewed: an expert's popularity falls as one over its rank, in a fresh order at every call."""
        popularity = -np.log(rng.permutation(self.experts) + 1.0) if skewed else 0
        return (rng.gumbel(size=(tokens, self.experts)) + popularity).astype(np.float32)

    def rows_per_expert(self, logits: NDArray[np.float32]) -> NDArray[np.intp]:
        return np.bincount(np.argsort(-logits)[:, : self.k].ravel(), minlength=self.experts)


SHAPES = {
    "granite": Shape(1024, 512, 32, 8),
    "olmoe": Shape(2048, 1024, 64, 8),
    "qwen3": Shape(2048, 768, 128, 8),
    "gpt-oss": Shape(2880, 2880, 32, 4),
    "mixtral": Shape(4096, 14336, 8, 2),
    "nemotron": Shape(2688, 1856, 128, 6, gated=False),
    "deepseek": Shape(7168, 2048, 32, 8),  # 256 experts in the real model
}
