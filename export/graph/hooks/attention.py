"""Attention, as GroupQueryAttention with its cache."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import onnx_ir as ir
import torch
from torch.nn.functional import pad

from ....custom_ops.graph.domains import ORT_DOMAIN
from ..step import PAST_TOKENS
from ..tracing import TOKEN_COUNT, TracedTensor, get_tracer, to_onnx_value
from ..values import KEY_COUNT, UnsupportedError, add_reshape, find_producer, get_operands, mark_sequence_wide
from .history import MASKED, get_key_positions, get_positions
from .latent import LatentKeyValue, attend_to_latent
from .rope import Rope, build_rotary_tables

Tensor = torch.Tensor
HEAD_MULTIPLE = 8  # ONNX Runtime's kernels accept no other head size
ROTARY_MULTIPLE = 16  # nor do they rotate other sizes
_KNOWN_TENSOR_OPTIONS = (
    "position_ids",
    "s_aux",
    "position_bias",
    "indices",
)  # the tensors that attention may receive


@dataclass(frozen=True)
class Mask:
    """Which keys a query sees. It replaces the mask tensor that transformers would build."""

    causal: bool = True
    window: int | None = None
    chunk: int | None = None
    bias: Tensor | None = None  # [1, heads or 1, tokens, keys], added to the scores

    def __getitem__(self, _: Any) -> Self:
        """Models slice a mask as they slice their tokens, and the tracer allows only the full slice."""
        return self

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        allowed = key <= query if self.causal else (key >= 0) & (query >= 0)
        if self.window:
            allowed = allowed & (key > query - self.window)
        return allowed & (key // self.chunk == query // self.chunk) if self.chunk else allowed


def probe_mask(mask_function: Any, local_size: int | None = None, **_: Any) -> Mask | None:
    """Identify the kind of a mask by evaluating its function around the edges of its window.

    An unknown kind is no error yet, since models also build masks that none of their layers uses.
    """
    size = local_size or 8
    queries = torch.tensor([0, size - 1, size, size + 1, 2 * size + 1])[:, None]
    keys, zero = torch.arange(2 * size + 3)[None], torch.tensor(0)
    allowed = mask_function(zero, zero, queries, keys)
    for mask in (Mask(), Mask(causal=False), Mask(window=local_size), Mask(chunk=local_size)):
        if not isinstance(allowed, TracedTensor) and (allowed == mask.allows(queries, keys)).all():
            return mask
    return None


def attention_hook(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """What transformers' attention interface calls."""
    if unknown := [
        name
        for name, option in options.items()
        if torch.is_tensor(option) and name not in _KNOWN_TENSOR_OPTIONS
    ]:
        raise UnsupportedError(f"attention that also takes {', '.join(unknown)}")
    if not isinstance(attention_mask, Mask):
        raise UnsupportedError("an attention mask that is not causal, sliding, chunked or bidirectional")
    attend_in_layer = functools.partial(
        attend,
        layer=getattr(module, "layer_idx", None) or 0,
        mask=replace(attention_mask, bias=options.get("position_bias", attention_mask.bias)),
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    if isinstance(key, LatentKeyValue):
        return attend_to_latent(module, query, key, attend_in_layer), None
    return attend_in_layer(query, key, value), None


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    layer: int,
    mask: Mask,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """From `[1, heads, tokens, size]` inputs to a `[1, tokens, heads, size]` result."""
    builder, graph_inputs = get_tracer().builder, get_tracer().graph_inputs
    heads, kv_heads, value_size = query.shape[1], key.shape[1], value.shape[-1]
    size = max(query.shape[-1], value_size)
    size += -size % HEAD_MULTIPLE
    q, k, v = (to_onnx_value(pad(x, (0, size - x.shape[-1])), flat=True) for x in (query, key, value))
    attributes: dict[str, Any] = {"num_heads": heads, "kv_num_heads": kv_heads}
    attributes["scale"] = float(scale)
    attributes |= {"local_window_size": mask.window} if mask.window else {}
    attributes |= {"softcap": float(softcap)} if softcap else {}
    attributes |= {} if mask.causal else {"causal": 0}

    tables = (None, None)
    if rotations := _find_fusable_rotations(q, k, size):
        q, k = (
            add_reshape(builder, get_operands(node)[0], [count * size])
            for node, count in zip(rotations, (heads, kv_heads), strict=True)
        )
        tables = build_rotary_tables(rotations[0].meta["spec"])
        attributes |= {"do_rotary": 1, "rotary_interleaved": rotations[0].attributes["interleaved"].as_int()}

    pasts = [
        graph_inputs.declare_state_input(layer, kind, [kv_heads, PAST_TOKENS, size]) if mask.causal else None
        for kind in ("key", "value")
    ]
    bias = _build_bias_input(mask.bias, mask.chunk)
    sink = None if sinks is None else to_onnx_value(sinks, flat=True)
    inputs = [q, k, v, *pasts, *graph_inputs.get_attention_lengths(pasts[0]), *tables, None, bias, sink]
    while inputs[-1] is None:
        inputs.pop()
    output, *presents = builder.add_node(
        f"{ORT_DOMAIN}::GroupQueryAttention", *inputs, outputs=3, **attributes
    ).outputs
    for past, present in zip(pasts, presents, strict=True):
        if past is not None:
            graph_inputs.declare_state_output(past, present)
    return TracedTensor(
        mark_sequence_wide(output, [heads * size]), (1, TOKEN_COUNT, heads, size), query.dtype
    )[..., :value_size]


def _find_fusable_rotations(q: ir.Value, k: ir.Value, size: int) -> list[ir.Node]:
    """The rotations of the queries and the keys, if the attention kernel can do both itself."""
    nodes = [node for value in (q, k) if (node := find_producer(value, "RotaryEmbedding"))]
    forms = {
        (node.meta["spec"], node.attributes["interleaved"].as_int(), node.meta["head_size"]) for node in nodes
    }
    if len(nodes) < 2 or len(forms) > 1:
        return []
    rope: Rope = nodes[0].meta["spec"]
    fits = (
        nodes[0].meta["head_size"] == size and not size % ROTARY_MULTIPLE and not rope.size % ROTARY_MULTIPLE
    )
    return nodes if fits and rope.long is None else []


def _build_bias_input(bias: Tensor | None, chunk: int | None) -> ir.Value | None:
    """What to add to the scores, `[batch, heads or 1, tokens, keys]`."""
    if chunk:
        chunk_bias = torch.where(
            get_key_positions() < (get_positions() // chunk * chunk)[:, None, :, None], MASKED, 0.0
        )
        bias = chunk_bias if bias is None else bias + chunk_bias
    if bias is None:
        return None
    return get_tracer().builder.op(
        "Transpose", to_onnx_value(bias, [bias.shape[1], KEY_COUNT]), perm=[0, 2, 1, 3]
    )
