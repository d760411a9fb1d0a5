"""Recognise grouped top-k routers by running them on random logits, whatever their code looks like."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import onnxruntime

from ....custom_ops.graph.builder import GraphBuilder
from ....custom_ops.graph.domains import OPSET
from ....custom_ops.graph.passes import get_ancestors
from ....custom_ops.schemas.router import RouterSpec, define_router, make_router_node
from ..specs import EMBEDDING, EXPERTS, LINEAR, PARAMETER, TOKEN_ZEROS, ExpertSpec
from ..values import (
    BATCH,
    FLOAT,
    SEQUENCE_WIDE,
    TOKENS,
    add_reshape,
    get_constant,
    get_features,
    get_operands,
    get_scalar,
)

PROBE_TOKENS = 64
LOGIT_SPREADS = (0.3, 100.0)  # from nearly flat scores to logits beyond any clamp
BIAS_SPREAD = 0.3
NEGATIVE_BIAS = -2.0  # makes every biased score negative, which exposes groups that are masked with zero
TOLERANCE = 2e-5  # allows for the tiny constants that routers add before dividing
NEGLIGIBLE_WEIGHT = 1e-6
_SOURCES = frozenset({LINEAR, PARAMETER, EMBEDDING, TOKEN_ZEROS})


def fuse_routers(graph: ir.Graph) -> None:
    """Keep routers' matrices float, and describe each router of the grouped form by a `RouterSpec`."""
    for node in [node for node in graph if node.op_type == EXPERTS]:
        spec: ExpertSpec = node.meta["spec"]
        _, indices, weights = get_operands(node)
        routing = get_ancestors([indices, weights], stop=_SOURCES)
        products, biases = ([n for n in routing if n.op_type == op] for op in (LINEAR, PARAMETER))
        for product in products:
            product.meta["spec"] = replace(product.meta["spec"], keep_float=True)
        sources = [n.outputs[0] for n in products + biases]
        if len(products) != 1 or len(biases) > 1 or get_features(indices) != (spec.k,):
            continue
        if any(
            routing_node.meta.get(SEQUENCE_WIDE) for routing_node in routing
        ):  # a capacity, which a probe may not reach
            continue
        if all(np.prod(get_features(value)) == spec.count for value in sources):
            traced = _TracedRouter.extract([n for n in graph if n in routing], sources, [indices, weights])
            if router := traced and _match_router(traced, spec.count, spec.k):
                node.meta["spec"] = replace(spec, router=router)
                node.replace_input_with(1, sources[0])
                node.replace_input_with(
                    2, add_reshape(GraphBuilder(graph), sources[1], [spec.count]) if biases else None
                )


@dataclass(frozen=True)
class _TracedRouter:
    """A router as a model of its own, from `logits` and perhaps `bias` to indices and weights."""

    model: bytes
    has_bias: bool
    selections: tuple[tuple[int, int], ...]  # for each top-k in it: how many it picks, and out of how many

    @staticmethod
    def extract(
        nodes: list[ir.Node], sources: list[ir.Value], results: list[ir.Value]
    ) -> "_TracedRouter | None":
        builder, count = GraphBuilder(), int(np.prod(get_features(sources[0])))
        copies = {sources[0]: builder.add_input("logits", FLOAT, [BATCH, TOKENS, count])}
        for bias in sources[1:]:
            copies[bias] = builder.op(
                "Reshape", builder.add_input("bias", FLOAT, [count]), get_features(bias)
            )
        for node in (node for node in nodes if node.outputs[0] not in copies):
            if node.op_type == TOKEN_ZEROS:
                shape = builder.op("Shape", copies[sources[0]], end=2)
                copies[node.outputs[0]] = builder.op("Expand", 0.0, shape)
                continue
            if node.domain or any(x not in copies and get_constant(x) is None for x in get_operands(node)):
                return None
            inputs = [copies[x] if x in copies else get_constant(x) for x in node.inputs]
            copy = builder.add_node(node.op_type, *inputs, outputs=len(node.outputs), **node.attributes)
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        builder.graph.outputs.extend(copies[value] for value in results)
        top_k_nodes = [node for node in nodes if node.op_type == "TopK"]
        selections = [
            (int(get_scalar(top.inputs[1]) or 0), get_features(get_operands(top)[0])[-1])
            for top in top_k_nodes
        ]
        return _TracedRouter(_serialize(builder), len(sources) > 1, tuple(selections))


@functools.lru_cache(maxsize=16)  # a model's layers repeat a few routers
def _match_router(traced: _TracedRouter, experts: int, k: int) -> RouterSpec | None:
    random = np.random.default_rng(0)
    spreads = np.geomspace(*LOGIT_SPREADS, PROBE_TOKENS)[:, None]
    logits = (random.standard_normal((PROBE_TOKENS, experts)) * spreads).astype(np.float32)
    bias = (random.standard_normal(experts) * BIAS_SPREAD).astype(np.float32)
    biases = [bias, bias + NEGATIVE_BIAS] if traced.has_bias else [bias * 0]

    session, expected = _open_session(traced.model), np.zeros((len(biases), *logits.shape), np.float32)
    for index, bias in enumerate(biases):
        feeds = {"logits": logits[None]} | ({"bias": bias} if traced.has_bias else {})
        indices, values = (np.reshape(array, (PROBE_TOKENS, k)) for array in session.run(None, feeds))  # pyright: ignore
        np.put_along_axis(expected[index], indices, values, 1)

    for spec in _iterate_candidates(traced, experts, k):
        actual = np.stack([_route(spec, logits, bias) for bias in biases])
        routed = actual.sum(-1) > NEGLIGIBLE_WEIGHT
        scale = float(f"{np.median(expected.sum(-1)[routed] / actual.sum(-1)[routed]):.6g}")
        if np.allclose(actual * scale, expected, TOLERANCE, NEGLIGIBLE_WEIGHT):
            return replace(spec, scale=scale)
    return None


def _iterate_candidates(traced: _TracedRouter, experts: int, k: int) -> Iterator[RouterSpec]:
    groupings = [(1, 1, 1)] + [
        (groups, selected, top)
        for (selected, groups), top in itertools.product(traced.selections, (1, 2))
        if selected < groups and experts % groups == 0 and experts // groups >= max(top, k / selected)
    ]
    for grouping, scoring, normalize in itertools.product(groupings, ("softmax", "sigmoid"), (True, False)):
        yield RouterSpec(k, scoring, *grouping, normalize)


def _route(spec: RouterSpec, logits: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Every expert's weight for every token, as QMoE would apply it."""
    builder = GraphBuilder()
    node = make_router_node(
        spec, builder.add_input("logits", FLOAT, logits.shape), builder.add_constant(bias)
    )
    builder.graph.append(node)
    builder.graph.outputs.extend([builder.op("Mul", builder.op("Softmax", node.outputs[0]), node.outputs[1])])
    model = _serialize(builder, define_router(spec, OPSET))
    return np.asarray(_open_session(model).run(None, {"logits": logits})[0])


def _serialize(builder: GraphBuilder, *functions: ir.Function) -> bytes:
    return ir.to_proto(builder.build_model(*functions)).SerializeToString()


def _open_session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
