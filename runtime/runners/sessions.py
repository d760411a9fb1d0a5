"""Opens a session on the requested provider, or raises an error. It never falls back to another."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeAlias

import onnxruntime as ort
import onnxruntime.capi.onnxruntime_pybind11_state as ort_errors  # pyright: ignore[reportMissingImports]

from ...custom_ops.errors import InputError
from ...custom_ops.native.isolation import NO_PREPACKING, create_isolated_session
from ...custom_ops.native.library import get_library_path
from ...custom_ops.native.provider import register, set_threads
from ..cache.memory_budget import LIMIT_ENTRY, check_fits
from ..model_format.directory import ModelDirectory
from ..model_format.footprint import MemoryFootprint
from ..model_format.providers import DEVICE_CHECK, FATAL_ONLY, OLD_RUNTIME, PROVIDERS, Provider, find_provider

if TYPE_CHECKING:
    from .gpu.session import GpuSession

Session: TypeAlias = "ort.InferenceSession | GpuSession"

# More than any machine has cores; a mistyped count above it would exhaust the process's threads.
MAX_THREADS = 1024
ALL_LAYERS = sys.maxsize
_HEAVY_OPERATORS = ("QMoE", "MatMulNBits", "GroupQueryAttention")
_LOAD_ERRORS = (
    ort_errors.Fail,
    ort_errors.InvalidArgument,
    ort_errors.InvalidGraph,
    ort_errors.InvalidProtobuf,
    ort_errors.NoSuchFile,
    ort_errors.NotImplemented,
    ort_errors.RuntimeException,
)


@dataclass(frozen=True)
class SessionConfig:
    """The provider and the options of a session."""

    provider: Provider
    threads: int | None = None
    cpu_expert_layers: int = 0  # beside a GPU: this many MoE layers, from the first, run on qmoe's kernels
    accuracy_level: int | None = None
    entries: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def choose(
        cls,
        provider: str | None = None,
        threads: int | None = None,
        experts_on: str | None = None,
        accuracy_level: int | None = None,
        session_config: Mapping[str, str] | None = None,
    ) -> Self:
        selected = find_provider("qmoe" if provider is None else provider)
        if threads is not None and not 1 <= threads <= MAX_THREADS:
            raise InputError(f"Cannot run on {threads} threads. Use 1 to {MAX_THREADS}.")
        config = cls(
            selected, threads, _parse_cpu_expert_layers(experts_on), accuracy_level, session_config or {}
        )
        if config.cpu_expert_layers and not selected.is_gpu:
            raise InputError(
                "Keeping experts on the CPU splits a model with a GPU. Choose cuda or webgpu too."
            )
        if config.uses_native_kernels:
            get_library_path()  # raises if the library is missing
        if accuracy_level is not None and not config.uses_native_kernels:
            raise InputError("Only the qmoe provider takes an accuracy level. Leave it out.")
        return config

    @property
    def uses_native_kernels(self) -> bool:
        return self.provider.name == "qmoe" or self.cpu_expert_layers > 0


def open_session(
    directory: ModelDirectory, config: SessionConfig, edited_graph: bytes | None = None
) -> Session:
    """A session on the graph that suits the provider, or on `edited_graph`, a serialized variant of it."""
    provider = config.provider
    graph = directory.get_graph_path(provider.is_gpu)
    _check_constraints(directory, config)
    if provider.name == "cpu":
        check_fits(directory.path, MemoryFootprint.from_directory(directory))

    def create() -> Session:
        if provider.is_gpu:
            return _open_on_gpu(directory, config, edited_graph)
        options = _make_options(config, directory.path if edited_graph else None)
        return ort.InferenceSession(edited_graph or graph, options, enable_fallback=0)

    maps_experts = config.uses_native_kernels and config.entries.get(NO_PREPACKING) == "1"
    with translate_load_errors(graph):
        session = create_isolated_session(create, None if maps_experts else graph.parent)
    if provider.ort_name not in session.get_providers():
        raise InputError(f"The {provider.name} provider did not start. Check its driver. {provider.install}")
    if provider.is_gpu:
        _check_assignment(session, config)
    return session


def _open_on_gpu(directory: ModelDirectory, config: SessionConfig, edited_graph: bytes | None) -> GpuSession:
    import onnx  # slow to import, and qmoe's CPU kernels need none of this
    import onnx_ir as ir

    from ..model_format.onnx_file import read_graph
    from .gpu.opening import open_on_gpu

    check = config.entries.get(DEVICE_CHECK, "1")
    if check not in ("0", "1"):
        raise InputError(f"The session entry {DEVICE_CHECK} is {check!r}. Use 0 or 1.")
    model = (
        onnx.load_from_string(edited_graph)
        if edited_graph
        else read_graph(directory.get_graph_path(gpu=True))
    )
    on_host = SessionConfig(PROVIDERS["cpu"], threads=1)
    return open_on_gpu(
        ir.from_proto(model),
        config.provider,
        lambda for_device: _make_options(config if for_device else on_host, directory.path),
        config.cpu_expert_layers,
        checks_device=check == "1",
    )


@contextmanager
def translate_load_errors(graph: Path) -> Iterator[None]:
    """A model that ONNX Runtime cannot load is bad input."""
    try:
        yield
    except _LOAD_ERRORS as error:
        raise InputError(f"Cannot load {graph}: {' '.join(str(error).split())}") from error


def get_node_assignment(session: Session) -> dict[str, dict[str, int]]:
    """How many nodes of each operator each provider runs."""
    names = {provider.ort_name: provider.name for provider in PROVIDERS.values()}
    counts: dict[str, Counter[str]] = {}
    for part in session.get_provider_graph_assignment_info():
        operators = counts.setdefault(names.get(part.ep_name) or part.ep_name, Counter())
        operators.update(node.op_type for node in part.get_nodes())
    return {name: dict(operators.most_common()) for name, operators in counts.items()}


def _parse_cpu_expert_layers(experts_on: str | None) -> int:
    if experts_on is None:
        return 0
    if not (match := re.fullmatch(r"cpu(?::([1-9]\d{0,5}))?", experts_on)):
        raise InputError(
            f"Cannot put experts on {experts_on!r}. Write cpu, or cpu:N for the first N layers'."
        )
    return int(match[1]) if match[1] else ALL_LAYERS


def _make_options(config: SessionConfig, weights_directory: Path | None) -> ort.SessionOptions:
    """`weights_directory` is for a graph that is not opened from its file."""
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    options.intra_op_num_threads = config.threads or 0
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.enable_mem_pattern = LIMIT_ENTRY not in config.entries  # it holds the activations twice
    if weights_directory:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(weights_directory)
        )
    for key, value in config.entries.items():
        options.add_session_config_entry(key, value)
    set_threads(options)
    if layers := config.cpu_expert_layers:
        options.add_session_config_entry("qmoe.experts_only", "all" if layers == ALL_LAYERS else str(layers))
    if config.uses_native_kernels:
        register(options, accuracy_level=config.accuracy_level)
    return options


def _check_constraints(directory: ModelDirectory, config: SessionConfig) -> None:
    provider = config.provider
    graph = directory.get_graph_path(provider.is_gpu)
    if not provider.active_constraints:
        return
    if not graph.is_file():
        raise InputError(
            f"{graph} does not exist, so this export is for CPUs only. "
            "Use --provider qmoe, or export again with --portable."
        )
    nodes = directory.get_spec(provider.is_gpu).get_nodes(config.cpu_expert_layers)
    if constraint := provider.find_violated_constraint(nodes):
        can_split = provider.is_gpu and constraint.operator == "QMoE"
        remedy = "Use --provider qmoe" + (", or add --experts-on cpu." if can_split else ".")
        remedy = "Upgrade it." if constraint is OLD_RUNTIME else remedy
        raise InputError(
            f"The {provider.name} provider {constraint.reason}, which this model needs. {remedy}"
        )


def _check_assignment(session: Session, config: SessionConfig) -> None:
    """ONNX Runtime gives the CPU whatever a GPU provider lacks, which for these operators defeats the GPU."""
    assignment, gpu = get_node_assignment(session), config.provider.name
    for operator in _HEAVY_OPERATORS:
        actual = {name: counts[operator] for name, counts in assignment.items() if operator in counts}
        total = sum(actual.values())
        on_cpu = min(config.cpu_expert_layers, total) if operator == "QMoE" else 0
        expected = {name: count for name, count in (("qmoe", on_cpu), (gpu, total - on_cpu)) if count}
        if actual != expected:
            raise InputError(
                f"The {operator} nodes should run on {expected}, but went to {actual}. Use --provider qmoe."
            )
