"""The targets of lowering, and the initializers and casts that all its steps share."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import onnx_ir as ir

from ....custom_ops.graph.builder import GraphBuilder
from ....custom_ops.schemas.router import RouterSpec
from ....runtime.model_format.file_names import CPU_GRAPH_FILE, GPU_GRAPH_FILE
from ...plan import Entry, FloatEntry, Part, Plan, QuantizedEntry
from ...quantization.config import Precision, QuantizationConfig, Role
from ..values import FLOAT, INT64

Planned = TypeVar("Planned", FloatEntry, QuantizedEntry)
FLOAT16, UINT8 = ir.DataType.FLOAT16, ir.DataType.UINT8


@dataclass(frozen=True)
class Target:
    """One graph of an export.

    For GPUs only the products, the experts and attention run in fp16. The residual stream, norms, routers and
    recurrences stay fp32: they cost little, and they are where fp16 overflows or changes the experts chosen.
    """

    file: str
    for_gpu: bool


CPU, GPU = Target(CPU_GRAPH_FILE, for_gpu=False), Target(GPU_GRAPH_FILE, for_gpu=True)


class Planner:
    """Collects the entries of the one weight file that all targets share."""

    def __init__(self, recipe: QuantizationConfig) -> None:
        self.recipe = recipe
        self.aliases: dict[str, str] = {}
        self.used_roles: set[tuple[Role, int | None]] = set()  # each with its layer
        self._entries: dict[str, FloatEntry | QuantizedEntry] = {}

    def get_precision(self, role: Role, layer: int | None) -> Precision:
        self.used_roles.add((role, layer))
        return self.recipe.get_precision(role, layer)

    def add(self, entry: Planned) -> Planned:
        """Returns the entry as planned: under another name if its own is taken by different contents."""
        while self._entries.setdefault(entry.name, entry) != entry:
            entry = replace(entry, name=f"{entry.name}_")
        return entry

    @property
    def plan(self) -> Plan:
        return Plan(tuple(self._entries.values()), dict(self.aliases))


class Lowering:
    """The state of lowering one graph for one target, with the helpers that all kinds of node share."""

    def __init__(self, graph: ir.Graph, target: Target, planner: Planner) -> None:
        self.builder, self.target, self.planner = GraphBuilder(graph), target, planner
        self.op = self.builder.op
        self.fp16_sources: dict[ir.Value, ir.Value] = {}
        self.routers: dict[RouterSpec, ir.Function] = {}
        self.token_shapes: dict[Any, ir.Value] = {}

    def add_codes_initializer(self, entry: Entry, first: int, second: int) -> ir.Value:
        size = entry.count * entry.rows * entry.row_bytes[entry.name]
        return self.add_initializer(entry.name, UINT8, [first, second, size // (first * second)])

    def add_float_initializer(
        self, parts: tuple[Part, ...], planned: tuple[int, ...], shape: Any, **options: Any
    ) -> ir.Value:
        entry = self.planner.add(FloatEntry(make_entry_name(parts), parts, planned, **options))
        return self.add_initializer(entry.name, INT64 if entry.dtype == "int64" else FLOAT, shape)

    def add_initializer(self, name: str, dtype: ir.DataType, shape: Any) -> ir.Value:
        initializers = self.builder.graph.initializers
        if name not in initializers:
            initializers[name] = ir.val(name, dtype, shape)
        return initializers[name]

    def to_fp16(self, value: ir.Value) -> ir.Value:
        if not self.target.for_gpu:
            return value
        return self.fp16_sources.get(value) or self.op("Cast", value, to=FLOAT16)

    def to_fp32(self, value: ir.Value) -> ir.Value:
        if not self.target.for_gpu:
            return value
        wide = self.op("Cast", value, to=FLOAT)
        self.fp16_sources[wide] = value
        return wide


def make_entry_name(parts: tuple[Part, ...]) -> str:
    """The first parameter's name, followed by the module names of those that are stacked below it."""
    return "+".join([parts[0].name, *(".".join(part.name.split(".")[-2:]) for part in parts[1:])])


def round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
