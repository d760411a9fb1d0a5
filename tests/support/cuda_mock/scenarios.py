"""What the tests do on the CUDA provider. A `Worker` calls these, and they return what the device saw."""

import gc
import sys
import threading
from dataclasses import dataclass
from unittest import mock

import numpy as np
from qmoe.custom_ops.schemas.router import build_router_model
from qmoe.runtime.cache.sequence_cache import group_caches
from qmoe.runtime.model_format.providers import PROVIDERS
from qmoe.runtime.runners.gpu.cuda import backend as cuda
from qmoe.runtime.runners.gpu.cuda import cudart
from qmoe.runtime.runners.gpu.cuda.graph_cache import EAGER_RUN_COUNT, CudaGraphCache
from qmoe.runtime.runners.gpu.opening import open_backend
from qmoe.runtime.runners.sessions import get_node_assignment
from qmoe.tools import cli, load

from cuda_mock import Activity, free_memory, record_activity

# No kernel runs, so the start-up check could only fail.
SKIP_KERNEL_CHECK = {"qmoe.device_check": "0"}


@dataclass
class ScenarioResult:
    placement: dict[str, dict[str, int]]
    device_bytes: int  # that loading took
    vocabulary: int
    steps: dict[str, Activity]


def run_scenario(directory, prompt=20, use_qmoe_kernels=True, **options):
    """Load, prefill, decode, grow the cache, and decode a batch."""
    gc.collect()
    with record_activity() as before:
        pass
    library = cuda.find_cuda_library() if use_qmoe_kernels else None
    with mock.patch.object(cuda, "find_cuda_library", lambda: library), record_activity() as loading:
        model = _load(directory, **options)
    runner = model.runner
    steps, single, other = {"load": loading}, runner.create_cache(), runner.create_cache()

    def record(name, action):
        with record_activity() as steps[name]:
            return action()

    def decode(name, caches):
        """Recurrent states take turns in two buffers, so it takes twice the runs until all are captured."""
        tokens = [1] * len(caches)
        record(f"first {name}", lambda: runner.decode_tokens(caches, tokens))
        record(f"second {name}", lambda: runner.decode_tokens(caches, tokens))
        record(
            f"capturing {name}s",
            lambda: [runner.decode_tokens(caches, tokens) for _ in range(2 * EAGER_RUN_COUNT)],
        )
        record(f"later {name}", lambda: runner.decode_tokens(caches, tokens))

    record("prefill", lambda: runner.compute_logits(single, [1] * prompt))
    decode("token", [single])
    record("longer prompt", lambda: runner.compute_logits(single, [1] * 400))
    record("short prompt", lambda: runner.compute_logits(other, [1] * 3))
    record("stack", lambda: group_caches([single, other]))
    decode("batch step", [single, other])
    used = loading.device_bytes - before.device_bytes
    return ScenarioResult(
        get_node_assignment(model.runner.session), used, model.runner.spec.vocabulary_size, steps
    )


def generate(directory, prompts, tokens, **options):
    """Through the public API. Gives the output tokens, and the activity after loading."""
    model = _load(directory, **options)
    with record_activity() as activity:
        return [
            list(model.stream_tokens(prompt, max_tokens=tokens, speculate=False)) for prompt in prompts
        ], activity


def load_with_free_memory(directory, size, **options):
    """Load on a device that is nearly full. Returns the prefix cache's limit in bytes."""
    gc.collect()
    with free_memory(size):
        return _load(directory, **options).engine.limits.prefix_cache_bytes


def decode_many_batches(directory, count):
    """Decode this many sequences until each is captured, every step on a new thread."""
    runner = _load(directory).runner
    caches = [runner.create_cache() for _ in range(count)]
    gc.collect()
    with record_activity() as activity:
        for cache in caches:
            runner.compute_logits(cache, [1, 1])
            for _ in range(EAGER_RUN_COUNT + 2):
                (thread := threading.Thread(target=runner.decode_tokens, args=([cache], [1]))).start()
                thread.join()
    return activity


def repeat(call):
    """Repeat one call on the stream. Gives what each repeat returned, and the activity of the last."""
    stream, array = cudart.get_stream(), np.zeros(4)
    on_device = open_backend(PROVIDERS["cuda"]).upload(None, array)
    action = {"wait": stream.wait, "upload": lambda: stream.upload(on_device.data_ptr(), array)}[call]
    replays = CudaGraphCache(stream)
    results = [replays.run("key", action) for _ in range(EAGER_RUN_COUNT)]
    with record_activity() as activity:
        results.append(replays.run("key", action))
    return results, activity


def command(*arguments):
    """The exit status of the command line."""
    with (
        mock.patch.object(sys, "argv", ["qmoe", *map(str, arguments), "--provider", "cuda"]),
        mock.patch("qmoe.runtime.runners.gpu.opening.check_device"),
    ):
        try:
            cli.main()
        except SystemExit as stop:
            return stop.code or 0


def route(spec, experts):
    """One `GroupedTopK` node, as a file holds it."""
    session = open_backend(PROVIDERS["cuda"]).open_session(
        build_router_model(spec, np.zeros(experts, np.float32))
    )
    with record_activity() as activity:
        session.run(None, {"logits": np.zeros((3, experts), np.float32)})
    return activity


def _load(directory, **options):
    return load(
        directory, **{"provider": "cuda", "threads": 1, "session_config": SKIP_KERNEL_CHECK} | options
    )
