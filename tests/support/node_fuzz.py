"""Damages valid nodes of each operator at random, and loads and runs them on a given library.

    python node_fuzz.py LIBRARY ROUNDS

Each must run or raise; a sanitizer ends the process on anything else. Prints, for each operator, how many
ran and how many our own checks refused.
"""

import json
import sys
from collections import Counter

import numpy as np
import onnx_ir as ir
import onnxruntime
from attention_cases import Layer
from layer_cases.calls import index_scores, make_program_model
from layer_cases.preambles import attention_lengths, place_tokens, rotary_tables
from layer_cases.recurrences import CASES
from moe_cases import Case, Projection, make_matmul_model, session_options
from qmoe.custom_ops.graph.single_node import GraphInput, build_single_node_model, serialize_model
from qmoe.custom_ops.schemas.router import RouterSpec, build_router_model

EDGES = [-(2**31), -2, -1, 0, 1, 2, 3, 4, 7, 8, 16, 32, 48, 64, 1000, 2**31 - 1]
TYPES = [np.float32, np.float16, np.uint8, np.int32, np.int64]
ROW_PROGRAM = """input 2 37
weight 37
scratch 2
scratch 74
output 2 37
dot 2 37  2 0 1 0  0 0 37 1  1 0 0 1
sigmoid 2 37  3 0 1 2  0 0 37 1
mul 2 37  4 0 37 1  3 0 37 1  2 0 1 0"""


def draw_bool(rng):
    return bool(rng.integers(2))


def experts(rng):
    fp4 = rng.random() < 0.2
    case = Case(
        hidden=64,
        inner=32,
        experts=3,
        bits=(4, 4, 4) if fp4 else tuple(rng.choice([4, 8], 3).tolist()),
        block=32 if fp4 else int(rng.choice([0, 16, 32])),
        bias=draw_bool(rng),
        zero_points=draw_bool(rng) and not fp4,
        fp4=fp4,
        fusion=int(rng.integers(fp4, 3)),
        mixing=draw_bool(rng),
        level=4 * draw_bool(rng),
    )
    return case.model(), case.feeds(rng.choice([1, 9, 70]))


def dense(rng):
    bits = int(rng.choice([4, 8]))
    weights = Projection(
        rng, (1, 21, 80), bits, 32, np.float32, bias_type=np.float32, zero_points=draw_bool(rng)
    )
    return make_matmul_model(weights, bits, 32, 4 * draw_bool(rng)), {
        "input": np.ones((2, 5, 80), np.float32)
    }


def attention(rng):
    switches = {name: draw_bool(rng) for name in ("packed", "positions", "sinks", "query_lengths")}
    layer = Layer(rotary_dim=16 * draw_bool(rng), window=int(rng.choice([-1, 4])), **switches)
    steps = [([0, 0], 20), ([9], 3), ([600, 4], 1)]
    return layer.model(), layer.case(*steps[rng.integers(len(steps))])[0]


def router(rng):
    spec = RouterSpec(3, "sigmoid", groups=4, kept_groups=2, group_top=int(rng.integers(1, 3)))
    return build_router_model(spec, np.zeros(24, np.float32)), {"logits": rng.random((5, 24), np.float32)}


def norm(rng):
    inputs = [GraphInput("input"), GraphInput("skip"), np.ones(37, np.float32)]
    feeds = {"input": rng.random((2, 3, 37), np.float32), "skip": rng.random((2, 3, 37), np.float32)}
    return build_single_node_model("SkipSimplifiedLayerNormalization", inputs, {"epsilon": 0.1}), feeds


def recurrence(rng):
    case, tokens = CASES[rng.integers(len(CASES))], int(rng.choice([1, 20]))
    return case.model(), case.feeds([tokens, 1], tokens, [0, 3])


def preamble(rng):
    return [place_tokens, attention_lengths, rotary_tables][rng.integers(3)](rng)


def indexer(rng):
    return index_scores(rng, draw_bool(rng))


def row_program(rng):
    """Its text may have a wrong number already."""
    words = ROW_PROGRAM.split(" ")
    if draw_bool(rng):
        words[rng.choice([i for i, word in enumerate(words) if word.isdigit()])] = str(rng.choice(EDGES))
    feeds = {"x": rng.random((2, 3, 74), np.float32), "gain": rng.random(37, np.float32)}
    return make_program_model(" ".join(words), feeds), feeds


def damage_array(rng, array):
    shape = list(array.shape) or [1]
    axis = rng.integers(len(shape))
    match rng.integers(5):
        case 0:
            return array.astype(TYPES[rng.integers(len(TYPES))])
        case 1:
            values = EDGES if array.dtype.kind == "i" else [np.nan, np.inf, -np.inf, 3e38]
            return np.where(rng.random(array.shape) < 0.5, rng.choice(values), array).astype(array.dtype)
        case 2:
            shape.pop(axis) if draw_bool(rng) else shape.insert(axis, 1)
        case _:
            size = shape[axis]
            shape[axis] = rng.choice([0, 1, size // 2, max(size - 1, 0), size + 1, size * 2])
    return np.resize(array, shape)


def damage(rng, model, feeds):
    (node,) = model.graph
    index = int(rng.choice([i for i, value in enumerate(node.inputs) if value is not None] or [0]))
    value, draw = node.inputs[index], rng.random()
    integers = [name for name, item in node.attributes.items() if item.type == ir.AttributeType.INT]
    if draw < 0.3 and integers:
        name = str(rng.choice(integers))
        node.attributes[name] = ir.AttrInt64(name, int(rng.choice([*EDGES, 2**62])))
    elif draw > 0.9 or value is None:
        node.replace_input_with(index, None)
    else:
        array = damage_array(rng, feeds[value.name] if value.name in feeds else value.const_value.numpy())
        if value.name in feeds:
            feeds[value.name] = array
        else:
            value.const_value, value.shape = ir.tensor(array, name=value.name), ir.Shape(array.shape)
        value.type = ir.TensorType(ir.tensor(array).dtype)


def outcome(library, model, feeds):
    options = session_options()
    options.enable_cpu_mem_arena = False  # so that each output has a sanitizer's margins
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.register_custom_ops_library(library)
    serialized = serialize_model(model)
    try:
        onnxruntime.InferenceSession(serialized, options, enable_fallback=0).run(None, feeds)
    except Exception as error:
        return "refused" if f"qmoe {model.graph.name}" in str(error) else "not ours"
    return "ran"


MAKERS = [dense, router, norm, row_program, indexer, *[experts, attention, recurrence, preamble] * 2]


def main(library, rounds):
    counts = {}
    for number in range(int(rounds)):
        print(number, file=sys.stderr)  # the seed of a crash
        rng = np.random.default_rng(number)
        model, feeds = MAKERS[number % len(MAKERS)](rng)
        with np.errstate(all="ignore"):
            for _ in range(rng.integers(1, 4)):
                damage(rng, model, feeds)
        counts.setdefault(model.graph.name, Counter())[outcome(library, model, feeds)] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
