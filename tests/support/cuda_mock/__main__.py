"""Prints what an export asks of the mock card: `PYTHONPATH=tests/support python -m cuda_mock DIR`."""

import sys
import tempfile
from pathlib import Path

from cuda_mock.build import build
from cuda_mock.worker import Worker

directory = Path(sys.argv[1])
weights = sum(file.stat().st_size for file in directory.glob("*.onnx.data"))
with tempfile.TemporaryDirectory() as scratch:
    mock_directory = build(Path(scratch))
    for use_qmoe_kernels in (True, False):
        with Worker(mock_directory) as on_cuda:
            result = on_cuda("run_scenario", directory, use_qmoe_kernels=use_qmoe_kernels)
        print("With qmoe's CUDA library:" if use_qmoe_kernels else "Without it:")
        print(
            f"  loading takes {result.device_bytes / 1e6:.0f} MB, "
            f"{result.device_bytes / weights:.2f} of the file"
        )
        for name in ("prefill", "second token", "later token", "later batch step"):
            step = result.steps[name]
            print(f"  {name}: {len(step.launches)} launches, {len(step.waits)} waits", *step.faults)
