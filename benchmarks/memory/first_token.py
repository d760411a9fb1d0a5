"""Time from the start of a process to the first token of a short prompt, with the files cached.

python -m benchmarks.memory.first_token PYTHON:DIR [PYTHON:DIR ...]

Each PYTHON is that of an install of qmoe, of any version. They take turns.
"""

import argparse
import os
import statistics
import subprocess
import time
from pathlib import Path

PROGRAM = """if True:
    import os, sys, time
    from qmoe.tools import load
    model = load(sys.argv[1])
    loaded = time.time()
    next(iter(model.stream_tokens(list(range(300, 300 + int(sys.argv[2]))), 1)), None)
    print(loaded, time.time(), flush=True)
    os._exit(0)"""


def time_start(python: str, directory: str, tokens: int) -> list[float]:
    """Seconds until the model is loaded, and until its first token."""
    with Path(directory, "model.onnx.data").open("rb", buffering=0) as file:
        buffer = bytearray(1 << 20)
        while file.readinto(buffer):
            pass
        start, command = time.time(), [python, "-c", PROGRAM, directory, str(tokens)]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # or it would crowd the next one
    return [float(timestamp) - start for timestamp in output.stdout.split()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("installs", nargs="+")
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rounds = [
        [time_start(*install.split(":"), arguments.prompt_tokens) for install in arguments.installs]
        for _ in range(arguments.rounds)
    ]
    for install, times in zip(arguments.installs, zip(*rounds, strict=True), strict=True):
        loaded, first = map(statistics.median, zip(*times, strict=True))
        print(f"{install}: loaded at {loaded:.2f} s, first token at {first:.2f} s")
