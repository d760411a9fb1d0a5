"""Times models of published sizes, with random weights, through the engine."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qmoe.custom_ops.native.library import get_default_thread_count, get_weight_bytes_read
from qmoe.tools import load
from qmoe.tools.benchmark import time_decode, time_prefill
from support import probes
from support.generated_checkpoint import WIDTHS
from support.random_export import write_random_export
from transformers import AutoConfig

MODELS = {
    "Qwen3-30B-A3B": WIDTHS["qwen3-30b"] | {"num_hidden_layers": 48},
    "Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 40},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
}
ROUND_COUNT = 3
DECODE_TOKENS = 64


def write_model(name: str, layer_count: int | None, model_directory: Path) -> dict[str, Any]:
    """With `layer_count`, writes a scale model: that many layers, and the same share of the vocabulary."""
    config = AutoConfig.for_model(**MODELS[name])
    if layer_count:
        vocab_size = config.vocab_size * layer_count // config.num_hidden_layers // 128 * 128
        config = AutoConfig.for_model(
            **MODELS[name] | {"num_hidden_layers": layer_count, "vocab_size": vocab_size}
        )
    write_random_export(config, model_directory)
    return {"file_bytes": (model_directory / "model.onnx.data").stat().st_size}


def time_provider(provider: str, model_directory: Path) -> dict[str, float]:
    """Returns tokens a second for each case, and the seconds that loading took."""
    start_time = time.perf_counter()
    model = load(model_directory, provider=provider)
    return {
        "load_seconds": time.perf_counter() - start_time,
        "prefill_512": _get_median(lambda: time_prefill(model, 512)),
        "prefill_4096": _get_median(lambda: time_prefill(model, 4096)),
        "decode": _get_median(lambda: time_decode(model, DECODE_TOKENS)),
        "decode_after_4096": _get_median(lambda: time_decode(model, DECODE_TOKENS, 4096)),
        "decode_batch_4": _get_median(lambda: time_decode(model, DECODE_TOKENS, batch=4)),
        "decode_batch_16": _get_median(lambda: time_decode(model, DECODE_TOKENS, batch=16)),
    }


def time_cpu_scaling(model_directory: Path) -> dict[str, dict[str, float]]:
    """Times the CPU kernels on all cores, and on a half and a quarter of them."""
    core_count = get_default_thread_count()
    thread_counts = sorted({max(core_count // divisor, 1) for divisor in (1, 2, 4)}, reverse=True)
    return {f"{count} threads": _time_cpu(model_directory, count) for count in thread_counts}


def _time_cpu(model_directory: Path, thread_count: int) -> dict[str, float]:
    model = load(model_directory, threads=thread_count)
    if model.experts:
        model.experts.load_all_experts(get_default_thread_count())
    time_decode(model, 4)  # builds the approximate LM head
    byte_counts: list[int] = []
    decode_rate = _get_median(
        lambda: time_decode(model, 24, on_token=lambda _: byte_counts.append(get_weight_bytes_read()))
    )
    bandwidth = max(probes.measure_bandwidth(thread_count) for _ in range(ROUND_COUNT))
    return {
        "prefill_512": time_prefill(model, 512),
        "decode": decode_rate,
        "bandwidth_gb_per_s": bandwidth / 1e9,
        "decode_share_of_bandwidth": decode_rate * (byte_counts[-1] - byte_counts[-2]) / bandwidth,
    }


def _get_median(measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in range(ROUND_COUNT))
