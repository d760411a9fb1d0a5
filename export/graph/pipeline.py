"""The graphs of an export, and the plan of the weights that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
from transformers import PreTrainedConfig

from ...custom_ops.errors import InputError
from ...runtime.model_format.nodes import describe_nodes
from ...runtime.model_format.providers import PROVIDERS
from ...runtime.model_format.spec import ModelTask
from ..architectures import get_architecture
from ..architectures.model_classes import get_model_task
from ..plan import Plan
from ..quantization.config import QuantizationConfig, Role
from .encoders import trace_task
from .forward_pass import trace_model
from .genai import build_genai_config
from .lowering import CPU, GPU, Planner, Target, lower
from .routing_signs import mark_signed_routing
from .specs import EXPERTS
from .values import UnsupportedError


@dataclass(frozen=True)
class Graphs:
    models: dict[str, ir.Model]  # by file name
    plan: Plan
    notes: tuple[str, ...]
    genai_config: dict[str, Any] | None
    needs_qmoe_kernels: bool
    task: ModelTask = ModelTask.GENERATION
    used_roles: frozenset[tuple[Role, int | None]] = frozenset()  # each with its layer
    non_negative_parameters: frozenset[str] = frozenset()  # assumed by the graph; to check on loading


def build_graphs(
    config: PreTrainedConfig, recipe: QuantizationConfig, targets: Sequence[Target] = (CPU, GPU)
) -> Graphs:
    """Trace, rewrite and lower. Raises `InputError`, naming the obstacle, for a model that cannot export.

    `targets` are for a model that generates text. The others have graphs for CPUs only.
    """
    task = get_model_task(config)
    try:
        if task == ModelTask.GENERATION:
            traced = dict.fromkeys(targets, trace_model(config))
        else:
            traced = {replace(CPU, file=file): graph for file, graph in trace_task(config, task).items()}
        if not any(node.op_type == EXPERTS for graph in traced.values() for node in graph):
            raise UnsupportedError("experts that do not go through transformers' experts interface")
    except UnsupportedError as error:
        raise make_unsupported_error(config, f"it uses {error}") from error
    except Exception as error:  # the model's own code, which can fail in any way
        raise make_unsupported_error(
            config, f"tracing it failed ({type(error).__name__}: {error})"
        ) from error
    non_negative_parameters = frozenset().union(*map(mark_signed_routing, traced.values()))
    planner = Planner(recipe)
    models = {target.file: lower(graph, target, planner) for target, graph in traced.items()}
    ort_cpu_notes = get_ort_cpu_notes(next(iter(models.values())).graph)
    notes = (*ort_cpu_notes, *filter(None, [get_architecture(config).note]))
    genai = build_genai_config(config, traced[targets[0]]) if task == ModelTask.GENERATION else None
    return Graphs(
        models,
        planner.plan,
        notes,
        genai,
        bool(ort_cpu_notes),
        task,
        frozenset(planner.used_roles),
        non_negative_parameters,
    )


def get_ort_cpu_notes(graph: ir.Graph) -> tuple[str, ...]:
    """A note for the user if only qmoe's kernels can run the graph on a CPU."""
    reason = PROVIDERS["cpu"].get_unsupported_reason(describe_nodes(graph))
    return (f"ONNX Runtime's own CPU kernel {reason}: run this model on qmoe's kernels.",) * bool(reason)


def make_unsupported_error(config: PreTrainedConfig, reason: str) -> InputError:
    return InputError(
        f"Cannot export this {config.model_type} model: {reason}. docs/families.md lists the families that "
        "export; run this one with transformers."
    )
