"""Writes the tuning table. The native library reads it, and is the only reader."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Self

import onnxruntime

from ...custom_ops import register
from ...custom_ops.native.library import get_processor_count
from ...custom_ops.native.provider import PROVIDER
from .workloads import GemmShape


@dataclass(frozen=True)
class Machine:
    isa: str
    cores: int
    directory: Path
    """Where the library looks for the user's tables."""
    processors: int = field(default_factory=get_processor_count)

    @classmethod
    def detect(cls) -> Self:
        register(onnxruntime.SessionOptions())
        facts = next(
            device.ep_metadata for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER
        )
        return cls(facts["isa"], int(facts["cores"]), Path(facts["tuning_folder"]))


@dataclass(frozen=True)
class Tiling:
    """`None` leaves a size to the library's rule."""

    rows: int | None = None
    columns: int | None = None
    direct_rows: int | None = None
    expand_kb: int | None = None
    slices: int | None = None


@dataclass(frozen=True)
class Row:
    m_min: int
    m: int
    tiling: Tiling


def format_table(machine: Machine, gemm_shapes: Iterable[GemmShape], rows: list[Row]) -> str:
    text = io.StringIO()
    columns = [
        "isa",
        "cores",
        "op",
        "bits",
        "m_min",
        "m",
        "n",
        "k",
        *(size.name for size in fields(Tiling)),
    ]
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for gemm_shape in gemm_shapes:
        key = {"isa": machine.isa, "cores": machine.cores, **asdict(gemm_shape)}
        writer.writerows(key | {"m_min": row.m_min, "m": row.m} | asdict(row.tiling) for row in rows)
    return text.getvalue()


def save(machine: Machine, gemm_shapes: list[GemmShape], rows: list[Row]) -> Path:
    """One file for each shape, so that tuning a model leaves the other models' rows alone."""
    first = gemm_shapes[0]
    path = (
        machine.directory / f"{machine.isa}-{machine.cores}-{first.op}-{first.bits}-{first.n}x{first.k}.csv"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_suffix(".partial")
    # A row that changes nothing still displaces the rows that ship with the package.
    staged.write_text(format_table(machine, gemm_shapes, rows or [Row(1, 1, Tiling())]), encoding="utf-8")
    return staged.replace(path)
