"""Opens an exported model for generation."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnxruntime as ort
from xxhash import xxh3_128_hexdigest

from ..custom_ops.errors import InputError
from ..custom_ops.native.library import get_instruction_set, get_library_path
from ..custom_ops.native.sequence_cache import DEFAULT_CACHE, get_calibration_tokens
from .cache.disk_cache import DEFAULT_SIZE, CacheDirectory, DiskPrefixCache
from .cache.memory_budget import MemoryBudget, choose_budget
from .memory_sizes import parse_size
from .model import Model
from .model_format.checksums import check_export_files
from .model_format.directory import ModelDirectory
from .model_format.file_names import WEIGHT_FILE
from .model_format.footprint import MemoryFootprint
from .model_format.spec import ModelTask
from .runners.model_runner import ModelRunner
from .runners.opening import check_cache_type, open_runner
from .runners.sessions import SessionConfig

_PROBE_TOKEN_COUNT = 2  # the fewest that involve RoPE


def load(
    folder: str | os.PathLike[str],
    *,
    provider: str | None = None,
    threads: int | None = None,
    memory: str | int | None = None,
    cache: str | None = None,
    experts_on: str | None = None,
    accuracy_level: int | None = None,
    session_config: Mapping[str, str] | None = None,
    check_files: bool = True,
    prefix_cache_directory: str | os.PathLike[str] | None = None,
    prefix_cache_size: str | int | None = None,
) -> Model:
    """Open a model directory on `qmoe` (qmoe's CPU kernels, the default), `cpu`, `cuda` or `webgpu`.

    `memory`, such as `"8GB"`, bounds the whole process: the experts that do not fit are read from the disk as
    they are needed. A model that is larger than the free memory runs so without it.
    On qmoe's kernels the KV `cache` is `auto` (int8 in the layers where that is accurate), `int8`, `float16`
    or `float32`.
    Beside a GPU, `experts_on="cpu"` keeps the experts in RAM, and `"cpu:N"` those of the first N layers.
    `accuracy_level=4` allows int8 activations in another tool's file. `session_config` goes to ONNX Runtime.
    `check_files=False` opens an export whose weight file was changed on purpose.
    `prefix_cache_directory` keeps the caches of prompts across restarts, in `prefix_cache_size` (10GB).
    """
    check_cache_type(cache)
    directory = ModelDirectory.open(folder)
    if directory.task not in (ModelTask.GENERATION, ModelTask.OTHER):
        raise InputError(
            f"{folder} holds a model for {directory.task}, which is not a chat model. Run it with "
            "qmoe.custom_ops.create_session or with optimum, as docs/encoders.md shows."
        )
    entries = {"qmoe.coarse_head": "1", **(session_config or {})}
    config = SessionConfig.choose(provider, threads, experts_on, accuracy_level, entries)
    cache_directory = _open_cache_directory(config, prefix_cache_directory, prefix_cache_size)
    if check_files and directory.is_qmoe_export:
        check_export_files(directory.path, directory.get_graph_path(config.provider.is_gpu))
    runner = open_runner(directory, config, _plan_budget(directory, config, memory, cache), cache)
    runner.warm_up(directory.context_length)
    disk_cache = cache_directory and _create_disk_cache(cache_directory, directory, config, runner)
    directory.check_not_replaced()
    return Model(directory, config, runner, disk_cache)


def _open_cache_directory(
    config: SessionConfig, path: str | os.PathLike[str] | None, size: str | int | None
) -> CacheDirectory | None:
    if path is None and size is None:
        return None
    if not path:
        raise InputError("The prefix cache's directory is missing. Name one with --prefix-cache-dir.")
    if config.provider.name != "qmoe":
        raise InputError(
            f"A prefix cache directory needs the qmoe provider, not {config.provider.name}. Leave it out."
        )
    return CacheDirectory(path, parse_size(DEFAULT_SIZE if size is None else size))


def _create_disk_cache(
    cache_directory: CacheDirectory, directory: ModelDirectory, config: SessionConfig, runner: ModelRunner
) -> DiskPrefixCache:
    from importlib.metadata import version  # slow to import

    probe, budget, cache_type = runner.create_cache(), runner.budget, runner.layout.cache_type
    if not probe.handle or runner.layout.tensor_states or not runner.traits.is_batch_invariant:
        raise InputError(
            f"A prefix cache directory needs an autoregressive model from `qmoe export` whose attention and "
            f"recurrent layers all run on qmoe's kernels, and {directory.path} is not one. Leave it out."
        )
    # The graph holds a hash of the exported weights. The file's status covers later edits of them.
    weight_status = (directory.path / WEIGHT_FILE).stat()
    identity = [
        [xxh3_128_hexdigest(path.read_bytes()) for path in (directory.graph, Path(get_library_path()))],
        [weight_status.st_size, weight_status.st_mtime_ns, directory.context_length, repr(runner.spec.rope)],
        [cache_type, runner.footprint.layer_cache_types, config.accuracy_level, dict(config.entries)],
        [version("qmoe"), ort.__version__, get_instruction_set()],
    ]
    runner.compute_logits(probe, get_calibration_tokens(runner.spec.vocabulary_size, _PROBE_TOKEN_COUNT))
    footprint = runner.footprint

    def reserve_tokens(token_count: int) -> None:
        if budget:
            budget.reserve_bytes(footprint.get_cache_bytes(token_count, cache_type), "Restoring a prefix")

    identity_bytes = json.dumps(identity, sort_keys=True).encode()
    return DiskPrefixCache(cache_directory, identity_bytes, probe.handle, runner.traits.rope, reserve_tokens)


def _plan_budget(
    directory: ModelDirectory, config: SessionConfig, memory: str | int | None, cache_type: str | None
) -> MemoryBudget | None:
    if not config.uses_native_kernels or config.entries.get("qmoe.preload") == "1":
        if memory is not None:
            raise InputError(
                "A limit on memory needs the qmoe provider or --experts-on cpu, and no qmoe.preload. "
                "Leave the limit out."
            )
        return None
    footprint = MemoryFootprint.from_directory(directory)
    cache_type = (cache_type or DEFAULT_CACHE) if directory.is_qmoe_export else None
    if config.provider.is_gpu:  # the states and the other experts are in the GPU's memory
        spec, layer_count = footprint.spec, max(len(footprint.spec.experts), 1)
        expert_bytes = spec.expert_bytes * min(config.cpu_expert_layers, layer_count) // layer_count
        footprint = replace(footprint, spec=replace(spec, states=(), attention=(), expert_bytes=expert_bytes))
    return choose_budget(directory.path, footprint, memory, cache_type, directory.context_length)
