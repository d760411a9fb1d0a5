"""What the operators compute, in plain float64 NumPy. It shares nothing with the kernels that it checks."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .experts import Activation
from .router import RouterSpec

Array = NDArray[Any]


def softmax(logits: Array) -> Array:
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))


def get_top_indices(scores: Array, count: int) -> Array:
    """Indices of the highest scores, best first; ties go to the lowest index."""
    return np.argsort(-scores, axis=-1, kind="stable")[..., :count]


def route(
    logits: Array, k: int, *, normalize: bool = True, mixing: Array | None = None, sparse_mixer: bool = False
) -> tuple[Array, Array]:
    """QMoE's own routing: the chosen experts and their weights, both `[tokens, k]`."""
    logits = logits.astype(np.float64)
    expert_indices = get_top_indices(logits, k)
    if sparse_mixer:
        return expert_indices, _compute_sparse_mixer_weights(logits, expert_indices)
    weights = np.take_along_axis(
        softmax(logits) if mixing is None else mixing.astype(np.float64), expert_indices, 1
    )
    return expert_indices, weights / weights.sum(1, keepdims=True) if normalize else weights


def _compute_sparse_mixer_weights(logits: Array, expert_indices: Array, jitter: float = 0.01) -> Array:
    weights = []
    remaining = logits.copy()
    for expert_index in expert_indices.T[..., None]:
        top = np.take_along_axis(logits, expert_index, 1)
        is_masked = top - logits > 2 * jitter * np.maximum(np.abs(logits), top)
        weights.append(np.take_along_axis(softmax(np.where(is_masked, -np.inf, remaining)), expert_index, 1))
        np.put_along_axis(remaining, expert_index, -np.inf, 1)
    return np.concatenate(weights, 1)


def route_grouped(spec: RouterSpec, logits: Array, bias: Array) -> tuple[Array, Array]:
    """The fused router: the chosen experts and their final weights, both `[tokens, k]`."""
    scores = (softmax if spec.scoring == "softmax" else sigmoid)(logits.astype(np.float64))
    biased_scores = (scores + bias).reshape(len(logits), spec.groups, len(bias) // spec.groups)
    group_scores = np.sort(biased_scores, -1)[..., -spec.group_top :].sum(-1)
    is_kept = np.zeros(group_scores.shape, bool)
    np.put_along_axis(is_kept, get_top_indices(group_scores, spec.kept_groups), True, 1)
    expert_indices = get_top_indices(
        np.where(is_kept[..., None], biased_scores, -np.inf).reshape(scores.shape), spec.k
    )
    weights = np.take_along_axis(scores, expert_indices, 1)
    return expert_indices, spec.scale * (
        weights / weights.sum(1, keepdims=True) if spec.normalize else weights
    )


def activate(activation: Activation, gate: Array, up: Array | None) -> Array:
    """`f(gate) * up`, or `f(gate)` alone for an ungated expert."""
    if activation.kind == "swiglu" and up is not None:
        limit = np.inf if activation.limit is None else activation.limit
        before, after = (np.inf, limit) if activation.limit_after_activation else (limit, np.inf)
        gate = np.minimum(gate, before)
        activated = np.minimum(gate * sigmoid(activation.alpha * gate), after)
        return activated * (np.clip(up, -limit, limit) + activation.beta)
    gelu = 0.5 * gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
    activated = {
        "identity": gate,
        "relu": np.maximum(gate, 0),
        "relu2": np.maximum(gate, 0) ** 2,
        "silu": gate * sigmoid(gate),
        "gelu": gelu,
        "geglu": gelu,
    }[activation.kind]
    return activated if up is None else activated * up


def mix_experts(
    tokens: Array, expert_indices: Array, weights: Array, expert: Callable[[int, Array], Array]
) -> Array:
    """The weighted sum of `expert(index, rows)` over each token's chosen experts."""
    output = np.zeros(tokens.shape)
    for index in np.unique(expert_indices):
        rows, ranks = np.nonzero(expert_indices == index)
        output[rows] += weights[rows, ranks, None] * expert(index, tokens[rows].astype(np.float64))
    return output
