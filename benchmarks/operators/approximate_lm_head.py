"""Checks on real text that the LM head in two stages finds the same top logits as the full head.

python -m benchmarks.operators.approximate_lm_head DIR prose.txt code.py maths.jsonl --positions 100000

The files take turns, a window at a time, and the totals so far are printed after each turn.
"""

import argparse
import itertools
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from qmoe.custom_ops.native.session import NativeSession
from qmoe.runtime.model_format.directory import ModelDirectory
from qmoe.runtime.model_format.onnx_file import read_graph
from qmoe.runtime.runners.opening import create_runner
from qmoe.runtime.runners.sessions import SessionConfig, open_session
from qmoe.runtime.tokenization.tokenizer import Tokenizer

WINDOW = 256
TOPS = (1, 20)


def split_at_head(model: onnx.ModelProto) -> tuple[bytes, bytes]:
    """The model with the head's input as its `logits`, and the head alone."""
    graph = model.graph
    head = next(node for node in graph.node if "logits" in node.output)
    width = helper.get_node_attr_value(head, "K")
    nodes = [*(node for node in graph.node if set(node.output) & set(head.input[1:])), head]
    weights = [tensor for tensor in graph.initializer if any(tensor.name in node.input for node in nodes)]
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)]
        for name in (head.input[0], "logits")
    ]
    alone = helper.make_graph(nodes, "head", ends[0], ends[1], weights)
    head_model = helper.make_model(alone, opset_imports=model.opset_import, ir_version=model.ir_version)
    head.CopyFrom(helper.make_node("Identity", head.input[:1], ["logits"]))
    logits = next(output for output in graph.output if output.name == "logits")
    logits.type.tensor_type.shape.dim[-1].dim_value = width
    return model.SerializeToString(), head_model.SerializeToString()


def compute_logits(head: onnxruntime.InferenceSession, hidden: np.ndarray, top: int) -> np.ndarray:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("qmoe.top_logits", str(top))
    return np.asarray(head.run(None, {head.get_inputs()[0].name: hidden[None]}, options)[0])[0]


def compare(head: onnxruntime.InferenceSession, hidden: np.ndarray, counts: Counter[str]) -> None:
    """The top is the same if the same logits reach the smallest of it, with the same bits."""
    exact = compute_logits(head, hidden, 0)
    largest = np.sort(np.partition(exact, -max(TOPS))[:, -max(TOPS) :])
    counts["positions"] += len(hidden)
    # One row at a time, as decode asks. Several rows would fall back to the full head sooner.
    for top, row in itertools.product(TOPS, range(len(hidden))):
        staged = compute_logits(head, hidden[row : row + 1], top)[0]
        differs, in_top = staged != exact[row], np.maximum(staged, exact[row]) >= largest[row, -top]
        counts[f"top {top} changed"] += int((differs & in_top).any())
        counts[f"top {top} used the whole head"] += int(not differs.any())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--positions", type=int, default=100_000)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()

    directory, tokenizer = ModelDirectory.open(options.directory), Tokenizer(options.directory)
    runtime = SessionConfig.choose("qmoe", options.threads, session_config={"qmoe.coarse_head": "1"})
    body_graph, head_graph = split_at_head(read_graph(directory.graph))
    native, head = NativeSession(), open_session(directory, runtime, head_graph)
    assert isinstance(head, onnxruntime.InferenceSession)
    body = open_session(directory, replace(runtime, entries=native.config_entries), body_graph)
    spec = replace(directory.get_spec(), vocabulary_size=int(body.get_outputs()[0].shape[-1] or 0))
    runner, counts = create_runner(body, spec, runtime.provider, native, allows_paging=True), Counter[str]()
    texts = [tokenizer.encode(path.read_text("utf-8")) for path in options.texts]
    for start in range(0, max(map(len, texts)), WINDOW):
        for window in filter(None, (tokens[start : start + WINDOW] for tokens in texts)):
            compare(head, runner.compute_logits(runner.create_cache(), window, len(window)), counts)
        print(", ".join(f"{name}: {count:,}" for name, count in counts.items()), flush=True)
        if counts["positions"] >= options.positions:
            break


if __name__ == "__main__":
    main()
