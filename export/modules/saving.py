"""Writes another tool's graph, with the planned weights and then its own other tensors in one file."""

import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from ...custom_ops.errors import InputError
from ...custom_ops.graph.domains import ORT_DOMAIN
from ...runtime.model_format.file_names import CPU_GRAPH_FILE, MANIFEST_FILE, WEIGHT_FILE
from ...runtime.model_format.spec import ModelTask
from ...runtime.progress import Progress, ignore_progress
from ..checkpoint.parameters import Weights
from ..graph.lowering import Planner
from ..graph.pipeline import get_ort_cpu_notes
from ..graph.specs import PLACEHOLDER
from ..manifest import Manifest, get_tool_versions
from ..plan import ALIGNMENT, Plan
from ..quantization.executors import open_executor, run_tasks
from ..quantization.tasks import make_tasks
from ..writer.checksums import write_checksums
from ..writer.graphs import save_graph
from ..writer.staging import StagingDirectory

FILES = (CPU_GRAPH_FILE, WEIGHT_FILE, MANIFEST_FILE)
_MAX_INLINE_BYTES = 1024  # bytes; shape inference must be able to read small tensors from the graph


def release_names(graph: ir.Graph, names: Iterable[str]) -> None:
    """A quantized tensor takes its original's name. Another node may still read the original."""
    for name in set(names):
        graph.initializers[name].name = f"{name}.float"


def save_export(
    model: ir.Model,
    planner: Planner,
    weights: Weights,
    source: str,
    staging: StagingDirectory,
    progress: Progress = ignore_progress,
) -> Manifest:
    """Clean up a lowered model, write it to the staging directory and commit it."""
    plan, recipe = planner.plan, planner.recipe
    for override in recipe.overrides:
        if missing_layers := set(override.layers) - {entry.layer for entry in plan.entries}:
            raise InputError(
                f"The override {override} names layer {min(missing_layers)}, which has nothing to quantize. "
                "A tensor's layer is the first number in its dotted name."
            )
    model.graph.sort()
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    model.opset_imports.pop(PLACEHOLDER, None)
    model.opset_imports[ORT_DOMAIN] = 1
    other_tensors = [
        (value, tensor)
        for graph in model.graphs()
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None and tensor.dtype != ir.DataType.STRING
    ]
    staging.begin(os.urandom(8).hex())
    staging.check_space(plan.size + sum(tensor.nbytes for _, tensor in other_tensors))
    path = staging.files / WEIGHT_FILE
    _quantize(plan, weights, path, progress)
    for value, tensor in other_tensors:
        value.const_value = _append(tensor, path) if tensor.nbytes > _MAX_INLINE_BYTES else _inline(tensor)
    save_graph(model, plan, staging.files / CPU_GRAPH_FILE)
    manifest = Manifest(
        source,
        None,
        recipe,
        get_tool_versions(),
        get_ort_cpu_notes(model.graph),
        FILES,
        plan,
        task=ModelTask.OTHER,
    )
    write_checksums(manifest, staging.files)
    staging.commit()
    return manifest


def _quantize(plan: Plan, weights: Weights, path: Path, progress: Progress) -> None:
    path.touch()
    os.truncate(path, plan.size)
    tasks, done = make_tasks(plan, weights.tensors, path), 0
    total = sum(task.byte_count for task in tasks)
    with open_executor(None) as executor, closing(run_tasks(executor, tasks)) as results:
        for task, _ in results:
            done += task.byte_count
            progress("Quantizing", done, total)


def _append(tensor: ir.TensorProtocol, path: Path) -> ir.ExternalTensor:
    with path.open("r+b") as file:
        end = file.seek(0, os.SEEK_END)
        offset = file.seek(end + -end % ALIGNMENT)
        ir.tensor(tensor).tofile(file)  # pyright: ignore[reportAttributeAccessIssue]
    shape, name = ir.Shape(tensor.shape.numpy()), tensor.name or ""
    return ir.ExternalTensor(WEIGHT_FILE, offset, tensor.nbytes, tensor.dtype, shape=shape, name=name)


def _inline(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return (
        ir.external_data.convert_tensors_from_external([tensor])[0]
        if isinstance(tensor, ir.ExternalTensor)
        else tensor
    )
