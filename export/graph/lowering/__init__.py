"""Turn placeholders into ONNX Runtime's quantized operators, and plan the weights that they read."""

import onnx_ir as ir

from ....custom_ops.graph.domains import OPSET
from ....custom_ops.graph.passes import remove_unused
from ....custom_ops.native.provider import IN_PLACE
from ....custom_ops.schemas import recurrent
from ....custom_ops.schemas.definitions import define_calls
from ..fusion import fuse
from ..specs import EMBEDDING, EXPERTS, LINEAR, PARAMETER, PLACEHOLDER, TOKEN_ZEROS
from ..values import FLOAT, INT64, get_features, get_operands
from .attention import cast_attention_to_fp16
from .context import CPU, GPU, Lowering, Planner, Target
from .dense import lower_embedding, lower_linear
from .experts import lower_experts

__all__ = ["CPU", "GPU", "Lowering", "Planner", "Target", "lower", "replace_placeholders"]


def lower(traced: ir.Graph, target: Target, planner: Planner) -> ir.Model:
    """A runnable copy of a graph from qmoe's tracer. Its planned initializers have no values yet."""
    lowering = Lowering(traced.clone(), target, planner)
    graph = lowering.builder.graph
    replace_placeholders(lowering)
    remove_unused(graph)
    functions = fuse(graph) if not target.for_gpu else []
    # ONNX Runtime would trust "tokens" to be one size, which after picking positions it is not.
    for value in (value for node in graph for value in node.outputs if not value.is_graph_output()):
        value.shape = None
    model = lowering.builder.build_model(*lowering.routers.values(), *functions, *define_calls(graph, OPSET))
    if states := [str(get_operands(node)[0].name) for node in graph if node.op_type in recurrent.OPERATORS]:
        model.metadata_props[IN_PLACE] = ",".join(states)
    return model


def replace_placeholders(lowering: Lowering) -> None:
    """Each stays in the graph, with no uses."""
    graph = lowering.builder.graph
    steps = {
        PARAMETER: _lower_parameter,
        TOKEN_ZEROS: lambda lowering, node: lowering.op(
            "Cast", lowering.op("Mul", node.inputs[0], 0), to=FLOAT
        ),
        LINEAR: lower_linear,
        EMBEDDING: lower_embedding,
        EXPERTS: lower_experts,
    }
    for node in list(graph):
        if node.domain == PLACEHOLDER:
            old, new = node.outputs[0], steps[node.op_type](lowering, node)
            if new.producer():
                new.shape, new.dtype = old.shape, old.dtype
            if old.is_graph_output():
                new.name = old.name
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        elif node.op_type == "GroupQueryAttention" and lowering.target.for_gpu:
            cast_attention_to_fp16(lowering, node)


def _lower_parameter(lowering: Lowering, node: ir.Node) -> ir.Value:
    part, value = node.meta["spec"], node.outputs[0]
    dtype = "int64" if value.dtype == INT64 else "float32"
    stored = lowering.add_float_initializer((part,), part.shape, get_features(value), dtype=dtype)
    return stored if stored.dtype == value.dtype else lowering.op("Cast", stored, to=value.dtype)
