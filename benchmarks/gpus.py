"""Checks and times a GPU machine, with no download and no export, and writes the results as JSON.

python benchmarks/gpus.py --provider cuda --output results.json
"""

import argparse
import json
import multiprocessing
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from machine import families, full_size, operators
from qmoe.custom_ops.native.library import get_default_thread_count

SECTIONS = ("families", "operators", "models", "cpu")
Result = dict[str, Any]

# Children are forked from a server that has imported torch and transformers, and has never used the GPU.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["machine.families", "machine.full_size", "machine.operators"])


def run_isolated(label: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """Runs `function` in a child process, since a faulty kernel invalidates the GPU context."""
    start_time = time.perf_counter()
    with ProcessPoolExecutor(1, CONTEXT) as executor:
        try:
            result = executor.submit(_call_catching_errors, function, *arguments).result()
        except BrokenExecutor:
            result = {"passed": False, "error": "The process crashed."}
    print(f"{label} ({time.perf_counter() - start_time:.0f} s): {json.dumps(result)}", flush=True)
    return result


def _call_catching_errors(function: Callable[..., Result], *arguments: Any) -> Result:
    try:
        return function(*arguments)
    except Exception:
        return {"passed": False, "error": traceback.format_exc(-3)}


def check_families(options: argparse.Namespace) -> Result:
    def check(family: str) -> Result:
        return run_isolated(family, families.check_family, options.provider, family)

    with ThreadPoolExecutor(get_default_thread_count()) as executor:
        return dict(zip(options.families, executor.map(check, options.families), strict=True))


def time_model(name: str, options: argparse.Namespace) -> Result:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "export")
        result = run_isolated(f"{name}, export", full_size.write_model, name, options.layers, path)
        if "models" in options.sections:
            result[options.provider] = run_isolated(name, full_size.time_provider, options.provider, path)
        if "cpu" in options.sections and name == options.models[0]:
            result["cpu"] = run_isolated(f"{name}, CPU", full_size.time_cpu_scaling, path)
        return result


def has_failure(result: Any) -> bool:
    return isinstance(result, dict) and (
        not result.get("passed", True) or any(map(has_failure, result.values()))
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--provider", choices=["cuda", "webgpu"], default="cuda")
    parser.add_argument("--output", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--families", nargs="+", default=families.FAMILIES, metavar="FAMILY")
    parser.add_argument("--models", nargs="+", choices=full_size.MODELS, default=list(full_size.MODELS))
    parser.add_argument("--layers", type=int, help="time scale models of this depth, for a small card")
    parser.add_argument("--shape", choices=operators.GATED_SHAPES, default="qwen3", help="of the QMoE node")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, 512], help="for the operators")
    return parser.parse_args()


def main() -> None:
    options, start_time = parse_arguments(), time.perf_counter()
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the imports of the fork server
    results: Result = {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "platform": platform.platform(),
        "core_count": get_default_thread_count(),
        "onnxruntime": onnxruntime.__version__,
        "provider": options.provider,
    }
    try:
        if "families" in options.sections:
            results["families"] = check_families(options)
        if "operators" in options.sections:
            arguments = options.provider, options.shape, options.tokens
            results["operators"] = run_isolated("operators", operators.time_operators, *arguments)
        if {"models", "cpu"} & set(options.sections):
            for name in options.models:
                results[name] = time_model(name, options)
    finally:
        results["total_seconds"] = time.perf_counter() - start_time
        options.output.write_text(json.dumps(results, indent=1))
    if has_failure(results):
        sys.exit(f"A check failed. {options.output} has the details.")


if __name__ == "__main__":
    main()
