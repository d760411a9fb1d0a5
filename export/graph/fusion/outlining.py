"""Replaces a region by one `qmoe::RowProgram` node, and moves its nodes into the function that it calls."""

import numpy as np
import onnx_ir as ir

from ....custom_ops.graph.domains import DOMAIN, OPSET
from ....custom_ops.graph.function_builder import FunctionBuilder
from ..values import get_constant, get_features, get_operands, is_per_token, set_features
from . import formulas
from .assembler import Array, Assembler
from .regions import Region
from .views import get_axis_slice, get_view_chain, get_view_source

ROW_PROGRAM = "RowProgram"
_FLOAT32 = np.finfo(np.float32)


def outline_regions(graph: ir.Graph, regions: list[Region]) -> list[ir.Function]:
    """The old nodes are left in the graph, unused."""
    functions, replacements = [], {}
    for region in regions:
        inputs = _get_region_inputs(region)
        program, outputs = _assemble(region, inputs)
        call = ir.node(ROW_PROGRAM, inputs, {"program": program}, domain=DOMAIN, num_outputs=len(outputs))
        functions.append(_define_function(call, region, outputs))
        graph.append(call)
        replacements |= zip(outputs, call.outputs, strict=True)
    for old, new in replacements.items():
        old.replace_all_uses_with(set_features(new, get_features(old)))
    return functions


def _get_region_inputs(region: Region) -> list[ir.Value]:
    """Those with a row for each token come first: the kernel counts the tokens in the first."""
    used_values = [
        value for node in region.nodes for value in formulas.get_float_inputs(node)
    ] + region.outputs
    sources = dict.fromkeys(map(get_view_source, used_values))
    outer = [
        value for value in sources if value.producer() not in region.nodes and _get_literal(value) is None
    ]
    return sorted(outer, key=lambda value: not is_per_token(value))


def _get_literal(value: ir.Value) -> float | None:
    """A scalar constant that the program's text can hold as a literal."""
    get_array = get_constant(value)
    if get_array is None or get_array.ndim:
        return None
    return (
        float(get_array)
        if get_array == 0 or _FLOAT32.smallest_normal <= abs(get_array) <= _FLOAT32.max
        else None
    )


def _assemble(region: Region, inputs: list[ir.Value]) -> tuple[str, list[ir.Value]]:
    """The region's program, and its outputs in the order in which the program declares them."""
    program = Assembler()
    arrays: dict[ir.Value, Array | None] = {
        value: program.declare("input" if is_per_token(value) else "weight", get_features(value))
        for value in inputs
    }

    def get_array(value: ir.Value) -> Array:
        if (number := _get_literal(value)) is not None:
            return program.to_array(number)
        result = arrays.get(value) or formulas.apply_view_node(
            value, get_array(get_operands(get_view_chain(value)[0])[0])
        )
        arrays[value] = result
        return result

    for node in region.nodes:
        results = formulas.compute_node(node, [get_array(value) for value in formulas.get_float_inputs(node)])
        arrays.update(zip(node.outputs, results, strict=True))
    buffers = {value: program.output(get_array(value)) for value in region.outputs}
    return program.text, sorted(buffers, key=buffers.__getitem__)


def _define_function(call: ir.Node, region: Region, outputs: list[ir.Value]) -> ir.Function:
    body = FunctionBuilder(f"input_{index}" for index in range(len(call.inputs)))
    copies = dict(zip(get_operands(call), body.inputs, strict=True))
    used_values = {
        *region.get_used_values(),
        *(get_operands(view)[0] for value in region.get_used_values() for view in get_view_chain(value)),
    }

    def copy(value: ir.Value) -> ir.Value:
        if value in copies:
            return copies[value]
        if (constant := get_constant(value)) is not None:
            return body.add_constant(constant)
        node = value.producer()
        assert node
        if (
            (axis_slice := get_axis_slice(value))
            and node.op_type == "Split"
            and not used_values.issuperset(node.outputs)
        ):
            # Other functions read the other pieces.
            copies[value] = body.add_slice(
                copy(get_operands(node)[0]),
                axis_slice.indices.start,
                axis_slice.indices.stop,
                axis_slice.axis,
            )
            return copies[value]
        inputs = [None if operand is None else copy(operand) for operand in node.inputs]
        name = f"{node.domain}::{node.op_type}"
        copied = body.add_node(name, *inputs, outputs=len(node.outputs), **node.attributes)
        for old, new in zip(node.outputs, copied.outputs, strict=True):
            copies[old], new.name = new, new.name if old.name else ""
        return copies[value]

    for node in region.nodes:  # in order, which keeps the recursion shallow
        copy(node.outputs[0])
    return body.build_function(call, [copy(value) for value in outputs], OPSET)
