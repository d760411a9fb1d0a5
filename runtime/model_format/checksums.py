"""Checks that a directory's weight file and graphs are the ones that its export wrote.

Loading hashes only samples of the weight file, which detects a file that is truncated, partly zeroed or from
another export. Detecting one flipped bit takes the hash of the whole file, which `qmoe validate` computes.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from ...custom_ops.errors import InputError
from .file_names import CPU_GRAPH_FILE, MANIFEST_FILE, WEIGHT_FILE
from .manifest import REMEDY, read_manifest_fields

# These four are part of the stored format. The spacing is the smallest chunk that downloaders write; the
# counts bound the number of samples for small files, and the time for large ones.
SAMPLE_BYTES = 1024
SAMPLE_SPACING = 1 << 20
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 256, 4096
_FLOAT8E8M0 = 24  # the TensorProto.DataType of MXFP4's scales


@dataclass(frozen=True)
class Checksums:
    """The manifest's `checksums` field. The hashes are 128-bit XXH3."""

    export_id: str  # a hash of the weights and the graphs, which each graph has in its metadata
    weight_bytes: int
    whole: str
    sampled: str
    tensor_starts: tuple[int, ...]  # sampled too, since a fine-tune may differ in a few small tensors only

    @classmethod
    def compute(cls, weight_file: Path, graphs: Iterable[Path], tensor_starts: Iterable[int]) -> Self:
        file_hash, starts = _hash_file(weight_file), tuple(sorted(set(tensor_starts)))
        export_id = _hash_chunks([file_hash.encode(), *(graph.read_bytes() for graph in graphs)])
        return cls(
            export_id, weight_file.stat().st_size, file_hash, _hash_samples(weight_file, starts), starts
        )

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        starts = tuple(map(abs, map(int, fields["tensor_starts"])))
        return cls(
            str(fields["export_id"]), int(fields["weight_bytes"]), fields["whole"], fields["sampled"], starts
        )


def check_export_files(directory: Path, graph: Path) -> None:
    """Refuse a qmoe export whose weight file is damaged, or belongs to another export than `graph`."""
    weight_file, checksums = directory / WEIGHT_FILE, _read_checksums(directory)
    try:
        if checksums:
            _check_against_checksums(weight_file, graph, checksums)
        else:
            _check_against_graph(weight_file, directory / CPU_GRAPH_FILE)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or weight_file}: {error.strerror}. {REMEDY}"
        ) from error


def is_weight_file_intact(directory: Path) -> bool | None:
    """Whether every byte is as it was exported. None for an export without checksums."""
    checksums = _read_checksums(directory)
    return _hash_file(directory / WEIGHT_FILE) == checksums.whole if checksums else None


def _read_checksums(directory: Path) -> Checksums | None:
    fields = read_manifest_fields(directory).get("checksums")
    try:
        return Checksums.parse(fields) if fields else None
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{directory / MANIFEST_FILE} is damaged ({error!r}). {REMEDY}") from error


def _check_against_checksums(path: Path, graph: Path, checksums: Checksums) -> None:
    if (size := path.stat().st_size) != checksums.weight_bytes:
        raise InputError(
            f"{path} has {size:,} bytes, but the export wrote {checksums.weight_bytes:,}. {REMEDY}"
        )
    if _hash_samples(path, checksums.tensor_starts) != checksums.sampled:
        raise InputError(
            f"{path} does not match its checksum in {MANIFEST_FILE}: it is damaged, or from another export. "
            f"{REMEDY}"
        )
    # Comparing ids rather than hashes accepts an edited graph. Opening a session reports a missing one.
    if graph.is_file() and checksums.export_id.encode() not in graph.read_bytes():
        raise InputError(f"{graph} is damaged, or from another export than the weights beside it. {REMEDY}")


def _check_against_graph(path: Path, graph: Path) -> None:
    """For an export without checksums: detect a truncated file, and a range that was never written.

    Floats, scales and MXFP4 codes may be zero bytes. Integer codes store a weight of zero as 8 or 128.
    """
    from .graph_metadata import GraphMetadata  # imports protobuf, which most exports do not need

    tensors, size = GraphMetadata(graph).initializers, path.stat().st_size
    if size < (required_size := max((tensor.byte_range.stop for tensor in tensors.values()), default=0)):
        raise InputError(f"{path} has {size:,} bytes, but the graph needs {required_size:,}. {REMEDY}")
    zeroed_offsets = [offset for offset, sample in _read_samples(path) if sample == bytes(SAMPLE_BYTES)]
    for name, codes in tensors.items():
        if (scales := tensors.get(f"{name}.scales")) and scales.dtype != _FLOAT8E8M0:
            for offset in zeroed_offsets:
                if codes.byte_range.start <= offset <= codes.byte_range.stop - SAMPLE_BYTES:
                    raise InputError(f"{path} is damaged: it holds only zeros at byte {offset:,}. {REMEDY}")


def _read_samples(path: Path, extra_offsets: Iterable[int] = ()) -> Iterator[tuple[int, bytes]]:
    """Yields (offset, bytes), evenly spaced from the file's first byte to its last."""
    last_offset = max(path.stat().st_size - SAMPLE_BYTES, 0)
    count = min(max(last_offset // SAMPLE_SPACING + 2, MIN_SAMPLE_COUNT), MAX_SAMPLE_COUNT)
    with path.open("rb", buffering=0) as file:
        for offset in sorted(
            {*(last_offset * index // (count - 1) for index in range(count)), *extra_offsets}
        ):
            file.seek(offset)
            yield offset, file.read(SAMPLE_BYTES)


def _hash_samples(path: Path, tensor_starts: Iterable[int]) -> str:
    return _hash_chunks(sample for _, sample in _read_samples(path, tensor_starts))


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # pyright: ignore[reportArgumentType]


def _hash_chunks(chunks: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(chunks))
