"""The inputs and the attention of a model with an encoder and a decoder, under optimum's names.

Unlike in a chat model's graph, tokens stay where they are given, and masks hide the padding.
"""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from ....custom_ops.graph.builder import GraphBuilder
from ....custom_ops.graph.domains import ORT_DOMAIN
from ..step import PAST, PAST_TOKENS, PRESENT, TOTAL_TOKENS, GraphInputs
from ..tracing import TOKEN_COUNT, TracedTensor, get_tracer, to_onnx_value
from ..values import BATCH, FLOAT, INT64, TOKENS, mark_sequence_wide, set_features

Tensor = torch.Tensor
Layer = Callable[[Tensor], Tensor]
ATTENTION = "MultiHeadAttention"
SOURCE, SOURCE_MASK = "encoder_hidden_states", "encoder_attention_mask"
_SOURCE_TOKENS, _PAST_SOURCE_TOKENS = "source_tokens", "past_source_tokens"
_MASKED_SCORE = -1e30  # the score of a key that a query must not see; twice this is still finite
_END = 1 << 62


class EncoderInputs(GraphInputs):
    """It shares nothing with a chat model's inputs but what the tracer reads: `input_ids` and `positions`."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder, self.logits_indices = builder, None
        self.input_ids = builder.add_input("input_ids", INT64, [BATCH, TOKENS])
        self.key_mask = builder.op("Cast", self._declare_source(), to=ir.DataType.INT32)
        self.total = builder.op(
            "Add", self.past_length, builder.op("Gather", builder.op("Shape", self.input_ids), 1)
        )
        self._queries = builder.op("Range", self.past_length, self.total, 1)
        self.positions = mark_sequence_wide(
            builder.op("Expand", self._queries, builder.op("Shape", self.input_ids)), [], INT64
        )

    def _declare_source(self) -> ir.Value:
        """Returns the mask of the source's tokens."""
        return self._builder.add_input("attention_mask", INT64, [BATCH, TOKENS])

    @property
    def past_length(self) -> ir.Value:
        """How many tokens came before, in every row alike."""
        return self._builder.add_constant(0)

    @property
    def distances(self) -> ir.Value:
        """`[tokens, keys]`: how far each key lies after each query."""
        op = self._builder.op
        return op("Sub", op("Range", 0, self.total, 1), op("Unsqueeze", self._queries, [1]))

    def mask_padding(self, x: Tensor) -> Tensor:
        """`x[1, tokens, n]`, with zeros at the padding tokens."""
        op = self._builder.op
        mask = op("Unsqueeze", op("Cast", self.key_mask, to=FLOAT), [2])
        masked = op("Mul", to_onnx_value(x, flat=True), mask)
        return TracedTensor(mark_sequence_wide(masked, [x.shape[-1]]), x.shape, x.dtype)

    def attend_to_self(
        self,
        layer: int,
        x: Tensor,
        qkv: tuple[Layer, Layer, Layer],
        heads: int,
        scale: float,
        bias: Any = None,
    ) -> Tensor:
        """`bias` is `[1, heads, tokens, keys]`, and is added to the scores."""
        q, k, v = (project(x) for project in qkv)
        return _add_attention(
            q, to_onnx_value(k, flat=True), to_onnx_value(v, flat=True), heads, scale, self.key_mask, bias
        )


class DecoderInputs(EncoderInputs):
    """One graph serves every step. The first is given empty caches."""

    def __init__(self, builder: GraphBuilder, hidden_size: int) -> None:
        self._hidden_size = hidden_size
        self._caches = functools.cache(self._declare_caches)
        super().__init__(builder)

    def _declare_source(self) -> ir.Value:
        self.source = self._builder.add_input(SOURCE, FLOAT, [BATCH, _SOURCE_TOKENS, self._hidden_size])
        return self._builder.add_input(SOURCE_MASK, INT64, [BATCH, _SOURCE_TOKENS])

    def mask_padding(self, x: Tensor) -> Tensor:
        return x  # the decoder's tokens have no padding

    def _declare_caches(self, layer: int, side: str) -> list[ir.Value]:
        return [
            self._builder.add_input(f"{PAST}.{layer}.{side}.{kind}", FLOAT, []) for kind in ("key", "value")
        ]

    @property
    def past_length(self) -> ir.Value:
        return self._builder.op("Gather", self._builder.op("Shape", self._caches(0, "decoder")[0]), 2)

    @functools.cached_property
    def new_source(self) -> Tensor:
        """The source's tokens whose keys are not cached yet: all at the first step, and then none."""
        op = self._builder.op
        cached_length = op("Shape", self._caches(0, "encoder")[0], start=2, end=3)
        value = mark_sequence_wide(op("Slice", self.source, cached_length, [_END], [1]), [self._hidden_size])
        return TracedTensor(value, (1, TOKEN_COUNT, self._hidden_size), torch.float32)

    def attend_to_self(
        self,
        layer: int,
        x: Tensor,
        qkv: tuple[Layer, Layer, Layer],
        heads: int,
        scale: float,
        bias: Any = None,
    ) -> Tensor:
        op, (q, k, v) = self._builder.op, (project(x) for project in qkv)
        causal = op("Unsqueeze", op("Where", op("Greater", self.distances, 0), _MASKED_SCORE, 0.0), [0, 1])
        keys, values = self._extend(self._caches(layer, "decoder"), (k, v), heads, PAST_TOKENS, TOTAL_TOKENS)
        return _add_attention(
            q, keys, values, heads, scale, None, causal if bias is None else op("Add", bias, causal)
        )

    def attend_to_source(
        self, layer: int, x: Tensor, qkv: tuple[Layer, Layer, Layer], heads: int, scale: float
    ) -> Tensor:
        new = tuple(project(self.new_source) for project in qkv[1:])
        keys, values = self._extend(
            self._caches(layer, "encoder"), new, heads, _PAST_SOURCE_TOKENS, _SOURCE_TOKENS
        )
        return _add_attention(qkv[0](x), keys, values, heads, scale, self.key_mask, None)

    def _extend(
        self, pasts: list[ir.Value], new: tuple[Tensor, ...], heads: int, before: str, after: str
    ) -> list[ir.Value]:
        """Append to the caches, which are `[batch, heads, tokens, size]`."""
        builder, size, presents = self._builder, new[0].shape[-1] // heads, []
        for past, x in zip(pasts, new, strict=True):
            past.shape = ir.Shape([BATCH, heads, before, size])
            by_head = builder.op("Transpose", to_onnx_value(x, [heads, size]), perm=[0, 2, 1, 3])
            presents.append(builder.op("Concat", past, by_head, axis=2))
            builder.add_output(
                presents[-1], str(past.name).replace(PAST, PRESENT), FLOAT, [BATCH, heads, after, size]
            )
        return presents


def get_seq2seq_inputs() -> Any:
    """The `EncoderInputs` or `DecoderInputs` that is being traced."""
    return get_tracer().graph_inputs


def compute_cumulative_sum(x: Tensor) -> Tensor:
    """For each token, the sum of `x[1, tokens, n]` over its row up to and including it."""
    value = get_tracer().builder.op("CumSum", to_onnx_value(x, flat=True), 1)
    return TracedTensor(mark_sequence_wide(value, [x.shape[-1]]), x.shape, x.dtype)


def get_cached_count() -> Tensor:
    """How many tokens came before, as a float."""
    value = get_tracer().builder.op("Cast", get_seq2seq_inputs().past_length, to=FLOAT)
    return TracedTensor(set_features(value, [], tokens=False), (), torch.float32)


def _add_attention(
    q: Tensor, keys: ir.Value, values: ir.Value, heads: int, scale: float, key_mask: Any, bias: Any
) -> Tensor:
    inputs = [to_onnx_value(q, flat=True), keys, values, None, key_mask, *([] if bias is None else [bias])]
    settings = {"num_heads": heads, "scale": float(scale), "mask_filter_value": _MASKED_SCORE}
    output = get_tracer().builder.op(f"{ORT_DOMAIN}::{ATTENTION}", *inputs, **settings)
    return TracedTensor(mark_sequence_wide(output, [q.shape[-1]]), q.shape, q.dtype)
