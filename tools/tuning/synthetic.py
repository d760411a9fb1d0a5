"""Layers with random weights, repeated until a run no longer finds them in the CPU's cache."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

COLD_BYTES = 200e6
"""A run passes through copies of a layer, as a model does, until it has read this much."""

_MAX_BYTES = 1.2e9


def count_cold_copies(bytes_read: float, resident_bytes: float) -> int:
    return int(max(1, min(np.ceil(COLD_BYTES / bytes_read), _MAX_BYTES // resident_bytes, 256)))


def draw_random_bytes(rng: np.random.Generator, *shape: int) -> NDArray[np.uint8]:
    count = int(np.prod(shape))
    return rng.bit_generator.random_raw(count // 8 + 1).view(np.uint8)[:count].reshape(shape)


def draw_random_scales(rng: np.random.Generator, bits: int, *shape: int) -> NDArray[np.float16]:
    """Of the size that real weights have, so that no sum overflows or turns subnormal."""
    return ((draw_random_bytes(rng, *shape) + np.float32(256)) * 2.0 ** (-12 - bits)).astype(np.float16)


def session_options(threads: int) -> onnxruntime.SessionOptions:
    """Options for a session that is interleaved with others: its threads do not spin between runs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("qmoe.preload", "1")  # or a run would pack the experts that it meets
    return options


def open_copies(
    model: ir.Model, copies: int, *openers: Callable[[Path], onnxruntime.InferenceSession]
) -> list[onnxruntime.InferenceSession]:
    """Sessions on `copies` of a one-node model's node, which share their inputs and not their weights."""
    graph = model.graph
    while len(graph) < copies:
        _append_copy(graph)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        path = Path(directory, "layers.onnx")
        ir.save(model, path, external_data="layers.data")
        return [opener(path) for opener in openers]


def _append_copy(graph: ir.Graph) -> None:
    first = graph[0]
    inputs = list(first.inputs)
    for index, value in enumerate(inputs):
        if value is not None and value.const_value is not None:
            name = f"{value.name}_{len(graph)}"
            # ONNX Runtime keeps one copy of packed weights that are equal, and that would stay in the cache.
            shifted = ir.tensor(np.roll(value.const_value.numpy(), len(graph)), name=name)
            inputs[index] = weights = ir.val(name, const_value=shifted)
            graph.register_initializer(weights)
    node = ir.node(first.op_type, inputs, first.attributes, domain=first.domain)
    node.outputs[0].type = first.outputs[0].type
    graph.append(node)
    graph.outputs.append(node.outputs[0])
