"""Time a step of each kind of layer at a real model's width, and show which operators take the time.

The weights are random, and there are only as many experts as a token uses, twice over.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from qmoe.custom_ops import create_session
from qmoe.export.graph import build_graphs
from qmoe.export.plan import Plan, QuantizedEntry
from qmoe.export.quantization.config import QuantizationConfig
from qmoe.export.writer.graphs import save_graph
from qmoe.runtime.model_format.file_names import CPU_GRAPH_FILE, WEIGHT_FILE
from qmoe.runtime.model_format.migrations import derive_spec
from qmoe.runtime.model_format.providers import PROVIDERS
from qmoe.runtime.runners.opening import create_runner
from transformers import AutoConfig

from ..support.timing import seconds, session_options

SMALL = {"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "num_hidden_layers": 2}
LINEAR = {"layer_types": ["linear_attention"] * 2}
KINDS = {
    "attention (Qwen3-30B)": ("qwen3_moe", {"num_experts": 16, "head_dim": 128, "norm_topk_prob": True}),
    "latent attention (DeepSeek-V2-Lite)": (
        "deepseek_v2",
        {
            "hidden_size": 2048,
            "num_attention_heads": 16,
            "q_lora_rank": None,
            "moe_intermediate_size": 1408,
            "n_routed_experts": 12,
            "num_experts_per_tok": 6,
        },
    ),
    "delta net (Qwen3-Next)": ("qwen3_next", LINEAR | {"num_experts": 20}),
    "Kimi delta (Kimi Linear)": (
        "kimi_linear",
        LINEAR | {"num_experts": 16, "mlp_layer_types": ["sparse"] * 2},
    ),
    "Mamba 2 (Granite 4 Tiny)": (
        "granitemoehybrid",
        LINEAR
        | {"hidden_size": 1536, "intermediate_size": 512, "num_attention_heads": 12, "num_local_experts": 12}
        | {"num_experts_per_tok": 6, "mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128},
    ),
    "Mamba 1 (Jamba, small experts)": (
        "jamba",
        {"intermediate_size": 1024, "num_experts": 4, "attn_layer_offset": 4},
    ),
    "convolution (LFM2)": (
        "lfm2_moe",
        {"layer_types": ["conv"] * 2, "num_dense_layers": 0, "num_experts": 8},
    ),
}
STEPS = 30
OPERATORS_SHOWN = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--only", default="", help="a word of the kinds to time")
    arguments = parser.parse_args()
    deep = AutoConfig.for_model("qwen3_moe", num_hidden_layers=48)
    if not arguments.only:
        elapsed = seconds(lambda: build_graphs(deep, QuantizationConfig()))
        print(f"Tracing and rewriting 48 layers: {elapsed:.1f} s")
    for kind, (family, fields) in KINDS.items():
        if arguments.only in kind:
            with tempfile.TemporaryDirectory() as directory:
                path = _write_model(family, fields, Path(directory))
                print(f"{kind}: {_time(path, arguments.threads, arguments.context)}", flush=True)


def _write_model(family: str, fields: dict[str, object], directory: Path) -> Path:
    graphs = build_graphs(AutoConfig.for_model(family, **SMALL, **fields), QuantizationConfig())
    _random_weights(graphs.plan).tofile(directory / WEIGHT_FILE)
    save_graph(graphs.models[CPU_GRAPH_FILE], graphs.plan, directory / CPU_GRAPH_FILE)
    return directory / CPU_GRAPH_FILE


def _random_weights(plan: Plan) -> np.ndarray:
    random = np.random.default_rng(0)
    data = np.frombuffer(bytearray(random.bytes(plan.size)), np.uint8)
    for entry in plan.entries:
        extent = plan.extents[entry.scales_name if isinstance(entry, QuantizedEntry) else entry.name]
        values = data[extent.offset : extent.offset + extent.length]
        if isinstance(entry, QuantizedEntry):
            values.view(np.float16)[:] = 0.05 / 2**entry.bits
        else:
            values.view(np.float32)[:] = random.normal(0, 0.1, extent.length // 4)
    return data


def _time(path: Path, threads: int, context: int) -> str:
    """Steps are timed without the profiler, which then gives each operator's share."""
    layers, results = SMALL["num_hidden_layers"], []
    for profile in (False, True):
        options = session_options(threads)
        options.enable_profiling, options.profile_file_prefix = profile, str(path)
        session = create_session(path, options)
        runner = create_runner(session, derive_spec(path), PROVIDERS["qmoe"])
        cache = runner.create_cache()
        start = time.perf_counter()
        runner.compute_logits(cache, np.arange(context) % SMALL["vocab_size"])  # pyright: ignore
        prefill = time.perf_counter() - start
        step = median(seconds(partial(runner.decode_tokens, [cache], [token])) for token in range(STEPS))
        results.append((session, prefill, step))
    (_, prefill, step), (profiled, _, _) = results
    events = json.loads(Path(profiled.end_profiling()).read_bytes())
    prefill_end = next(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    nodes = [event for event in events if event["cat"] == "Node"]
    in_steps, in_prefill = ([n for n in nodes if (n["ts"] < prefill_end) == early] for early in (False, True))
    return (
        f"\n  decode {step / layers * 1e3:.2f} ms a layer: {_shares(in_steps)}"
        f"\n  prefill {prefill / layers * 1e3:.0f} ms a layer: {_shares(in_prefill)}"
    )


def _shares(nodes: list[dict]) -> str:
    times: Counter[str] = Counter()
    for node in nodes:
        times[node["args"]["op_name"]] += node["dur"]
    return ", ".join(f"{op} {spent / times.total():.0%}" for op, spent in times.most_common(OPERATORS_SHOWN))


if __name__ == "__main__":
    main()
