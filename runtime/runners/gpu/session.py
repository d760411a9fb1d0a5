"""A model on a GPU: a session for the device's part of its graph, and small ones for the host's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ...model_format.spec import TOKEN_INPUTS
from .backend import Backend, open_model
from .graph.split import SHAPE_SUFFIX, partition_graph

MIN_TABLE_ROW_COUNT = 1024


@dataclass(frozen=True)
class Argument:
    """An input or output of the whole graph, described as ONNX Runtime's `NodeArg` does."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def from_value(cls, value: ir.Value) -> Self:
        shape = [size if isinstance(size, int) else size.value for size in value.shape or ()]
        return cls(str(value.name), f"tensor({value.dtype and value.dtype.name.lower()})", shape)


class GpuSession:
    """It describes itself as an `InferenceSession` on the whole graph would. `GpuBinding` runs it.

    `make_options(for_device)` returns a session's options, before the GPU's provider is added.
    `has_all_experts` is false if some experts stay on the CPU.
    """

    def __init__(
        self,
        model: ir.Model,
        backend: Backend,
        make_options: Callable[[bool], ort.SessionOptions],
        has_all_experts: bool,
    ) -> None:
        self.backend, self.has_all_experts = backend, has_all_experts
        self._inputs = [Argument.from_value(value) for value in model.graph.inputs]
        self._outputs = [Argument.from_value(value) for value in model.graph.outputs]
        names = [argument.name for argument in self._inputs]
        states = [name for name in names if name not in TOKEN_INPUTS]
        # Only qmoe's graphs accept padding, and experts on the CPU would waste time on padding tokens.
        self.token_counts = backend.token_counts if has_all_experts and "logits_positions" in names else ()
        self.is_warming_up = False

        parts = partition_graph(model, states)
        self._host = _HostSession(parts.host, parts.sources, make_options(False))
        self._table_part = parts.tables and _HostSession(parts.tables, parts.sources, make_options(False))
        self._tables: dict[str, ort.OrtValue] = {}
        self._table_rows = 0
        for part in filter(None, (self._host, self._table_part)):
            part.declare_results(parts.device.graph)

        device_options = make_options(True)
        backend.add_provider(device_options)
        self.session = open_model(parts.device, device_options)
        input_locations = zip(self.session.get_inputs(), self.session.get_input_memory_infos(), strict=True)
        self._read_on_host = [
            argument.name for argument, memory_info in input_locations if memory_info.name.startswith("Cpu")
        ]

    def get_inputs(self) -> list[Argument]:
        return self._inputs

    def get_overridable_initializers(self) -> list[Argument]:
        return []

    def get_outputs(self) -> list[Argument]:
        return self._outputs

    def get_providers(self) -> list[str]:
        return list(self.session.get_providers())

    def get_provider_graph_assignment_info(self) -> list[Any]:
        sessions = (self.session, self._host.session)
        return [part for session in sessions for part in session.get_provider_graph_assignment_info()]

    def run_host_graph(
        self, tokens: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Run the host's part, given the states' shapes. Its results are for the device, or for the host."""

        def get_feed(name: str) -> np.ndarray:
            return tokens[name] if name in tokens else np.array(shapes[name.removesuffix(SHAPE_SUFFIX)])

        results = self._host.run(get_feed)
        for_host = {name: results.pop(name) for name in self._read_on_host if name in results}
        return results, for_host

    def get_rotary_tables(self, row_count: int) -> dict[str, ort.OrtValue]:
        """Attention's cosines and sines for at least this many positions. They stay on the device."""
        if self._table_part and row_count > self._table_rows:
            self._table_rows = max(1 << (row_count - 1).bit_length(), MIN_TABLE_ROW_COUNT)
            dummy_prompt = np.ones((1, self._table_rows), np.int64)  # serves as token ids and as their mask
            tables = self._table_part.run(lambda _: dummy_prompt)
            self._tables = {name: self.backend.upload(self.session, table) for name, table in tables.items()}
        return self._tables


class _HostSession:
    """A session whose results are inputs of the device's part."""

    def __init__(self, model: ir.Model, sources: Mapping[str, str], options: ort.SessionOptions) -> None:
        self.session = open_model(model, options)
        self._inputs = [str(value.name) for value in model.graph.inputs]
        outputs = {output.name: index for index, output in enumerate(self.session.get_outputs())}
        self._feeds = {name: outputs[source] for name, source in sources.items() if source in outputs}

    def declare_results(self, device: ir.Graph) -> None:
        """Give the inputs that this part feeds the types, and the fixed sizes, that ONNX Runtime inferred."""
        outputs = self.session.get_outputs()
        for value in (value for value in device.inputs if value.name in self._feeds):
            result = outputs[self._feeds[str(value.name)]]
            value.dtype = ir.DataType[result.type.removeprefix("tensor(").removesuffix(")").upper()]
            if result.shape:
                value.shape = ir.Shape([size if isinstance(size, int) else None for size in result.shape])

    def run(self, get_feed: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
        results = self.session.run(None, {name: get_feed(name) for name in self._inputs})
        return {name: np.asarray(results[index]) for name, index in self._feeds.items()}
