"""Times the fused router against its standard-operator body, PyTorch and ORT CPU MoEGroupRouter."""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Callable

import numpy as np
import torch
from onnxruntime import InferenceSession
from qmoe.custom_ops.graph.single_node import GraphInput, build_single_node_model, serialize_model
from qmoe.custom_ops.schemas.router import RouterSpec, build_router_model
from qmoe.tools.tuning.synthetic import session_options

from ..support.timing import interleave, open_contender_sessions, seconds

# Experts, groups, kept groups, k.
ROUTERS = [(256, 8, 4, 8), (256, 1, 1, 8), (128, 1, 1, 6), (384, 1, 1, 8)]


def make_torch_router(spec: RouterSpec, logits: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Indices and weights only, which is less to write than the dense scores of the others."""
    scores = logits.sigmoid()
    choice = scores + bias
    if spec.groups > 1:
        grouped = choice.unflatten(1, (spec.groups, -1))
        ranked = grouped.topk(spec.group_top).values.sum(2)
        dropped = ranked.topk(spec.groups - spec.kept_groups, largest=False, sorted=False).indices
        grouped += torch.zeros_like(ranked).scatter_(1, dropped, -torch.inf)[..., None]
    expert_indices = choice.topk(spec.k, sorted=False).indices
    weights = scores.gather(1, expert_indices)
    return expert_indices, weights * (spec.scale / weights.sum(1, keepdim=True))


def make_warm_timer(action: Callable[[], object], repeats: int) -> Callable[[], float]:
    def time_round() -> float:
        time.sleep(0.02)  # until the last contender's threads stop spinning
        action()
        return seconds(lambda: [action() and None for _ in range(repeats)]) / repeats

    return time_round


def measure(experts: int, spec: RouterSpec, tokens: int, threads: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    bias = rng.normal(0, 0.1, experts).astype(np.float32)
    logits = rng.standard_normal((tokens, experts), np.float32)
    sessions = open_contender_sessions(build_router_model(spec, bias), 1, threads)
    attributes = {"top_k": spec.k, "n_group": spec.groups, "topk_group": spec.kept_groups, "group_topk": 2}
    ort_router = build_single_node_model("MoEGroupRouter", [GraphInput("logits"), bias], attributes)
    sessions["MoEGroupRouter"] = InferenceSession(serialize_model(ort_router), session_options(threads))
    actions = {name: lambda s=session: s.run(None, {"logits": logits}) for name, session in sessions.items()}
    actions["torch"] = lambda: make_torch_router(spec, torch.from_numpy(logits), torch.from_numpy(bias))
    return interleave(
        {name: make_warm_timer(action, 1 + 4096 // tokens) for name, action in actions.items()}, 5
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[256, 8192, 50000])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print("router            tokens  qmoe ms    body   torch  MoEGroupRouter")
    for router, tokens in itertools.product(ROUTERS, options.tokens):
        experts, groups, kept_group_count, k = router
        times = measure(
            experts, RouterSpec(k, "sigmoid", groups, kept_group_count, 2, scale=2.5), tokens, options.threads
        )
        ratios = "".join(
            f"{times[name] / times['qmoe']:7.1f}x" for name in ("stock", "torch", "MoEGroupRouter")
        )
        print(f"{router!s:17}{tokens:7}{times['qmoe'] * 1e3:9.3f}{ratios}", flush=True)


if __name__ == "__main__":
    main()
