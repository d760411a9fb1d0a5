"""The GEMMs that a model runs, each as a layer that can be timed under any tuning table."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from ...custom_ops import create_session
from ...custom_ops.formats.quantized_matrix import BITS, BLOCK_SIZES, get_stored_bits
from ...custom_ops.graph.single_node import GraphInput, build_single_node_model
from ...custom_ops.schemas.experts import INT8_ACCURACY, Activation, make_qmoe_attributes
from ...export.plan import Entry, Plan, QuantizedEntry
from ...export.quantization.token_cost import get_approximate_head_format
from ...runtime.model_format.migrations import derive_spec
from ...runtime.runners.model_runner import PREFILL_CHUNK
from .synthetic import count_cold_copies, draw_random_bytes, draw_random_scales, open_copies, session_options

# A larger layer is timed on a part this big: more columns or experts only repeat the same work.
_SAMPLE_BYTES = 128e6
# With more rows a product is not bound by memory, and one copy of the layer saves time.
_MAX_COLD_ROWS = 16


@dataclass(frozen=True)
class GemmShape:
    """A key of the tuning table, less the machine and M."""

    op: str
    bits: int
    n: int
    k: int


@dataclass(frozen=True)
class DenseWorkload:
    bits: int
    block: int
    n: int
    k: int

    @property
    def gemm_shapes(self) -> list[GemmShape]:
        return [GemmShape("dense", self.bits, self.n, self.k)]

    @property
    def max_m(self) -> int:
        return PREFILL_CHUNK

    def get_sample(self) -> DenseWorkload:
        return replace(self, n=min(self.n, int(_SAMPLE_BYTES * 8 / self.bits / self.k)))

    def get_copy_count(self) -> int:
        return count_cold_copies(*[self.n * self.k * self.bits / 8] * 2)

    def model(self, rng: np.random.Generator) -> ir.Model:
        blocks = -(-self.k // self.block)
        stored = get_stored_bits(self.bits)
        codes = draw_random_bytes(rng, self.n, blocks, self.block * stored // 8)
        if stored > self.bits:
            codes = (codes >> stored - self.bits) + (128 - (1 << self.bits - 1))
        scales = draw_random_scales(rng, self.bits, self.n, blocks).astype(np.float32)
        sizes = {"N": self.n, "K": self.k, "bits": stored, "block_size": self.block}
        return build_single_node_model(
            "MatMulNBits", [GraphInput("input"), codes, scales], sizes | {"accuracy_level": INT8_ACCURACY}
        )

    def feeds(self, rng: np.random.Generator, m: int) -> dict[str, np.ndarray]:
        return {"input": rng.standard_normal((m, self.k), np.float32)}


@dataclass(frozen=True)
class ExpertsWorkload:
    """Its M is the mean number of rows an expert gets, rounded up."""

    bits: int
    block: int
    hidden: int
    inner: int
    gated: bool
    experts: int
    top_k: int

    @property
    def gemm_shapes(self) -> list[GemmShape]:
        up = GemmShape("up", self.bits, self.inner * (2 if self.gated else 1), self.hidden)
        return [up, GemmShape("down", self.bits, self.hidden, self.inner)]

    @property
    def max_m(self) -> int:
        return -(-PREFILL_CHUNK * self.top_k // self.experts)

    @property
    def _expert_bytes(self) -> float:
        return sum(gemm_shape.n * gemm_shape.k for gemm_shape in self.gemm_shapes) * self.bits / 8

    def get_sample(self) -> ExpertsWorkload:
        return replace(
            self, experts=min(self.experts, max(self.top_k, int(_SAMPLE_BYTES / self._expert_bytes)))
        )

    def get_copy_count(self) -> int:
        return count_cold_copies(self.top_k * self._expert_bytes, self.experts * self._expert_bytes)

    def model(self, rng: np.random.Generator) -> ir.Model:
        inputs: list[GraphInput | np.ndarray | None] = [GraphInput("input"), GraphInput("logits")]
        for p in self.gemm_shapes:
            codes = draw_random_bytes(rng, self.experts, p.n, p.k * self.bits // 8)
            inputs += [codes, draw_random_scales(rng, self.bits, self.experts, p.n, p.k // self.block), None]
        activation = Activation("swiglu" if self.gated else "relu2")
        attributes = make_qmoe_attributes(
            k=self.top_k, bits=self.bits, block_size=self.block, activation=activation
        )
        return build_single_node_model("QMoE", inputs, attributes)

    def feeds(self, rng: np.random.Generator, m: int) -> dict[str, np.ndarray]:
        tokens = 1 if m == 1 else m * self.experts // self.top_k  # M = 1 is decode
        sizes = {"input": self.hidden, "logits": self.experts}
        return {name: rng.standard_normal((tokens, size), np.float32) for name, size in sizes.items()}


Workload = DenseWorkload | ExpertsWorkload


def get_workloads(model: onnx.ModelProto, plan: Plan | None = None) -> list[Workload]:
    """One for each key of the table. The `plan` of a qmoe export tells which rows have 5 or 6 bits."""
    workloads: list[Workload] = [
        ExpertsWorkload(
            n.bits,
            n.block_size,
            n.hidden_size,
            n.expert_size,
            n.swiglu_fusion > 0 or n.has_fc3,
            n.experts,
            n.top_k,
        )
        for n in derive_spec(model.SerializeToString()).experts
        if n.experts and n.bits in BITS
    ]
    entries = {entry.name: entry for entry in plan.entries} if plan else {}
    for node in ir.from_proto(model).graph:
        if node.op_type == "MatMulNBits":
            codes = node.inputs[1]
            workloads += _get_dense_workloads(node, entries.get(str(codes and codes.name)))
    usable = [workload for workload in workloads if workload.block in BLOCK_SIZES]
    return list({workload.gemm_shapes[0]: workload for workload in usable}.values())


def _get_dense_workloads(node: ir.Node, entry: Entry | None) -> list[DenseWorkload]:
    """The library packs each run of rows that have the same bits as a matrix of its own."""
    block, n, k = (node.attributes[name].as_int() for name in ("block_size", "N", "K"))
    if not isinstance(entry, QuantizedEntry):
        bits = node.attributes.get_int("bits", 4)
        return [DenseWorkload(bits, block, n, k)] if bits in BITS else []
    runs = groupby(entry.runs, key=lambda run: run[1])
    workloads = [DenseWorkload(bits, block, sum(len(rows) for rows, _ in same), k) for bits, same in runs]
    approximate_format = get_approximate_head_format(entry, node)
    return [*workloads, DenseWorkload(*approximate_format, n, k)] if approximate_format else workloads


class WorkloadTimer:
    """Times a workload under any table, on weights that are packed once."""

    def __init__(self, workload: Workload, threads: int) -> None:
        self._workload = workload
        self._rng = np.random.default_rng(0)
        self._feeds: dict[int, dict[str, np.ndarray]] = {}

        def opener(path: Path) -> onnxruntime.InferenceSession:
            options = session_options(threads)
            options.add_session_config_entry("qmoe.tuned", "0")
            return create_session(path, options)

        model = workload.model(self._rng)
        (self._single,) = open_copies(model, 1, opener)
        copies = workload.get_copy_count()
        (self._cold,) = open_copies(model, copies, opener) if copies > 1 else [self._single]

    def seconds(self, table: str, m: int) -> float:
        session = self._cold if m <= _MAX_COLD_ROWS else self._single
        session.set_ep_dynamic_options({"qmoe.tuning": table})
        if m not in self._feeds:
            self._feeds = {m: self._workload.feeds(self._rng, m)}
            session.run(None, self._feeds[m])  # a new shape's first run also allocates
        start = time.perf_counter()
        session.run(None, self._feeds[m])
        return time.perf_counter() - start
