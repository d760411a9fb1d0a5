"""Traces the models that do not chat: classifiers, embedding models and encoder-decoders."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from transformers import PreTrainedConfig
from transformers.modeling_outputs import MoEModelOutput

from ...custom_ops.graph.builder import GraphBuilder
from ...runtime.model_format.file_names import CPU_GRAPH_FILE, DECODER_GRAPH_FILE, ENCODER_GRAPH_FILE
from ...runtime.model_format.spec import ModelTask
from ..architectures import get_architecture
from .forward_pass import build_meta_model, record_graph, run_decoder, wrap_token_integers
from .hooks.seq2seq import DecoderInputs, EncoderInputs
from .step import GraphInputs
from .values import BATCH, FLOAT, INT64, TOKENS, get_features

HIDDEN_STATES, LOGITS = "last_hidden_state", "logits"


class _StatelessInputs(GraphInputs):
    """A chat model's layers, run once on whole texts: every state starts empty, and none is an output."""

    def _declare_logits_positions(self) -> ir.Value:
        return self._builder.add_constant(np.zeros(0, np.int64))

    def declare_state_input(self, layer: int, kind: str, shape: Sequence[int | str]) -> ir.Value:
        op, sizes = self._builder.op, [size if isinstance(size, int) else 0 for size in shape]
        zeros = op("ConstantOfShape", op("Concat", op("Shape", self.input_ids, end=1), sizes, axis=0))
        zeros.shape, zeros.dtype = ir.Shape([BATCH, *shape]), FLOAT
        return zeros

    def declare_state_output(self, past: ir.Value, value: ir.Value) -> None:
        pass

    def select_last_token(self, pad_token: int | None) -> None:
        """As in transformers, that is the last one that is not the config's padding token."""
        op, (ids, is_real) = self._builder.op, self._builder.graph.inputs
        if pad_token is not None:
            is_real = op("Mul", is_real, op("Cast", op("Not", op("Equal", ids, pad_token)), to=INT64))
        last = op("ArgMax", op("CumSum", is_real, 1), axis=1)
        self.logits_indices = op("GatherElements", self.logits_indices, op("Unsqueeze", last, [2]), axis=1)


def trace_task(config: PreTrainedConfig, task: ModelTask) -> dict[str, ir.Graph]:
    """The graphs by file name, with the inputs and outputs that optimum's classes expect."""
    if task == ModelTask.SEQ2SEQ:
        return {ENCODER_GRAPH_FILE: _trace_encoder(config), DECODER_GRAPH_FILE: _trace_decoder(config)}
    return {
        CPU_GRAPH_FILE: _trace_encoder(config)
        if get_architecture(config).is_seq2seq
        else _trace_stateless(config, task)
    }


def _trace_stateless(config: PreTrainedConfig, task: ModelTask) -> ir.Graph:
    model, builder = build_meta_model(config), GraphBuilder()
    graph_inputs = _StatelessInputs(builder, model.get_input_embeddings().weight.shape[0])
    if task == ModelTask.EMBEDDING:
        return record_graph(
            model, builder, graph_inputs, lambda: run_decoder(model, graph_inputs)[0], HIDDEN_STATES, TOKENS
        )
    if task == ModelTask.TAGGING:
        return record_graph(
            model, builder, graph_inputs, lambda: run_decoder(model, graph_inputs).logits, LOGITS, TOKENS
        )
    graph_inputs.select_last_token(getattr(config, "pad_token_id", None))
    graph = record_graph(
        model,
        builder,
        graph_inputs,
        lambda: model.score(run_decoder(model.base_model, graph_inputs)[0]),
        "scores",
        "last",
    )
    scores = graph.outputs.pop()
    builder.add_output(builder.op("Squeeze", scores, [1]), LOGITS, FLOAT, [BATCH, *get_features(scores)])
    return graph


def _trace_encoder(config: PreTrainedConfig) -> ir.Graph:
    model, builder = build_meta_model(config), GraphBuilder()
    graph_inputs = EncoderInputs(builder)
    return record_graph(
        model,
        builder,
        graph_inputs,
        lambda: model.get_encoder()(wrap_token_integers(graph_inputs.input_ids))[0],
        HIDDEN_STATES,
        TOKENS,
    )


def _trace_decoder(config: PreTrainedConfig) -> ir.Graph:
    model, builder = build_meta_model(config), GraphBuilder()
    graph_inputs = DecoderInputs(builder, config.hidden_size)

    def forward() -> torch.Tensor:
        source: Any = graph_inputs.new_source
        encoded = MoEModelOutput(last_hidden_state=source)
        return model(
            encoder_outputs=encoded,
            decoder_input_ids=wrap_token_integers(graph_inputs.input_ids),
            use_cache=False,
        ).logits

    return record_graph(model, builder, graph_inputs, forward, LOGITS, TOKENS)
