"""Runs transformers' model with one layer, and of that layer one expert, in memory at a time.

All the text goes through a layer before the next is read, so a model larger than memory is read once.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from ...custom_ops.torch.grouped import get_first_projection_name, has_experts_interface
from ...custom_ops.torch.internals import apply_gate, apply_post_expert_norm, get_tensor_dict, tree_map
from ..checkpoint.parameters import Weights
from ..plan import get_layer_index

# Sequences per call of attention and scans, whose scratch memory grows with the batch size.
MAX_BATCH_SIZE = 8


@dataclass(frozen=True)
class Routing:
    """The router's output, with the experts' input."""

    inputs: Tensor  # [tokens, hidden]
    expert_indices: Tensor  # [tokens, k]
    weights: Tensor  # [tokens, k]

    def select_expert(self, expert: int) -> tuple[Tensor, Tensor]:
        """The indices of the tokens routed to `expert`, and their routing weights as a column."""
        tokens, slots = torch.where(self.expert_indices == expert)
        return tokens, self.weights[tokens, slots, None]


@dataclass(frozen=True)
class StreamedExperts:
    """One module behind transformers' experts interface, computed from weights that are read on demand."""

    name: str
    module: Any

    @property
    def layer(self) -> int:
        return get_layer_index(f"{self.name}.") or 0

    @property
    def count(self) -> int:
        return len(self.module.down_proj)

    @property
    def hidden_size(self) -> int:
        return self.module.down_proj.shape[2 if self.module.is_transposed else 1]

    @property
    def up_name(self) -> str:
        return f"{self.name}.{get_first_projection_name(self.module)}"

    @property
    def down_name(self) -> str:
        return f"{self.name}.down_proj"

    def read_matrix(self, weights: Weights, name: str, expert: int) -> Tensor:
        """One expert's projection as `[outputs, inputs]`."""
        rows = weights.shape(name)[1]
        matrix = weights.read_rows(name, expert * rows, (expert + 1) * rows)
        return matrix.T if self.module.is_transposed else matrix

    def project_up(self, inputs: Tensor, up: Tensor, expert: int) -> Tensor:
        """The activations between the two projections."""
        module = self.module
        projected = nn.functional.linear(inputs, up.to(inputs.device), self._get_bias(self.up_name, expert))
        return apply_gate(module, projected) if module.has_gate else module.act_fn(projected)

    def project_down(self, hidden: Tensor, down: Tensor, expert: int) -> Tensor:
        outputs = nn.functional.linear(hidden, down.to(hidden.device), self._get_bias(self.down_name, expert))
        if not self.module.has_post_expert_norm:
            return outputs
        return apply_post_expert_norm(self.module, outputs, torch.full_like(outputs[:, 0], expert).long())

    def run(
        self, weights: Weights, routing: Routing, map_function: Callable[..., Iterable[Any]] = map
    ) -> Tensor:
        """`map_function` has the signature of `map`, and may run experts in parallel."""

        def run_expert(expert: int) -> tuple[Tensor, Tensor]:
            tokens, routing_weights = routing.select_expert(expert)
            hidden = self.project_up(
                routing.inputs[tokens], self.read_matrix(weights, self.up_name, expert), expert
            )
            return tokens, self.project_down(
                hidden, self.read_matrix(weights, self.down_name, expert), expert
            ).mul_(routing_weights)

        outputs, active_experts = (
            torch.zeros_like(routing.inputs),
            routing.expert_indices[routing.expert_indices < self.count].unique(),
        )
        for tokens, values in map_function(run_expert, active_experts.tolist()):
            outputs.index_add_(0, tokens, values)
        return outputs

    def _get_bias(self, name: str, expert: int) -> Tensor | None:
        return (
            getattr(self.module, f"{name.rpartition('.')[2]}_bias")[expert] if self.module.has_bias else None
        )


class Observer:
    """Hooks into a forward pass. A subclass may replace the experts' computation."""

    def run_experts(self, experts: StreamedExperts, weights: Weights, routing: Routing) -> Tensor:
        return experts.run(weights, routing)

    def finish_layer(self, layer: int, hidden: Tensor) -> None:
        """Called with the residual stream after each layer."""


class LayerwiseModel:
    def __init__(self, meta_model: Any) -> None:
        """`meta_model` has no weights, but its computed buffers have values. A running pass patches it."""
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self._model = meta_model
        modules = dict(self._model.named_modules())
        for module in modules.values():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer if buffer.is_meta else buffer.to(self.device))
        self.experts = [
            StreamedExperts(name, module) for name, module in modules.items() if has_experts_interface(module)
        ]
        self._prefix, self.layers = max(
            ((name, module) for name, module in modules.items() if isinstance(module, nn.ModuleList)),
            key=lambda item: sum(parameter.numel() for parameter in item[1].parameters()),
        )
        self._decoder = modules[self._prefix.rpartition(".")[0]]
        self._names: list[str] = list(self._model.state_dict())
        self._on_demand = {name for experts in self.experts for name in (experts.up_name, experts.down_name)}

    def get_parameter_names(self, layer: int | None) -> list[str]:
        """The parameters of `layer`, or for None those outside all layers."""
        if layer is None:
            return [name for name in self._names if not name.startswith(f"{self._prefix}.")]
        return [name for name in self._names if name.startswith(f"{self._prefix}.{layer}.")]

    @torch.no_grad()
    def run(
        self,
        weights: Weights,
        tokens: Tensor,
        observer: Observer | None = None,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Any:
        """Run `tokens[batch, length]` through every layer, and return the input of `compute_logits`.

        `progress` is called before each layer's weights are read.
        """
        observer = observer or Observer()

        def run_layer(index: int, forward: Callable, *args: Any, **kwargs: Any) -> Any:
            progress(index, len(self.layers))
            with self._bind_weights(weights, self.get_parameter_names(index)):
                output = forward(*args, **kwargs)
            observer.finish_layer(index, output if isinstance(output, Tensor) else output[0])
            return output

        forwards = {
            experts.module: partial(_run_experts, observer, experts, weights) for experts in self.experts
        }
        for index, layer in enumerate(self.layers):
            forwards[layer] = partial(run_layer, index, layer.forward)
            for submodule in layer.children() if len(tokens) > MAX_BATCH_SIZE else ():
                if not any(map(has_experts_interface, submodule.modules())):
                    forwards[submodule] = partial(_run_in_slices, submodule.forward, len(tokens))
        with self._bind_weights(weights, self.get_parameter_names(None)), ExitStack() as stack:
            for module, forward in forwards.items():
                stack.enter_context(_patch_forward(module, forward))
            return self._decoder(input_ids=tokens.to(self.device), use_cache=False)

    @torch.no_grad()
    def compute_logits(self, weights: Weights, result: Any, sequence: int, positions: np.ndarray) -> Tensor:
        """The logits at `positions` of one sequence. Those of a whole batch could take gigabytes."""
        tokens = torch.zeros((1, 1), dtype=torch.int64, device=self.device)
        # The model's own forward pass applies the head, with whatever scale or cap follows it.
        cached_result = replace(result, last_hidden_state=result.last_hidden_state[sequence, positions][None])
        with (
            self._bind_weights(weights, self.get_parameter_names(None)),
            _patch_forward(self._decoder, lambda *_, **__: cached_result),
        ):
            return self._model(tokens).logits[0].cpu()

    def _read_tensors(self, weights: Weights, names: list[str]) -> dict[str, Tensor]:
        """Tied parameters share one tensor."""
        sources = {id(weights.tensors[name]): name for name in names}
        values = {source: weights.read(name).to(self.device) for source, name in sources.items()}
        return {name: values[id(weights.tensors[name])] for name in names}

    @contextmanager
    def _bind_weights(self, weights: Weights, names: list[str]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, value in self._read_tensors(
                weights, [n for n in names if n not in self._on_demand]
            ).items():
                path, _, attribute = name.rpartition(".")
                module = self._model.get_submodule(path)
                table = get_tensor_dict(module, attribute)
                stack.enter_context(patch.dict(table, {attribute: value.to(table[attribute].dtype)}))
            yield


def _patch_forward(module: nn.Module, replacement: Callable) -> Any:
    return patch.object(module, "forward", replacement)


def _run_experts(
    observer: Observer, experts: StreamedExperts, weights: Weights, *args: Tensor, **kwargs: Tensor
) -> Tensor:
    return observer.run_experts(experts, weights, Routing(*args, *kwargs.values()))


def _run_in_slices(forward: Callable, batch_size: int, *args: Any, **kwargs: Any) -> Any:
    def slice_batch(value: Any, start: int) -> Any:
        per_sequence = isinstance(value, Tensor) and value.ndim > 1 and len(value) == batch_size
        return value[start : start + MAX_BATCH_SIZE] if per_sequence else value

    calls = (
        tree_map(partial(slice_batch, start=start), (args, kwargs))
        for start in range(0, batch_size, MAX_BATCH_SIZE)
    )
    outputs = [forward(*call_args, **call_kwargs) for call_args, call_kwargs in calls]
    return tree_map(lambda *parts: torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0], *outputs)
