"""Experts, as a placeholder that lowering turns into QMoE."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ....custom_ops.schemas.experts import Activation
from ....custom_ops.torch.activation import identify_activation
from ....custom_ops.torch.grouped import get_first_projection_name
from ....custom_ops.torch.internals import apply_post_expert_norm
from ..specs import EXPERTS, PLACEHOLDER, ExpertSpec, Projection
from ..tracing import TracedTensor, get_tracer, to_onnx_value
from ..tracing.products import find_parameter_part
from ..tracing.tensor import factor_shape_at
from ..values import UnsupportedError, set_features

Tensor = torch.Tensor


def experts_hook(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Replaces the forward method of any module with transformers' experts interface."""

    def describe_projection(name: str) -> Projection:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return make_projection([getattr(module, name)], module.is_transposed, bias)

    spec = ExpertSpec(
        up=describe_projection(get_first_projection_name(module)),
        down=describe_projection("down_proj"),
        activation=require_activation(identify_activation(module)),
        k=top_k_index.shape[-1],
        gate_above_up=module.has_gate and module.is_concatenated,
    )
    if not module.has_post_expert_norm:
        return run_experts(spec, hidden_states, top_k_index, top_k_weights)
    outputs = run_each_choice(spec, hidden_states.unsqueeze(1).expand(-1, spec.k, -1), top_k_index)
    normed = apply_post_expert_norm(module, outputs.flatten(0, 1), top_k_index.flatten())
    return (normed.view(outputs.shape) * top_k_weights.unsqueeze(-1)).sum(1)


def require_activation(activation: Activation | None) -> Activation:
    if activation is None:
        raise UnsupportedError("an activation in its experts that QMoE lacks")
    return activation


def make_projection(
    weights: Sequence[Tensor], transposed: bool = False, bias: Tensor | None = None
) -> Projection:
    """Describe parameters of the shape `[experts, rows, columns]`, or its transpose."""
    parts = [find_parameter_part(weight, *weight.shape) for weight in weights]
    biases = [] if bias is None else [find_parameter_part(bias, *bias.shape, 1)]
    if not all(parts + biases):
        raise UnsupportedError("experts whose weights are computed")
    return Projection(
        tuple(replace(part, transposed=transposed) for part in parts if part), tuple(filter(None, biases))
    )


def run_experts(spec: ExpertSpec, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of the chosen experts' outputs."""
    inputs = [
        to_onnx_value(tensor, factor_shape_at(tensor, -1)[0]) for tensor in (x, indices, weights.float())
    ]
    value = get_tracer().builder.op(f"{PLACEHOLDER}::{EXPERTS}", *inputs, spec=spec)
    return TracedTensor(set_features(value, factor_shape_at(x, -1)[0]), x.shape, x.dtype)


def run_each_choice(spec: ExpertSpec, x: Tensor, indices: Tensor) -> Tensor:
    """Give row `i` of a token's `[k, hidden]` to its `i`th expert alone, for models that do more than sum."""
    indices = indices.unsqueeze(-1)
    return run_experts(replace(spec, k=1), x, indices, torch.ones_like(indices, dtype=x.dtype))
