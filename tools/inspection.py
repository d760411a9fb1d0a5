"""Describes an exported model: what it holds, and where it can run."""

import os
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import onnx
import onnx_ir as ir

from ..custom_ops.errors import InputError
from ..custom_ops.native.library import MissingLibraryError
from ..custom_ops.native.provider import get_node_placements
from ..custom_ops.native.sequence_cache import DEFAULT_CACHE
from ..export.manifest import read_manifest
from ..export.memory_estimate import MemoryEstimate, estimate_memory
from ..export.quantization.config import QuantizationConfig
from ..export.quantization.token_cost import compute_weight_bytes_per_token
from ..runtime.model_format.directory import ModelDirectory
from ..runtime.model_format.file_names import CPU_GRAPH_FILE
from ..runtime.model_format.footprint import MemoryFootprint
from ..runtime.model_format.hub import is_export
from ..runtime.model_format.nodes import ExpertsNode
from ..runtime.model_format.onnx_file import read_graph
from ..runtime.model_format.providers import PROVIDERS, Provider
from ..runtime.runners.sessions import SessionConfig, get_node_assignment, open_session, translate_load_errors

if TYPE_CHECKING:
    from ..export import Estimate


@dataclass(frozen=True)
class Inspection(MemoryEstimate):
    graph: Path
    source: str | None  # this and the next three are known of qmoe's own exports only
    revision: str | None
    recipe: QuantizationConfig | None
    notes: tuple[str, ...]
    weight_bytes: int
    bytes_per_token: int | None  # as in `Estimate`; known of qmoe's own exports only
    qmoe_nodes: int
    experts: dict[str, int]  # how many QMoE nodes have each form
    operators: dict[str, int]
    claimed: dict[str, int]  # nodes that qmoe's kernels take, by operator
    left: dict[str, int]  # nodes of those operators that stay with ONNX Runtime, by reason
    objections: dict[str, str | None]  # why each provider cannot run the experts, if it cannot
    placement: dict[str, dict[str, int]] | None  # on the provider that was asked about


def inspect(
    target: str | os.PathLike[str], *, provider: str | None = None, experts_on: str | None = None
) -> "Inspection | Estimate":
    """Describe a model directory or an ONNX file. For a checkpoint, estimate its default export."""
    path = Path(target)
    if path.suffix == ".onnx" and not path.is_dir():
        directory = ModelDirectory.from_graph(path)
    elif (path / CPU_GRAPH_FILE).is_file() or is_export(target):
        directory = ModelDirectory.open(path)
    elif provider or experts_on:
        raise InputError(f"{target} is not an exported model, so no provider can load it. Export it first.")
    else:
        from ..export import estimate_export

        return estimate_export(target)
    session_config = SessionConfig.choose(provider, experts_on=experts_on) if provider or experts_on else None
    return _inspect_directory(directory, session_config)


def _inspect_directory(directory: ModelDirectory, session_config: SessionConfig | None) -> Inspection:
    models = [read_graph(graph) for graph in directory.cpu_graphs]
    experts = [node for graph in directory.cpu_graphs for node in directory.get_graph_spec(graph).experts]
    manifest = read_manifest(directory.path) if directory.is_qmoe_export else None
    weight_files = [directory.path / name for name in _get_weight_file_names(models[0])] or [directory.graph]
    if missing := [file for file in weight_files if not file.is_file()]:
        raise InputError(
            f"The weight file {missing[0]} is missing. Copy the whole directory, or export again."
        )
    try:
        claimed, left = _count_claimed_nodes(directory.cpu_graphs)
        cache = DEFAULT_CACHE if directory.is_qmoe_export else None
        memory = estimate_memory(MemoryFootprint.from_directory(directory), cache, directory.context_length)
    except MissingLibraryError as error:
        claimed, left, memory = {}, {str(error): len(experts)}, MemoryEstimate()
    return Inspection(
        graph=directory.graph,
        source=manifest.source if manifest else None,
        revision=manifest.revision if manifest else None,
        recipe=manifest.recipe if manifest else None,
        notes=manifest.notes if manifest else (),
        weight_bytes=sum(file.stat().st_size for file in weight_files),
        bytes_per_token=manifest
        and compute_weight_bytes_per_token(ir.from_proto(models[-1]).graph, manifest.plan),
        qmoe_nodes=len(experts),
        experts=dict(Counter(map(_format_experts, experts))),
        operators=dict(Counter(node.op_type for model in models for node in model.graph.node).most_common()),
        claimed=claimed,
        left=left,
        objections={
            name: _get_unsupported_reason(directory, provider) for name, provider in PROVIDERS.items()
        },
        placement=get_node_assignment(open_session(directory, session_config)) if session_config else None,
        **asdict(memory),
    )


def _get_weight_file_names(model: onnx.ModelProto) -> set[str]:
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}


def _get_unsupported_reason(directory: ModelDirectory, provider: Provider) -> str | None:
    graph = directory.get_graph_path(provider.is_gpu)
    if not graph.is_file():
        return f"needs {graph.name}"
    return provider.get_unsupported_reason(directory.get_graph_spec(graph).get_nodes())


def _count_claimed_nodes(graphs: list[Path]) -> tuple[dict[str, int], dict[str, int]]:
    """The nodes that qmoe's provider claims, by operator, and those that it declines, by reason."""
    assignments = []
    for graph in graphs:
        with translate_load_errors(graph):
            assignments += get_node_placements(graph)
    claimed = Counter(node.operator for node in assignments if node.claimed)
    declined = Counter(f"{node.operator}: {node.reason}" for node in assignments if not node.claimed)
    return dict(claimed), dict(declined)


def _format_experts(node: ExpertsNode) -> str:
    experts = f"top {node.top_k} of {node.experts} {node.activation} experts"
    if node.quant_type != "int":
        return f"{experts}, {node.quant_type}"
    blocks = f"blocks of {node.block_size}" if node.block_size > 0 else "a scale for each row"
    return f"{experts} of {node.hidden_size} x {node.expert_size}, {node.bits} bits, {blocks}"
