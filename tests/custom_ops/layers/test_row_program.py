"""The RowProgram kernel, on programs written by hand. tests/export/graph/fusion has those of the exporter."""

import numpy as np
import pytest
from layer_cases.calls import make_program_model
from moe_cases import get_instruction_sets, open_qmoe_session
from qmoe.custom_ops.graph.single_node import serialize_model
from qmoe.custom_ops.native.provider import get_node_placements

RELATIVE, ABSOLUTE = 2e-6, 1e-37  # exp() flushes to zero below that
FUNCTIONS = {
    "copy": lambda a: a,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "tanh": np.tanh,
    "softplus": lambda a: np.logaddexp(a, 0),
    "cos": np.cos,
    "sin": np.sin,
}
OF_TWO = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "pow": np.power,
}
each_set = pytest.mark.parametrize("isa", get_instruction_sets())


def run(program, isa, **feeds):
    return open_qmoe_session(make_program_model(program, feeds), isa=isa).run(None, feeds)[0]


@each_set
@pytest.mark.parametrize("name", [*FUNCTIONS, *OF_TWO])
def test_each_function_over_the_range_of_floats(name, isa):
    sizes = np.concatenate([np.geomspace(1e-12, 1e6, 300), np.linspace(0, 100, 801), [88.5, np.inf, np.nan]])
    a = np.concatenate([sizes, -sizes, [1]]).astype(np.float32)[None, None]
    b, size = np.random.default_rng(0).permutation(a, axis=2), a.size
    program = f"input {size}\ninput {size}\noutput {size}\n{name} 1 {size}  2 0 0 1  0 0 0 1"
    with np.errstate(all="ignore"):
        expected = OF_TWO[name](a.astype(float), b) if name in OF_TWO else FUNCTIONS[name](a.astype(float))
        expected = expected.astype(np.float32)
    actual = run(program + "  1 0 0 1" * (name in OF_TWO), isa, a=a, b=b)
    np.testing.assert_allclose(actual, expected, RELATIVE, ABSOLUTE)


@each_set
@pytest.mark.parametrize("length", [1, 7, 64, 131])
@pytest.mark.parametrize("step", [1, 2])
def test_reductions_over_strided_rows(length, step, isa):
    rng, rows, stride = np.random.default_rng(0), 3, 300
    x, w = -rng.random((2, 5, rows, stride), np.float32), rng.random(length, np.float32)
    operand = f"0 4 {stride} {step}"
    program = f"""input {rows} {stride}
        weight {length}
        output 2 {rows}
        dot {rows} {length}  2 0 1 0  {operand}  1 0 0 1
        largest {rows} {length}  2 {rows} 1 0  {operand}"""
    read = x[..., 4::step][..., :length].astype(float)
    np.testing.assert_allclose(run(program, isa, x=x, w=w), np.stack([read @ w, read.max(-1)], 2), RELATIVE)


@pytest.mark.parametrize(
    ("instructions", "reason"),
    [
        ("erf 1 4  1 0 0 1  0 0 0 1", "has the instruction 'erf'"),
        ("copy 1 4  1 0 0 1  0 1 0 1", "leaves a buffer"),
        ("copy 2 2  1 0 3 1  0 0 2 1", "leaves a buffer"),
        ("copy 1 4  1 0 0 1  2 0 0 1", "leaves a buffer"),
        ("copy 1 4  1 0 0 1  0 3 0 -1", "has a bad number"),
        ("add 1 4  1 0 0 1  0 0 0 1", "has a bad number"),
        ("copy 1 4  1 0 0 1  0 0 0 1  0", "too many words"),
        ("copy 1 4  0 0 0 1  0 0 0 1", "writes to an input"),
        ("add 1 4  1 0 0 1  0 0 0 1  1 0 0 1", "reads a value before writing it"),
        ("copy 1 4  1 0 0 0  0 0 0 1", "writes a value twice"),
        ("copy 1 3  1 0 0 1  0 0 0 1", "leaves part of an output unwritten"),
        ("scratch 60000000 60000000 60000000", "too many words|more than"),
        ("dot 60000000 60000000  1 0 0 0  0 0 0 0  0 0 0 0", "more than 67108864 values a token"),
    ],
)
def test_a_program_that_is_unknown_or_unsafe_is_left_to_its_body(instructions, reason):
    model = make_program_model(f"input 4\noutput 4\n{instructions}", {"x": np.zeros((1, 1, 4), np.float32)})
    (node,) = get_node_placements(serialize_model(model))
    assert any(words in node.reason for words in reason.split("|"))


def test_inputs_with_other_token_counts_are_refused():
    a, b = (np.zeros((1, tokens, 4), np.float32) for tokens in (3, 2))
    with pytest.raises(Exception, match="an input has 8 values, not 12"):
        run("input 4\ninput 4\noutput 4\nadd 1 4  2 0 0 1  0 0 0 1  1 0 0 1", "portable", a=a, b=b)
