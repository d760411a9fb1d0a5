"""What each type of KV cache adds to an export's KL from its original.

python benchmarks/generation/cache_quality.py DIR MODEL --text wikitext2-test.txt --contexts 512 8192
python benchmarks/generation/cache_quality.py NEW_DIR MODEL --outlier-factor 128

With --outlier-factor, MODEL is first exported to NEW_DIR with some key channels multiplied by that factor and
the same query channels divided by it. That leaves its function unchanged, if it has no norm of Q and K.

The second half of each window is scored. The original runs fully loaded in PyTorch, so it must fit in memory.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from qmoe.export import export_model
from qmoe.runtime.model import Model
from qmoe.tools import load
from qmoe.tools.sample_text import SAMPLE_TEXT
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS_PER_PASS = 256
OUTLIER_PAIRS = [3, 19]  # one rotary pair of a high frequency, and one of a low frequency


def export_with_outliers(model_name: str, output_directory: Path, factor: float) -> None:
    model = AutoModelForCausalLM.from_pretrained(model_name)
    for layer in model.model.layers:
        attention, head_size = layer.self_attn, layer.self_attn.head_dim
        channels = [*OUTLIER_PAIRS, *(pair + head_size // 2 for pair in OUTLIER_PAIRS)]
        attention.k_proj.weight.unflatten(0, (-1, head_size))[:, channels] *= factor
        attention.q_proj.weight.unflatten(0, (-1, head_size))[:, channels] /= factor
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        model.save_pretrained(checkpoint_directory)
        AutoTokenizer.from_pretrained(model_name).save_pretrained(checkpoint_directory)
        export_model(checkpoint_directory, output_directory)


def compute_divergences(model: Model, window: list[int], original_logits: torch.Tensor) -> np.ndarray:
    """The KL at each scored position of the window."""
    runner = model.runner
    cache, prompt_length = runner.create_cache(), len(window) - len(original_logits)
    runner.compute_logits(cache, window[:prompt_length])
    divergences = []
    for expected in original_logits.split(ROWS_PER_PASS):
        chunk = window[cache.length : cache.length + len(expected)]
        logits = torch.from_numpy(runner.compute_logits(cache, chunk, len(expected)))
        log_p, log_q = expected.log_softmax(-1), logits.log_softmax(-1)
        divergences.append((log_p.exp() * (log_p - log_q)).sum(-1))
    return torch.cat(divergences).numpy()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("original")
    parser.add_argument("--text", type=Path, help="default: the built-in sample of about 1,000 tokens")
    parser.add_argument("--contexts", nargs="+", type=int, default=[512])
    parser.add_argument("--tokens", type=int, default=4096, help="of text for each context, or one window")
    parser.add_argument("--caches", nargs="+", default=["auto", "float16"])
    parser.add_argument("--outlier-factor", type=float)
    options = parser.parse_args()

    if options.outlier_factor:
        export_with_outliers(options.original, options.directory, options.outlier_factor)
    original = AutoModelForCausalLM.from_pretrained(options.original, dtype=torch.float32)
    models = {cache: load(options.directory, cache=cache) for cache in ("float32", *options.caches)}
    if "auto" in models:
        print("Layers of each type:", dict(Counter(models["auto"].runner.footprint.layer_cache_types)))
    tokens = models["float32"].tokenizer.encode(
        options.text.read_text("utf-8") if options.text else SAMPLE_TEXT
    )
    for context in options.contexts:
        if context > len(tokens):
            parser.error(f"The text has {len(tokens)} tokens, fewer than the context {context}.")
        divergences: dict[str, list[np.ndarray]] = {cache: [] for cache in models}
        for start in range(0, min(max(context, options.tokens), len(tokens)) - context + 1, context):
            window = tokens[start : start + context]
            logits = original(torch.tensor([window]), use_cache=False, logits_to_keep=context // 2).logits[0]
            for cache, model in models.items():
                divergences[cache].append(compute_divergences(model, window, logits))
        baseline = np.concatenate(divergences["float32"])
        print(f"Context {context}, {len(baseline)} positions: KL {baseline.mean():.4f} with float32")
        for cache in options.caches:
            added = np.concatenate(divergences[cache]) - baseline
            print(f"  {cache} adds {added.mean():+.4f} ± {added.std() / len(added) ** 0.5:.4f}", flush=True)


if __name__ == "__main__":
    main()
