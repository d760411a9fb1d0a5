"""Estimates a model's memory use from its ModelSpec, before any weight is read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from ...custom_ops.native.sequence_cache import PAGE_TOKENS, get_head_bytes_per_token
from ...custom_ops.native.session import get_min_expert_cache_bytes
from .directory import ModelDirectory
from .file_names import TOKENIZER_FILE
from .nodes import AttentionNode
from .spec import ModelSpec, StateKind

# Python with the libraries of `qmoe run` or `qmoe serve`.
PROCESS_BYTES = 120_000_000
# ONNX Runtime's session, and the kernels' scratch buffers.
SESSION_BYTES = 30_000_000
# Resident bytes of a tokenizer per byte of its file.
TOKENIZER_GROWTH = 20
# The minimum memory holds a sequence of SHORT_CONTEXT tokens, prefilled in chunks of SHORT_CHUNK.
SHORT_CONTEXT, SHORT_CHUNK = 2048, 512
# Copies of a recurrent state: the current one, the rollback snapshot, and one in the prefix cache.
STATE_COPIES = 3


@dataclass(frozen=True)
class MemoryFootprint:
    """`cache` is the paged KV cache's type, or None where the cache is the graph's own float32 tensors."""

    spec: ModelSpec
    tokenizer_file_bytes: int = 0
    layer_cache_types: tuple[str, ...] = ()  # what `auto` stands for; until calibration, int8 is assumed

    @classmethod
    def from_directory(cls, directory: ModelDirectory) -> Self:
        return cls(directory.get_spec(), len(directory.config_files.files.get(TOKENIZER_FILE, b"")))

    @property
    def expert_bytes(self) -> int:
        return self.spec.expert_bytes

    @property
    def activation_bytes(self) -> int:
        return self.spec.activation_bytes

    @property
    def tokenizer_bytes(self) -> int:
        return TOKENIZER_GROWTH * self.tokenizer_file_bytes

    def get_cache_bytes_per_token(self, cache: str | None, past_windows: bool = False) -> int:
        """Until a sliding window is full or, with `past_windows`, once all of them are."""
        layers = self._get_layer_bytes(cache)
        return self._indexer_bytes + sum(size for window, size in layers if not (past_windows and window))

    def get_cache_bytes(self, token_count: int, cache: str | None) -> int:
        """Of one sequence. The paged cache keeps only a layer's sliding window and the last chunk."""
        total = STATE_COPIES * self._recurrent_bytes + 2 * token_count * self._indexer_bytes
        for window, token_bytes in self._get_layer_bytes(cache):
            length = min(token_count, window + SHORT_CHUNK) if window else token_count
            total += (length + PAGE_TOKENS) * token_bytes
        return total

    def get_non_expert_bytes(self, token_count: int, cache: str | None, process_bytes: int = 0) -> int:
        """Of a process that uses `process_bytes` already, with one sequence of `token_count` tokens."""
        fixed = (
            max(process_bytes, PROCESS_BYTES) + SESSION_BYTES + self.tokenizer_bytes + self.spec.dense_bytes
        )
        return fixed + SHORT_CHUNK * self.activation_bytes + self.get_cache_bytes(token_count, cache)

    def get_min_bytes(self, cache: str | None, process_bytes: int = 0) -> int:
        """The smallest budget, with which nearly every use of an expert reads it from the disk."""
        expert_cache_bytes = get_min_expert_cache_bytes(self.spec.largest_expert_bytes)
        return self.get_non_expert_bytes(SHORT_CONTEXT, cache, process_bytes) + expert_cache_bytes

    def get_resident_bytes(self, cache: str | None, process_bytes: int = 0) -> int:
        """The smallest budget that holds every expert."""
        return self.get_min_bytes(cache, process_bytes) + self.expert_bytes

    def _get_layer_bytes(self, cache: str | None) -> list[tuple[int, int]]:
        """The window (0 if nothing is dropped) and the bytes per token of each attention layer."""
        layers = self.spec.attention
        types = self.layer_cache_types or [cache] * len(layers)
        return [
            (layer.window if cache else 0, _get_token_bytes(layer, cache_type))
            for layer, cache_type in zip(layers, types, strict=True)
        ]

    @cached_property
    def _indexer_bytes(self) -> int:
        return sum(state.get_bytes() for state in self.spec.get_states(StateKind.INDEXER_CACHE))

    @cached_property
    def _recurrent_bytes(self) -> int:
        return sum(state.get_bytes() for state in self.spec.get_states(StateKind.RECURRENT))


def _get_token_bytes(layer: AttentionNode, cache: str | None) -> int:
    if not layer.owns_cache:
        return 0
    head_bytes = (
        get_head_bytes_per_token(cache, layer.head_size, layer.is_latent) if cache else 8 * layer.head_size
    )
    return layer.kv_heads * head_bytes
