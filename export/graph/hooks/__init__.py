"""Replacements for the parts of a model that mix tokens or hold experts."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ....custom_ops.torch.grouped import has_experts_interface
from ....custom_ops.torch.internals import set_attention_implementation
from ...plan import get_layer_index
from ..tracing import get_tracer
from . import attention, experts, latent, recurrent, rope, sparse
from .patching import Hooks, patch_for_this_thread

IMPLEMENTATION = "qmoe_trace"
_FUNCTIONS = recurrent.FUNCTIONS | sparse.FUNCTIONS

AttentionInterface.register(IMPLEMENTATION, attention.attention_hook)
AttentionMaskInterface.register(IMPLEMENTATION, attention.probe_mask)


@contextlib.contextmanager
def install_hooks(model: torch.nn.Module, forwards: Mapping[str, Any]) -> Iterator[None]:
    """Hook `model` permanently, and the code that it shares with other models for this thread and block.

    `forwards` replaces the `forward` of further modules, by the name of their class.
    """
    for path, module in model.named_modules():
        _hook_module(path, module, forwards)
    with patch_for_this_thread(lambda: _find_function_hooks(model)):
        yield


def _find_function_hooks(model: torch.nn.Module) -> Hooks:
    # Positions that restart inside a row would mean packed sequences; these never do.
    hooks: Hooks = {(masking_utils, "find_packed_sequence_indices"): lambda _: None}
    for code in {sys.modules[type(module).__module__] for module in model.modules()}:
        for name, function in list(vars(code).items()):
            if name.startswith("apply_rotary"):
                hooks[code, name] = rope.hook_rotation(name, function)
            elif name in _FUNCTIONS:
                hooks[code, name] = _FUNCTIONS[name]
    return hooks


def _hook_module(path: str, module: Any, forwards: Mapping[str, Any]) -> None:
    if forward := forwards.get(type(module).__name__, has_experts_interface(module) and experts.experts_hook):
        module.forward = functools.partial(forward, module)
    elif rope.is_rotary(module):
        rope.hook_rotary(module)
    elif latent.has_latent(module):
        module.expand_kv = functools.partial(latent.expand_kv_hook, module)
    set_attention_implementation(getattr(module, "config", None), IMPLEMENTATION)
    if path.rpartition(".")[2].isdigit():
        module.register_forward_pre_hook(
            lambda *_: setattr(get_tracer(), "layer", get_layer_index(f"{path}."))
        )
