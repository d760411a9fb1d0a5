"""The last step of an export: the checksums of its files, and the manifest that records them."""

from dataclasses import replace
from pathlib import Path

import onnx

from ...runtime.model_format.checksums import Checksums
from ...runtime.model_format.config_files import ModelConfigFiles
from ...runtime.model_format.file_names import WEIGHT_FILE
from ...runtime.model_format.manifest import serialize_specs
from ...runtime.model_format.migrations import derive_spec
from ..manifest import Manifest, write_manifest

EXPORT_ID_KEY = "qmoe.export_id"


def write_checksums(manifest: Manifest, directory: Path) -> Checksums:
    """The weights and the graphs must not change after this call."""
    graphs = sorted(directory.glob("*.onnx"))
    starts = (extent.offset for extent in manifest.plan.extents.values())
    checksums = Checksums.compute(directory / WEIGHT_FILE, graphs, starts)
    entry = onnx.StringStringEntryProto(key=EXPORT_ID_KEY, value=checksums.export_id)
    for graph in graphs:
        with graph.open("ab") as file:  # protobuf merges concatenated messages
            file.write(onnx.ModelProto(metadata_props=[entry]).SerializeToString())
    config = ModelConfigFiles.read(directory).text_config
    specs = {graph: derive_spec(graph, config, task=manifest.task) for graph in graphs}
    write_manifest(
        replace(manifest, checksums=checksums, specs=serialize_specs(specs, checksums.export_id)), directory
    )
    return checksums
