"""Times one MoE layer on qmoe's kernels and on ORT CPU's, interleaved, with weights out of cache.

python -m benchmarks.operators.layer --shapes granite qwen3 --tokens 1 32 512
"""

from __future__ import annotations

import argparse
import itertools
from dataclasses import dataclass, replace
from statistics import geometric_mean

import ml_dtypes
import numpy as np
import onnxruntime
from qmoe.custom_ops.graph.single_node import GraphInput, build_single_node_model
from qmoe.custom_ops.schemas.experts import Activation, make_qmoe_attributes
from qmoe.tools.tuning.synthetic import COLD_BYTES, count_cold_copies, draw_random_bytes, draw_random_scales

from ..support import probes
from ..support.shapes import SHAPES, Shape
from ..support.timing import interleave, open_contender_sessions, seconds


@dataclass(frozen=True)
class Format:
    bits: int = 4
    block: int = 32
    """0 for a scale per row."""
    down_bits: int | None = None
    zero_points: bool = False
    fp4: bool = False
    half: bool = False
    int8_activations: bool = True


FORMATS = {
    "4": Format(),
    "8": Format(bits=8),
    "4-float": Format(int8_activations=False),
    "8-float": Format(bits=8, int8_activations=False),
    **{f"4-block{block}": Format(block=block) for block in (16, 64, 128, 256)},
    "8-block128": Format(bits=8, block=128),
    "4-rows": Format(block=0),
    "8-rows": Format(bits=8, block=0),
    "4-zeros": Format(zero_points=True),
    "8-zeros": Format(bits=8, zero_points=True),
    "4-fp16": Format(half=True),
    "mixed": Format(down_bits=8),
    "mxfp4": Format(fp4=True),
}


class Layers:
    """A graph of `copies` QMoE nodes that share their inputs and not their weights."""

    def __init__(self, shape: Shape, form: Format, threads: int) -> None:
        self.shape, self.form, self.threads = shape, form, threads
        self.rng = np.random.default_rng(0)
        self.dtype = np.float16 if form.half else np.float32
        up = self._projection(shape.inner * (2 if shape.gated else 1), shape.hidden, form.bits)
        down = self._projection(shape.hidden, shape.inner, form.down_bits or form.bits)
        self.expert_bytes = sum(part.nbytes for part in up + down if part is not None) / shape.experts
        self.copies = count_cold_copies(shape.k * self.expert_bytes, shape.experts * self.expert_bytes)
        inputs = [GraphInput("input", self.dtype), GraphInput("logits", self.dtype), *up[:2], None, *down[:2]]
        inputs += [None] * 4 + [up[2], down[2], None, None, up[3], down[3]]
        self.sessions = {count: self._sessions(inputs, count) for count in {1, self.copies}}

    def _projection(self, rows: int, depth: int, bits: int) -> list[np.ndarray | None]:
        """Codes, scales, zero points and global scales."""
        form, outer = self.form, (self.shape.experts, rows)
        codes = draw_random_bytes(self.rng, *outer, depth * bits // 8)
        blocks = (depth // form.block,) if form.block else ()
        if form.fp4:
            exponents = (draw_random_bytes(self.rng, *outer, *blocks) % 3 + 118).view(
                ml_dtypes.float8_e8m0fnu
            )
            return [codes, exponents, None, np.ones(self.shape.experts, np.float32)]
        scales = draw_random_scales(self.rng, bits, *outer, *blocks)
        zero_points = (
            draw_random_bytes(self.rng, *outer, -(-blocks[0] * bits // 8)) if form.zero_points else None
        )
        return [codes, scales, zero_points, None]

    def _sessions(self, inputs: list, copies: int) -> dict[str, onnxruntime.InferenceSession]:
        form = self.form
        # ORT CPU has no ReLU², and plain ReLU costs the same.
        activation = Activation("swiglu" if self.shape.gated else "relu")
        attributes = make_qmoe_attributes(
            k=self.shape.k,
            bits=form.bits,
            block_size=form.block,
            activation=activation,
            int8_activations=form.int8_activations,
        )
        attributes |= {"fc2_expert_weight_bits": form.down_bits} if form.down_bits else {}
        attributes |= {"quant_type": "fp4", "weights_prepacked": 1} if form.fp4 else {}
        if not form.block:
            del attributes["block_size"]
        # ORT CPU refuses mixed widths.
        return open_contender_sessions(
            build_single_node_model("QMoE", inputs, attributes),
            copies,
            self.threads,
            ort_cpu=not form.down_bits,
        )

    def measure(self, tokens: int, skewed: bool, budget: float) -> dict[str, float]:
        """Seconds per layer for each contender, and for the hardware's two limits."""
        shape = self.shape
        hidden = self.rng.standard_normal((tokens, shape.hidden), np.float32).astype(self.dtype)
        active = np.count_nonzero(shape.rows_per_expert(shape.logits(self.rng, tokens, skewed=skewed)))
        # Many tokens are not bound by memory, and one copy saves time.
        copies = 1 if active * self.expert_bytes > COLD_BYTES or tokens >= 256 else self.copies
        read: list[int] = []

        def time_round(session: onnxruntime.InferenceSession, rng: np.random.Generator) -> float:
            logits = shape.logits(rng, tokens, skewed=skewed)
            read.append(np.count_nonzero(shape.rows_per_expert(logits)))
            feeds = {"input": hidden, "logits": logits.astype(self.dtype)}
            return seconds(lambda: session.run(None, feeds)) / copies

        timed_calls = {
            name: lambda session=session, rng=np.random.default_rng(1): time_round(session, rng)  # noqa: B008
            for name, session in self.sessions[copies].items()
        }
        timed_calls["bandwidth"] = lambda: probes.measure_bandwidth(self.threads)
        timed_calls["arithmetic"] = lambda: probes.measure_multiply_add_rate(self.threads)
        # The first round only warms up, unless it alone is longer than the budget.
        result: dict[str, float] = {}
        first = seconds(lambda: result.update(interleave(timed_calls, 1)))
        if first < 2 * budget:
            result = interleave(timed_calls, int(np.clip(budget / first, 1, 15)) | 1)
        result["bandwidth"] = float(np.median(read)) * self.expert_bytes / result["bandwidth"]
        result["arithmetic"] = tokens * shape.k * shape.expert_weights / result["arithmetic"]
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["granite"])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["4"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 7, 32, 128, 512, 2048])
    parser.add_argument("--routing", nargs="+", choices=["uniform", "skewed"], default=["uniform"])
    parser.add_argument(
        "--most-gb", type=float, default=1.0, help="drop experts from layers larger than this"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="to spend on a cell, about")
    options = parser.parse_args()

    ratios = []
    print("shape    experts format     routing tokens   qmoe ms  stock ms  ratio  bandwidth  int8 limit")
    for name, format_name in itertools.product(options.shapes, options.formats):
        shape, form = SHAPES[name], FORMATS[format_name]
        fit = int(options.most_gb * 1e9 / (shape.expert_weights * form.bits / 8))
        shape = replace(shape, experts=min(shape.experts, max(fit, shape.k)))
        layers = Layers(shape, form, options.threads)
        for routing, tokens in itertools.product(options.routing, options.tokens):
            cell = layers.measure(tokens, routing == "skewed", options.seconds)
            qmoe_seconds, ort_seconds = cell["qmoe"], cell.get("stock", np.nan)
            ratios += [ort_seconds / qmoe_seconds] if "stock" in cell else []
            times = f"{qmoe_seconds * 1e3:10.3f}{ort_seconds * 1e3:10.3f}{ort_seconds / qmoe_seconds:7.2f}"
            shares = f"{cell['bandwidth'] / qmoe_seconds:11.0%}{cell['arithmetic'] / qmoe_seconds:12.0%}"
            print(
                f"{name:9}{shape.experts:7} {format_name:11}{routing:8}{tokens:6}{times}{shares}", flush=True
            )
        del layers
    if ratios:
        print(f"geometric mean {geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
