"""Split a plan into tasks that each read, quantize and write a range of experts or rows."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from ...custom_ops.errors import InputError
from ...custom_ops.formats.quantize import quantize
from ..checkpoint.tensors import LazyTensor
from ..plan import Entry, FloatEntry, Part, Plan, QuantizedEntry
from .assembly import assemble_rows, map_rows_to_parts, view_parts
from .config import FLOAT_BITS
from .requantize import RequantizationStats, check_finite, copy_source_codes, measure_requantization_error
from .weight_file import EntryStorage

# Weights in memory at once, per thread: 4 MB as float32.
SLICE_WEIGHTS = 1 << 20
# A task is at most one layer and about one second of work, which balances the load and bounds the work lost
# to an interruption.
TASK_WEIGHTS = 1 << 26
# glibc trims the heap once its free space exceeds twice the largest block ever freed. Page faults for each
# slice would then take as long as its conversion.
_LARGEST_BLOCK_BYTES = 16 << 20


@dataclass(frozen=True)
class QuantizationJob:
    """One row range of a range of an entry's matrices."""

    storage: EntryStorage
    experts: range
    rows: range
    views: Mapping[Part, LazyTensor]  # of the parts that these rows come from
    bits: int  # the effective bit width of these rows, if they are quantized

    @property
    def weight_count(self) -> int:
        return len(self.experts) * len(self.rows) * self.storage.entry.columns

    def run(self) -> RequantizationStats:
        entry, stats = self.storage.entry, RequantizationStats()
        try:
            for expert in self.experts:
                for rows in _split_range(self.rows, SLICE_WEIGHTS // entry.columns):
                    stats += self._write_slice(expert, rows)
        except InputError as error:
            names = " and ".join(dict.fromkeys(part.name for part in entry.parts))
            raise InputError(f"{names}: {error}") from error
        return stats

    def _write_slice(self, expert: int, rows: range) -> RequantizationStats:
        entry, storage = self.storage.entry, self.storage
        if isinstance(entry, QuantizedEntry) and (
            codes := copy_source_codes(entry, self.views, expert, rows, self.bits)
        ):
            if storage.write_codes(expert, rows.start, codes):
                return RequantizationStats(weights=codes.codes.size, exact_weights=codes.codes.size)
            return measure_requantization_error(
                assemble_rows(entry, self.views, expert, rows), storage.dequantize(expert, rows)
            )
        values = assemble_rows(entry, self.views, expert, rows)
        if isinstance(entry, FloatEntry):
            check_finite(values)
            storage.write(expert, rows.start, values.astype(entry.dtype, copy=False))
            return RequantizationStats()
        assert isinstance(entry, QuantizedEntry)
        matrix = quantize(values, self.bits, entry.block_size).widen_codes(entry.bits)
        storage.write_matrix(expert, rows.start, matrix)
        return (
            measure_requantization_error(values, matrix.dequantize())
            if self._was_quantized
            else RequantizationStats()
        )

    @cached_property
    def _was_quantized(self) -> bool:
        return any(view.was_quantized for view in self.views.values())


@dataclass(frozen=True)
class QuantizationTask:
    """The unit of work of an executor. It is self-contained and idempotent."""

    index: int
    jobs: tuple[QuantizationJob, ...]

    @property
    def byte_count(self) -> int:
        """The number of bytes that the task writes."""
        return sum(
            len(job.experts) * len(job.rows) * sum(job.storage.entry.row_bytes.values()) for job in self.jobs
        )

    def run(self) -> RequantizationStats:
        np.empty(_LARGEST_BLOCK_BYTES, np.uint8)  # raises glibc's trim threshold; never written
        return sum((job.run() for job in self.jobs), RequantizationStats())

    def run_durably(self) -> RequantizationStats:
        """Run and fsync, so that the task can be recorded as finished."""
        stats = self.run()
        with self.jobs[0].storage.path.open("r+b") as file:
            os.fsync(file)
        return stats


def make_tasks(plan: Plan, tensors: Mapping[str, LazyTensor], path: Path) -> list[QuantizationTask]:
    """The tasks that together fill the weight file at `path`."""
    jobs = (
        job for entry in plan.entries for job in _make_jobs(EntryStorage.find(entry, plan, path), tensors)
    )
    layers = groupby(jobs, key=lambda job: job.storage.entry.layer)
    batches = (batch for _, layer in layers for batch in _batch_jobs(layer))
    return [QuantizationTask(index, batch) for index, batch in enumerate(batches)]


def _make_jobs(storage: EntryStorage, tensors: Mapping[str, LazyTensor]) -> Iterator[QuantizationJob]:
    entry: Entry = storage.entry
    views = view_parts(entry, tensors)
    runs = entry.runs if isinstance(entry, QuantizedEntry) else [(range(entry.rows), FLOAT_BITS)]
    for experts in _split_range(range(entry.count), TASK_WEIGHTS // (entry.rows * entry.columns)):
        for run, bits in runs:
            for rows in _split_range(run, TASK_WEIGHTS // entry.columns):
                used = {
                    code_format.part: views[code_format.part]
                    for code_format in map_rows_to_parts(entry, rows)
                }
                yield QuantizationJob(storage, experts, rows, used, bits)


def _batch_jobs(jobs: Iterable[QuantizationJob]) -> Iterator[tuple[QuantizationJob, ...]]:
    batch, size = [], 0
    for job in jobs:
        if batch and size + job.weight_count > TASK_WEIGHTS:
            yield tuple(batch)
            batch, size = [], 0
        batch.append(job)
        size += job.weight_count
    yield tuple(batch)


def _split_range(full_range: range, limit: int) -> list[range]:
    """Non-empty ranges of nearly equal length, at most `limit`."""
    size = math.ceil(len(full_range) / math.ceil(len(full_range) / max(limit, 1)))
    return [full_range[start : start + size] for start in range(0, len(full_range), size)]
