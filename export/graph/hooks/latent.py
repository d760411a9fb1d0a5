"""Multi-head latent attention that caches the latent, and never expands it into keys and values.

A key is `W_k @ latent`, so `W_k` moves to the query; a value is `W_v @ latent`, so `W_v` moves to the output.
What is left is attention with one shared head. On DeepSeek-V3 that caches 1,152 values a token, not 49,152.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...plan import Part
from ..specs import LINEAR, PLACEHOLDER, Projection
from ..tracing import TOKEN_COUNT, TracedTensor, get_tracer, to_onnx_value
from ..tracing.products import find_parameter_part
from ..tracing.tensor import make_result
from ..values import UnsupportedError

Tensor = torch.Tensor


class LatentKeyValue(TracedTensor):
    """A placeholder for the keys or the values, which carries the latent that they would be expanded from."""

    latent: Tensor
    rotated: Tensor
    unreadable = "the keys and values of latent attention outside attention"


def has_latent(module: Any) -> bool:
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj") and module.kv_b_proj.bias is None


def expand_kv_hook(module: Any, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    heads = module.kv_b_proj.out_features // (module.qk_nope_head_dim + module.v_head_dim)
    key, value = (
        LatentKeyValue(None, (1, heads, TOKEN_COUNT, size), latent.dtype)
        for size in (module.qk_nope_head_dim + rotated.shape[-1], module.v_head_dim)
    )
    key.latent, key.rotated = latent, rotated
    return key, value


def attend_to_latent(
    module: Any, query: Tensor, key: LatentKeyValue, attend: Callable[..., Tensor]
) -> Tensor:
    heads, rank, nope_size = query.shape[1], key.latent.shape[-1], module.qk_nope_head_dim
    kv_matrix = find_parameter_part(module.kv_b_proj.weight, heads, nope_size + module.v_head_dim, rank)
    if kv_matrix is None:
        raise UnsupportedError("latent attention whose kv_b_proj is computed from other weights")
    to_keys = replace(kv_matrix, transposed=True, inputs=range(nope_size), sensitive=True)
    to_values = replace(kv_matrix, rows=range(nope_size, kv_matrix.shape[1]), sensitive=True)
    absorbed = _project_heads(query.transpose(1, 2), to_keys).transpose(1, 2)
    shared = torch.cat([key.latent, key.rotated], -1)
    return _project_heads(
        attend(torch.cat([absorbed, query[..., nope_size:]], -1), shared, shared), to_values
    )


def _project_heads(x: Tensor, matrices: Part) -> Tensor:
    """Each head's matrix times the first columns of that head in `x[1, tokens, heads, size]`."""
    spec = Projection((matrices,))
    value = get_tracer().builder.op(f"{PLACEHOLDER}::{LINEAR}", to_onnx_value(x, flat=True), spec=spec)
    return make_result(
        value, TracedTensor(None, (*x.shape[:-1], spec.rows), x.dtype), [x.shape[2] * spec.rows]
    )
