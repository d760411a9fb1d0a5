"""Time `qmoe export` and measure its peak memory, on a checkpoint or on a generated one of a real width.

python benchmarks/export_cost.py ibm-granite/granite-3.1-1b-a400m-instruct
python benchmarks/export_cost.py qwen3-30b --layers 21 --keep big
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from qmoe.export.checkpoint import fetch_checkpoint
from qmoe.export.writer.staging import StagingDirectory
from qmoe.runtime.model_format.file_names import WEIGHT_FILE
from support.generated_checkpoint import FORMATS, WIDTHS, write_checkpoint

SAMPLE_SECONDS = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help=f"a Hub id, a directory, or one of {', '.join(WIDTHS)}")
    parser.add_argument("--layers", type=int, default=2, help="of a generated checkpoint")
    parser.add_argument("--experts", type=int, help="in each of its layers, to save disk space")
    parser.add_argument("--format", choices=FORMATS, help="of its experts, in place of bf16")
    parser.add_argument("--vocabulary", type=int, help="a small one leaves little but the experts to convert")
    parser.add_argument("--keep", type=Path, help="a directory to leave the export in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        model, output = arguments.model, arguments.keep or Path(scratch, "export")
        if model in WIDTHS:
            model = Path(scratch, "checkpoint")
            sizes = {"vocab_size": arguments.vocabulary} if arguments.vocabulary else {}
            write_checkpoint(
                arguments.model, arguments.layers, model, arguments.experts, arguments.format, **sizes
            )
        source_bytes = sum(tensor.byte_count for tensor in fetch_checkpoint(model).read_headers().values())
        cost = measure(model, output)
        print(
            f"{source_bytes / 1e9:.2f} GB in, {(output / WEIGHT_FILE).stat().st_size / 1e9:.2f} GB out, "
            f"{cost.seconds:.1f} s, of which {cost.startup_seconds:.1f} s before the first weight; then "
            f"{source_bytes / (cost.seconds - cost.startup_seconds) / 1e6:.0f} MB/s; "
            f"peak memory {cost.peak_bytes / 1e6:.0f} MB"
        )


class Cost(NamedTuple):
    seconds: float  # from start to exit
    startup_seconds: float  # imports, tracing and the self-check
    peak_bytes: int  # resident, with mapped pages and child processes


def measure(model: str | Path, output: Path) -> Cost:
    staging = StagingDirectory(output.resolve(), force=False).root
    start, startup, peak = time.perf_counter(), 0.0, 0
    command = [Path(sys.executable).with_name("qmoe"), "export", model, "-o", output]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children(recursive=True))))
        if not startup and any(staging.rglob(WEIGHT_FILE)):
            startup = time.perf_counter() - start
        time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        sys.exit(process.returncode)
    return Cost(time.perf_counter() - start, startup, peak)


if __name__ == "__main__":
    main()
