"""RoPE whose frequencies depend on the sequence length, and its consequences for chunks and caches.

The graph takes the frequencies for the length that a pass reaches. A prompt needs those of its full length,
and cannot use keys that were cached under other frequencies.
"""

import sys
from dataclasses import dataclass
from typing import Self

from ..model_format.spec import RopeSpec


@dataclass(frozen=True)
class DynamicRopeScaling:
    switch_length: int = sys.maxsize  # the frequencies change past this many tokens
    is_dynamic: bool = False  # dynamic NTK changes them with every token, and LongRoPE once

    @classmethod
    def from_spec(cls, spec: RopeSpec) -> Self:
        return cls(spec.switch_length or sys.maxsize, spec.is_dynamic)

    def get_min_chunk_length(self, cached_length: int, total_length: int) -> int:
        if total_length <= self.switch_length:
            return 1
        return max(1, (total_length if self.is_dynamic else self.switch_length + 1) - cached_length)

    def has_same_frequencies(self, first_length: int, second_length: int) -> bool:
        """Whether sequences of these two lengths can share keys."""
        if self.is_dynamic:
            return max(first_length, second_length) <= self.switch_length
        return (first_length > self.switch_length) == (second_length > self.switch_length)

    def needs_recompute(self, length: int) -> bool:
        """Whether a sequence that has just reached `length` must compute its cache again.

        Under dynamic NTK that would be at every token, so there the old keys stay, as in transformers.
        """
        return not self.is_dynamic and length == self.switch_length + 1

    def get_recompute_target(self, cached_length: int, prompt_length: int, length: int) -> int:
        """The length whose frequencies the next keys had when they were first computed."""
        if not self.is_dynamic:
            return length
        return min(length, max(prompt_length, self.switch_length, cached_length + 1))

    def get_max_draft_length(self, length: int) -> int:
        """How many tokens a pass can add after `length` without changing the frequencies."""
        if length <= self.switch_length:
            return self.switch_length - length
        return 0 if self.is_dynamic else sys.maxsize
