"""Find a model's MoE blocks, and replace each once its replacement is verified."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from ..errors import InputError
from ..formats.quantized_matrix import BITS, BLOCK_SIZES
from .grouped import GroupedForward, get_first_projection_name, has_experts_interface
from .loops import find_expert_list, match_loop, replace_loop, stack_experts
from .probe import compute_max_error, get_rounding_tolerance, make_probe_inputs
from .quantized import QuantizedForward, quantize_experts

Model = TypeVar("Model", bound=nn.Module)

BLOCK_KINDS = (
    "transformers' experts interface, and blocks that hold a router beside an nn.ModuleList of experts"
)
# Twice a token's quantization error on Gaussian weights. A wrong layout gives 1 or more.
QUANTIZED_TOLERANCE = {4: 0.45, 8: 0.1}
# The config fields that hold the number of experts per token.
_TOP_K_FIELDS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "top_k")


def optimize(model: Model, bits: int | None = None, *, block_size: int | None = None) -> Model:
    """Replace the experts of a loaded model with faster ones, in place, and return the model.

    With no `bits` the mathematics is unchanged, on any device. With 4 or 8 the experts are quantized, run on
    qmoe's CPU kernels with `torch.get_num_threads()` threads, and their float weights are freed.

    Raises `InputError` if the model has no MoE block, or has one whose replacement would compute something
    else. The model is then unchanged.

    Example:
        >>> model = optimize(AutoModelForCausalLM.from_pretrained(name), bits=4)
    """
    if bits not in (None, *BITS) or block_size not in (None, *BLOCK_SIZES):
        raise InputError(f"Choose bits from {BITS} or None, and a block size from {BLOCK_SIZES}.")
    blocks = {name or type(model).__name__: block for name, block in find_blocks(model).items()}
    if not blocks:
        raise InputError(
            f"{type(model).__name__} has no MoE block with float experts. optimize takes {BLOCK_KINDS}."
        )
    for name, block in blocks.items():
        _check_device(name, block, bits)
    installers = []
    # Not inference mode: the parameters made here must be able to take gradients later.
    with torch.inference_mode(False), torch.no_grad():
        for name, block in blocks.items():
            try:
                installers.append(_prepare_block(block, bits, block_size))
            except InputError as error:
                raise InputError(f"Cannot optimize {name}. {error}") from error
        for install in installers:
            install()
    return model


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """By path: modules with transformers' experts interface, and those that loop over their experts."""
    modules = model.named_modules()
    return {
        path: module for path, module in modules if has_experts_interface(module) or find_expert_list(module)
    }


def _check_device(name: str, block: nn.Module, bits: int | None) -> None:
    devices = {parameter.device.type for parameter in block.parameters()}
    if "meta" in devices:
        raise InputError(f"The weights of {name} are offloaded or not loaded. Load the whole model first.")
    if bits and devices != {"cpu"}:
        raise InputError(
            f"Quantized experts run on the CPU, and {name} is not there. Move it, or leave out bits."
        )


def _prepare_block(block: nn.Module, bits: int | None, block_size: int | None) -> Callable[[], None]:
    """Build and verify a replacement without modifying `block`. Returns the function that installs it."""
    if has_experts_interface(block):
        return partial(_build_replacement(block, bits, block_size).install, block)
    loop = match_loop(block)
    experts = stack_experts(loop)
    if not bits:  # stack again on installation, so that only one block's weights are ever duplicated
        return lambda: replace_loop(loop, stack_experts(loop))
    _build_replacement(experts, bits, block_size).install(experts)
    return partial(replace_loop, loop, experts)


def _build_replacement(
    experts: Any, bits: int | None, block_size: int | None
) -> GroupedForward | QuantizedForward:
    weight = getattr(experts, get_first_projection_name(experts))
    if not weight.is_floating_point() or weight.element_size() < 2:
        raise InputError(f"Its weights are {weight.dtype}. Load the model dequantized.")
    top_k = _get_top_k(experts)
    replacement = quantize_experts(experts, bits, block_size, top_k) if bits else GroupedForward(experts)
    check_replacement(experts, replacement, top_k, bits)
    return replacement


def check_replacement(experts: Any, replacement: Callable[..., Any], top_k: int, bits: int | None) -> None:
    """Compare it with a module of transformers' experts interface, on tokens that cover every expert."""
    weight = getattr(experts, get_first_projection_name(experts))
    inputs = _make_probe_routing(weight, experts.is_transposed, top_k)
    # transformers wraps each family's own loop, which shares no code with either replacement.
    original = getattr(type(experts).forward, "__wrapped__", type(experts).forward)
    error = compute_max_error(replacement(*inputs), original(experts, *inputs))
    if not error <= (QUANTIZED_TOLERANCE[bits] if bits else get_rounding_tolerance(weight.dtype)):
        advice = "Try bits=8" if bits == 4 else "Run the model as it is"
        raise InputError(f"On a probe input its replacement is off by {error:.1%}. {advice}.")


def _get_top_k(experts: Any) -> int:
    owners = (experts, getattr(experts, "config", None))
    for value in (getattr(owner, field, None) for owner in owners for field in _TOP_K_FIELDS):
        if value:
            return max(value) if isinstance(value, list) else value
    raise InputError("It does not say how many experts a token goes to. Set top_k on it.")


def _make_probe_routing(
    weight: torch.Tensor, transposed: bool, top_k: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Tokens, and a routing of them that covers every expert."""
    expert_count, hidden_size = len(weight), weight.shape[1 if transposed else 2]
    expert_indices = (torch.arange(expert_count)[:, None] + torch.arange(top_k)).to(
        weight.device
    ) % expert_count
    routing_weights = torch.linspace(0.3, 0.9, expert_indices.numel()).view_as(expert_indices).to(weight)
    return make_probe_inputs(expert_count, hidden_size, weight), expert_indices, routing_weights
