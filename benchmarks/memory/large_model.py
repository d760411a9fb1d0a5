"""Make a full-size export whose codes are random, at the speed of the disk.

python -m benchmarks.memory.large_model CHECKPOINT DIR

Only the checkpoint's config and headers are read, so its weights may be holes in sparse files. In place of a
checkpoint, `qwen3-wide` is Qwen3-30B-A3B with 224 experts a layer in place of 128 (30 GB).
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import BinaryIO

import numpy as np
from qmoe.export.manifest import Manifest, get_tool_versions
from qmoe.export.plan import FloatEntry, Plan, QuantizedEntry
from qmoe.export.quantization.config import QuantizationConfig
from qmoe.export.source_model import SourceModel
from qmoe.export.writer.auxiliary_files import collect_auxiliary_files
from qmoe.export.writer.checksums import write_checksums
from qmoe.export.writer.graphs import save_graph
from qmoe.runtime.model_format.file_names import CPU_GRAPH_FILE, WEIGHT_FILE
from transformers import AutoConfig

from ..support.generated_checkpoint import WIDTHS, read_published_shapes

QWEN3_WIDE = WIDTHS["qwen3-30b"] | {"num_experts": 224, "num_hidden_layers": 48}
POOL_BYTES = 1 << 24
WEIGHT_DEVIATION = 0.015
# Embeddings are large beside the layers' outputs, so that tokens differ and routing spreads over all experts.
EMBEDDING_DEVIATION = 4

random = np.random.default_rng(0)


def write_hollow_checkpoint(fields: dict, directory: Path) -> None:
    config, header, end = AutoConfig.for_model(**fields), {}, 0
    config.save_pretrained(directory)
    for name, shape in read_published_shapes(config):
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (directory / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def write_windows(file: BinaryIO, pool: np.ndarray, nbytes: int) -> None:
    """Fill `nbytes` with stretches of the pool, each from another start."""
    while nbytes:
        window = pool[random.integers(len(pool) // 2) :][: nbytes // pool.itemsize]
        nbytes -= file.write(window.data)


def write_random_weights(plan: Plan, path: Path) -> None:
    codes = random.integers(0, 256, POOL_BYTES, np.uint8)
    narrow = {bits: (codes >> 8 - bits) + np.uint8(128 - (1 << bits - 1)) for bits in range(4, 9)}
    normal = random.standard_normal(POOL_BYTES // 16, np.float32)
    floats = ((normal * WEIGHT_DEVIATION).view(np.uint32) & 0xFFFF0000).view(np.float32)  # as from bfloat16
    signs, exponents = np.sign(normal).astype(np.float16), 118 + codes % 3
    with path.open("wb") as file:
        for entry in plan.entries:
            extent, name = plan.extents[entry.name], entry.parts[0].name
            file.seek(extent.offset)
            if isinstance(entry, FloatEntry):
                write_windows(file, floats + 1 if "norm" in name else floats, extent.length)
                continue
            assert isinstance(entry, QuantizedEntry)
            runs = getattr(entry, "runs", [(range(entry.rows), entry.bits)]) if entry.count == 1 else []
            for rows, bits in runs if entry.bits == 8 else []:
                write_windows(file, narrow[bits], len(rows) * entry.columns)
            write_windows(file, codes, extent.offset + extent.length - file.tell())
            step = (EMBEDDING_DEVIATION if "embed" in name else WEIGHT_DEVIATION) * 3.5 / 2**entry.bits
            file.seek((extent := plan.extents[entry.scales_name]).offset)
            write_windows(file, exponents if entry.mxfp4 else signs * np.float16(step), extent.length)


def make_export(checkpoint: Path, directory: Path) -> None:
    quantization, opened = (
        QuantizationConfig.from_options(4, None, None, ()),
        SourceModel.open(checkpoint, False),
    )
    graphs = opened.build_graphs(quantization, opened.open_checkpoint())
    directory.mkdir()
    save_graph(graphs.models[CPU_GRAPH_FILE], graphs.plan, directory / CPU_GRAPH_FILE)
    for name, contents in collect_auxiliary_files(checkpoint, graphs.genai_config, False, None).files.items():
        (directory / name).write_bytes(contents)
    write_random_weights(graphs.plan, directory / WEIGHT_FILE)
    names = tuple(sorted(path.name for path in directory.iterdir()))
    write_checksums(
        Manifest("random codes", None, quantization, get_tool_versions(), (), names, graphs.plan), directory
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if is_own := arguments.checkpoint == "qwen3-wide":
            write_hollow_checkpoint(QWEN3_WIDE, Path(scratch))
        make_export(Path(scratch if is_own else arguments.checkpoint), arguments.directory)
