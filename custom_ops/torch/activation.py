"""Identifies the activation between an expert's two projections, by evaluating it on sample values."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..schemas.experts import Activation
from .internals import apply_gate

Gate = Callable[[Tensor, Tensor], Tensor]  # of the gate's values and the up projection's

_UNGATED = {
    Activation("relu2"): lambda x: x.relu().square(),
    Activation("relu"): torch.relu,
    Activation("gelu"): lambda x: functional.gelu(x, approximate="tanh"),
    Activation("silu"): functional.silu,
}
_SATURATING_INPUT = 1e6
_DIGITS = 6


def identify_activation(experts: Any, any_gelu: bool = False) -> Activation | None:
    """The QMoE activation that equals that of a module with transformers' experts interface, if any does.

    QMoE has GELU in its tanh form. With `any_gelu` the exact GELU, which differs by 0.0005, matches too.
    """
    if not experts.has_gate:
        return identify_ungated(experts.act_fn, any_gelu)
    # With one gate and one up value in a row, the concatenated and interleaved layouts are the same.
    return identify_gate(lambda gate, up: apply_gate(experts, torch.stack([gate, up], -1))[..., 0], any_gelu)


def identify_ungated(function: Callable[[Tensor], Tensor], any_gelu: bool = False) -> Activation | None:
    values, _ = _make_samples()
    actual = function(values.clone())
    if any_gelu and _is_close(functional.gelu(values), actual):
        return Activation("gelu")
    return next(
        (
            kind
            for kind, reference_function in _UNGATED.items()
            if _is_close(reference_function(values), actual)
        ),
        None,
    )


def identify_gate(function: Gate, any_gelu: bool = False) -> Activation | None:
    gate, up = _make_samples()
    actual = function(gate.clone(), up.clone())
    if any_gelu and _is_close(functional.gelu(gate) * up, actual):
        return Activation("geglu")
    return next(
        (
            kind
            for kind in _generate_candidates(function)
            if _is_close(_evaluate_gate(kind, gate, up), actual)
        ),
        None,
    )


def _generate_candidates(function: Gate) -> Iterator[Activation]:
    """GeGLU, and SwiGLU with the constants solved from a few points."""

    def evaluate_at(up: float) -> Tensor:
        return function(*torch.tensor([[0.5], [up]], dtype=torch.float64))[0]

    yield Activation("geglu")
    slope = (evaluate_at(0.25) - evaluate_at(0)) / 0.25  # 0.5 * sigmoid(0.5 * alpha)
    alpha, beta, limit = (
        round(float(value), _DIGITS)
        for value in (
            2 * torch.logit(2 * slope),
            evaluate_at(0) / slope,
            (evaluate_at(_SATURATING_INPUT) - evaluate_at(0)) / slope,
        )
    )
    yield Activation("swiglu", alpha, beta)
    for after in (False, True):
        yield Activation("swiglu", alpha, beta, limit, limit_after_activation=after)


def _evaluate_gate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    if activation.kind == "geglu":
        return functional.gelu(gate, approximate="tanh") * up
    limit = torch.inf if activation.limit is None else activation.limit
    if not activation.limit_after_activation:
        gate = gate.clamp(max=limit)
    swish = (gate * torch.sigmoid(activation.alpha * gate)).clamp(max=limit)
    return swish * (up.clamp(-limit, limit) + activation.beta)


def _make_samples() -> tuple[Tensor, ...]:
    """Pairs of every sign, from the nonlinear range to far beyond any clamp."""
    magnitudes = torch.logspace(-2, 3, 24, dtype=torch.float64)
    return torch.cartesian_prod(*[torch.cat([-magnitudes, magnitudes])] * 2).unbind(-1)


def _is_close(expected: Tensor, actual: Tensor) -> bool:
    return torch.allclose(expected, actual.double(), rtol=1e-5, atol=1e-6)
