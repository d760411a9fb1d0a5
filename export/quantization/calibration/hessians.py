"""Regularized estimates of the second moments of a matrix's inputs, from few tokens."""

import math
from dataclasses import dataclass

from torch import Tensor

# Cap on a channel's energy relative to the median, so that outlier channels do not set the damping.
OUTLIER_ENERGY = 30
# Below this token count, a matrix keeps its uncalibrated codes.
MIN_TOKENS = 32
# The symmetric product is formed in this many bands, of which only the lower triangle is computed.
BANDS = 4


@dataclass(frozen=True)
class Damping:
    """Shrinkage at token_count == column_count. It scales with 1 / sqrt(token_count)."""

    identity: float  # toward a multiple of the identity
    diagonal: float  # toward the observed diagonal


# Tuned on held-out text. An expert's hidden activations are sparse and depend on the topic, so they
# generalize poorly: with GPTQ's usual 1% damping, the down projection is worse than round-to-nearest.
UP_DAMPING = Damping(identity=0.6, diagonal=0.0)
DOWN_DAMPING = Damping(identity=1.4, diagonal=1.1)


def estimate_hessian(inputs: Tensor, columns: int, damping: Damping) -> Tensor:
    """A positive definite estimate from weighted `inputs[tokens, width]`, padded to `columns`."""
    moments = Moments(columns)
    moments.add(inputs)
    return moments.compute_hessian(damping)


class Moments:
    """Accumulates the outer products of a matrix's inputs."""

    def __init__(self, columns: int) -> None:
        self._columns, self._width, self.tokens = columns, 0, 0
        self._lower: Tensor | None = None

    def add(self, inputs: Tensor) -> None:
        """`inputs` is `[tokens, width]`."""
        if self._lower is None:
            self._lower = inputs.new_zeros(self._columns, self._columns)
        self.tokens, self._width = self.tokens + len(inputs), inputs.shape[1]
        step = math.ceil(self._width / BANDS)
        for start in range(0, self._width, step):
            stop = min(start + step, self._width)
            self._lower[start:stop, :stop] += inputs[:, start:stop].T @ inputs[:, :stop]

    def compute_hessian(self, damping: Damping) -> Tensor:
        assert self._lower is not None
        hessian, width = self._lower.tril().add_(self._lower.tril(-1).T), self._width
        energy = hessian.diagonal()
        mean_energy = energy[:width].clamp(max=OUTLIER_ENERGY * energy[:width].median()).mean()
        # A float32 Cholesky factorization needs a bounded condition number, even for all-zero inputs.
        mean_energy = mean_energy.clamp(min=1e-4 * float(energy.max()) or 1.0)
        shrinkage = math.sqrt(width / self.tokens)
        energy.mul_(1 + shrinkage * damping.diagonal).add_(shrinkage * damping.identity * mean_energy)
        return hessian.div_(mean_energy)
