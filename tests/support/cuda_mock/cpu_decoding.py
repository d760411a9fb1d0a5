"""Decodes as on CUDA with the CPU as the device, so that results can be judged at every position: the graph's
rewrites, the host's part, padded prompts, the fixed mask and moved caches."""

from unittest import mock

import numpy as np
import onnx_ir as ir
import onnxruntime
from graph_runs import errors, make_exact_graph, open_session, random_ids, run_graph
from qmoe.runtime.cache import kv_cache
from qmoe.runtime.model_format.migrations import derive_spec
from qmoe.runtime.model_format.providers import PROVIDERS
from qmoe.runtime.runners.forward_batch import BatchEntry, ForwardBatch
from qmoe.runtime.runners.gpu import session as gpu_session
from qmoe.runtime.runners.gpu.graph import DeviceCapabilities, rewrite_for_device
from qmoe.runtime.runners.opening import create_runner

from cuda_mock.cpu_device import CpuBackend

FILE = "model_fp16.onnx"
IDS = random_ids(2, 30)


@mock.patch.object(kv_cache, "SPARE_TOKENS", 1)  # so that everything grows
@mock.patch.object(gpu_session, "MIN_TABLE_ROW_COUNT", 4)
def measure_cuda_rewrite_error(directory):
    """The largest of any token, against the graph as the file has it. Both compute in float32."""
    model = ir.from_proto(make_exact_graph(directory, FILE))
    rewrite_for_device(model, DeviceCapabilities(cuda=True, has_group_router=True))
    return _measure_max_error(
        _open(directory, model), open_session(directory / FILE, "qmoe", make_exact_graph(directory, FILE))
    )


def _open(directory, model):
    def options(_for_device):
        session_options = onnxruntime.SessionOptions()
        session_options.intra_op_num_threads, session_options.log_severity_level = 1, 4
        session_options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session_options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(directory)
        )
        return session_options

    session = gpu_session.GpuSession(model, CpuBackend(), options, has_all_experts=True)
    return create_runner(
        session, derive_spec(make_exact_graph(directory, FILE).SerializeToString()), PROVIDERS["cuda"]
    )


def _measure_max_error(runner, reference_session):
    """Two sequences are prefilled in padded chunks and decoded, then decoded together, then one alone."""
    caches, logits, ends = [runner.create_cache(), runner.create_cache()], [[], []], [[], []]

    def run_step(rows, count):
        entries = [
            BatchEntry(caches[row], IDS[row, caches[row].length :][:count].tolist(), range(count))
            for row in rows
        ]
        for row, result in zip(rows, runner.execute_batch(ForwardBatch(entries)), strict=True):
            logits[row].append(result)
            ends[row].append(caches[row].length)

    for row, counts in enumerate([(9, 3, 1, 1, 5, 1), (2,)]):
        for count in counts:
            run_step([row], count)
    for _ in range(4):
        run_step([0, 1], 1)
    run_step([1], 3)
    expected = (run_graph(reference_session, IDS[row : row + 1], ends=ends[row])[0] for row in (0, 1))
    return max(
        errors(np.concatenate(actual), reference).max()
        for actual, reference in zip(logits, expected, strict=True)
    )
