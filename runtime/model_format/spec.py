"""ModelSpec: all that the runtime needs to know about one graph of a model."""

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from ...custom_ops.errors import InputError
from .nodes import AttentionNode, DenseNode, ExpertsNode, LinearAttentionNode, NodeFacts

# The inputs that the runtime computes from the token ids.
TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids", "logits_positions")


class ModelTask(StrEnum):
    """Determines an export's files, inputs and outputs. The values are those of the Hub and of optimum."""

    GENERATION = "text-generation"
    EMBEDDING = "feature-extraction"
    CLASSIFICATION = "text-classification"
    TAGGING = "token-classification"
    SEQ2SEQ = "text2text-generation"
    OTHER = "other"  # the user's own module or ONNX file


class StateKind(StrEnum):
    KV_CACHE = "kv_cache"
    INDEXER_CACHE = "indexer_cache"  # any other state that grows with the sequence
    RECURRENT = "recurrent"  # of a fixed size


@dataclass(frozen=True)
class StateSpec:
    """One tensor that the graph takes as the input `past` and returns as the output `present`."""

    past: str
    present: str
    kind: StateKind
    dtype: str  # numpy's name
    row_shape: tuple[int | None, ...]  # without the batch axis; None is the sequence length
    in_place: bool = False  # qmoe's kernels accept one buffer as both `past` and `present`

    def get_shape(self, row_count: int, length: int) -> tuple[int, ...]:
        return (row_count, *(length if size is None else size for size in self.row_shape))

    def get_bytes(self, row_count: int = 1, length: int = 1) -> int:
        return math.prod(self.get_shape(row_count, length)) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class RopeSpec:
    switch_length: int | None = None  # the frequencies change past this many tokens; None if they never do
    is_dynamic: bool = False  # dynamic NTK changes them with every token, and LongRoPE once


@dataclass(frozen=True)
class ModelSpec:
    task: ModelTask
    inputs: tuple[str, ...]  # the graph inputs that are not states
    vocabulary_size: int  # 0 without a `logits` output
    logits_dtype: str
    states: tuple[StateSpec, ...]
    rope: RopeSpec
    attention: tuple[AttentionNode, ...]  # in graph order
    experts: tuple[ExpertsNode, ...]  # in graph order
    dense: tuple[DenseNode, ...]  # distinct values only
    linear_attention: tuple[LinearAttentionNode, ...]
    dense_bytes: int  # of all the weights that are always resident
    expert_bytes: int
    largest_expert_bytes: int
    activation_bytes: int  # per token of a forward pass

    def get_states(self, kind: StateKind) -> tuple[StateSpec, ...]:
        return tuple(state for state in self.states if state.kind == kind)

    def get_nodes(self, skipped_expert_layers: int = 0) -> list[NodeFacts]:
        """The nodes that a provider's constraints apply to."""
        return [*self.experts[skipped_expert_layers:], *self.attention, *self.dense, *self.linear_attention]

    def check_is_language_model(self) -> None:
        if "input_ids" not in self.inputs or not self.vocabulary_size:
            raise InputError("The graph lacks `input_ids` or `logits`. Name a language model's directory.")
        if unknown := [name for name in self.inputs if name not in TOKEN_INPUTS]:
            raise InputError(f"Cannot fill the graph's input `{unknown[0]}`. Export it with `qmoe export`.")
