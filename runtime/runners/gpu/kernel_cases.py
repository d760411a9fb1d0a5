"""For each kind of node in a graph, a small node with the same attributes, and its expected output."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ....custom_ops.formats.quantized_matrix import BITS, BLOCK_SIZES, QuantizedMatrix
from ....custom_ops.graph.single_node import GraphInput, build_single_node_model
from ....custom_ops.schemas import reference
from ....custom_ops.schemas.experts import Activation
from ....custom_ops.schemas.router import ROUTER, RouterSpec, build_router_model
from ...model_format.nodes import describe_attention, describe_experts
from .graph.editing import get_input
from .graph.norms import RESIDUAL_NORM
from .graph.routers import GROUP_ROUTER

Arrays = dict[str, np.ndarray]
WIDTH = 256  # of every matrix: whole tiles in any kernel
CACHED_TOKENS, CACHE_SIZE, DEFAULT_HEAD_SIZE = 21, 64, 64
# Relative errors. WebGPU sums in fp16 and reaches 0.02; TF32 in place of fp32 would give 3e-4.
FP16_TOLERANCE, FP32_TOLERANCE = 0.04, 5e-5
_UNCHECKED = ("K", "N", "factor", "alpha", "scale")  # sizes and factors, which may differ in every layer


@dataclass(frozen=True)
class KernelCase:
    model: ir.Model
    feeds: Callable[[int], Arrays]  # for a number of tokens
    # The first output. Without it, the reference is ONNX Runtime's CPU kernel.
    expected: Callable[[Arrays], np.ndarray] | None
    tolerance: float = FP16_TOLERANCE
    result: Callable[[list[np.ndarray]], np.ndarray] = lambda outputs: outputs[0]
    in_place: Mapping[str, str] = field(default_factory=dict)  # outputs that are written into an input


def build_cases(nodes: Iterable[ir.Node]) -> list[tuple[str, KernelCase]]:
    """(operator, case) pairs. Nodes that differ only in their weights and sizes share a case."""
    kinds = {_get_signature(node): node for node in nodes if node.op_type in _CASE_BUILDERS}
    cases = (
        (node.op_type, _CASE_BUILDERS[node.op_type](node, np.random.default_rng(0)))
        for node in kinds.values()
    )
    return [(operator, case) for operator, case in cases if case]


def _get_signature(node: ir.Node) -> tuple[Any, ...]:
    attributes = {name: value for name, value in _get_attributes(node).items() if name not in _UNCHECKED}
    return node.op_type, repr(attributes), *(value is None for value in node.inputs)


def _get_attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _copy_node(node: ir.Node, inputs: list[Any], outputs: int = 1, **changes: Any) -> ir.Model:
    return build_single_node_model(
        node.op_type, inputs, _get_attributes(node) | changes, outputs, node.domain
    )


def _draw_normal(random: np.random.Generator, dtype: Any, *shape: int) -> np.ndarray:
    return random.standard_normal(shape).astype(dtype)


def _draw_matrix(
    random: np.random.Generator, rows: tuple[int, ...], bits: int, block: int
) -> QuantizedMatrix:
    """Half of the scales are negative, as in qmoe's exports."""
    codes = random.integers(256, size=(*rows, WIDTH * bits // 8), dtype=np.uint8)
    scales = random.uniform(0.1, 0.3, (*rows, WIDTH // block)) * random.choice(
        [-1, 1], (*rows, WIDTH // block)
    )
    return QuantizedMatrix(codes, (scales / 2**bits).astype(np.float16), bits, block)


def _build_quantized_matmul_case(node: ir.Node, random: np.random.Generator) -> KernelCase | None:
    bits, block = node.attributes.get_int("bits", 4), node.attributes["block_size"].as_int()
    if bits not in BITS or block not in BLOCK_SIZES:
        return None
    matrix = _draw_matrix(random, (WIDTH,), bits, block)
    codes = matrix.packed.reshape(WIDTH, WIDTH // block, -1)
    return KernelCase(
        _copy_node(node, [GraphInput("x", np.float16), codes, matrix.scales], K=WIDTH, N=WIDTH),
        lambda tokens: {"x": _draw_normal(random, np.float16, 1, tokens, WIDTH)},
        lambda feeds: feeds["x"].astype(np.float64) @ matrix.dequantize().T,
    )


def _build_float_matmul_case(node: ir.Node, random: np.random.Generator) -> KernelCase:
    matrix = _draw_normal(random, np.float32, WIDTH, WIDTH)
    alpha = node.attributes.get_float("alpha", 1.0)
    applied = alpha * (matrix.T if node.attributes.get_int("transB") else matrix)
    return KernelCase(
        _copy_node(node, [GraphInput("x"), matrix]),
        lambda tokens: {"x": _draw_normal(random, np.float32, tokens, WIDTH)},
        lambda feeds: feeds["x"].astype(np.float64) @ applied,
        FP32_TOLERANCE,
    )


def _build_experts_case(node: ir.Node, random: np.random.Generator) -> KernelCase | None:
    facts, attributes = describe_experts(node), node.attributes
    is_portable = facts.quant_type == "int" and facts.prepacked == 0 and facts.swiglu_fusion < 2
    if facts.bits not in BITS or facts.block_size not in BLOCK_SIZES or not is_portable or facts.sparse_mixer:
        return None
    activation = Activation(
        facts.activation,  # pyright: ignore[reportArgumentType]
        attributes.get_float("activation_alpha", 1.0),
        attributes.get_float("activation_beta", 0.0),
        attributes.get_float("swiglu_limit"),
        facts.limit_after_activation,
    )
    count, inputs, layers = (
        facts.top_k + 2,
        [GraphInput("x", np.float16), GraphInput("logits", np.float16)],
        [],
    )
    for rows, bias_index in ((WIDTH * (1 + activation.gated), 4), (WIDTH, 7)):
        matrix, has_bias = (
            _draw_matrix(random, (count, rows), facts.bits, facts.block_size),
            get_input(node, bias_index),
        )
        bias = _draw_normal(random, np.float16, count, rows) * np.float16(has_bias is not None)
        inputs += [matrix.packed, matrix.scales, None if has_bias is None else bias]
        layers.append((matrix.dequantize(), bias))
    (up, up_bias), (down, down_bias) = layers

    def run_expert(index: int, x: np.ndarray) -> np.ndarray:
        inner = x @ up[index].T + up_bias[index]
        pair = (inner[:, 0::2], inner[:, 1::2]) if activation.gated else (inner, None)
        return reference.activate(activation, *pair) @ down[index].T + down_bias[index]

    def feeds(tokens: int) -> Arrays:
        logits = random.permuted(np.tile(np.linspace(-1, 1, count), (tokens, 1)), axis=1)  # with no ties
        spread = np.float16((activation.limit or 1) / 2)  # so that some values are clamped
        return {
            "x": _draw_normal(random, np.float16, tokens, WIDTH) * min(spread, 4),
            "logits": logits.astype(np.float16),
        }

    def expected(values: Arrays) -> np.ndarray:
        routes = reference.route(values["logits"], facts.top_k, normalize=facts.normalizes)
        return reference.mix_experts(values["x"], *routes, run_expert)

    return KernelCase(_copy_node(node, inputs), feeds, expected)


def _build_router_case(node: ir.Node, random: np.random.Generator) -> KernelCase:
    if node.op_type == ROUTER:
        spec = RouterSpec.from_node(node)
    else:
        names = ("n_group", "topk_group", "group_topk")
        groups, selected_groups, top = (node.attributes[name].as_int() for name in names)
        spec = RouterSpec(node.attributes["top_k"].as_int(), "sigmoid", groups, selected_groups, top)
    experts = spec.groups * max(-(-2 * spec.k // spec.kept_groups), 2)
    bias = random.normal(-2, 1 / 8, experts).astype(np.float32)  # so that a mask of zeros would show

    def expected(feeds: Arrays) -> np.ndarray:
        weights = np.zeros(feeds["logits"].shape)
        np.put_along_axis(weights, *reference.route_grouped(spec, feeds["logits"], bias), 1)
        return weights

    return KernelCase(
        build_router_model(spec, bias)
        if node.op_type == ROUTER
        else _copy_node(node, [GraphInput("logits"), bias]),
        lambda tokens: {"logits": _draw_normal(random, np.float32, tokens, len(bias))},
        expected,
        1e-3,
        lambda outputs: reference.softmax(outputs[0]) * (outputs[1] if outputs[1:] else 1),
    )


def _build_norm_case(node: ir.Node, random: np.random.Generator) -> KernelCase:
    is_residual_norm, gain = node.op_type == RESIDUAL_NORM, _draw_normal(random, np.float32, WIDTH)
    branch, factor = np.float16 if is_residual_norm else np.float32, node.attributes.get_float("factor", 1.0)

    def expected(feeds: Arrays) -> np.ndarray:
        total = feeds["x"] + factor * feeds["y"].astype(np.float64)
        return (
            total / np.sqrt((total**2).mean(-1, keepdims=True) + node.attributes["epsilon"].as_float()) * gain
        )

    model = _copy_node(
        node, [GraphInput("x"), GraphInput("y", branch), gain], outputs=3 if is_residual_norm else 1
    )
    model.graph.outputs[0].type = model.graph.inputs[1].type
    return KernelCase(
        model,
        lambda tokens: {
            name: _draw_normal(random, dtype, 1, tokens, WIDTH)
            for name, dtype in (("x", np.float32), ("y", branch))
        },
        expected,
        2e-3,
    )


def _build_attention_case(node: ir.Node, random: np.random.Generator) -> KernelCase:
    facts, half = describe_attention(node), np.float16
    kv_heads, size = min(facts.kv_heads, 2), facts.head_size or DEFAULT_HEAD_SIZE
    heads = facts.heads // facts.kv_heads * kv_heads
    counts = {"q": heads + 2 * kv_heads} if facts.is_packed else {"q": heads, "k": kv_heads, "v": kv_heads}
    is_causal = node.attributes.get_int("causal", 1)
    angles, sinks = random.uniform(0, 6, (CACHE_SIZE, size // 2)), _draw_normal(random, half, heads)

    def feeds(tokens: int) -> Arrays:
        total = tokens + (CACHED_TOKENS if is_causal else 0)
        values = {name: _draw_normal(random, half, 1, tokens, count * size) for name, count in counts.items()}
        values |= {"last": np.array([total - 1], np.int32), "total": np.array(total, np.int32)}
        if is_causal:
            values |= {
                name: _draw_normal(random, half, 1, kv_heads, CACHE_SIZE, size) for name in ("keys", "values")
            }
        return values | ({"bias": _draw_normal(random, half, 1, 1, tokens, total)} if facts.has_bias else {})

    values = {name: GraphInput(name, array.dtype) for name, array in feeds(1).items()}
    tables = [f(angles).astype(half) if facts.rotates else None for f in (np.cos, np.sin)]
    inputs = [
        *map(values.get, ("q", "k", "v", "keys", "values", "last", "total")),
        *tables,
        None,
        values.get("bias"),
    ]
    # A model's own scale may be far larger, for inputs far smaller than these.
    changes = {"num_heads": heads, "kv_num_heads": kv_heads, "scale": size**-0.5}
    case = KernelCase(
        _copy_node(node, [*inputs, sinks if facts.has_sinks else None], 3, **changes), feeds, None
    )
    return replace(case, in_place={"output1": "keys", "output2": "values"}) if is_causal else case


def _build_linear_attention_case(node: ir.Node, random: np.random.Generator) -> KernelCase:
    past, heads = node.inputs[3], 2
    assert past is not None and past.shape is not None
    key_size, value_size = (int(str(size)) for size in past.shape[-2:])
    names = ["q", "k", "v", "past", "decay", "beta"][: len(node.inputs)]

    def feeds(tokens: int) -> Arrays:
        widths = {"q": key_size, "k": key_size, "v": value_size, "decay": 1, "beta": 1}
        values = {
            name: _draw_normal(random, np.float32, 1, tokens, heads * width) for name, width in widths.items()
        }
        values |= {
            "k": values["k"] / key_size**0.5,
            "decay": -np.abs(values["decay"]),
            "beta": reference.sigmoid(values["beta"]),
        }
        values["past"] = _draw_normal(random, np.float32, 1, heads, key_size, value_size)
        return {name: values[name] for name in names}

    model = _copy_node(node, [GraphInput(name) for name in names], 2, q_num_heads=heads, kv_num_heads=heads)
    return KernelCase(model, feeds, None, 5e-3)


_CASE_BUILDERS: dict[str, Callable[[ir.Node, np.random.Generator], KernelCase | None]] = {
    "MatMulNBits": _build_quantized_matmul_case,
    "MatMul": _build_float_matmul_case,
    "FusedMatMul": _build_float_matmul_case,
    "QMoE": _build_experts_case,
    ROUTER: _build_router_case,
    GROUP_ROUTER: _build_router_case,
    RESIDUAL_NORM: _build_norm_case,
    "SkipSimplifiedLayerNormalization": _build_norm_case,
    "GroupQueryAttention": _build_attention_case,
    "LinearAttention": _build_linear_attention_case,
}
