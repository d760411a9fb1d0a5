"""What only goes wrong when a model is large."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from qmoe.custom_ops import create_session
from qmoe.export.checkpoint.tensors import InMemoryTensor
from qmoe.export.plan import FloatEntry, Part, Plan
from qmoe.export.quantization.config import QuantizationConfig
from qmoe.export.quantization.tasks import make_tasks
from qmoe.export.source_model import SourceModel
from qmoe.export.writer.graphs import save_graph
from tiny_models import save_tiny_checkpoint

MEASURED_EXPORT = """
import sys
from qmoe.export.quantization import executors
from qmoe.export import export_model

executors.get_local_thread_count = lambda: 2
export_model(*sys.argv[1:])
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""


def compute_logits(session):
    ids = np.arange(3, 12)[None]
    states = [state for state in session.get_inputs() if state.name.startswith("past")]
    feeds = {state.name: np.zeros([1, state.shape[1], 0, state.shape[3]], np.float32) for state in states}
    return session.run(["logits"], feeds | {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]


def test_offsets_past_4_gib_load(tiny_checkpoint, tiny_export, tmp_path):
    source_model = SourceModel.open(tiny_checkpoint("qwen3_moe"), trust_remote_code=False)
    checkpoint = source_model.open_checkpoint()
    graphs = source_model.build_graphs(QuantizationConfig(), checkpoint)
    hole = FloatEntry("hole", (Part("hole", (1, 1)),), (1, 2**30 + 100))  # never written, so it takes no disk
    plan, data = Plan((hole, *graphs.plan.entries), graphs.plan.aliases), tmp_path / "model.onnx.data"
    data.touch()
    for task in make_tasks(plan, {"hole": InMemoryTensor((1, 1), np.zeros(1)), **checkpoint.tensors}, data)[
        1:
    ]:
        task.run()
    save_graph(graphs.models["model.onnx"], plan, tmp_path / "model.onnx")

    assert data.stat().st_size > 2**32
    for open_session in (create_session, onnxruntime.InferenceSession):
        expected = compute_logits(open_session(tiny_export("qwen3_moe") / "model.onnx"))
        np.testing.assert_array_equal(compute_logits(open_session(tmp_path / "model.onnx")), expected)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_does_not_grow_with_layers_experts_or_vocabulary(tmp_path):
    """Granite's checkpoints hold all of a layer's experts in one tensor."""
    peaks, sizes = [], []
    for layers, experts, vocabulary in ((2, 8, 8192), (4, 32, 65536)):
        source = save_tiny_checkpoint(
            "granitemoe",
            tmp_path / f"source{layers}",
            num_hidden_layers=layers,
            num_local_experts=experts,
            vocab_size=vocabulary,
            hidden_size=512,
            intermediate_size=512,
        )
        command = [sys.executable, "-c", MEASURED_EXPORT, source, tmp_path / f"export{layers}"]
        peaks.append(1024 * int(subprocess.check_output(command)))
        sizes.append((source / "model.safetensors").stat().st_size)
    assert sizes[1] - sizes[0] > 400e6
    assert peaks[1] - peaks[0] < 40e6
