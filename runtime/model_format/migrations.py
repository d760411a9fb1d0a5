"""Derives a ModelSpec from a graph and its config. No other part of the runtime infers anything from names.

An export records the result. It is derived at load time only for exports without that record, for edited
graphs and for other tools' directories.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...custom_ops.native.provider import IN_PLACE
from .config_files import ORIGINAL_LENGTH, get_rope_configs
from .graph_metadata import GraphMetadata, NodeInfo, TensorInfo
from .nodes import (
    LINEAR_ATTENTION_OPERATORS,
    PAST_KEY,
    AttentionNode,
    ExpertsNode,
    describe_attention,
    describe_dense,
    describe_experts,
    describe_linear_attention,
    get_attributes,
)
from .spec import TOKEN_INPUTS, ModelSpec, ModelTask, RopeSpec, StateKind, StateSpec

_DTYPE_NAMES = {7: "int64", 10: "float16"}  # by TensorProto.DataType; the default is float32
# A forward pass holds about this many tensors of the widest layer's width, and of the hidden size.
_WIDEST_TENSOR_COUNT, _HIDDEN_TENSOR_COUNT = 4, 5
# The approximate LM head has a 4-bit code and a fraction of a scale for each weight of an 8-bit head.
_APPROXIMATE_HEAD_BYTES_PER_WEIGHT = 0.57


def derive_spec(
    source: Path | bytes,
    config: Mapping[str, Any] = {},
    head_size: int | None = None,
    task: ModelTask = ModelTask.GENERATION,
) -> ModelSpec:
    """`head_size` is for graphs from onnxruntime-genai's builder, which leaves that cache axis symbolic."""
    graph = GraphMetadata(source)
    for name, tensor in graph.inputs.items():
        if tensor.shape[2:] == (None, None):
            graph.inputs[name] = tensor._replace(shape=(*tensor.shape[:-1], head_size))
    attention = tuple(
        replace(describe_attention(node), owns_cache=_has_cache_input(node, graph))
        for node in graph.get_nodes("GroupQueryAttention")
    )
    expert_nodes, dense_nodes = graph.get_nodes("QMoE"), graph.get_nodes("MatMulNBits")
    experts = tuple(map(describe_experts, expert_nodes))
    # Only expert weights in a weight file can be loaded on demand.
    layers = [
        ({tensor.name: tensor.nbytes for tensor in node.inputs if tensor and tensor.external_data}, facts)
        for node, facts in zip(expert_nodes, experts, strict=True)
        if facts.experts
    ]
    expert_bytes = sum({name: size for sizes, _ in layers for name, size in sizes.items()}.values())
    weight_bytes = sum(tensor.nbytes for tensor in graph.initializers.values())
    states = _derive_states(graph)
    not_inputs = {state.past for state in states} | (graph.initializers.keys() - TOKEN_INPUTS)
    logits = graph.outputs.get("logits", TensorInfo("logits"))
    return ModelSpec(
        task=task,
        inputs=tuple(name for name in graph.inputs if name not in not_inputs),
        vocabulary_size=(logits.shape[-1] or config.get("vocab_size", 0)) if logits.shape else 0,
        logits_dtype=_DTYPE_NAMES.get(logits.dtype, "float32"),
        states=states,
        rope=_derive_rope(config),
        attention=attention,
        experts=experts,
        dense=tuple(dict.fromkeys(map(describe_dense, dense_nodes))),
        linear_attention=tuple(map(describe_linear_attention, graph.get_nodes(*LINEAR_ATTENTION_OPERATORS))),
        dense_bytes=weight_bytes - expert_bytes + _estimate_approximate_head_bytes(dense_nodes),
        expert_bytes=expert_bytes,
        largest_expert_bytes=max(
            (sum(sizes.values()) // facts.experts for sizes, facts in layers), default=0
        ),
        activation_bytes=_estimate_activation_bytes(dense_nodes, attention, experts),
    )


def _derive_states(graph: GraphMetadata) -> tuple[StateSpec, ...]:
    in_place, states = graph.metadata.get(IN_PLACE, "").split(","), []
    for past, tensor in graph.inputs.items():
        present = past.replace("past_key_values", "present").replace("past", "present")
        if present == past or present not in graph.outputs:
            continue
        if None not in tensor.shape[1:]:
            kind = StateKind.RECURRENT
        else:
            kind = StateKind.KV_CACHE if past.endswith((".key", ".value")) else StateKind.INDEXER_CACHE
        dtype = _DTYPE_NAMES.get(tensor.dtype, "float32")
        states.append(StateSpec(past, present, kind, dtype, tensor.shape[1:], past in in_place))
    return tuple(states)


def _derive_rope(config: Mapping[str, Any]) -> RopeSpec:
    max_length = config.get("max_position_embeddings")
    for rope_type, rope in get_rope_configs(config):
        if rope_type in ("longrope", "su"):
            return RopeSpec(config.get(ORIGINAL_LENGTH) or rope.get(ORIGINAL_LENGTH) or max_length)
        if rope_type == "dynamic":
            return RopeSpec(max_length, is_dynamic=True)
    return RopeSpec()


def _has_cache_input(attention: NodeInfo, graph: GraphMetadata) -> bool:
    """False for a layer that reads another layer's cache."""
    return any(past and past.name in graph.inputs for past in attention.inputs[PAST_KEY : PAST_KEY + 1])


def _estimate_approximate_head_bytes(dense_nodes: list[NodeInfo]) -> int:
    heads = [get_attributes(node) for node in dense_nodes if node.outputs == ["logits"]]
    weight_count = sum(head.get("N", 0) * head.get("K", 0) for head in heads if head.get("bits") == 8)
    return int(weight_count * _APPROXIMATE_HEAD_BYTES_PER_WEIGHT)


def _estimate_activation_bytes(
    dense_nodes: list[NodeInfo], attention: tuple[AttentionNode, ...], experts: tuple[ExpertsNode, ...]
) -> int:
    hidden_size = max((layer.hidden_size for layer in experts), default=0)
    widths = [get_attributes(node).get("N", 0) for node in dense_nodes if node.outputs != ["logits"]]
    widths += [layer.heads * layer.head_size for layer in attention if layer.owns_cache]
    inner_size = max((layer.top_k * layer.expert_size * layer.bits // 8 for layer in experts), default=0)
    widest = max([hidden_size, *widths])
    return 4 * (_WIDEST_TENSOR_COUNT * widest + _HIDDEN_TENSOR_COUNT * hidden_size + inner_size)
