"""The MoE blocks of a live PyTorch model: found, checked against their own code, and described."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ...custom_ops.errors import InputError
from ...custom_ops.schemas.experts import Activation
from ...custom_ops.torch.activation import identify_activation, identify_gate, identify_ungated
from ...custom_ops.torch.grouped import GroupedForward, get_first_projection_name, has_experts_interface
from ...custom_ops.torch.loops import match_loop, run_unfused
from ...custom_ops.torch.optimizer import BLOCK_KINDS, check_replacement, find_blocks
from ...custom_ops.torch.probe import compute_output_error, get_rounding_tolerance
from ..graph.specs import EXPERTS, PLACEHOLDER, ExpertSpec, Projection
from ..plan import EACH_EXPERT, Part
from .experts import Experts, flatten_to_rows


class Block(ABC):
    """A module that becomes one QMoE node. Its methods raise `InputError` where that would be wrong."""

    def __init__(self, path: str, module: Any) -> None:
        self.path, self.module = path, module
        self._original_forward = module.forward

    @abstractmethod
    def describe(self, k: int) -> ExpertSpec:
        """Its experts, for tokens that go to `k` of them."""

    def run_checked(self, *args: Any, **kwargs: Any) -> Any:
        """Runs as the module does, and checks the call."""
        return self._original_forward(*args, **kwargs)

    def run_traceable(self, x: Tensor, indices: Tensor, weights: Tensor) -> Any:
        """Replaces the module's forward method under PyTorch's exporter."""
        rows = flatten_to_rows(x, indices.long(), weights)
        attributes = {"path": self.path, "k": indices.shape[-1]}
        op = f"{PLACEHOLDER}::{EXPERTS}"
        return torch.onnx.ops.symbolic(op, rows, attributes, dtype=x.dtype, shape=rows[0].shape).view_as(x)

    def _make_part(self, name: str, shape: tuple[int, ...]) -> Part:
        return Part(f"{self.path}.{name}".lstrip("."), shape)


class _QmoeExperts(Block):
    def describe(self, k: int) -> ExpertSpec:
        up, down = (
            Projection((self._make_part(name, tuple(getattr(self.module, name).shape)),))
            for name in ("gate_up_proj", "down_proj")
        )
        return ExpertSpec(up, down, Activation(), k, gate_above_up=True)


class _TransformersExperts(Block):
    def __init__(self, path: str, module: Any) -> None:
        super().__init__(path, module)
        if module.has_post_expert_norm:
            raise InputError("It normalizes each expert's output. Export its checkpoint with `qmoe export`.")
        self._activation = _require_activation(identify_activation(module, any_gelu=True))

    def describe(self, k: int) -> ExpertSpec:
        module = self.module
        up, down = (
            self._describe_projection(get_first_projection_name(module)),
            self._describe_projection("down_proj"),
        )
        return ExpertSpec(up, down, self._activation, k, module.has_gate and module.is_concatenated)

    def run_checked(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:  # pyright: ignore
        check_replacement(self.module, GroupedForward(self.module), top_k_index.shape[-1], None)
        return self._original_forward(hidden_states, top_k_index, top_k_weights)

    def run_traceable(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:  # pyright: ignore
        return super().run_traceable(hidden_states, top_k_index, top_k_weights)

    def _describe_projection(self, name: str) -> Projection:
        module = self.module
        weight = replace(
            self._make_part(name, tuple(getattr(module, name).shape)), transposed=module.is_transposed
        )
        biases = [f"{name}_bias"] if module.has_bias else []
        return Projection(
            (weight,),
            tuple(self._make_part(bias_name, (*getattr(module, bias_name).shape, 1)) for bias_name in biases),
        )


class _Loop(Block):
    """Its router is traced as it is written, so a capacity that the router applies is exported with it."""

    def __init__(self, path: str, module: Any) -> None:
        super().__init__(path, module)
        self._loop = match_loop(module)
        activation = self._loop.layout.activation
        self._activation = _require_activation(
            identify_gate(lambda gate, up: activation(gate) * up, any_gelu=True)
            if self._loop.layout.gated
            else identify_ungated(activation, any_gelu=True)
        )

    def describe(self, k: int) -> ExpertSpec:
        layout = self._loop.layout
        up, down = self._describe_projection(layout.inputs), self._describe_projection((layout.down,))
        return ExpertSpec(up, down, self._activation, k, gate_above_up=layout.gated)

    def run_checked(self, *args: Any, **kwargs: Any) -> Any:
        hidden_states, forward = _get_single_input(args, kwargs), self._loop.forward
        actual, expected = run_unfused(forward, hidden_states), self._original_forward(*args, **kwargs)
        if not (error := compute_output_error(actual, expected)) <= get_rounding_tolerance(
            hidden_states.dtype
        ):
            raise InputError(f"On the example inputs its replacement is off by {error:.1%}.")
        return expected

    def run_traceable(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            # Switch's router converts its layer on each call. That cannot be traced, and is done by now.
            for layer in self.module.get_submodule(self._loop.forward.router.child).children():
                stack.enter_context(mock.patch.object(layer, "to", lambda *_, layer=layer, **__: layer))
            return self._loop.forward.run(_get_single_input(args, kwargs), super().run_traceable)

    def _describe_projection(self, layers: tuple[str, ...]) -> Projection:
        name, prefix = self._loop.forward.experts, self._loop.key_prefix
        count, weights, biases = len(getattr(self.module, name)), [], []
        for layer in layers:
            first, expert_prefix = (
                self.module.get_submodule(f"{name}.{prefix}0.{layer}"),
                f"{name}.{prefix}{EACH_EXPERT}",
            )
            weights.append(self._make_part(f"{expert_prefix}.{layer}.weight", (count, *first.weight.shape)))
            if first.bias is not None:
                biases.append(
                    self._make_part(f"{expert_prefix}.{layer}.bias", (count, first.out_features, 1))
                )
        return Projection(tuple(weights), tuple(biases))


@torch.no_grad()
def open_blocks(model: nn.Module, run_example: Callable[[], object]) -> dict[str, Block]:
    """Each block by its path, once it has passed on probe inputs and on what the example gives it."""
    blocks: dict[str, Block] = {
        path: _QmoeExperts(path, module)
        for path, module in model.named_modules()
        if isinstance(module, Experts)
    }
    for path, module in find_blocks(model).items():
        with _prefix_errors(path, module):
            blocks[path] = (_TransformersExperts if has_experts_interface(module) else _Loop)(path, module)
    if not blocks:
        raise InputError(
            f"{type(model).__name__} has no experts that qmoe recognises. export_module takes "
            f"qmoe.export.Experts modules, {BLOCK_KINDS}."
        )

    def run_checked(block: Block, *args: Any, **kwargs: Any) -> Any:
        with _prefix_errors(block.path, block.module):
            return block.run_checked(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for block in blocks.values():
            stack.enter_context(mock.patch.object(block.module, "forward", partial(run_checked, block)))
        run_example()
    return blocks


@contextlib.contextmanager
def _prefix_errors(path: str, module: nn.Module) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot export {path or type(module).__name__}. {error}") from error


def _get_single_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    inputs = [value for value in (*args, *kwargs.values()) if value is not None]
    if len(inputs) != 1:
        raise InputError("The model gives it more than hidden states as input, which no probe can verify.")
    return inputs[0]


def _require_activation(activation: Activation | None) -> Activation:
    if activation is None:
        raise InputError("QMoE lacks the activation of its experts. docs/pytorch.md lists those that it has.")
    return activation
