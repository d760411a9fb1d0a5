"""Shows how much of an export's time is left to ONNX Runtime's own kernels, and how many nodes a layer runs.

python -m benchmarks.operators.stock_share DIR [DIR ...]

The profiler adds a few microseconds to each node, so it overstates the share of small ORT CPU nodes.
"""

import argparse
import json
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from qmoe.custom_ops import create_session
from qmoe.custom_ops.native.provider import PROVIDER
from qmoe.export.manifest import read_manifest
from qmoe.runtime.model_format.file_names import CPU_GRAPH_FILE
from qmoe.runtime.model_format.migrations import derive_spec
from qmoe.runtime.model_format.providers import PROVIDERS
from qmoe.runtime.runners.opening import create_runner

from ..support.timing import session_options

PREFILLS, STEPS = 3, 40
OPERATORS_SHOWN = 8


@dataclass(frozen=True)
class NodeTime:
    name: str
    operator: str
    is_ort_cpu: bool
    microseconds: float


def profile(path: Path, threads: int, context: int) -> dict[str, list[NodeTime]]:
    """Each node's median time in a prefill of `context` tokens, and in the decode steps that follow it."""
    with tempfile.TemporaryDirectory() as directory:
        options = session_options(threads)
        options.enable_profiling, options.profile_file_prefix = True, f"{directory}/profile"
        session = create_session(path, options)
        runner = create_runner(session, derive_spec(path), PROVIDERS["qmoe"])
        tokens = np.random.default_rng(0).integers(runner.spec.vocabulary_size, size=context + STEPS).tolist()
        caches = [runner.create_cache() for _ in range(PREFILLS)]
        for cache in caches:
            runner.compute_logits(cache, tokens[:context])
        for token in tokens[context:]:
            runner.decode_tokens(caches[-1:], [token])
        events = json.loads(Path(session.end_profiling()).read_bytes())
    first_step = [event["ts"] for event in events if event["name"] == "model_run"][-STEPS]
    nodes = [event for event in events if event["cat"] == "Node"]
    return {
        "prefill": _medians([event for event in nodes if event["ts"] < first_step]),
        "decode": _medians([event for event in nodes if event["ts"] >= first_step]),
    }


def shares(nodes: list[NodeTime], total: float | None = None) -> str:
    times: Counter[str] = Counter()
    for node in nodes:
        times[node.operator] += node.microseconds  # pyright: ignore
    total = total or times.total()
    return ", ".join(f"{name} {spent / total:.1%}" for name, spent in times.most_common(OPERATORS_SHOWN))


def _medians(events: list[dict]) -> list[NodeTime]:
    by_node: dict[str, list[dict]] = {}
    for event in events:
        by_node.setdefault(event["name"].removesuffix("_kernel_time"), []).append(event)
    return [
        NodeTime(
            name,
            runs[0]["args"]["op_name"],
            runs[0]["args"]["provider"] != PROVIDER,
            median(run["dur"] for run in runs),
        )
        for name, runs in by_node.items()
    ]


def _preamble(path: Path) -> set[str]:
    """The nodes that run once a step: those that the embedding's result does not reach."""
    graph = onnx.load(path, load_external_data=False).graph
    weights, reached, names = {tensor.name for tensor in graph.initializer}, set(), set()
    for node in graph.node:
        is_embedding = node.op_type.startswith("Gather") and node.input[0] in weights
        if is_embedding or (node.op_type != "Shape" and reached.intersection(node.input)):
            reached.update(node.output)
        else:
            names.add(node.name)
    return names


def report(directory: Path, threads: int, context: int) -> None:
    path = directory / CPU_GRAPH_FILE
    phases, preamble = profile(path, threads, context), _preamble(path)
    layers = len({entry.layer for entry in read_manifest(directory).plan.entries} - {None})
    preamble_node_count = sum(node.name in preamble for node in phases["decode"])
    others = len(phases["decode"]) - preamble_node_count
    print(
        f"{directory.name}: {preamble_node_count} nodes a step for masks and positions, "
        f"and {others / layers:.1f} a layer"
    )
    for phase, nodes in phases.items():
        total, ort_nodes = (
            sum(node.microseconds for node in nodes),
            [node for node in nodes if node.is_ort_cpu],
        )
        left = sum(node.microseconds for node in ort_nodes) / total
        print(f"  {phase} {total / 1000:.2f} ms: {shares([n for n in nodes if not n.is_ort_cpu], total)}")
        print(f"    stock {left:.1%}: {shares(ort_nodes, total)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--context", type=int, default=512, help="tokens to prefill: at most one chunk")
    options = parser.parse_args()
    for directory in options.directories:
        report(directory, options.threads, options.context)


if __name__ == "__main__":
    main()
