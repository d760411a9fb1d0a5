"""Times exports on qmoe and on its peers in one interleaved run, with the quality of each.

python benchmarks/whole_model.py DIR --genai --llama llama.cpp build/bin/llama-bench q4_k_m.gguf \\
    --reference-gguf f16.gguf --text wikitext2-test.txt --chart docs/speed.svg
python benchmarks/whole_model.py DIR DIR ... --no-stock --prefill 512 8192 --decode 0 8192 \\
    --llama ik "llama-bench -rtr 0" {}.gguf --llama ik "llama-bench -rtr 1" {}.gguf \\
    --qmoe 0.1.0 old/bin/python {}-0.1.0

In a path, {} stands for DIR. Peers that share a name are settings of one system, and the fastest counts.
"""

from __future__ import annotations

import argparse
import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean

from support import probes
from support.peers import Genai, LlamaBench, OnnxRuntime, OtherInstall, System, Test
from support.timing import interleave

Systems = dict[str, list[System]]
Speeds = dict[Test, dict[str, float]]
Ratios = dict[str, list[float]]  # by what they compare, with one for each model

# Past this many tokens a round takes long, and its time varies little.
LONG_CONTEXT = 4096
COLORS = ("#1f6feb", "#6e7781", "#c4ccd6", "#d4a72c", "#2da44e")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+", metavar="DIR")
    parser.add_argument("--no-stock", action="store_true", help="leave out ONNX Runtime's own kernels")
    parser.add_argument("--genai", action="store_true", help="also run the export in onnxruntime-genai")
    parser.add_argument(
        "--llama", nargs=3, action="append", default=[], metavar=("NAME", "LLAMA_BENCH", "GGUF")
    )
    parser.add_argument("--qmoe", nargs=3, action="append", default=[], metavar=("NAME", "PYTHON", "EXPORT"))
    parser.add_argument("--reference-gguf", help="the unquantized model, for llama.cpp's KL")
    parser.add_argument("--text", type=Path, help="measure KL on this text")
    parser.add_argument("--prefill", nargs="*", type=int, default=[512, 2048])
    parser.add_argument(
        "--decode", nargs="*", type=int, default=[0, 2048], help="tokens already in the cache"
    )
    parser.add_argument("--rounds", type=int, default=3, help=f"for tests of up to {LONG_CONTEXT} tokens")
    parser.add_argument("--long-rounds", type=int, default=1, help="for longer tests")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", type=Path, help="draw the speeds in this file")
    return parser.parse_args()


def open_systems(directory: Path, options: argparse.Namespace) -> Systems:
    def path(pattern: str) -> Path:
        return Path(pattern.replace("{}", str(directory)))

    systems: Systems = defaultdict(list, qmoe=[OnnxRuntime(directory, "qmoe", options.threads)])
    if not options.no_stock:
        systems["onnxruntime"] = [OnnxRuntime(directory, "cpu", options.threads)]
    if options.genai:
        systems["onnxruntime-genai"] = [Genai(directory, options.threads)]
    reference = path(options.reference_gguf) if options.reference_gguf else None
    for name, command, gguf in options.llama:
        systems[name].append(LlamaBench(command, path(gguf), reference, options.threads))
    for name, python, export in options.qmoe:
        systems[name].append(OtherInstall(python, path(export), options.threads))
    return systems


def compare_bytes(systems: Systems, ratios: Ratios) -> None:
    qmoe_bytes = systems["qmoe"][0].weight_bytes
    print("weights read for each token")
    for name, (system, *_) in systems.items():
        if not math.isnan(peer_bytes := system.weight_bytes):
            print(f"  {name:20}{peer_bytes / 1e6:8.1f} MB         qmoe is {qmoe_bytes / peer_bytes:.2f}x")
            if name != "qmoe":
                ratios[f"weight bytes over {name}"].append(qmoe_bytes / peer_bytes)


def time_test(systems: Systems, test: Test, options: argparse.Namespace, ratios: Ratios) -> dict[str, float]:
    def measure_after_pause(measure: Callable[[], float]) -> float:
        time.sleep(0.3)  # until the last system's threads stop spinning
        return measure()

    timed_calls = {"bandwidth": partial(probes.measure_bandwidth, options.threads)} | {
        f"{name} {number}": partial(system.speed, test)
        for name, settings in systems.items()
        for number, system in enumerate(settings)
    }
    # A short decode is cheap and noisy, so it gets more rounds.
    rounds = options.long_rounds if test.tokens > LONG_CONTEXT else options.rounds * (1 if test.tokens else 3)
    medians = interleave(
        {name: partial(measure_after_pause, turn) for name, turn in timed_calls.items()}, rounds
    )
    speeds = {name: max(medians[f"{name} {n}"] for n in range(len(systems[name]))) for name in systems}

    print(f"{test} (memory streams {medians['bandwidth'] / 1e9:.1f} GB/s)")
    for name, speed in speeds.items():
        print(f"  {name:20}{speed:8.1f} tokens/s   qmoe is {speeds['qmoe'] / speed:.2f}x", flush=True)
        if name != "qmoe":
            ratios[f"{test} over {name}"].append(speeds["qmoe"] / speed)
    if test == Test(True, 0):
        share = speeds["qmoe"] * systems["qmoe"][0].weight_bytes / medians["bandwidth"]
        print(f"  qmoe reads its weights at {share:.0%} of that bandwidth")
        ratios["decode's share of the bandwidth"].append(share)
    return speeds


def draw_chart(models: dict[str, Speeds], path: Path) -> None:
    """A panel for each test. Bars are relative to qmoe on the same model, and labelled in tokens a second."""
    import matplotlib
    from matplotlib.figure import Figure

    first = next(iter(models.values()))
    figure = Figure(figsize=(3.3 * len(first) + 0.8, 0.65 * len(models) + 0.9), layout="constrained")
    for axes, test in zip(figure.subplots(1, len(first), sharey=True, squeeze=False)[0], first, strict=True):
        height = 0.8 / len(first[test])
        for number, (system, color) in enumerate(zip(first[test], cycle(COLORS))):
            speeds = [model[test] for model in models.values()]
            y_positions = [row - 0.4 + (number + 0.5) * height for row in range(len(models))]
            shares = [speed[system] / speed["qmoe"] for speed in speeds]
            bars = axes.barh(y_positions, shares, height, color=color, label=system)
            axes.bar_label(bars, [f"{speed[system]:,.0f}" for speed in speeds], padding=3, fontsize=8)
        axes.set_title(f"{test}, tokens/s".replace(" after 0", "").capitalize(), fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1.25), yticks=range(len(models)), yticklabels=list(models))
        axes.set_ylim(len(models) - 0.5, -0.5)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False
    )
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def compare_model(directory: Path, options: argparse.Namespace, ratios: Ratios) -> Speeds:
    print(f"==== {directory.name}")
    systems = open_systems(directory, options)
    compare_bytes(systems, ratios)
    tests = [Test(False, tokens) for tokens in options.prefill]
    tests += [Test(True, tokens) for tokens in options.decode]
    speeds = {test: time_test(systems, test, options, ratios) for test in tests}
    losses = {name: systems[name][0].mean_kl(options.text) for name in systems} if options.text else {}
    for name, loss in losses.items():
        print(f"KL of {name}: {'not measured' if math.isnan(loss) else f'{loss:.4f}'}")
    return speeds


def main() -> None:
    options, ratios = parse_options(), defaultdict(list)
    models = {directory.name: compare_model(directory, options, ratios) for directory in options.directories}
    if options.chart:
        draw_chart(models, options.chart)
    if len(options.directories) > 1:
        print("==== geometric mean, lowest, highest")
        for name, values in ratios.items():
            print(f"{name:44}{geometric_mean(values):6.2f}{min(values):6.2f}{max(values):6.2f}")


if __name__ == "__main__":
    main()
