"""The graph's inputs, and the lengths and positions that each run derives from them once for all layers.

Each row's real tokens are moved to the front, and stay at the front of its cache. The layers therefore only
ever see padding on the right, where causality keeps it from the real tokens.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from ...custom_ops.graph.builder import GraphBuilder
from ...custom_ops.graph.domains import DOMAIN
from ...custom_ops.schemas.preamble import ATTENTION_LENGTHS, PLACE_TOKENS
from .values import BATCH, FLOAT, INT64, TOKENS, mark_sequence_wide

LOGITS_POSITIONS = "logits_positions"
PAST, PRESENT = "past_key_values", "present"
PAST_TOKENS, TOTAL_TOKENS = "past_tokens", "total_tokens"


class GraphInputs:
    """Declares the inputs of a graph and derives lengths and positions from them."""

    def __init__(self, builder: GraphBuilder, vocab_size: int) -> None:
        self._builder = builder
        input_ids = builder.add_input("input_ids", INT64, [BATCH, TOKENS])
        mask = builder.add_input("attention_mask", INT64, [BATCH, TOTAL_TOKENS])
        logits_positions = self._declare_logits_positions()
        ids, positions, real_count, cached_count, total, indices = builder.add_node(
            f"{DOMAIN}::{PLACE_TOKENS}", input_ids, mask, logits_positions, outputs=6, vocab_size=vocab_size
        ).outputs

        self.input_ids = mark_sequence_wide(ids, [], dtype=INT64)
        self.positions = mark_sequence_wide(positions, [], dtype=INT64)
        self.real_count = real_count
        """`[batch, 1]`: how many of the new tokens are not padding."""
        self.cached_count = cached_count
        """`[batch, 1]`: how many real tokens came before."""
        self.total = total
        """The width of the mask, which no position reaches."""
        self.logits_indices: ir.Value | None = indices
        """`[batch, count, 1]`: the indices of the tokens of `logits_positions`, after left-aligning."""
        self._attention_lengths: dict[bool, Sequence[ir.Value]] = {}

    def _declare_logits_positions(self) -> ir.Value:
        logits_positions = self._builder.add_input(LOGITS_POSITIONS, INT64, ["asked"])
        logits_positions.const_value = ir.tensor(np.zeros(0, np.int64), name=LOGITS_POSITIONS)
        self._builder.graph.register_initializer(logits_positions)
        return logits_positions

    @cached_property
    def has_past(self) -> ir.Value:
        """`[batch, 1, 1]`: 1.0, or 0.0 for a row that starts a new sequence, whatever its states hold."""
        op = self._builder.op
        return op("Cast", op("Unsqueeze", op("Greater", self.cached_count, 0), [2]), to=FLOAT)

    @cached_property
    def row_length(self) -> ir.Value:
        """For each token, how many real tokens its row has, cached and new."""
        op = self._builder.op
        length = op("Add", self.cached_count, self.real_count)
        return mark_sequence_wide(op("Expand", length, op("Shape", self.input_ids)), [], dtype=INT64)

    def get_attention_lengths(self, past_key: ir.Value | None) -> Sequence[ir.Value]:
        """`seqlens_k` and `total_sequence_length` for GroupQueryAttention. The first cache is checked."""
        has_cache = past_key is not None
        if has_cache not in self._attention_lengths:
            inputs = [self.positions, self.real_count, self.cached_count, self.total, *[past_key] * has_cache]
            node = self._builder.add_node(f"{DOMAIN}::{ATTENTION_LENGTHS}", *inputs, outputs=2)
            self._attention_lengths[has_cache] = node.outputs
        return self._attention_lengths[has_cache]

    def declare_state_input(self, layer: int, kind: str, shape: Sequence[int | str]) -> ir.Value:
        """Declare a state input. A layer's second state of one kind takes the next free number."""
        input_names = {value.name for value in self._builder.graph.inputs}
        while f"{PAST}.{layer}.{kind}" in input_names:
            layer += 1
        return self._builder.add_input(f"{PAST}.{layer}.{kind}", FLOAT, [BATCH, *shape])

    def declare_state_output(self, past: ir.Value, value: ir.Value) -> None:
        assert past.name and past.shape
        shape = [
            size if isinstance(size, int) else str(size).replace("past_", "total_") for size in past.shape
        ]
        self._builder.add_output(value, past.name.replace(PAST, PRESENT), FLOAT, shape)
