"""Compare rules of eviction on a real model's routing: the hit rate in decode, by the share of experts held.

python -m benchmarks.memory.eviction DIR TEXT...

Each text gives a few conversations. The first half of each is its prompt, and the second is decoded token by
token. The best possible rule knows the future, and evicts the expert whose next use is furthest off.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from qmoe.tools import load
from qmoe.tools.validation.probes import probe_experts

TOKENS, CONVERSATIONS = 384, 2
SHARES = (0.5, 0.25, 0.125)
HALF_LIVES = (4, 8, 16, 32, 64, 128, 512)

# One run of a layer: its experts among all layers', how many tokens chose each, and whether it decodes.
Step = tuple[slice, np.ndarray, int]


def record_routes(directory: Path, texts: list[Path]) -> Iterator[np.ndarray]:
    """The experts that were chosen, as `[tokens, layers, k]`."""
    model = load(directory)
    encoded = [model.tokenizer.encode(text.read_text()[:20_000]) for text in texts]
    for start in range(0, CONVERSATIONS * TOKENS, TOKENS):
        for tokens in encoded:
            probes = probe_experts(
                model.directory, model.session_config, None, tokens[start : start + TOKENS]
            )
            yield np.stack([probe.routing.expert_indices.numpy() for probe in probes], axis=1)


def iter_steps(conversations: list[np.ndarray], experts: int) -> Iterator[Step]:
    for expert_indices in conversations:
        for part in np.split(expert_indices, range(len(expert_indices) // 2, len(expert_indices))):
            for layer in range(expert_indices.shape[1]):
                rows = np.bincount(part[:, layer].ravel(), minlength=experts)
                yield slice(layer * experts, (layer + 1) * experts), rows, len(part)


def iter_priorities(rule: str | int, steps: list[Step], total: int) -> Iterator[np.ndarray]:
    """Each expert's priority under `rule` at each step. A number is the half-life of the library's rule."""
    priority, next_uses, upcoming = np.zeros(total), [], np.full(total, len(steps))
    for time, (layer, rows, _) in reversed(list(enumerate(steps))) if rule == "best" else ():
        next_uses.append(upcoming[layer].copy())
        upcoming[layer][rows > 0] = time
    for time, (layer, rows, tokens) in enumerate(steps):
        if rule == "best":
            priority[layer] = -next_uses.pop()
        elif rule == "LRU":
            priority[layer][rows > 0] = time
        else:
            decay = 0.5 ** (tokens / int(rule))
            priority[layer] = priority[layer] * decay + rows / tokens * (1 - decay)
        yield priority


def compute_hit_rate(rule: str | int, steps: list[Step], total: int, slots: int) -> float:
    is_resident, uses, hits = np.zeros(total, bool), 0, 0
    for (layer, rows, tokens), priority in zip(steps, iter_priorities(rule, steps, total), strict=True):
        needed = layer.start + np.flatnonzero(rows)
        if tokens == 1:
            uses, hits = uses + len(needed), hits + is_resident[needed].sum()
        is_resident[needed] = False
        if (excess := is_resident.sum() + len(needed) - slots) > 0:
            is_resident[np.argpartition(np.where(is_resident, priority, np.inf), excess)[:excess]] = False
        is_resident[needed] = True
    return hits / uses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    conversations = list(record_routes(**vars(parser.parse_args())))
    experts = max(expert_indices.max() for expert_indices in conversations) + 1
    steps, total = list(iter_steps(conversations, experts)), experts * conversations[0].shape[1]
    print("rule", *SHARES, sep="\t")
    for rule in ("LRU", *HALF_LIVES, "best"):
        print(
            rule,
            *(f"{compute_hit_rate(rule, steps, total, int(share * total)):.1%}" for share in SHARES),
            sep="\t",
        )
