"""The fields of qmoe.json that the runtime reads: the format version, the task and the recorded specs."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from ...custom_ops.errors import InputError
from .file_names import MANIFEST_FILE
from .json_file import read_file, read_json
from .nodes import AttentionNode, DenseNode, ExpertsNode, LinearAttentionNode
from .spec import ModelSpec, ModelTask, RopeSpec, StateKind, StateSpec

# Increase it when an older qmoe would misread an export. Every earlier version must still open.
FORMAT_VERSION = 2
# Increase it when a field of ModelSpec or its derivation changes. Records of other versions are ignored.
SPEC_VERSION = 1
REMEDY = "Copy or download the whole directory again, or export the model again."


def read_manifest_fields(directory: Path) -> dict[str, Any]:
    path = directory / MANIFEST_FILE
    fields = {"task": ModelTask.GENERATION} | read_json(path)  # format 1 has no task
    if (version := fields.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}, and this qmoe reads versions 1 to {FORMAT_VERSION}. "
            "Upgrade qmoe, or export the model again to another directory."
        )
    if fields["task"] not in list(ModelTask):
        raise InputError(f"{path} names the unknown task {fields['task']!r}. Upgrade qmoe.")
    return fields


def serialize_specs(specs: Mapping[Path, ModelSpec], export_id: str) -> dict[str, Any]:
    """The manifest's `specs` field. The keys of `specs` are the graph files, in their final form."""
    graphs = {
        graph.name: {"graph_hash": xxh3_128_hexdigest(read_file(graph)), "spec": asdict(spec)}
        for graph, spec in specs.items()
    }
    return {"version": SPEC_VERSION, "graphs": graphs, "checksum": _compute_checksum(graphs, export_id)}


def read_recorded_spec(manifest: Mapping[str, Any], graph: Path) -> ModelSpec | None:
    """None if the manifest has no record of this version for `graph`, or the graph was edited since."""
    specs, checksums = manifest.get("specs"), manifest.get("checksums")
    try:
        if not specs or not checksums or specs["version"] != SPEC_VERSION:
            return None
        if specs["checksum"] != _compute_checksum(specs["graphs"], checksums["export_id"]):
            raise ValueError("`specs` does not match its checksum, or describes another export's graphs")
        record = specs["graphs"].get(graph.name)
        is_current = record and record["graph_hash"] == xxh3_128_hexdigest(read_file(graph))
        return _parse_spec(record["spec"]) if is_current else None
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{graph.with_name(MANIFEST_FILE)} is damaged ({error!r}). {REMEDY}") from error


def _compute_checksum(graphs: Mapping[str, Any], export_id: str) -> str:
    return xxh3_128_hexdigest(json.dumps([export_id, graphs], sort_keys=True).encode())


def _parse_spec(fields: dict[str, Any]) -> ModelSpec:
    states = (
        StateSpec(**state | {"kind": StateKind(state["kind"]), "row_shape": tuple(state["row_shape"])})
        for state in fields["states"]
    )
    nested = {
        "task": ModelTask(fields["task"]),
        "inputs": tuple(fields["inputs"]),
        "states": tuple(states),
        "rope": RopeSpec(**fields["rope"]),
        "attention": tuple(AttentionNode(**node) for node in fields["attention"]),
        "experts": tuple(ExpertsNode(**node) for node in fields["experts"]),
        "dense": tuple(DenseNode(**node) for node in fields["dense"]),
        "linear_attention": tuple(LinearAttentionNode(**node) for node in fields["linear_attention"]),
    }
    return ModelSpec(**fields | nested)
