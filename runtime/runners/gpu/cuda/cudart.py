"""The few calls to NVIDIA's runtime library that ONNX Runtime's Python API lacks."""

import contextlib
import ctypes
import sys
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnxruntime as ort

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of cudaDeviceAttr
_TO_DEVICE, _TO_HOST, _WITHIN_DEVICE = 1, 2, 3  # of cudaMemcpyKind
_COPY_NODE, _HOST_NODE = 1, 3  # of cudaGraphNodeType
_NON_BLOCKING = 1
_CAPTURE_INVALIDATED = 901  # of cudaError_t
_RELAXED = 2  # of cudaStreamCaptureMode: other threads may go on allocating and freeing


class CudaError(RuntimeError):
    """A call to the CUDA runtime returned an error status."""


class _CopyParameters(ctypes.Structure):
    """cudaMemcpy3DParms."""

    _fields_ = (("pointers_and_extent", ctypes.c_size_t * 19), ("kind", ctypes.c_int))


@cache
def load_runtime() -> ctypes.CDLL:
    """Load all that the provider needs, from pip's packages or the system. Raises `OSError` if it cannot."""
    with contextlib.redirect_stdout(sys.stderr):  # it prints, and stdout is for the model's answer
        ort.preload_dlls()
    major, on_windows = ort.cuda_version.partition(".")[0], sys.platform == "win32"
    ctypes.CDLL("cudnn64_9.dll" if on_windows else "libcudnn.so.9")  # the provider would miss it only mid-run
    runtime = ctypes.CDLL(f"cudart64_{major}.dll" if on_windows else f"libcudart.so.{major}")
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    return runtime


def get_compute_capability() -> tuple[int, int]:
    """Of the first visible GPU."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("cudaDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, 0)
    _call("cudaDeviceGetAttribute", ctypes.byref(minor), _CAPABILITY_MINOR, 0)
    return major.value, minor.value


def get_free_memory() -> int:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _call("cudaMemGetInfo", ctypes.byref(free), ctypes.byref(total))
    return free.value


class Graph:
    """Captured work, ready to launch."""

    def __init__(self, captured: ctypes.c_void_p) -> None:
        self.handle = ctypes.c_void_p()
        _call("cudaGraphInstantiate", ctypes.byref(self.handle), captured, ctypes.c_ulonglong(0))
        weakref.finalize(self, load_runtime().cudaGraphExecDestroy, self.handle)


class Stream:
    """A queue of work on the GPU. Copies are queued like kernels, so that a whole run waits only once."""

    def __init__(self) -> None:
        self.handle = ctypes.c_void_p()
        _call("cudaStreamCreateWithFlags", ctypes.byref(self.handle), _NON_BLOCKING)

    def upload(self, address: int, array: np.ndarray) -> None:
        self._copy(address, array.ctypes.data, array.nbytes, _TO_DEVICE)

    def download(self, array: np.ndarray, address: int) -> None:
        self._copy(array.ctypes.data, address, array.nbytes, _TO_HOST)

    def capture(self, action: Callable[[], None]) -> Graph | None:
        """Record, without running it, what `action` queues. Gives None if the host takes part in it."""
        captured, error = ctypes.c_void_p(), None
        _call("cudaStreamBeginCapture", self.handle, _RELAXED)
        try:
            action()
        except BaseException as raised:  # raised again below, unless an illegal call in the capture caused it
            error = raised
        status = load_runtime().cudaStreamEndCapture(self.handle, ctypes.byref(captured))
        load_runtime().cudaGetLastError()  # or the next kernel would report a failed capture as its own
        if status == _CAPTURE_INVALIDATED and isinstance(error, Exception | None):
            return None
        try:
            if error:
                raise error
            _check_status("cudaStreamEndCapture", status)
            return Graph(captured) if all(map(_stays_on_device, _get_nodes(captured))) else None
        finally:
            if captured:
                _call("cudaGraphDestroy", captured)

    def launch(self, graph: Graph) -> None:
        _call("cudaGraphLaunch", graph.handle, self.handle)

    def wait(self) -> None:
        _call("cudaStreamSynchronize", self.handle)

    def _copy(self, target: int, source: int, size: int, kind: int) -> None:
        pointers = ctypes.c_void_p(target), ctypes.c_void_p(source)
        _call("cudaMemcpyAsync", *pointers, ctypes.c_size_t(size), kind, self.handle)


@cache
def get_stream() -> Stream:
    """All of qmoe's sessions share one, which must outlive them."""
    return Stream()


def _get_nodes(captured: ctypes.c_void_p) -> list[ctypes.c_void_p]:
    count = ctypes.c_size_t()
    _call("cudaGraphGetNodes", captured, None, ctypes.byref(count))
    nodes = (ctypes.c_void_p * count.value)()
    _call("cudaGraphGetNodes", captured, nodes, ctypes.byref(count))
    return [ctypes.c_void_p(node) for node in nodes]


def _stays_on_device(node: ctypes.c_void_p) -> bool:
    """Some kernels upload their sizes from a temporary buffer. A replay would find other bytes there."""
    kind, copy = ctypes.c_int(), _CopyParameters()
    _call("cudaGraphNodeGetType", node, ctypes.byref(kind))
    if kind.value != _COPY_NODE:
        return kind.value != _HOST_NODE
    _call("cudaGraphMemcpyNodeGetParams", node, ctypes.byref(copy))
    return copy.kind == _WITHIN_DEVICE


def _call(function: str, *arguments: Any) -> None:
    _check_status(function, getattr(load_runtime(), function)(*arguments))


def _check_status(function: str, status: int) -> None:
    if status:
        raise CudaError(f"{function}: {load_runtime().cudaGetErrorString(status).decode()}")
