"""An adapter's config and tensors."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from ....custom_ops.errors import InputError
from ....runtime.model_format.json_file import read_json
from ..fetching.repository import Repository
from ..files import StoredTensor, read_header

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHT_FILE = "adapter_model.safetensors"

_PREFIX = "base_model.model."  # of every tensor's name
# Other initializations, such as PiSSA and OLoRA, modify the base model's weights.
_MERGEABLE_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal")
# Config fields that enable LoRA variants which cannot be merged here.
_VARIANTS = re.compile(
    r"(?!eva_|runtime_|loftq_|corda_)\w+_config|use_(?!dora|rslora)\w+"
    r"|alora_invocation_tokens|layer_replication|lora_bias|trainable_token_indices"
)


@dataclass(frozen=True)
class LoraAdapter:
    repository: Repository
    config: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, StoredTensor] = field(repr=False, compare=False)  # without peft's prefix

    @classmethod
    def open(cls, repository: Repository) -> Self:
        """Downloads the adapter's weights. Rejects an adapter that cannot be merged."""
        if not repository.has_any_file(ADAPTER_CONFIG_FILE):
            raise InputError(
                f"{repository.name} has no {ADAPTER_CONFIG_FILE}. Name the directory of a peft adapter."
            )
        config = read_json(repository.directory / ADAPTER_CONFIG_FILE)
        _check_config(config)
        repository.download([ADAPTER_WEIGHT_FILE], show_progress=True)
        if not repository.has_any_file(ADAPTER_WEIGHT_FILE):
            raise InputError(
                f"The adapter in {repository.name} has no {ADAPTER_WEIGHT_FILE}. If it has "
                "adapter_model.bin, a pickle file that could run code, load it with peft and save it again."
            )
        if not (header := read_header(repository.directory / ADAPTER_WEIGHT_FILE)):
            raise InputError(f"The adapter in {repository.name} holds no tensors. Save it again.")
        # For a fully trained embedding, peft may also save the original weights.
        tensors = {
            name.removeprefix(_PREFIX).replace(".modules_to_save.", "."): tensor
            for name, tensor in header.items()
            if ".original_module." not in name
        }
        return cls(repository, config, tensors)

    def get_scale(self, target: str, rank: int) -> float:
        """The factor of `lora_B @ lora_A` for a module or parameter whose matrices have `rank`."""
        try:
            alpha = float(self._resolve_pattern("alpha_pattern", target, self.config["lora_alpha"]))
            configured_rank = self._resolve_pattern("rank_pattern", target, self.config.get("r", rank))
        except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
            raise InputError(
                f"{ADAPTER_CONFIG_FILE} gives no valid lora_alpha and r for {target} ({error!r}). Save the "
                "adapter again."
            ) from error
        if configured_rank != rank:
            raise InputError(
                f"{ADAPTER_CONFIG_FILE} gives r={configured_rank} for {target}, but its matrices have "
                f"the rank {rank}. Use the config that was saved with this adapter."
            )
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _resolve_pattern(self, field_name: str, target: str, default: Any) -> Any:
        """As in peft, the first pattern that matches whole trailing components of `target` applies."""
        patterns = (self.config.get(field_name) or {}).items()
        return next(
            (value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", target)), default
        )

    def is_target_parameter(self, name: str) -> bool:
        """Whether `target_parameters` matches `name`, as it does for fused experts."""
        targets = self.config.get("target_parameters") or ()
        return any(f".{name}".endswith(f".{target}") for target in targets)


def make_unmergeable_error(description: str) -> InputError:
    return InputError(
        f"qmoe cannot merge an adapter {description}. Merge it with peft's merge_and_unload, save the "
        "model, and export that."
    )


def _check_config(config: Mapping[str, Any]) -> None:
    if (peft_type := config.get("peft_type")) != "LORA":
        raise make_unmergeable_error(f"of the type {peft_type}, only LoRA and DoRA")
    if (initialization := config.get("init_lora_weights")) not in _MERGEABLE_INITIALIZATIONS:
        raise make_unmergeable_error(
            f"with init_lora_weights = {initialization}, which changes the base model too"
        )
    if variants := [name for name, value in config.items() if value and _VARIANTS.fullmatch(name)]:
        raise make_unmergeable_error(f"that sets {variants[0]}")
