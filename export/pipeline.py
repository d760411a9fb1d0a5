"""The export pipeline: open, trace, self-check, quantize, write."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ..custom_ops.errors import InputError
from ..runtime.model_format.spec import ModelTask
from ..runtime.progress import Progress, ignore_progress
from . import graph
from .checkpoint import Checkpoint, Source
from .checkpoint.fetching.source import CARD_FILE
from .corpus import Document, read_documents
from .graph.lowering import GPU
from .graph.lowering.overflow import prevent_overflow
from .manifest import MANIFEST_FILE, Manifest, get_tool_versions, hash_document
from .modules.onnx_file import export_onnx_file, is_onnx_file
from .plan import Plan
from .quantization.calibration import calibrate_weights, check_can_calibrate
from .quantization.calibration.text import SELF
from .quantization.config import QuantizationConfig
from .quantization.executors import open_executor
from .quantization.weight_file import WEIGHT_FILE
from .source_model import SourceModel
from .verification.self_check import self_check
from .writer.auxiliary_files import (
    TOKENIZER_FILE,
    AuxiliaryFiles,
    apply_config_changes,
    collect_auxiliary_files,
)
from .writer.checksums import write_checksums
from .writer.graphs import save_graph
from .writer.model_card import collect_license_files, render_model_card
from .writer.path_redaction import redact_file_paths, redact_text_paths
from .writer.source_paths import SourceLocation, record_source_location
from .writer.staging import StagingDirectory, check_disk_space, stage_output
from .writer.weights import fill_weight_file


@dataclass(frozen=True)
class ExportResult:
    folder: Path
    weight_bytes: int
    notes: tuple[str, ...]  # messages for the user


def export_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    bits: int = 4,
    block_size: int | None = None,
    dense_bits: int | None = None,
    overrides: Iterable[str] = (),
    calibration: str | os.PathLike[str] | None = None,
    memory: str | int | None = None,
    keep_mxfp4: bool = False,
    portable: bool = False,
    stream: bool = False,
    force: bool = False,
    trust_remote_code: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> ExportResult:
    """Export a checkpoint, given as a Hub id or a directory, to the directory `output`.

    `model` may also be an ONNX file, whose float MoE nodes then become QMoE nodes.

    `revision` is a branch, a tag or a commit on the Hub. `adapter` is a LoRA adapter to merge in. `stream`
    keeps only a few of the Hub's shards on the disk at a time. docs/exporting.md has the other options.

    After an interruption the same call continues where it stopped. Bad input raises `InputError`, and leaves
    `output` as it was.

    Example:
        >>> export_model("ibm-granite/granite-3.1-1b-a400m-instruct", "granite", overrides=["experts:0=8"])
    """
    recipe = QuantizationConfig.from_options(
        bits, block_size, dense_bits, overrides, calibration, keep_mxfp4, portable
    )
    progress = progress or ignore_progress
    if memory is not None and calibration != SELF:
        raise InputError("--memory bounds the model that writes for --calibration self. Remove that option.")
    if is_onnx_file(model):
        checkpoint_options = {
            "revision": revision,
            "adapter": adapter,
            "dense-bits": dense_bits,
            "scheduler": scheduler,
        }
        checkpoint_options |= {"calibration": calibration, "keep-mxfp4": keep_mxfp4, "stream": stream}
        if used_options := [name for name, value in checkpoint_options.items() if value]:
            raise InputError(
                f"--{used_options[0]} applies to checkpoints, and {model} is an ONNX file. Remove it."
            )
        with stage_output(output, force) as staging:
            weight_bytes, notes = export_onnx_file(Path(model).expanduser(), recipe, staging, progress)
        return ExportResult(staging.output, weight_bytes, notes)
    if stream and calibration:
        raise InputError("Calibration reads the complete checkpoint again. Remove --stream or --calibration.")
    documents = read_calibration_documents(recipe)
    with stage_output(output, force) as staging, open_executor(scheduler) as executor:
        progress("Opening", 0, 0)
        source_model = SourceModel.open(model, trust_remote_code, revision, adapter)
        source = source_model.source
        with source.change_detector.require_unchanged():
            checkpoint, graphs, auxiliary_files = prepare_export(
                source_model, recipe, trust_remote_code, progress, memory
            )
            # Never overwrite the user's own license file or model card.
            license_files = collect_license_files(source)
            licenses = {name: text for name, text in license_files.items() if staging.can_write(name)}
            card_files = [CARD_FILE] if staging.can_write(CARD_FILE) else []
            names = sorted(
                [*graphs.models, *auxiliary_files.files, *licenses, *card_files, WEIGHT_FILE, MANIFEST_FILE]
            )
            staging.check_output(names)

            if source.missing_shards and not stream:
                progress("Downloading", 0, 0)
                checkpoint = _download_weights(source_model, checkpoint, graphs.plan, staging)
            staging.begin(_compute_fingerprint(source, (recipe, graphs.plan, documents)))
            if source.missing_shards:
                checkpoint = source_model.open_checkpoint(staging.downloads)

            checkpoint.require_non_negative(graphs.non_negative_parameters)
            stats = fill_weight_file(graphs.plan, source, checkpoint, staging, executor, progress)
            _write_files(graphs, auxiliary_files.files | licenses, staging.files)
            notes = (*graphs.notes, *auxiliary_files.notes, *stats.get_notes(calibrated=bool(calibration)))
            if calibration:
                staging.clear_finished_tasks()  # calibration overwrites their output
                notes += calibrate_weights(
                    source_model.config, checkpoint, graphs.plan, documents, staging.files, memory, progress
                )

        progress("Checksums", 0, 0)
        manifest = _build_manifest(source, recipe, notes, tuple(names), graphs)
        if card_files:
            (staging.files / CARD_FILE).write_bytes(render_model_card(source, manifest))
        document_hashes = {name: hash_document(staging.files / name) for name in (*licenses, *card_files)}
        manifest = replace(manifest, document_hashes=document_hashes)
        checksums = write_checksums(manifest, staging.files)
        staging.commit()
    if not card_files:
        notes += (
            f"{CARD_FILE} has been kept, since it may hold your text. Check that it is still accurate.",
        )
    notes += record_source_location(checksums.export_id, _get_source_location(source))
    return ExportResult(staging.output, graphs.plan.size, notes)


def read_calibration_documents(recipe: QuantizationConfig) -> list[Document] | None:
    return read_documents(recipe.calibration) if recipe.calibration and recipe.calibration != SELF else None


def prepare_export(
    source_model: SourceModel,
    recipe: QuantizationConfig,
    trust_remote_code: bool,
    progress: Progress = ignore_progress,
    memory: str | int | None = None,
) -> tuple[Checkpoint, graph.Graphs, AuxiliaryFiles]:
    """Run every check that needs no weight values. A dry run ends after this."""
    source, checkpoint = source_model.source, source_model.open_checkpoint()

    progress("Tracing and rewriting", 0, 0)
    graphs = source_model.build_graphs(recipe, checkpoint)
    adapter = source.lora.repository.directory if source.lora else None
    auxiliary_files = collect_auxiliary_files(
        source.directory, graphs.genai_config, trust_remote_code, adapter, graphs.task
    )
    auxiliary_files = apply_config_changes(auxiliary_files, source_model.config, source_model.config_changes)
    if recipe.calibration:
        if graphs.task != ModelTask.GENERATION:
            raise InputError(
                f"Calibration is for models that generate text, not for {graphs.task}. Remove that option."
            )
        if TOKENIZER_FILE not in auxiliary_files.files:
            raise InputError(
                f"Calibration needs a tokenizer, and {source.name} has none. Add one, or do not calibrate."
            )
        check_can_calibrate(source_model.config, graphs, recipe.calibration == SELF, memory)

    progress("Self-check", 0, 0)
    self_check(source_model.config, recipe)
    return checkpoint, graphs, auxiliary_files


def _get_source_location(source: Source) -> SourceLocation:
    adapter = (source.lora.repository.name, source.lora.repository.revision) if source.lora else ()
    return SourceLocation(source.name, source.revision, *adapter)


def _build_manifest(
    source: Source,
    recipe: QuantizationConfig,
    notes: tuple[str, ...],
    names: tuple[str, ...],
    graphs: graph.Graphs,
) -> Manifest:
    """Build the manifest, with local paths redacted."""
    if recipe.calibration not in (None, SELF):
        recipe = replace(recipe, calibration="file")
    for repository in source.repositories:
        notes = tuple(note.replace(str(repository.directory), repository.public_name) for note in notes)
    notes = tuple(map(redact_text_paths, notes))
    manifest = Manifest(
        source.public_name,
        source.revision,
        recipe,
        get_tool_versions(),
        notes,
        names,
        graphs.plan,
        task=graphs.task,
    )
    if source.lora:
        adapter = source.lora.repository
        return replace(manifest, adapter=adapter.public_name, adapter_revision=adapter.revision)
    return manifest


def _download_weights(
    source_model: SourceModel, header_checkpoint: Checkpoint, plan: Plan, staging: StagingDirectory
) -> Checkpoint:
    """Check the disk space for the download and the export, then download the weights."""
    cache_directory = source_model.source.directory
    shards = {cache_directory / shard for shard in source_model.source.missing_shards}
    size = sum(tensor.byte_count for tensor in header_checkpoint.headers.values() if tensor.path in shards)
    check_disk_space(cache_directory, size, "The download", "export with --stream")
    staging.check_space(
        plan.size + (size if cache_directory.stat().st_dev == staging.root.stat().st_dev else 0)
    )
    source_model.source.download_weights()
    return source_model.open_checkpoint()


def _write_files(graphs: graph.Graphs, files: dict[str, bytes], directory: Path) -> None:
    for path in directory.iterdir():  # an interrupted run may have written other files
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != WEIGHT_FILE:
            path.unlink()
    for name, model in graphs.models.items():
        if name == GPU.file:
            prevent_overflow(model, graphs.plan, directory / WEIGHT_FILE)
        save_graph(model, graphs.plan, directory / name)
    for name, contents in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(redact_file_paths(name, contents))


def _compute_fingerprint(source: Source, options: object) -> str:
    """A hash of every input that determines the weight file."""
    state = (_get_source_location(source), source.change_detector.signatures, options, get_tool_versions())
    return hashlib.sha256(repr(state).encode()).hexdigest()[:32]
