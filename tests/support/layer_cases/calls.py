"""Models of one call to one of qmoe's functions."""

import numpy as np
import onnx_ir as ir
from qmoe.custom_ops.graph.function_builder import FunctionBuilder
from qmoe.custom_ops.schemas.definitions import define_calls

OPSET = 23


def make_call_model(operator, feeds, attributes, output_types):
    """Every input is fed, in the order of `feeds`."""
    call = _call(operator, feeds, attributes, output_types)
    return _model(call, define_calls([call], OPSET))


def make_program_model(program, feeds, outputs=1):
    """A RowProgram whose body only copies its first input, so that any other result is the kernel's."""
    call = _call("RowProgram", feeds, {"program": program}, [np.float32] * outputs)
    body = FunctionBuilder(feeds)
    copies = [body.op("Identity", body.inputs[0]) for _ in range(outputs)]
    return _model(call, [body.build_function(call, copies, OPSET)])


def index_scores(rng, weighted):
    tokens, heads, size, keys = rng.integers([1, 1, 1, 6], [4, 40, 40, 2500])
    shapes = {"queries": (2, tokens, heads, size), "keys": (2, keys, size)}
    shapes |= {"weights": (2, tokens, 1, heads)} if weighted else {}
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return make_call_model("IndexScores", feeds, {"scale": 0.3}, [np.float32]), feeds


def _call(operator, feeds, attributes, output_types):
    inputs = [ir.val(name, ir.DataType.from_numpy(array.dtype)) for name, array in feeds.items()]
    outputs = [
        ir.val(f"output{index}", ir.DataType.from_numpy(np.dtype(kind)))
        for index, kind in enumerate(output_types)
    ]
    return ir.node(operator, inputs, attributes, domain="qmoe", outputs=outputs)


def _model(call, functions):
    opsets = {"": OPSET, "com.microsoft": 1, "qmoe": 1}
    graph = ir.Graph(call.inputs, call.outputs, nodes=[call], opset_imports=opsets, name=call.op_type)
    return ir.Model(graph, ir_version=11, functions=functions)
