"""Time a model under a limit that holds all of it, against the same model with no limit, in turns.

python -m benchmarks.memory.warm DIR SIZE
"""

import statistics
import sys

from qmoe.custom_ops.native.library import get_default_thread_count
from qmoe.tools import load
from qmoe.tools.benchmark import time_decode, time_prefill

ROUNDS, PROMPT_TOKENS, NEW_TOKENS = 15, 128, 16

if __name__ == "__main__":
    directory, memory = sys.argv[1:]
    # Threads that spin after one model's pass would take the cores from the other's.
    entries = {"session.force_spinning_stop": "1"}
    models = [load(directory, memory=limit, session_config=entries) for limit in (None, memory)]
    for model in models:
        model.experts.load_all_experts(get_default_thread_count())
    for name, timer, tokens in (
        ("prefill", time_prefill, PROMPT_TOKENS),
        ("decode", time_decode, NEW_TOKENS),
    ):
        speeds = [[timer(model, tokens) for model in models] for _ in range(ROUNDS)]
        ratios = [limited / free for free, limited in speeds]
        low, middle, high = statistics.quantiles(ratios)
        print(f"{name}: {middle:.3f} of the speed with no limit (quartiles {low:.3f} and {high:.3f})")
