"""DeepSeek's sparse attention, in which an indexer picks the keys that each query sees.

The result is exact, but the other keys are masked and not skipped: it runs no faster than dense attention.
These replace module-level functions of transformers, whose signatures they keep.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch

from ..tracing import get_tracer
from ..values import UnsupportedError
from .attention import Mask
from .history import append_to_cache, get_key_positions, get_positions, make_top_k_bias

Tensor = torch.Tensor


@dataclass(frozen=True)
class _IndexKeys:
    """Indexers ask for `keys.transpose(-1, -2).float().unsqueeze(1)`, which then returns these keys."""

    keys: Tensor

    def transpose(self, *_: int) -> Self:
        return self

    def float(self) -> Self:
        return self

    def unsqueeze(self, _: int) -> Tensor:
        return self.keys.mT


class _Unreadable:
    """The mask of an indexer. The hooks here have no need of it, so any other reader is another kind."""

    def __getitem__(self, _: Any) -> None:
        raise UnsupportedError("sparse attention over blocks of keys")

    @property
    def shape(self) -> None:
        return self[0]


def _prepare_keys(keys: Tensor, *_: Any, **__: Any) -> _IndexKeys:
    return _IndexKeys(append_to_cache(keys, get_positions(), get_tracer().layer, "index_key"))


def _select_tokens(scores: Tensor, _mask: Any, budget: int, **_: Any) -> Tensor:
    return make_top_k_bias(scores, get_key_positions() <= get_positions().unsqueeze(-1), budget)


def _mask_from_selection(_config: Any, topk_indices: Tensor, **_: Any) -> Mask:
    return Mask(bias=topk_indices.unsqueeze(1))


FUNCTIONS = {
    "create_compression_mask": lambda **_: _Unreadable(),
    "prepare_indexer_keys": _prepare_keys,
    "select_indexer_tokens": _select_tokens,
    "build_attention_mask_from_topk": _mask_from_selection,
}
