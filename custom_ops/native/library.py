"""Loads the native library, and declares the C functions of `cpp/c_api/`."""

import ctypes
import os
import sys
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum
from functools import cache
from importlib import resources
from typing import Any

import numpy as np
from numpy.ctypeslib import ndpointer

from ..errors import InputError

_LIBRARY_FILE = {"win32": "qmoe.dll", "darwin": "libqmoe.dylib"}.get(sys.platform, "libqmoe.so")


class MissingLibraryError(InputError):
    """qmoe was installed without its native library."""


class ErrorCode(IntEnum):
    """As in `cpp/system/error.h`."""

    OK = 0
    INTERNAL = 1
    INVALID_ARGUMENT = 2
    OUT_OF_MEMORY = 3
    WEIGHT_FILE = 4
    UNSUPPORTED = 5
    FORKED = 6


_EXCEPTION_TYPES: dict[int, type[Exception]] = {
    ErrorCode.INVALID_ARGUMENT: ValueError,
    ErrorCode.OUT_OF_MEMORY: MemoryError,
    ErrorCode.WEIGHT_FILE: InputError,
    ErrorCode.FORKED: InputError,
}


class Status(ctypes.Structure):
    """As in `cpp/c_api/status.h`."""

    _fields_ = (("code", ctypes.c_int32), ("message", ctypes.c_char * 2048))

    def get_message(self) -> str:
        return self.message.decode(errors="replace")

    def to_exception(self) -> Exception:
        return _EXCEPTION_TYPES.get(self.code, RuntimeError)(self.get_message())


class SequenceInputStruct(ctypes.Structure):
    """`SequenceInput` of `cpp/ort/session/run_request.h`."""

    _fields_ = (
        ("cache", c_void_p),
        ("past_length", c_int64),
        ("token_count", c_int64),
        ("keep_snapshot", c_bool),
    )


_STATUS, _INT64_ARRAY = POINTER(Status), POINTER(c_int64)
_FLOAT_ARRAY, _BYTE_ARRAY = ndpointer(np.float32, flags="C"), ndpointer(np.uint8, flags="C")
# Each function's result type, followed by its parameter types.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "QmoeQuantize": (
        c_float,
        _FLOAT_ARRAY,
        c_int64,
        c_int64,
        c_int,
        _FLOAT_ARRAY,
        c_int64,
        _BYTE_ARRAY,
        _FLOAT_ARRAY,
    ),
    "QmoeGetWeightBytesRead": (c_int64,),
    "QmoeGetCoreCount": (c_int,),
    "QmoeGetProcessorCount": (c_int,),
    "QmoeGetCgroupAvailableBytes": (c_int64, c_char_p, _STATUS),
    "QmoeTrimHeap": (None,),
    "QmoeMappingListCreate": (c_void_p, _STATUS),
    "QmoeMappingListFree": (None, c_void_p),
    "QmoeCopyNewMappings": (None, c_void_p, c_char_p, _STATUS),
    "QmoeCacheCreate": (c_void_p, c_int, _STATUS),
    "QmoeCacheCopy": (c_void_p, c_void_p, c_int64, _STATUS),
    "QmoeCacheFree": (None, c_void_p),
    "QmoeCacheBeginCalibration": (None, c_void_p),
    "QmoeCacheFinishCalibration": (c_int64, c_void_p, POINTER(ctypes.c_uint8), c_int64, _STATUS),
    "QmoeCacheGetRollbackLength": (c_int64, c_void_p, c_int64),
    "QmoeCacheGetBytes": (c_int64, c_void_p),
    "QmoeCacheGetBuffers": (c_int64, c_void_p, c_bool, c_int64, c_int64, _INT64_ARRAY, c_int64, _STATUS),
    "QmoeCachePrepareRestore": (None, c_void_p, c_int64, c_int64, _STATUS),
    "QmoeGetInstructionSet": (ctypes.c_char_p,),
    "QmoeGetHeadBytesPerToken": (c_int64, c_int, c_int64, c_bool),
    "QmoeSessionCreate": (c_int64, _STATUS),
    "QmoeSessionFree": (None, c_int64),
    "QmoeSessionTakeError": (None, c_int64, _STATUS),
    "QmoeSessionCheckRaggedSupport": (None, c_int64, _STATUS),
    "QmoeSessionReserve": (c_int64, c_int64, c_int64, _STATUS),
    "QmoeSessionLoadAllExperts": (None, c_int64, c_int, _STATUS),
    "QmoeSessionGetExpertCacheStats": (None, c_int64, _INT64_ARRAY, _STATUS),
    "QmoeGetMinExpertCacheBytes": (c_int64, c_int64),
    "QmoeRequestCreate": (c_int64, POINTER(SequenceInputStruct), c_size_t, _INT64_ARRAY, c_size_t, _STATUS),
    "QmoeRequestFree": (None, c_int64),
}


def get_library_path() -> str:
    """The native library: a plugin execution provider that `register_custom_ops_library` loads too."""
    library = resources.files("qmoe.custom_ops") / _LIBRARY_FILE
    if not library.is_file():
        raise MissingLibraryError(
            f"{_LIBRARY_FILE} is not in this install of qmoe. Install it again with pip."
        )
    return str(library)


@cache
def load_library() -> ctypes.CDLL:
    library = ctypes.CDLL(get_library_path())
    for name, (result_type, *parameter_types) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result_type, parameter_types
    return library


def call_checked(function_name: str, *arguments: Any) -> Any:
    """Call a C function whose last parameter is a `Status`, and raise the exception for its error code."""
    status = Status()
    result = getattr(load_library(), function_name)(*arguments, status)
    if status.code != ErrorCode.OK:
        raise status.to_exception()
    return result


def get_default_thread_count() -> int:
    """The number of physical performance cores within the process's affinity mask and CPU quota."""
    return load_library().QmoeGetCoreCount()


def get_processor_count() -> int:
    """As `get_default_thread_count`, but counting hardware threads and efficiency cores too."""
    return load_library().QmoeGetProcessorCount()


def get_cgroup_available_memory(root: str | os.PathLike[str] = "/") -> int:
    """The bytes that the process's cgroups still allow, or 2**63 - 1 if none has a limit.

    `root` is the directory that holds `proc` and `sys`.
    """
    return call_checked("QmoeGetCgroupAvailableBytes", os.fsencode(root))


def get_instruction_set() -> str:
    """The name of the kernels that this CPU runs by default."""
    return load_library().QmoeGetInstructionSet().decode()


def get_weight_bytes_read() -> int:
    """The bytes of packed weights that the kernels have read in this process."""
    return load_library().QmoeGetWeightBytesRead()


def trim_heap() -> None:
    """Return freed heap memory to the operating system, so that it no longer counts against a budget."""
    load_library().QmoeTrimHeap()
