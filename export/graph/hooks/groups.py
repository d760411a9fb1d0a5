"""Keys that stand for a group of consecutive tokens."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch

from ..tracing import TOKEN_COUNT, TracedTensor, get_tracer
from ..values import mark_sequence_wide
from .history import append_to_cache, append_to_window, get_key_positions, get_positions, wrap_integers

Tensor = torch.Tensor


@dataclass(frozen=True)
class TokenGroups:
    """The groups that a step's tokens may complete. In these tensors the token axis counts the groups.

    A group that is left open is hidden from every query, and a later step pools it again.
    """

    members: Tensor  # [1, groups, span, size]: the `span` tokens that end with each group
    number: Tensor  # [1, groups]
    size: int
    kind: str

    @staticmethod
    def from_tokens(x: Tensor, size: int, span: int, kind: str) -> "TokenGroups":
        op, graph_inputs = get_tracer().builder.op, get_tracer().graph_inputs
        window = append_to_window(x, get_tracer().layer, f"{kind}_tail", span - 1)
        count = op(
            "Div", op("Add", op("Squeeze", op("Shape", graph_inputs.positions, start=1)), size - 1), size
        )
        number = op("Add", op("Div", graph_inputs.cached_count, size), op("Range", 0, count, 1))
        first = op("Sub", op("Add", op("Mul", number, size), size - 1), graph_inputs.cached_count)
        slots = op("Add", op("Unsqueeze", first, [2, 3]), np.arange(span)[:, None])
        slots = op("Min", slots, op("Sub", op("Shape", window, start=1, end=2), 1))
        members = mark_sequence_wide(op("GatherND", window, slots, batch_dims=1), [span, x.shape[-1]])
        return TokenGroups(
            TracedTensor(members, (1, TOKEN_COUNT, span, x.shape[-1]), x.dtype),
            wrap_integers(number),
            size,
            kind,
        )

    def append_keys(self, keys: Tensor) -> Tensor:
        """Add a key for each of these groups to the state, and return all: `[1, tokens, keys, size]`."""
        return append_to_cache(
            keys, self.number, get_tracer().layer, f"{self.kind}_key", self._get_capacity()
        )

    def get_complete_mask(self) -> Tensor:
        """`[1, tokens, keys]`: which of the cached groups have ended at each token."""
        return (get_key_positions(self._get_capacity()) + 1) * self.size <= get_positions().unsqueeze(-1) + 1

    def _get_capacity(self) -> ir.Value:
        op = get_tracer().builder.op
        return op("Add", op("Div", get_tracer().graph_inputs.total, self.size), 1)
