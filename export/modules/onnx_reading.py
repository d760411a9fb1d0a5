"""Opens an ONNX file, and leaves its external tensors on the disk."""

from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from ...custom_ops.errors import InputError
from ..checkpoint.files import StoredTensor
from ..checkpoint.parameters import Weights
from ..checkpoint.tensors import InMemoryTensor, LazyTensor

_SAFETENSORS_TYPES = {ir.DataType.FLOAT: "F32", ir.DataType.FLOAT16: "F16"}


def read_model(path: Path) -> ir.Model:
    """Large constants become initializers. Refuses a file whose external data is missing or short."""
    try:
        model = ir.load(path.absolute(), format="protobuf")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (DecodeError, ir.serde.SerdeError) as error:
        raise InputError(f"{path} is not an ONNX model, or is damaged ({error}).") from error
    if not len(model.graph):
        raise InputError(f"{path} is not an ONNX model, or has an empty graph.")
    LiftConstantsToInitializersPass()(model)
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            _check_external(tensor, path)
    return model


def get_initializer_weights(values: Iterable[ir.Value]) -> Weights:
    return Weights(
        {
            str(value.name): _to_lazy_tensor(value.const_value)
            for value in values
            if value.const_value is not None
        }
    )


def _check_external(tensor: ir.ExternalTensor, path: Path) -> None:
    data = Path(tensor.path)
    if not data.is_file():
        raise InputError(f"{path} keeps its weights in {data}, which is missing. Copy that file too.")
    if (size := data.stat().st_size) < (required_size := (tensor.offset or 0) + tensor.nbytes):
        raise InputError(f"{data} has {size:,} bytes, but {path} needs {required_size:,}. Copy it again.")
    try:
        tensor.numpy()  # maps the file and reads nothing; onnx-ir refuses one that leads out of the directory
    except ValueError as error:
        raise InputError(f"Cannot read {data} ({error}). Put a plain copy of it beside {path}.") from error
    tensor.release()


def _to_lazy_tensor(tensor: ir.TensorProtocol) -> LazyTensor:
    shape = tuple(tensor.shape.numpy())
    if not isinstance(tensor, ir.ExternalTensor):
        return InMemoryTensor(shape, tensor.numpy())
    path = Path(tensor.path)
    from_end = path.stat().st_size - (tensor.offset or 0)
    return StoredTensor(shape, _SAFETENSORS_TYPES[tensor.dtype], path, from_end, tensor.nbytes)
