"""Writes an export with random weights at the disk's speed, with no source weights to read or quantize."""

import json
import math
import os
import struct
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from qmoe.export import export_model, pipeline
from qmoe.export.plan import Entry, Plan, QuantizedEntry
from qmoe.export.quantization.requantize import RequantizationStats
from qmoe.export.quantization.weight_file import WEIGHT_FILE, EntryStorage
from transformers import AutoModelForCausalLM, PreTrainedConfig

WEIGHT_DEVIATION = 0.015
# Embeddings dominate the residual stream, so that tokens differ and the routers use all experts.
EMBEDDING_DEVIATION = 4.0
POOL_BYTES = 1 << 26
CHUNK_BYTES = POOL_BYTES // 2


def write_random_export(config: PreTrainedConfig, output_directory: Path) -> None:
    """Uses the default quantization config's graphs and layout. Only the weight file's contents differ."""

    def fill_weight_file(
        plan: Plan, _source: Any, _checkpoint: Any, staging: Any, *_: Any
    ) -> RequantizationStats:
        _write_random_weights(plan, staging.files / WEIGHT_FILE)
        return RequantizationStats()

    with tempfile.TemporaryDirectory() as source_directory:
        _write_sparse_checkpoint(config, Path(source_directory))
        with mock.patch.object(pipeline, "fill_weight_file", fill_weight_file):
            export_model(source_directory, output_directory, portable=True)


def _write_sparse_checkpoint(config: PreTrainedConfig, directory: Path) -> None:
    """A bf16 safetensors file whose data section is a hole."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    header, data_size = {}, 0
    for name, tensor in model.state_dict().items():
        start, data_size = data_size, data_size + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, data_size]}
    encoded_header = json.dumps(header).encode()
    with (directory / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded_header)) + encoded_header)
        file.truncate(file.tell() + data_size)
    config.save_pretrained(directory)


def _write_random_weights(plan: Plan, path: Path) -> None:
    path.touch()
    os.truncate(path, plan.size)
    pool = np.frombuffer(np.random.default_rng(0).bytes(POOL_BYTES), np.uint8)

    def write_entry(seed: int, entry: Entry) -> None:
        slot, random = EntryStorage.find(entry, plan, path), np.random.default_rng(seed)
        for expert_index in range(entry.count):
            if isinstance(entry, QuantizedEntry):
                _write_codes(slot, entry, expert_index, pool, random)
            else:
                slot.write(expert_index, 0, _draw_floats(entry, random))

    with ThreadPoolExecutor() as executor:
        list(executor.map(write_entry, range(len(plan.entries)), plan.entries))


def _write_codes(
    slot: EntryStorage,
    entry: QuantizedEntry,
    expert_index: int,
    pool: np.ndarray,
    random: np.random.Generator,
) -> None:
    deviation = EMBEDDING_DEVIATION if "embed" in entry.parts[0].name else WEIGHT_DEVIATION
    row_bytes, block_count = entry.row_bytes[entry.name], entry.columns // entry.block_size
    chunk_rows = CHUNK_BYTES // row_bytes
    for rows, level_bits in entry.runs:
        step = np.float16(deviation * math.sqrt(12) / 2**level_bits)
        for first_row in rows[::chunk_rows]:
            row_count, start = min(chunk_rows, rows.stop - first_row), random.integers(CHUNK_BYTES)
            codes = pool[start : start + row_count * row_bytes].reshape(row_count, row_bytes)
            if level_bits < entry.bits:  # 8-bit codes that use only the middle levels
                codes = (codes >> 8 - level_bits) + np.uint8(128 - 2 ** (level_bits - 1))
            # Random signs give the weights a mean of zero.
            signs = pool[-start - row_count * block_count - 1 : -start - 1].astype(np.uint16) >> 7 << 15
            scales = (signs | step.view(np.uint16)).reshape(row_count, block_count)
            slot.write(expert_index, first_row, codes, scales)


def _draw_floats(entry: Entry, random: np.random.Generator) -> np.ndarray:
    """Values that bf16 holds exactly, as a published checkpoint's are."""
    values = random.standard_normal((entry.rows, entry.columns), np.float32) * WEIGHT_DEVIATION
    values += "norm" in entry.parts[0].name
    return torch.from_numpy(values).bfloat16().float().numpy()
