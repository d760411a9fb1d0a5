"""The bit width and block size of each matrix of a model."""

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import StrEnum

from ...custom_ops.errors import InputError
from ...custom_ops.formats.quantized_matrix import (
    BITS,
    BLOCK_SIZES,
    DEFAULT_BLOCK_SIZE,
    LEVEL_BITS,
    get_stored_bits,
)

FLOAT_BITS = 32
# Beside 4-bit experts, 6 bits add 2% to Granite's KL and 5 bits add 17%.
DEFAULT_DENSE_BITS = 6

_LAYERS = r"\d{1,4}(?:-\d{1,4})?"
_OVERRIDE = re.compile(rf"(\w+)(?::({_LAYERS}(?:,{_LAYERS})*))?=(\d{{1,4}})(?:/(\d{{1,4}}))?")
# int8 activations have one scale per weight block, and outliers in the inputs of attention and of the head
# make larger blocks inaccurate.
_DENSE_BLOCK = 32


class Role(StrEnum):
    """The groups of matrices whose precision can be chosen."""

    EXPERTS = "experts"
    DENSE = "dense"  # the other matrices of a layer: Q and O, recurrent layers', shared experts'
    KV = "kv"  # K and V projections, and gates with few outputs
    HEAD = "head"  # the embedding and the LM head


@dataclass(frozen=True)
class Precision:
    """Bits per weight, and weights per scale. 32 bits means float, with no scales."""

    bits: int
    block_size: int

    @property
    def is_float(self) -> bool:
        return self.bits == FLOAT_BITS


@dataclass(frozen=True)
class Override:
    """The precision of one role in `layers`, or in all layers if that is empty."""

    role: Role
    bits: int
    block_size: int | None = None
    layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        _check_precision(self.role, self.bits, self.block_size)
        if self.role == Role.HEAD and self.layers:
            raise InputError(f"The head belongs to no layer. Write head={self.bits}.")

    @classmethod
    def parse(cls, text: str) -> "Override":
        """Read `ROLE[:LAYERS]=BITS[/BLOCK]`, such as `experts:0,20-23=8` or `dense=4/32`."""
        match = _OVERRIDE.fullmatch(text.replace(" ", ""))
        if not match or match[1] not in list(Role):
            raise InputError(
                f"Cannot read the override {text!r}. Write ROLE[:LAYERS]=BITS[/BLOCK] with a role of "
                f"{', '.join(Role)}; for example experts:0,20-23=8."
            )
        spans = [sorted(map(int, span.split("-"))) for span in match[2].split(",")] if match[2] else []
        layers = sorted({layer for span in spans for layer in range(span[0], span[-1] + 1)})
        return cls(Role(match[1]), int(match[3]), int(match[4]) if match[4] else None, tuple(layers))

    def __str__(self) -> str:
        layers = ":" + ",".join(map(str, self.layers)) if self.layers else ""
        block = f"/{self.block_size}" if self.block_size else ""
        return f"{self.role}{layers}={self.bits}{block}"


@dataclass(frozen=True)
class QuantizationConfig:
    """All options that determine an export's bytes, apart from the checkpoint."""

    bits: int = 4
    block_size: int | None = None  # of the experts; by default it follows from the bits
    dense_bits: int = DEFAULT_DENSE_BITS
    overrides: tuple[Override, ...] = ()  # the last one that applies wins
    calibration: str | None = None  # a text file, or "self"
    keep_mxfp4: bool = False  # require MXFP4 experts, and store them unchanged
    portable: bool = False  # convert codes that only CPU kernels read

    def __post_init__(self) -> None:
        _check_precision(Role.EXPERTS, self.bits, self.block_size)
        _check_precision(Role.DENSE, self.dense_bits, None)
        changes_experts = (
            self.calibration
            or self.portable
            or any(override.role == Role.EXPERTS for override in self.overrides)
        )
        if self.keep_mxfp4 and (changes_experts or self.get_precision(Role.EXPERTS) != Precision(4, 32)):
            raise InputError(
                "MXFP4 experts have 4 bits in blocks of 32, and are kept unchanged. Leave out "
                "--keep-mxfp4, or the options that change the experts."
            )

    @classmethod
    def from_options(
        cls,
        bits: int,
        block_size: int | None,
        dense_bits: int | None,
        overrides: Iterable[str],
        calibration: str | os.PathLike[str] | None = None,
        keep_mxfp4: bool = False,
        portable: bool = False,
    ) -> "QuantizationConfig":
        texts = [overrides] if isinstance(overrides, str) else overrides
        text_source = None if calibration is None else os.fspath(calibration)
        if dense_bits is None:
            dense_bits = max(bits, DEFAULT_DENSE_BITS)
        return cls(
            bits, block_size, dense_bits, tuple(map(Override.parse, texts)), text_source, keep_mxfp4, portable
        )

    def get_precision(self, role: Role, layer: int | None = None) -> Precision:
        """The precision of a role's matrices in a layer."""
        bits, block_size = self._resolve_overrides(role, layer)
        return Precision(
            bits, block_size or (DEFAULT_BLOCK_SIZE[bits] if role == Role.EXPERTS else _DENSE_BLOCK)
        )

    def check_overrides_apply(self, used_roles: Collection[tuple[Role, int | None]]) -> None:
        """Reject an override that selects no matrix. `used_roles` has the model's (role, layer) pairs."""
        for override in self.overrides:
            layers = {layer for role, layer in used_roles if role == override.role}
            if not (layers.intersection(override.layers) if override.layers else layers):
                raise InputError(
                    f"The override {override} has no effect: the model has no quantizable {override.role} "
                    f"weights{' in those layers' if layers else ''}. Remove it."
                )

    def has_explicit_block_size(self, role: Role, layer: int | None) -> bool:
        """Whether the user specified the block size."""
        return self._resolve_overrides(role, layer)[1] is not None

    def _resolve_overrides(self, role: Role, layer: int | None) -> tuple[int, int | None]:
        bits, block_size = self._get_default_precision(role, layer)
        for override in self.overrides:
            if override.role == role and (not override.layers or layer in override.layers):
                bits, block_size = override.bits, override.block_size
        return bits, block_size

    def _get_default_precision(self, role: Role, layer: int | None) -> tuple[int, int | None]:
        if role == Role.EXPERTS:
            return self.bits, self.block_size
        if role == Role.KV:  # with K and V at 5 bits, Granite's KL is ten times as large
            dense = self.get_precision(Role.DENSE, layer)
            return max(dense.bits, 8), dense.block_size
        if role == Role.HEAD and self.dense_bits in LEVEL_BITS:
            # 5 or 6 bits would not shrink the file, and generation mostly reads the approximate LM head.
            return get_stored_bits(self.dense_bits), None
        return self.dense_bits, None


def _check_precision(role: Role, bits: int, block_size: int | None) -> None:
    allowed = BITS if role == Role.EXPERTS else (*LEVEL_BITS, FLOAT_BITS)
    if bits not in allowed:
        raise InputError(f"Cannot store {role} weights in {bits} bits. Choose one of {allowed}.")
    if block_size is not None and block_size not in BLOCK_SIZES:
        raise InputError(f"Block size {block_size} is not portable. Choose one of {BLOCK_SIZES}.")
