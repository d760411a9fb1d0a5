"""Short convolutions, delta nets and Mamba, as operators with a state.

These replace module-level functions of transformers, whose signatures they keep.
"""

from typing import Any

import onnx_ir as ir
import torch
from torch.nn.functional import rms_norm, silu, softplus
from transformers.activations import ACT2FN

from ....custom_ops.graph.domains import DOMAIN
from ....custom_ops.schemas.recurrent import CONVOLUTION, LINEAR_RECURRENCE, SELECTIVE_SCAN
from ..tracing import TOKEN_COUNT, TracedTensor, get_tracer, to_onnx_value
from ..values import UnsupportedError, mark_sequence_wide

Tensor = torch.Tensor
L2_EPSILON = 1e-6  # what the delta nets add to a squared length


def run_convolution(
    conv1d: Any,
    x: Tensor,
    cache: None,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **_: Any,
) -> Tensor:
    """A causal depthwise convolution of `[1, channels, tokens]`."""
    channels, group_size, width = conv1d.weight.shape
    if group_size != 1 or conv1d.dilation != (1,):
        raise UnsupportedError("a dilated or grouped convolution")
    kind = f"conv_state_{state_idx}" if state_idx else "conv_state"
    past = get_tracer().graph_inputs.declare_state_input(layer_idx, kind, [width - 1, channels])
    weights = to_onnx_value(conv1d.weight.squeeze(1).mT, [width, channels])
    bias = [] if conv1d.bias is None else [to_onnx_value(conv1d.bias)]
    is_silu = activation in ("silu", "swish")
    inputs = [to_onnx_value(x, flat=True), weights, *bias]
    output = _add_stateful_node(
        CONVOLUTION, past, inputs, x, channels=channels, width=width, silu=int(is_silu)
    )
    return output if is_silu or activation is None else ACT2FN[activation](output)


def run_linear_attention(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """Scan `[1, tokens, heads, size]`. The logarithmic `decay` is by head, or by head and key dimension."""
    (key_heads, key_size), (heads, value_size) = k.shape[2:], v.shape[2:]
    return _add_stateful_node(
        LINEAR_RECURRENCE,
        get_tracer().graph_inputs.declare_state_input(
            get_tracer().layer, "recurrent_state", [heads, key_size, value_size]
        ),
        [to_onnx_value(x, flat=True) for x in (q, k, v, decay, beta) if x is not None],
        v,
        heads=heads,
        key_heads=key_heads,
        key_size=key_size,
        value_size=value_size,
        decay_by_key=int(decay.flatten(2).shape[2] > heads),
        scale=float(scale),
    )


def run_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    size = query.shape[-1]
    if use_qk_l2norm_in_kernel:
        gain = torch.full([size], size**-0.5)
        query, key = (rms_norm(x, [size], gain, L2_EPSILON / size) for x in (query, key))
    return run_linear_attention(query, key, value, g, beta, size**-0.5), None


def run_mamba2_scan(
    module: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **_: Any
) -> Tensor:
    dt = softplus(dt + module.dt_bias).clamp(*module.time_step_limit)
    x = x.unflatten(2, (module.num_heads, -1))
    c, b = (projected.unflatten(2, (module.n_groups, -1)) for projected in (c, b))
    scanned = run_linear_attention(c, b, x * dt.unsqueeze(-1), -module.A_log.exp() * dt)
    return (scanned + x * module.D.unsqueeze(-1)).flatten(2)


def run_mamba_scan(
    module: Any, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, gate: Tensor, cache: None, **_: Any
) -> Tensor:
    """Mamba 1, in which every element of the state decays at its own rate."""
    channels, size = module.A_log.shape
    x, dt = x.mT, softplus(dt.mT + module.dt_proj.bias)
    past = get_tracer().graph_inputs.declare_state_input(
        get_tracer().layer, "recurrent_state", [size, channels]
    )
    rates = to_onnx_value(-module.A_log.exp().mT, [size, channels])
    inputs = [*(to_onnx_value(row, flat=True) for row in (x, dt, b, c)), rates]
    scanned = _add_stateful_node(SELECTIVE_SCAN, past, inputs, x, size=size, channels=channels)
    return (scanned + x * module.D).mT * silu(gate)


def _add_stateful_node(
    operator: str, past: ir.Value, inputs: list[ir.Value], like: Tensor, **attributes: Any
) -> Tensor:
    """Add a stateful qmoe operator. Its output has the shape of `like`."""
    builder, graph_inputs = get_tracer().builder, get_tracer().graph_inputs
    output, present = builder.add_node(
        f"{DOMAIN}::{operator}",
        past,
        graph_inputs.positions,
        graph_inputs.real_count,
        *inputs,
        outputs=2,
        **attributes,
    ).outputs
    graph_inputs.declare_state_output(past, present)
    return TracedTensor(mark_sequence_wide(output, [like.numel() // TOKEN_COUNT]), like.shape, like.dtype)


FUNCTIONS = {
    "causal_conv1d_forward": run_convolution,
    "torch_chunk_gated_delta_rule": run_delta_rule,
    "chunk_kimi_delta_attention": run_delta_rule,
    "mamba2_scan_forward": run_mamba2_scan,
    "mamba_scan_forward": run_mamba_scan,
}
