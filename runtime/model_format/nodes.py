"""The properties of the nodes that some execution provider supports only in part."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

if TYPE_CHECKING:
    import onnx_ir as ir

    from .graph_metadata import NodeInfo, TensorInfo

Node: TypeAlias = "ir.Node | NodeInfo"

# Indices of QMoE's inputs.
_FC1, _FC2, _FC3, ROUTER_WEIGHTS = 2, 5, 8, 14
_ZERO_POINTS = slice(11, 14)
# Indices of GroupQueryAttention's inputs.
PAST_KEY, PAST_VALUE, LAST_POSITIONS, TOTAL_LENGTH, COSINES, SINES, BIAS, SINKS = 3, 4, 5, 6, 7, 8, 10, 11
# Where a GPU graph computes a value divided by a power of two, the exact value's name has this suffix.
UNSCALED = ".unscaled"
# The second is qmoe's function around the first. Its own module imports onnx-ir, so the name is repeated.
LINEAR_ATTENTION_OPERATORS = ("LinearAttention", "LinearRecurrence")
_FLOAT = 1  # TensorProto.FLOAT


@dataclass(frozen=True)
class ExpertsNode:
    """One QMoE node. Sizes are 0 where its weights are not constants."""

    operator: ClassVar = "QMoE"
    experts: int
    top_k: int
    hidden_size: int
    expert_size: int
    bits: int
    block_size: int  # 0 for a scale per row
    activation: str
    swiglu_fusion: int
    quant_type: str
    normalizes: bool
    sparse_mixer: bool
    limit_after_activation: bool
    prepacked: int | None  # None leaves the layout to the provider
    name: str
    has_zero_points: bool
    has_fc3: bool
    has_router_weights: bool
    is_float32: bool


@dataclass(frozen=True)
class AttentionNode:
    """One GroupQueryAttention node."""

    operator: ClassVar = "GroupQueryAttention"
    heads: int
    kv_heads: int
    head_size: int  # 0 if the cache's shape is symbolic
    is_packed: bool  # queries, keys and values are one input
    rotates: bool
    has_bias: bool
    has_sinks: bool
    window: int = 0  # the sliding window in tokens; 0 for none
    is_latent: bool = False  # one tensor is both the keys and the values
    owns_cache: bool = True  # False if it reads another layer's cache


@dataclass(frozen=True)
class DenseNode:
    """One MatMulNBits node."""

    operator: ClassVar = "MatMulNBits"
    bits: int
    block_size: int


@dataclass(frozen=True)
class LinearAttentionNode:
    operator: ClassVar = "LinearAttention"
    key_size: int
    value_size: int


NodeFacts = ExpertsNode | AttentionNode | DenseNode | LinearAttentionNode


def describe_nodes(nodes: Iterable[Node]) -> list[NodeFacts]:
    """Omits the operators that no provider constrains."""
    return [_DESCRIBERS[node.op_type](node) for node in nodes if node.op_type in _DESCRIBERS]


def describe_experts(node: Node) -> ExpertsNode:
    attributes, inputs = get_attributes(node), [*node.inputs, *[None] * ROUTER_WEIGHTS]
    bits, down_shape = attributes.get("expert_weight_bits", 4), _get_shape(inputs[_FC2])
    expert_count, hidden_size, row_bytes = down_shape if len(down_shape) == 3 else (0, 0, 0)
    return ExpertsNode(
        name=node.name or str(inputs[_FC1] and inputs[_FC1].name),
        experts=expert_count,
        top_k=attributes.get("k", 1),
        hidden_size=hidden_size,
        expert_size=row_bytes * 8 // max(bits, 1),
        bits=bits,
        block_size=attributes.get("block_size", 0),
        activation=attributes.get("activation_type", "relu"),
        swiglu_fusion=attributes.get("swiglu_fusion", 0),
        quant_type=attributes.get("quant_type", "int"),
        normalizes=bool(attributes.get("normalize_routing_weights")),
        sparse_mixer=bool(attributes.get("use_sparse_mixer")),
        limit_after_activation=bool(attributes.get("swiglu_limit_after_activation")),
        prepacked=attributes.get("weights_prepacked"),
        has_zero_points=any(inputs[_ZERO_POINTS]),
        has_fc3=inputs[_FC3] is not None,
        has_router_weights=inputs[ROUTER_WEIGHTS] is not None,
        is_float32=inputs[0] is not None and inputs[0].dtype == _FLOAT,
    )


def describe_attention(node: Node) -> AttentionNode:
    attributes, inputs = get_attributes(node), [*node.inputs, *[None] * SINKS]
    rotates = bool(attributes.get("do_rotary"))
    return AttentionNode(
        heads=attributes.get("num_heads", 0),
        kv_heads=attributes.get("kv_num_heads", 0),
        head_size=(_get_shape(inputs[PAST_KEY]) or (0,))[-1],
        is_packed=inputs[1] is None,
        rotates=rotates,
        has_bias=inputs[BIAS] is not None,
        has_sinks=inputs[SINKS] is not None,
        window=max(attributes.get("local_window_size", 0), 0),
        is_latent=inputs[1] is not None and inputs[1] == inputs[2] and not rotates,
    )


def describe_dense(node: Node) -> DenseNode:
    attributes = get_attributes(node)
    return DenseNode(attributes.get("bits", 4), attributes.get("block_size", 0))


def describe_linear_attention(node: Node) -> LinearAttentionNode:
    state = [*node.inputs, *[None] * 4][3 if node.op_type == "LinearAttention" else 0]
    return LinearAttentionNode(*(0, 0, *_get_shape(state))[-2:])


def get_attributes(node: Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _get_shape(value: "ir.Value | TensorInfo | None") -> tuple[int, ...]:
    """A symbolic axis has size 0."""
    shape = None if value is None else value.shape
    return tuple(size if isinstance(size, int) else 0 for size in shape or ())


_DESCRIBERS = {
    "QMoE": describe_experts,
    "GroupQueryAttention": describe_attention,
    "MatMulNBits": describe_dense,
} | dict.fromkeys(LINEAR_ATTENTION_OPERATORS, describe_linear_attention)
