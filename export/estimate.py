"""Estimates the size and memory use of an export from the config and the safetensors headers."""

import math
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import onnx_ir as ir

from ..custom_ops.errors import InputError
from ..custom_ops.native.sequence_cache import DEFAULT_CACHE
from ..runtime.model_format.config_files import ModelConfigFiles, get_context_length
from ..runtime.model_format.directory import UNSTATED_CONTEXT
from ..runtime.model_format.file_names import CPU_GRAPH_FILE, DECODER_GRAPH_FILE, TOKENIZER_FILE
from .checkpoint.tensors import RECENT_RESULTS
from .memory_estimate import MemoryEstimate, estimate_memory
from .modules.onnx_file import is_onnx_file
from .pipeline import prepare_export, read_calibration_documents
from .plan import Plan
from .quantization.config import QuantizationConfig
from .quantization.executors import get_local_thread_count
from .quantization.tasks import SLICE_WEIGHTS
from .quantization.token_cost import compute_weight_bytes_per_token
from .source_model import SourceModel
from .writer.graphs import compute_footprint

# torch, transformers, the traced graphs and the self-check's small model.
EXPORTER_BYTES = 550_000_000
# A slice in its stored dtype, in float32 and as codes, plus the quantizer's or decoder's scratch buffers.
BYTES_PER_SLICE_WEIGHT = 24


@dataclass(frozen=True)
class Estimate(MemoryEstimate):
    """Sizes are in bytes. `output_bytes` is exactly that of the weight file."""

    model_type: str
    layers: int
    experts: int
    top_k: int
    parameters: int
    source_bytes: int
    output_bytes: int
    export_memory: int
    bytes_per_token: int  # weight bytes that the native kernels read per greedily decoded token
    notes: tuple[str, ...]


def estimate_export(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    bits: int = 4,
    block_size: int | None = None,
    dense_bits: int | None = None,
    overrides: Iterable[str] = (),
    calibration: str | os.PathLike[str] | None = None,
    keep_mxfp4: bool = False,
    portable: bool = False,
    trust_remote_code: bool = False,
) -> Estimate:
    """Plan and self-check an export as `export_model` would, but read, download and write no weights."""
    if is_onnx_file(model):
        raise InputError(f"A dry run takes a checkpoint, and {model} is an ONNX file. Export it with -o DIR.")
    quantization_config = QuantizationConfig.from_options(
        bits, block_size, dense_bits, overrides, calibration, keep_mxfp4, portable
    )
    read_calibration_documents(
        quantization_config
    )  # raises InputError for an invalid file, as an export does
    source_model = SourceModel.open(model, trust_remote_code, revision, adapter)
    checkpoint, graphs, auxiliary_files = prepare_export(source_model, quantization_config, trust_remote_code)
    plan, decoder_model = graphs.plan, graphs.models.get(CPU_GRAPH_FILE) or graphs.models[DECODER_GRAPH_FILE]
    moe_node = next(
        node for graph_model in graphs.models.values() for node in graph_model.graph if node.op_type == "QMoE"
    )
    footprint = compute_footprint(decoder_model, plan, len(auxiliary_files.files.get(TOKENIZER_FILE, b"")))
    config = ModelConfigFiles(source_model.source.directory, auxiliary_files.files).text_config
    trained_length = (graphs.genai_config or {}).get("model", {}).get("context_length")
    context_length = get_context_length(config, trained_length) or UNSTATED_CONTEXT
    return Estimate(
        model_type=source_model.config.model_type,
        layers=len({entry.layer for entry in plan.entries} - {None}),
        experts=_get_expert_count(moe_node),
        top_k=moe_node.attributes["k"].as_int(),
        parameters=sum(math.prod(parameter.shape) for parameter in source_model.meta_model.parameters()),
        source_bytes=sum(tensor.byte_count for tensor in checkpoint.headers.values()),
        output_bytes=plan.size,
        export_memory=EXPORTER_BYTES + get_local_thread_count() * _estimate_thread_bytes(plan),
        bytes_per_token=compute_weight_bytes_per_token(decoder_model.graph, plan),
        notes=(*graphs.notes, *auxiliary_files.notes),
        **asdict(estimate_memory(footprint, DEFAULT_CACHE, context_length)),
    )


def _get_expert_count(moe_node: ir.Node) -> int:
    weights = moe_node.inputs[2]
    assert weights is not None and weights.shape is not None
    return weights.shape.numpy()[0]


def _estimate_thread_bytes(plan: Plan) -> int:
    """A thread holds one slice, and its cache of complete matrices that were loaded for transposition."""
    transposed = [
        math.prod(part.shape[-2:]) for entry in plan.entries for part in entry.parts if part.transposed
    ]
    return SLICE_WEIGHTS * BYTES_PER_SLICE_WEIGHT + RECENT_RESULTS * 4 * max(transposed, default=0)
