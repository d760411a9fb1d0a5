"""Placeholders for the nodes that hold weights. Tracing leaves them, and lowering picks their precision."""

from dataclasses import dataclass, replace

from ...custom_ops.schemas.experts import Activation
from ...custom_ops.schemas.router import RouterSpec
from ..plan import Part

PLACEHOLDER = "placeholder"
PARAMETER, LINEAR, EMBEDDING, EXPERTS = "Parameter", "Linear", "Embedding", "Experts"
TOKEN_ZEROS = "TokenZeros"  # a 0.0 for each token, from which fills take their run-time shape

MIN_QUANTIZED_DIMENSION = 32
"""Thinner matrices, such as gates with a value for each head, save nothing worth their error."""


@dataclass(frozen=True)
class Projection:
    """`x @ W.T + b`, where `W` and `b` are their parts one below the other.

    If the part is a stack of matrices, each is for one attention head, and multiplies the first columns
    of that head's input.
    """

    weights: tuple[Part, ...]
    biases: tuple[Part, ...] = ()
    keep_float: bool = False

    @property
    def stack(self) -> tuple[int, ...]:
        """The number of matrices, or nothing for a single one."""
        return self.weights[0].shape[:-2]

    @property
    def rows(self) -> int:
        return sum(len(part.kept_rows) for part in self.weights)

    @property
    def columns(self) -> int:
        return self.weights[0].columns

    @property
    def is_float(self) -> bool:
        """Whether the matrix stays unquantized under any quantization config."""
        return self.keep_float or min(self.rows, self.columns) < MIN_QUANTIZED_DIMENSION

    def scale_by(self, factor: float) -> "Projection":
        weights, biases = (
            tuple(replace(part, scale=part.scale * factor) for part in parts)
            for parts in (self.weights, self.biases)
        )
        return replace(self, weights=weights, biases=biases)


@dataclass(frozen=True)
class ExpertSpec:
    """A layer's experts.

    Without a `router` the node's inputs are `(x, indices, weights)`; with one, `(x, logits, bias)`.
    """

    up: Projection
    down: Projection
    activation: Activation
    k: int
    gate_above_up: bool  # the rows of `up` are two halves, where QMoE wants them to alternate
    router: RouterSpec | None = None
    has_signed_weights: bool = False  # a routing weight may be negative

    @property
    def count(self) -> int:
        return self.down.weights[0].shape[0]

    def scale_by(self, factor: float) -> "ExpertSpec":
        return replace(self, down=self.down.scale_by(factor))
