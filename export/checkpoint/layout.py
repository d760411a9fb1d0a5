"""The differences between a published checkpoint's tensors and those that transformers saves."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .tensors import LazyTensor

Tensors = dict[str, LazyTensor]


def _keep_tensors(tensors: Tensors, config: Any) -> Tensors:
    return tensors


@dataclass(frozen=True)
class Layout:
    renames: Mapping[str, str] = field(default_factory=dict)  # {pattern: replacement}, applied in order
    ignored: tuple[str, ...] = ()  # patterns of renamed tensors that may be unused
    # splits, concatenates or transposes tensors, given the config
    rearrange: Callable[[Tensors, Any], Tensors] = _keep_tensors
    has_stable_expert_axes: bool = True  # false if a transformers release transposed the expert parameters

    def rename(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name
