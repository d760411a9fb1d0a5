"""Match a checkpoint's tensors to a model's parameters, one for one."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ...custom_ops.errors import InputError
from ...custom_ops.torch.internals import dot_natural_key, get_ignored_key_patterns
from ...runtime.model_format.file_names import CONFIG_FILE
from .conversion import ConversionGroup, ConversionTable, check_shape
from .files import StoredTensor, read_headers
from .formats import decode_tensors, read_settings, reject_undecoded_codes
from .layout import Layout
from .lora import LoraAdapter, ParameterUpdate, list_updates
from .parameters import Weights, to_torch
from .tensors import LazyTensor

# Older checkpoints saved these tables, which transformers now computes from the config.
_COMPUTED_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")
_MAX_LISTED_NAMES = 3
_COMPARISON_ROWS = 256  # per iteration


@dataclass(frozen=True, eq=False)
class DeferredCheck:
    """A check of tensor values, which runs once they are downloaded. `run` raises `InputError`."""

    tensors: tuple[LazyTensor, ...]
    run: Callable[[], None]


class Checkpoint(Weights):
    """A checkpoint's values under the parameter names and shapes of `meta_model`.

    Opening reads only headers, and rejects missing, unused and misshapen tensors. `lora` is merged in.
    `untied` has the parameters that the checkpoint ties and the adapter updates separately.
    """

    def __init__(
        self,
        directory: Path,
        meta_model: Any,
        layout: Layout | None = None,
        *,
        headers: Mapping[str, StoredTensor] | None = None,
        lora: LoraAdapter | None = None,
        untied: Mapping[str, str] | None = None,
    ) -> None:
        self.headers = read_headers(directory) if headers is None else headers
        self.ties: dict[str, str] = dict(meta_model.all_tied_weights_keys or {})
        self.checks: list[DeferredCheck] = []
        self._layout = layout or Layout()
        self._table, self._state = ConversionTable(meta_model), meta_model.state_dict()
        ignored = (*self._layout.ignored, *_COMPUTED_BUFFERS, *get_ignored_key_patterns(meta_model))
        self._ignored = re.compile("|".join(ignored))

        format_config = read_settings(directory)
        stored = self._rename_tensors(decode_tensors(self.headers, format_config, self._find_module))
        updates = self._merge_stored(stored, self._list_updates(lora, stored) if lora else [])
        arranged = self._layout.rearrange(dict(stored), meta_model.config)
        tensors = self._convert_tensors(arranged)
        is_undescribed = not format_config and len(stored) < len(self.headers)
        # Whether transformers would need more than `layout`'s renames to load it into the meta model.
        self.has_custom_layout = is_undescribed or arranged != stored or self._table.has_used_extra_converters
        _add_tied_parameters(tensors, self.ties | dict(untied or {}))
        self._check_complete(tensors)
        self._merge_parameters(tensors, updates)
        for name, shape in self._table.shapes.items():
            check_shape(name, tensors[name].shape, shape)
        for first_name, second_name in self.ties.items():
            if (pair := (tensors[first_name], tensors[second_name]))[0] is not pair[1]:
                self.checks.append(DeferredCheck(pair, partial(_check_tie, first_name, second_name, *pair)))
        super().__init__(tensors)

    def require_non_negative(self, names: Iterable[str]) -> None:
        """Add deferred checks for parameters that scale routing weights."""
        for name in sorted(names):
            tensor = self.tensors[name]
            self.checks.append(DeferredCheck((tensor,), partial(_check_non_negative, name, tensor)))

    def _rename_tensors(self, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        renamed: dict[str, LazyTensor] = {}
        for name, tensor in tensors.items():
            if renamed.setdefault(self._layout.rename(name), tensor) is not tensor:
                raise _make_unused_error([name])
        return renamed

    def _convert_tensors(self, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        groups: dict[str, ConversionGroup] = {}
        unused = []
        for name in sorted(stored, key=dot_natural_key):
            target, pattern, converter = self._table.match(name)
            if target not in self._state:
                if not (self._ignored.search(name) or self._ignored.search(target)):
                    unused.append(name)
                continue
            group = groups.setdefault(target, ConversionGroup(converter))
            if group.converter is not converter or (pattern in group.sources and "*" not in (pattern or "")):
                unused.append(name)  # a second tensor for the same parameter
                continue
            if self._state[target].is_floating_point():
                reject_undecoded_codes(name, stored)
            group.sources.setdefault(pattern, {})[name] = stored[name]
        if unused := [name for name in unused if not self._accept_placeholder_bias(name, stored)]:
            for name in (name for name in unused if name.endswith(("weight", "packed", "blocks"))):
                reject_undecoded_codes(name, stored)
            raise _make_unused_error(unused)
        converted = (self._table.convert(target, group) for target, group in groups.items())
        return {name: tensor for tensors in converted for name, tensor in tensors.items()}

    def _accept_placeholder_bias(self, name: str, stored: Mapping[str, LazyTensor]) -> bool:
        """AutoGPTQ saves a bias of zeros for each matrix that has none."""
        weight = stored.get(name.removesuffix("bias") + "weight")
        if is_placeholder := bool(weight and weight.was_quantized):
            self.checks.append(DeferredCheck((stored[name],), partial(_check_zero, name, stored[name])))
        return is_placeholder

    def _check_complete(self, tensors: Mapping[str, LazyTensor]) -> None:
        if missing := [name for name in self._state if name not in tensors]:
            raise InputError(
                f"The checkpoint is missing tensors that the model in {CONFIG_FILE} needs: "
                f"{format_names(missing)}. Download the complete checkpoint and its config."
            )

    def _list_updates(self, adapter: LoraAdapter, stored: Mapping[str, LazyTensor]) -> list[ParameterUpdate]:
        def find_shape(adapter_name: str) -> tuple[int, ...]:
            name = self._layout.rename(adapter_name)
            if name in stored and name not in self._state:
                return stored[name].shape
            return self._table.shapes.get(name) or self._table.shapes.get(self._table.match(name)[0], ())

        return list_updates(adapter, self._find_module, find_shape, self._layout.has_stable_expert_axes)

    def _merge_stored(
        self, stored: dict[str, LazyTensor], updates: Iterable[ParameterUpdate]
    ) -> list[ParameterUpdate]:
        """Apply the updates that name stored tensors, such as one expert's matrix. Returns the others."""
        remaining_updates = []
        for update in updates:
            name = self._layout.rename(update.name)
            if name in stored and name not in self._state:
                stored[name] = update.apply(stored[name])
            else:
                remaining_updates.append(update)
        return remaining_updates

    def _merge_parameters(self, tensors: dict[str, LazyTensor], updates: Iterable[ParameterUpdate]) -> None:
        for update in updates:
            name = self._layout.rename(update.name)
            target, _, converter = (name, None, None) if name in tensors else self._table.match(name)
            if target in tensors and not converter:
                tensors[target] = update.apply(tensors[target])
            elif not self._ignored.search(name):
                raise InputError(
                    f"The adapter changes {update.name}, which this checkpoint does not hold as such. Name "
                    "the model that it was trained on, or merge it with peft's merge_and_unload."
                )

    def _find_module(self, path: str) -> Any:
        """The meta model's module for a path in the checkpoint or the adapter, or None."""
        name = self._layout.rename(f"{path}.")
        candidates = (name, self._table.match(name)[0])
        return next(
            filter(None, (self._table.modules.get(path.removesuffix(".")) for path in candidates)), None
        )


def format_names(names: list[str]) -> str:
    suffix = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix


def _make_unused_error(names: list[str]) -> InputError:
    return InputError(
        f"The checkpoint has unused tensors, for which the model in {CONFIG_FILE} has no parameter: "
        f"{format_names(names)}. Use the config that was saved with these weights, or remove them."
    )


def _add_tied_parameters(tensors: dict[str, LazyTensor], ties: Mapping[str, str]) -> None:
    """Tied parameters are saved once."""
    for first_name, second_name in ties.items():
        if shared := tensors.get(second_name) or tensors.get(first_name):
            tensors.setdefault(first_name, shared)
            tensors.setdefault(second_name, shared)


def _check_tie(first_name: str, second_name: str, first: LazyTensor, second: LazyTensor) -> None:
    count = first.row_count
    spans = ((start, min(start + _COMPARISON_ROWS, count)) for start in range(0, count, _COMPARISON_ROWS))
    if not all(to_torch(first.read_rows(*span)).equal(to_torch(second.read_rows(*span))) for span in spans):
        raise InputError(
            f"{CONFIG_FILE} ties {first_name} to {second_name}, but their values differ. Set "
            "tie_word_embeddings to false there."
        )


def _check_non_negative(name: str, tensor: LazyTensor) -> None:
    if (tensor.read() < 0).any():
        raise InputError(
            f"{name} has a negative value, which would make routing weights negative. QMoE cannot apply "
            "those. Run this model with transformers."
        )


def _check_zero(name: str, bias: LazyTensor) -> None:
    if bias.read().any():
        raise _make_unused_error([name])
