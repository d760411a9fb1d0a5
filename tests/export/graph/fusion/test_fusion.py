"""PyTorch functions of one token, traced and fused, against PyTorch in float64."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from moe_cases import open_ort_session, session_options
from qmoe.custom_ops import create_session
from qmoe.custom_ops.graph.builder import GraphBuilder
from qmoe.custom_ops.graph.passes import remove_unused
from qmoe.custom_ops.graph.single_node import serialize_model
from qmoe.custom_ops.native.provider import get_node_placements
from qmoe.export.graph.fusion import fuse
from qmoe.export.graph.tracing import TOKEN_COUNT, TracedTensor, Tracer
from qmoe.export.graph.values import BATCH, FLOAT, TOKENS
from torch.nn import functional

WIDTH = 120
TOLERANCE = 1e-5  # of the largest value
WEIGHTS = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)) / WIDTH**0.5
GAIN = WEIGHTS[0] + 1


def split_heads(x, *sizes):
    return x.unflatten(2, sizes)


def gated_norm(x):
    value, gate = split_heads(x, 3, 40).chunk(2, -1)
    return functional.rms_norm(value, [20], GAIN[:20].to(x.dtype), 1e-3) * functional.silu(gate)


def shared_heads(x):
    return split_heads(x, 4, 1, 5, 6).expand(-1, -1, -1, 3, -1, -1)[..., 1:4, :] * GAIN[:6]


FUNCTIONS = {
    "gated norm": gated_norm,
    "shared heads": shared_heads,
    "layer norm": lambda x: functional.layer_norm(x, [WIDTH], GAIN.to(x.dtype), WEIGHTS[1].to(x.dtype), 1e-2),
    "gelu": lambda x: functional.gelu(3 * x, approximate="tanh"),
    "squared relu": lambda x: x.relu().square() - x.abs().sqrt() + (-x).exp().reciprocal(),
    "powers": lambda x: (x.abs() + 1).pow(1.3) * (x * x + 1).rsqrt() * (x.abs() + 1).pow(0.5).log(),
    "clamps": lambda x: x.clamp(-0.5, 0.7) + torch.maximum(x, GAIN) + x.clamp(min=-torch.inf),
    "softmax over a middle axis": lambda x: split_heads(x * 30, 4, 5, 6).softmax(3),
    "reductions": lambda x: (
        split_heads(x, 4, 5, 6).sum(2) + split_heads(x, 5, 4, 6).amax(3) - split_heads(x, 5, 6, 4).mean(4)
    ),
    "transposed": lambda x: split_heads(x, 2, 3, 4, 5).permute(0, 1, 4, 2, 5, 3) + split_heads(x, 4, 2, 5, 3),
    "every other": lambda x: torch.stack([x[..., 1::2].cos(), x[..., 0::2].sin()], -1),
    "padded": lambda x: functional.pad(split_heads(x, 10, 12), (2, 3, 1, 0), value=0.5),
    "joined": lambda x: torch.cat(
        [split_heads(x, 4, 30)[..., 20:], split_heads(x, 4, 30)[..., :7].tanh()], -1
    ),
    "only a slice": lambda x: split_heads(x, 4, 30)[..., 3:9],
    "outer product": lambda x: x[..., :7, None] / (2 + x[..., None, 7:18].sigmoid()),
}


def fused(function):
    builder = GraphBuilder()
    x = builder.add_input("x", FLOAT, [BATCH, TOKENS, WIDTH])
    result = Tracer(builder, None).record(
        lambda: function(TracedTensor(x, (1, TOKEN_COUNT, WIDTH), torch.float32))
    )
    builder.graph.outputs.append(builder.op("Identity", result))
    remove_unused(builder.graph)
    model = builder.build_model(*fuse(builder.graph))
    model.graph.outputs[0].type = ir.TensorType(FLOAT)
    return model


def assert_computes(model, function):
    x = torch.randn(2, 9, WIDTH, generator=torch.Generator().manual_seed(1))
    expected = function(x.double()).flatten(2).numpy()
    sessions = [create_session(serialize_model(model), session_options()), open_ort_session(model)]
    for session in sessions:
        (actual,) = session.run(None, {"x": x.numpy()})
        assert actual.shape == expected.shape
        assert np.abs(actual - expected).max() < TOLERANCE * np.abs(expected).max()


def get_operators(model):
    return [node.op_type for node in model.graph if node.op_type != "Identity"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_one_token_becomes_one_program(name):
    model = fused(FUNCTIONS[name])
    assert get_operators(model) == ["RowProgram"]
    assert [node.reason for node in get_node_placements(serialize_model(model))] == [""]
    assert_computes(model, FUNCTIONS[name])


def test_work_waits_for_its_reader_and_no_program_feeds_itself_through_another_node():
    def function(x):
        value, gate = x.chunk(2, -1)
        gate, value = functional.silu(gate), value.tanh()
        return value.erf() * gate + value

    model = fused(function)
    assert get_operators(model) == ["RowProgram", "Erf", "RowProgram"]
    assert ["sigmoid" in node.attributes.get_string("program", "") for node in model.graph][:3] == [
        False,
        False,
        True,
    ]
    assert_computes(model, function)


def test_a_reshape_alone_stays_and_equal_programs_share_a_function():
    def function(x):
        for _ in range(3):
            x = x.tanh().erf()
        return split_heads(x, 4, 30).topk(30).values

    model = fused(function)
    assert get_operators(model) == [*["RowProgram", "Erf"] * 3, "Reshape", "TopK", "Reshape"]
    assert len(model.functions) == 1
    assert_computes(model, function)
