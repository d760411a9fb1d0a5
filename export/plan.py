"""The contents of each graph initializer, described without reading any weight.

A plan fixes every offset in the weight file in advance, so any process can write its entries in any order.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal

# ONNX Runtime maps tensors at their file offsets; this keeps them on cache lines.
ALIGNMENT = 64
SCALE_BYTES = 2  # scales are float16
EACH_EXPERT = "*"
"""Wildcard for the expert index in a parameter name, for models with separate parameters per expert."""


def get_layer_index(name: str) -> int | None:
    """The first number in a dotted parameter name, or None."""
    match = re.search(r"(?:^|\.)(\d+)\.", name)
    return int(match[1]) if match else None


def expand_parameter_name(name: str, count: int) -> list[str]:
    """The parameter names that `name` matches in a layer of `count` experts."""
    return [name.replace(EACH_EXPERT, str(expert)) for expert in range(count if EACH_EXPERT in name else 1)]


@dataclass(frozen=True)
class Part:
    """Rows of one parameter, under transformers' name for it. The steps apply in the order of the fields."""

    name: str
    # The parameter is reshaped to this: (rows, columns) or (experts, rows, columns). A bias is one column.
    shape: tuple[int, ...]
    transposed: bool = False  # swap the last two axes
    rows: range | None = None  # keep only these rows
    scale: float = 1.0
    inputs: range | None = None  # keep only this contiguous range of columns
    sensitive: bool = False  # it produces attention keys or values
    level_bits: int | None = None  # effective bit width, if it is below the entry's storage width

    @property
    def kept_rows(self) -> range:
        return self.rows if self.rows is not None else range(self.shape[-1 if self.transposed else -2])

    @property
    def columns(self) -> int:
        return len(self.kept_columns)

    @property
    def kept_columns(self) -> range:
        return self.inputs if self.inputs is not None else range(self.shape[-2 if self.transposed else -1])

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Part":
        ranges = {key: range(*fields[key]) for key in ("rows", "inputs") if fields.get(key)}
        # Early exports wrote a `shift`, which was always 0.
        arguments: dict[str, Any] = {key: value for key, value in fields.items() if key != "shift"}
        arguments |= ranges | {"shape": tuple(fields["shape"])}
        return cls(**arguments)


@dataclass(frozen=True)
class Entry:
    """A matrix, or one per expert: the concatenated rows of its parts, zero-padded to `shape`."""

    name: str
    parts: tuple[Part, ...]
    shape: tuple[int, ...]  # (rows, columns) or (experts, rows, columns)
    # Before padding, alternate the rows of the upper half (gate) with those of the lower half (up).
    interleaved: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        parts_fit = all(p.shape[:-2] == self.shape[:-2] and p.columns <= self.columns for p in self.parts)
        if len(self.shape) not in (2, 3) or not parts_fit or self.used_rows > self.rows:
            raise ValueError(f"{self.parts} do not fit the shape {self.shape} of {self.name}")

    @property
    def count(self) -> int:
        """The number of matrices: the expert count, or 1."""
        return math.prod(self.shape[:-2])

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def used_rows(self) -> int:
        return sum(len(part.kept_rows) for part in self.parts)

    @property
    def layer(self) -> int | None:
        return get_layer_index(self.parts[0].name)

    @property
    def row_bytes(self) -> dict[str, int]:
        """{initializer name: bytes per row} for the initializers that this entry fills."""
        raise NotImplementedError


@dataclass(frozen=True)
class FloatEntry(Entry):
    """Fills the initializer `name` with unquantized values."""

    dtype: Literal["float32", "int64"] = "float32"

    @property
    def row_bytes(self) -> dict[str, int]:
        return {self.name: self.columns * {"float32": 4, "int64": 8}[self.dtype]}


@dataclass(frozen=True)
class QuantizedEntry(Entry):
    """Fills the initializer `name` with packed codes, and `scales_name` with a float16 scale per block."""

    bits: int
    block_size: int
    mxfp4: bool = False  # the codes are 4-bit floats instead, and each scale is a one-byte exponent
    zero_points: bool = False  # `zero_points_name` has one packed code per block

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.columns % self.block_size:
            raise ValueError(f"{self.name}: pad {self.columns} columns to a multiple of {self.block_size}")

    @property
    def runs(self) -> list[tuple[range, int]]:
        """The row ranges, each with its effective bit width. Padding belongs to the last range."""
        bit_widths = [part.level_bits or self.bits for part in self.parts]
        if self.interleaved:
            return [(range(self.rows), max(bit_widths))]
        starts = list(accumulate((len(part.kept_rows) for part in self.parts[:-1]), initial=0))
        return [
            (range(*ends), bits)
            for ends, bits in zip(pairwise([*starts, self.rows]), bit_widths, strict=True)
        ]

    @property
    def scales_name(self) -> str:
        return f"{self.name}.scales"

    @property
    def zero_points_name(self) -> str:
        return f"{self.name}.zero_points"

    @property
    def row_bytes(self) -> dict[str, int]:
        blocks = self.columns // self.block_size
        return {
            self.name: self.columns * self.bits // 8,
            self.scales_name: blocks * (1 if self.mxfp4 else SCALE_BYTES),
        } | ({self.zero_points_name: math.ceil(blocks * self.bits / 8)} if self.zero_points else {})


@dataclass(frozen=True)
class Extent:
    """A byte range of the weight file."""

    offset: int
    length: int


@dataclass(frozen=True)
class Plan:
    """The contents of the weight file, which all the graphs of an export share.

    An initializer may declare any shape that has the right number of bytes. Constants that depend on no
    parameter are not listed: they stay in the graph.
    """

    entries: tuple[FloatEntry | QuantizedEntry, ...]
    # {alias: initializer} for initializers that share bytes, such as a tied embedding.
    aliases: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Plan":
        """Parse the `plan` field of a manifest."""
        entries = (
            (QuantizedEntry if "bits" in entry else FloatEntry)(
                **entry
                | {"parts": tuple(map(Part.from_json, entry["parts"])), "shape": tuple(entry["shape"])}
            )
            for entry in fields["entries"]
        )
        return cls(tuple(entries), fields["aliases"])

    @cached_property
    def extents(self) -> dict[str, Extent]:
        """The byte range of each initializer."""
        extents, end = {}, 0
        for entry in self.entries:
            for name, row_bytes in entry.row_bytes.items():
                if name in extents:
                    raise ValueError(f"Two entries fill {name}")
                extents[name] = Extent(end + -end % ALIGNMENT, entry.count * entry.rows * row_bytes)
                end = extents[name].offset + extents[name].length
        return extents | {alias: extents[name] for alias, name in self.aliases.items()}

    @property
    def size(self) -> int:
        """Bytes in the weight file."""
        return max((extent.offset + extent.length for extent in self.extents.values()), default=0)

    @property
    def parameters(self) -> set[str]:
        return {
            name
            for entry in self.entries
            for part in entry.parts
            for name in expand_parameter_name(part.name, entry.count)
        }
