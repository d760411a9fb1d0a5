"""Rewrites the float `com.microsoft::MoE` nodes of an ONNX file as QMoE, and keeps the rest of it."""

import os
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from ...custom_ops.errors import InputError
from ...custom_ops.graph.domains import ORT_DOMAIN
from ...custom_ops.schemas.experts import Activation
from ...runtime.model_format.file_names import CPU_GRAPH_FILE, WEIGHT_FILE
from ...runtime.progress import Progress
from ..graph.lowering import Lowering, Planner, Target
from ..graph.lowering.context import FLOAT16
from ..graph.lowering.experts import emit_qmoe
from ..graph.specs import ExpertSpec, Projection
from ..graph.values import FLOAT
from ..plan import Part
from ..quantization.config import FLOAT_BITS, QuantizationConfig, Role
from ..writer.staging import StagingDirectory
from .onnx_reading import get_initializer_weights, read_model
from .saving import FILES, release_names, save_export

_MIN_OPSET, _PADDING_OPSET = 13, 18  # the first in which ReduceSum, and Pad, take their axes as an input
_FC1, _FC2, _FC3 = 2, 4, 6  # input indices; each is followed by its bias
_ATTRIBUTES = {
    "k": 1,
    "activation_type": "relu",
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
    "normalize_routing_weights": 0,
    "swiglu_fusion": 0,
    "swiglu_limit": None,
    "swiglu_limit_after_activation": 0,
    "use_sparse_mixer": 0,
}
_UNGATED = ("relu", "relu2", "gelu", "silu", "identity")
_GATED_BY_FC3 = {"swiglu": "swiglu", "silu": "swiglu", "gelu": "geglu"}


def is_onnx_file(model: str | os.PathLike[str]) -> bool:
    """By its name, unless it is a directory."""
    path = Path(model).expanduser()
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def export_onnx_file(
    path: Path, recipe: QuantizationConfig, staging: StagingDirectory, progress: Progress
) -> tuple[int, tuple[str, ...]]:
    """Returns the weight file's size, and notes for the user. External weights are read a slice at a time."""
    if unsupported := [override for override in recipe.overrides if override.role != Role.EXPERTS]:
        raise InputError(
            f"Only the experts of an ONNX file are quantized. Leave out the override {unsupported[0]}."
        )
    staging.check_output(FILES)
    model = read_model(path)
    nodes, specs = _find_nodes(model, path), []
    for node in nodes:
        try:
            specs.append(_describe_node(node))
        except InputError as error:
            raise InputError(f"Cannot rewrite the MoE node {node.name!r} of {path}: {error}") from error
    stored = {value for node in nodes for value in node.inputs[_FC1:] if value is not None}
    weights, planner = get_initializer_weights(stored), Planner(replace(recipe, dense_bits=FLOAT_BITS))
    for value in stored & set(model.graph.inputs):  # older exporters list their initializers there too
        model.graph.inputs.remove(value)
    release_names(model.graph, weights.names)
    for node, spec in zip(nodes, specs, strict=True):
        is_half = _get_stored_tensor(node, _FC1).dtype == FLOAT16
        _rewrite(Lowering(model.graph, Target(CPU_GRAPH_FILE, for_gpu=is_half), planner), node, spec)
    opset = model.opset_imports.get("", 0)
    pads = any(
        entry.rows != spec.down.rows
        for spec in specs
        for entry in planner.plan.entries
        if entry.parts == spec.down.weights
    )
    if opset < (required_opset := _PADDING_OPSET if pads else _MIN_OPSET):
        raise InputError(
            f"{path} has opset {opset}, and its rewrite needs {required_opset}. Save it with a newer one."
        )
    notes = save_export(model, planner, weights, path.name, staging, progress).notes
    return (staging.output / WEIGHT_FILE).stat().st_size, notes


def _find_nodes(model: ir.Model, path: Path) -> list[ir.Node]:
    bodies = [model.graph, *model.functions.values()]
    contributed = [node for body in bodies for node in body.all_nodes() if node.domain == ORT_DOMAIN]
    nodes = [node for node in contributed if node.op_type == "MoE"]
    if not nodes and any(node.op_type == "QMoE" for node in contributed):
        raise InputError(f"{path} has no float {ORT_DOMAIN}::MoE node: its experts are QMoE nodes already.")
    if not nodes:
        raise InputError(
            f"{path} has no {ORT_DOMAIN}::MoE node, so there is nothing to rewrite. If its experts are "
            "written as separate products, export the checkpoint, or the PyTorch model with export_module."
        )
    if any(node.graph is not model.graph for node in nodes):
        raise InputError(
            f"{path} has a MoE node inside a function, a branch or a loop. Inline its functions, or export "
            "each branch as a file of its own."
        )
    return nodes


def _describe_node(node: ir.Node) -> ExpertSpec:
    settings = _ATTRIBUTES | {name: attribute.value for name, attribute in node.attributes.items()}
    if unknown := settings.keys() - _ATTRIBUTES.keys():
        raise InputError(f"qmoe does not know its attribute {min(unknown)}.")
    if settings["use_sparse_mixer"]:
        raise InputError(
            "it routes with the sparse mixer, which stock QMoE kernels ignore. Export the checkpoint."
        )
    kind, fusion, has_fc3 = settings["activation_type"], settings["swiglu_fusion"], _has_input(node, _FC3)
    is_fused = kind in ("swiglu", "geglu") and fusion in (1, 2) and not has_fc3
    if not (is_fused or kind in (_GATED_BY_FC3 if has_fc3 else _UNGATED)):
        third = "with" if has_fc3 else "without"
        raise InputError(f"QMoE has no form for {kind} with swiglu_fusion={fusion}, {third} fc3 weights.")
    activation = Activation(_GATED_BY_FC3[kind] if has_fc3 else kind)  # pyright: ignore[reportArgumentType]
    if kind == "swiglu":
        alpha, beta, limit = (
            settings[name] for name in ("activation_alpha", "activation_beta", "swiglu_limit")
        )
        clamps_after_activation = bool(settings["swiglu_limit_after_activation"])
        activation = replace(
            activation, alpha=alpha, beta=beta, limit=limit, limit_after_activation=clamps_after_activation
        )

    if len(shape := tuple(_get_stored_tensor(node, _FC2).shape.numpy())) != 3:
        raise InputError(f"its fc2 weights have the shape {list(shape)}, not [experts, hidden, inner].")
    count, hidden, inner = shape
    if not 1 <= settings["k"] <= count:
        raise InputError(f"k is {settings['k']}, with {count} experts.")
    up = _describe_projection(
        node, [_FC1, _FC3] if has_fc3 else [_FC1], (count, inner * (1 + is_fused), hidden)
    )
    down = _describe_projection(node, [_FC2], shape)
    return ExpertSpec(
        up, down, activation, settings["k"], gate_above_up=has_fc3 or (is_fused and fusion == 2)
    )


def _describe_projection(node: ir.Node, input_indices: list[int], shape: tuple[int, ...]) -> Projection:
    def get_checked_name(input_index: int, expected: tuple[int, ...]) -> str:
        tensor = _get_stored_tensor(node, input_index)
        if tensor.shape.numpy() != expected:
            raise InputError(
                f"{tensor.name} has the shape {list(tensor.shape)}, where the operator's schema and the fc2 "
                f"weights call for {list(expected)}."
            )
        return str(tensor.name)

    biases = [input_index + 1 for input_index in input_indices if _has_input(node, input_index + 1)]
    if len(biases) not in (0, len(input_indices)):
        raise InputError("only one of fc1 and fc3 has a bias. Give the other a bias of zeros.")
    return Projection(
        tuple(Part(get_checked_name(input_index, shape), shape) for input_index in input_indices),
        tuple(Part(get_checked_name(input_index, shape[:2]), (*shape[:2], 1)) for input_index in biases),
    )


def _has_input(node: ir.Node, input_index: int) -> bool:
    return input_index < len(node.inputs) and node.inputs[input_index] is not None


def _get_stored_tensor(node: ir.Node, input_index: int) -> ir.TensorProtocol:
    value = node.inputs[input_index] if _has_input(node, input_index) else None
    if value is None or value.const_value is None:
        raise InputError(
            f"its input {input_index} is not stored in the file. Fold its constants into initializers."
        )
    if value.const_value.dtype not in (FLOAT, FLOAT16):
        raise InputError(
            f"its weights are {value.const_value.dtype.name}. Convert them to float32 or float16."
        )
    return value.const_value


def _rewrite(lowering: Lowering, node: ir.Node, spec: ExpertSpec) -> None:
    x, logits = node.inputs[:2]
    assert x is not None and logits is not None
    lowering.fp16_sources |= {x: x, logits: logits}  # they have the node's own type already
    y = lowering.to_fp16(emit_qmoe(lowering, spec, x, logits))
    if not node.attributes.get_int("normalize_routing_weights", 0):
        # The portable form renormalizes the chosen experts' weights. Their sum undoes that.
        top_weights = lowering.builder.add_node(
            "TopK", lowering.op("Softmax", logits, axis=-1), [spec.k], outputs=2
        ).outputs[0]
        total = lowering.op("ReduceSum", top_weights, [-1])
        y = lowering.op(
            "Reshape",
            lowering.op("Mul", lowering.op("Reshape", y, [-1, spec.down.rows]), total),
            lowering.op("Shape", x),
        )
    old = node.outputs[0]
    y.name, y.type, y.shape = old.name, old.type, old.shape
    old.replace_all_uses_with(y, replace_graph_outputs=True)
    lowering.builder.graph.remove(node, safe=True)
