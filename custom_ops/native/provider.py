"""Registers the native library's execution provider ahead of ONNX Runtime's CPU provider."""

from __future__ import annotations

import os
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

from ..errors import InputError
from .isolation import NO_PREPACKING, create_isolated_session
from .library import get_default_thread_count, get_library_path, get_processor_count

PROVIDER = "QmoeExecutionProvider"
# The metadata key that lists the states whose past and present may be one buffer on qmoe's kernels.
IN_PLACE = "qmoe.in_place"

_LOG_SEVERITY_ERROR = 3
# Options that hold the accuracy level of an earlier `create_session`, which the next must not inherit.
_options_with_accuracy_level: weakref.WeakSet[onnxruntime.SessionOptions] = weakref.WeakSet()


def set_threads(options: onnxruntime.SessionOptions) -> None:
    """Set one thread count for ONNX Runtime and qmoe's kernels: `intra_op_num_threads`, or the default.

    By default ONNX Runtime pins a thread to each core of the host, regardless of the affinity mask.
    """
    threads = options.intra_op_num_threads or get_default_thread_count()
    options.intra_op_num_threads = threads
    _set_default_entry(options, "qmoe.threads", str(threads))
    if threads > get_processor_count():
        # A thread that spins would take the processor from one that has work.
        _set_default_entry(options, "session.intra_op.allow_spinning", "0")


def _get_entry(options: onnxruntime.SessionOptions, key: str) -> str | None:
    try:
        return options.get_session_config_entry(key)
    except RuntimeError:
        return None


def _set_default_entry(options: onnxruntime.SessionOptions, key: str, value: str) -> None:
    if _get_entry(options, key) is None:
        options.add_session_config_entry(key, value)


def register(options: onnxruntime.SessionOptions, *, accuracy_level: int | None = None) -> None:
    """Make sessions created with `options` run on qmoe's kernels.

    Create the session without `providers=`, which would drop ours. Add a GPU provider after this call.
    To choose the thread count, set `options.intra_op_num_threads` before it.
    `accuracy_level=4` allows int8 activations in QMoE nodes whose own level is 0, the default.
    """
    if accuracy_level is not None:
        if accuracy_level not in range(5):
            raise InputError(
                f"accuracy_level is {accuracy_level}. Use 4 for int8 activations, or 0 for float."
            )
        options.add_session_config_entry("qmoe.accuracy_level", str(accuracy_level))
    set_threads(options)
    options.register_custom_ops_library(get_library_path())


def create_session(
    model: str | os.PathLike[str] | bytes,
    options: onnxruntime.SessionOptions | None = None,
    *,
    accuracy_level: int | None = None,
) -> onnxruntime.InferenceSession:
    """A session with qmoe's provider first and ONNX Runtime's CPU kernels for the other nodes."""
    options = options or _create_quiet_options()
    if accuracy_level is not None:
        _options_with_accuracy_level.add(options)
    elif options in _options_with_accuracy_level:
        _options_with_accuracy_level.remove(options)
        accuracy_level = 0
    register(options, accuracy_level=accuracy_level)
    # Without enable_fallback=0, a failure in qmoe's provider would be retried on ORT's kernels.
    session = create_isolated_session(
        lambda: onnxruntime.InferenceSession(model, options, enable_fallback=0),
        _get_weights_directory(model, options),
    )
    if PROVIDER not in session.get_providers():
        raise RuntimeError(f"ONNX Runtime did not load {PROVIDER}; it has {session.get_providers()}")
    return session


def _get_weights_directory(
    model: str | os.PathLike[str] | bytes, options: onnxruntime.SessionOptions
) -> Path | None:
    if _get_entry(options, NO_PREPACKING) == "1":
        return None
    if directory := _get_entry(options, "session.model_external_initializers_file_folder_path"):
        return Path(directory)
    return None if isinstance(model, bytes) else Path(model).parent


def _create_quiet_options() -> onnxruntime.SessionOptions:
    """ONNX Runtime warns whenever a second provider takes some nodes, which is intended here."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_SEVERITY_ERROR
    return options


@dataclass(frozen=True)
class NodePlacement:
    """What the provider did with one node of an operator that it implements."""

    operator: str
    node: str
    reason: str
    """Why the node stays with ONNX Runtime; empty when we run it."""

    @property
    def claimed(self) -> bool:
        return not self.reason


def get_node_placements(model: str | os.PathLike[str] | bytes) -> list[NodePlacement]:
    """The nodes of `model` that the provider claims, and its reasons for the others. Packs no weights."""
    with tempfile.TemporaryDirectory() as log_directory:
        log = Path(log_directory, "placement.tsv")
        log.touch()
        options = _create_quiet_options()
        options.add_session_config_entry(NO_PREPACKING, "1")
        options.add_session_config_entry("qmoe.placement_log", str(log))
        try:
            create_session(model, options)
        except Exception:
            # ONNX Runtime may refuse a node that we left to it, and the reasons explain that failure.
            if all(node.claimed for node in _read_placement_log(log)):
                raise
        return _read_placement_log(log)


def _read_placement_log(log: Path) -> list[NodePlacement]:
    """ONNX Runtime queries the provider again after inlining a function; a node's last row wins."""
    rows = [row.split("\t") for row in log.read_bytes().decode(errors="replace").split("\n")[:-1]]
    return list({node_id: NodePlacement(*fields) for node_id, *fields in rows}.values())
