"""The JSON and safetensors files of a checkpoint directory."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import parse_local_safetensors_file_metadata
from huggingface_hub.errors import SafetensorsParsingError
from huggingface_hub.utils import TensorInfo
from safetensors import SafetensorError, safe_open

from ...custom_ops.errors import InputError
from ...runtime.model_format.file_names import CONFIG_FILE as CONFIG_FILE
from ...runtime.model_format.json_file import read_json
from .tensors import LazyTensor

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_LFS_POINTER = b"version https://git-lfs"
_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


@dataclass(frozen=True, eq=False, slots=True)
class StoredTensor(LazyTensor):
    """A tensor in a safetensors file. It is read, not mapped: mapped pages would count as resident memory."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    path: Path
    offset: int  # from the end of the file, which can be computed from the header alone
    byte_count: int

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        values = np.empty((stop - start, self.columns), _DTYPES[self.dtype])
        try:
            with self.path.open("rb") as file:
                file.seek(start * self.columns * values.itemsize - self.offset, os.SEEK_END)
                is_complete = file.readinto(values.view(np.uint8).data) == values.nbytes
        except OSError as error:
            raise _make_read_error(self.path, error) from error
        if not is_complete:
            raise InputError(f"{self.path} was truncated while being read. Download or save it again.")
        return values

    def get_inputs(self) -> Iterator[LazyTensor]:
        return iter(())


def list_shard_names(directory: Path) -> list[str]:
    """The names of a checkpoint's weight files. As in transformers, a single file overrides an index."""
    index = directory / INDEX_FILE
    if (directory / SINGLE_FILE).exists() or not index.exists():
        return [SINGLE_FILE]
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise InputError(f"{index} has no weight_map. Download or save the checkpoint again.")
    for name in weight_map.values():
        # Check the name without resolving it: files in the Hub cache are symbolic links to external blobs.
        if not isinstance(name, str) or "\0" in name or Path(name).anchor or ".." in Path(name).parts:
            raise InputError(
                f"{index} names {name!r}, which lies outside its directory. Use a checkpoint whose index "
                "names only files beside it."
            )
    return sorted(set(weight_map.values()))


def read_headers(directory: Path) -> dict[str, StoredTensor]:
    """Every tensor of a local checkpoint, under its name in the file."""
    return merge_headers(read_header(directory / name) for name in list_shard_names(directory))


def merge_headers(headers: Iterable[Mapping[str, StoredTensor]]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for header in headers:
        if duplicate := min(header.keys() & tensors.keys(), default=None):
            raise InputError(
                f"The tensor {duplicate} is in both {tensors[duplicate].path} and {header[duplicate].path}. "
                "Download or save the checkpoint again, into an empty directory."
            )
        tensors.update(header)
    return tensors


def locate_tensors(header: Mapping[str, TensorInfo], path: Path) -> dict[str, StoredTensor]:
    tensors, data_size = {}, max((info.data_offsets[1] for info in header.values()), default=0)
    for name, info in header.items():
        if info.dtype not in _DTYPES:
            raise InputError(
                f"{name} in {path} has the type {info.dtype}, which qmoe cannot read. Export the "
                "model's unquantized checkpoint."
            )
        start, end = info.data_offsets
        tensors[name] = StoredTensor(tuple(info.shape), info.dtype, path, data_size - start, end - start)
    return tensors


def read_header(path: Path) -> dict[str, StoredTensor]:
    if not path.is_file():
        raise InputError(
            f"{path} is missing. Download the complete checkpoint, or save it in the safetensors format with "
            "save_pretrained."
        )
    try:
        with safe_open(path, "numpy"):  # checks the header, and that its tensors exactly fill the file
            header = parse_local_safetensors_file_metadata(path).tensors
    except OSError as error:
        raise _make_read_error(path, error) from error
    except (SafetensorError, SafetensorsParsingError) as error:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError(f"{path} is only a Git LFS pointer. Run `git lfs pull` there.") from error
        raise InputError(f"{path} is truncated or damaged ({error}). Download or save it again.") from error
    return locate_tensors(header, path)


def _make_read_error(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions.")
