"""The tensor that stands for an ONNX value, and the mode that turns operations on it into nodes.

The model sees one row of `TOKEN_COUNT` tokens. Wherever that axis goes in a tensor, the ONNX value stays
`[batch, tokens, *features]`, so most views and transposes cost no node and no shape is computed at run time.
No rule mixes tokens: only hooks do, and they keep the state that a later step needs. A model that mixes
tokens elsewhere is refused, because its export would forget the past.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

import onnx_ir as ir
import torch

from ....custom_ops.graph.builder import GraphBuilder
from ....custom_ops.torch.internals import (
    TorchDispatchMode,
    decomposition_table,
    disable_torch_dispatch,
    disabled_torch_function,
    get_operator_arguments,
    make_wrapper_subclass,
    tree_leaves,
    tree_map,
)
from ...plan import Part
from ..specs import PARAMETER, PLACEHOLDER
from ..step import GraphInputs
from ..values import FLOAT, INT64, UnsupportedError, add_reshape, get_features, is_per_token, set_features

TOKEN_COUNT = 1_000_003
"""A prime above every width and vocabulary, so that the token axis is known by its size."""

Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {}
_CURRENT: ContextVar["Tracer"] = ContextVar("tracer")


@dataclass
class Storage:
    """What all the reshapes of a tensor share, so that each sees a change made in place."""

    value: ir.Value | None
    write_back: Callable[[ir.Value], None] | None = None  # set if this is a part of another tensor
    parts: list["Storage"] = field(default_factory=list)

    def assign(self, value: ir.Value) -> None:
        if self.write_back:
            self.write_back(value)
        self._expire()
        self.value = value

    def _expire(self) -> None:
        self.value = None
        for part in self.parts:
            part._expire()


class TracedTensor(torch.Tensor):
    """A tensor with a shape and a type, whose elements an ONNX value will hold."""

    storage_ref: Storage
    unreadable = "a view of a tensor that was then changed in place"  # what it means without a value
    __torch_function__ = disabled_torch_function  # pyright: ignore

    def __new__(cls, storage: Storage | ir.Value | None, shape: Sequence[int], dtype: torch.dtype) -> Self:
        tensor = make_wrapper_subclass(cls, tuple(shape), dtype=dtype)
        tensor.storage_ref = storage if isinstance(storage, Storage) else Storage(storage)
        return tensor

    def __init__(self, storage: Storage | ir.Value | None, shape: Sequence[int], dtype: torch.dtype) -> None:
        get_token_axis(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"TracedTensor({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # pyright: ignore
        return get_tracer().__torch_dispatch__(func, types, args, kwargs)


class Tracer(TorchDispatchMode):
    """Inside `record`, operations on traced tensors add nodes to `builder`. Others run as usual."""

    def __init__(self, builder: GraphBuilder, graph_inputs: GraphInputs) -> None:
        super().__init__()
        self.builder, self.graph_inputs = builder, graph_inputs
        self.layer = 0  # the one being traced, which names its states

    def record(self, function: Callable[[], torch.Tensor]) -> ir.Value:
        """Trace `function`, and return its result with the features of each token flat."""
        token = _CURRENT.set(self)
        try:
            with torch.inference_mode(), self:
                return to_onnx_value(function(), flat=True)
        finally:
            _CURRENT.reset(token)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        if not any(map(_is_traced, leaves)):
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if placeholders := [x for x in leaves if isinstance(x, TracedTensor) and type(x) is not TracedTensor]:
            if name in ("to", "slice", "alias") and _infer_result(func, args, kwargs).shape == args[0].shape:
                return args[0]
            raise UnsupportedError(placeholders[0].unreadable)
        with self:
            if name in _RULES:
                return _RULES[name](_infer_result(func, args, kwargs), *args, **kwargs)
            if name.endswith("_") and not name.endswith("__"):
                return _assign(args[0], getattr(torch.ops.aten, name[:-1])(*args, **kwargs))
            decomposed = func.decompose(*args, **kwargs)
            if decomposed is NotImplemented and func in decomposition_table:
                decomposed = decomposition_table[func](*args, **kwargs)
        if decomposed is NotImplemented:
            branches = name == "_local_scalar_dense"
            raise UnsupportedError("a branch on a tensor's values" if branches else f"the operation {func}")
        return decomposed


def get_tracer() -> Tracer:
    return _CURRENT.get()


def register_rule(*names: str) -> Callable[[Rule], Rule]:
    """Register how to trace ATen operations. A rule gets the result as a meta tensor, then the arguments."""

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def make_parameter(name: str, like: torch.Tensor) -> TracedTensor:
    """A tensor that the checkpoint will fill."""
    part = Part(name, (math.prod(like.shape[:-1]), like.shape[-1] if like.ndim else 1))
    value = get_tracer().builder.op(f"{PLACEHOLDER}::{PARAMETER}", spec=part)
    return TracedTensor(
        set_features(value, like.shape, False, to_onnx_type(like.dtype)), like.shape, like.dtype
    )


def make_result(value: ir.Value, like: torch.Tensor, stored: Sequence[int]) -> TracedTensor:
    """Wrap a new value, whose features have the dimensions `stored`."""
    set_features(value, stored, get_token_axis(like) is not None, to_onnx_type(like.dtype))
    return TracedTensor(value, like.shape, like.dtype)


def to_onnx_value(
    tensor: torch.Tensor,
    stored: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    flat: bool = False,
) -> ir.Value:
    """The ONNX value of a tensor, traced or constant; if asked, with other feature dimensions or type."""
    builder, target_dtype = get_tracer().builder, to_onnx_type(dtype or tensor.dtype)
    if not isinstance(tensor, TracedTensor):
        value = builder.add_constant(tensor.numpy().astype(target_dtype.numpy()))
    elif (value := tensor.storage_ref.value) is None:
        raise UnsupportedError(tensor.unreadable)
    if value.dtype != target_dtype:
        value = set_features(
            builder.op("Cast", value, to=target_dtype), get_features(value), is_per_token(value), target_dtype
        )
    stored = [math.prod(get_token_shape(tensor))] if flat else stored
    return value if stored is None else add_reshape(builder, value, stored)


def to_onnx_type(dtype: torch.dtype) -> ir.DataType:
    """The graph computes in one float type and one integer type, whatever the model casts to."""
    return ir.DataType.BOOL if dtype == torch.bool else FLOAT if dtype.is_floating_point else INT64


def get_token_axis(tensor: torch.Tensor) -> int | None:
    axes = [axis for axis, size in enumerate(tensor.shape) if _counts_tokens(size)]
    if len(axes) > 1 or any(_counts_tokens(size // TOKEN_COUNT) for size in tensor.shape):
        raise UnsupportedError(
            "a matrix over pairs of tokens, built outside transformers' attention interface"
        )
    return axes[0] if axes else None


def get_token_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """The shape for a single token."""
    return tuple(size // TOKEN_COUNT if _counts_tokens(size) else size for size in tensor.shape)


def factor_shape_at(tensor: torch.Tensor, dim: int) -> tuple[tuple[int, ...], int]:
    """The fewest feature dimensions that keep `dim` apart, and its axis among them, counted from the end."""
    dim %= max(tensor.ndim, 1)
    if dim == get_token_axis(tensor):
        raise UnsupportedError("an operation across tokens that is neither attention nor a known recurrence")
    sizes = get_token_shape(tensor) or (1,)
    before, after = math.prod(sizes[:dim]), math.prod(sizes[dim + 1 :])
    stored = (before,) * (before > 1) + (sizes[dim],) + (after,) * (after > 1)
    return stored, -2 if after > 1 else -1


def _counts_tokens(size: int) -> bool:
    return size > 0 and size % TOKEN_COUNT == 0


def _is_traced(argument: Any) -> bool:
    return isinstance(argument, TracedTensor) or (type(argument) is int and _counts_tokens(argument))


def _assign(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if not isinstance(target, TracedTensor):
        raise UnsupportedError("a constant changed in place")
    target.storage_ref.assign(to_onnx_value(source, dtype=target.dtype))
    return target


@dataclass(frozen=True)
class _Signature:
    shape: torch.Size
    dtype: torch.dtype


def _infer_result(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def freeze(argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return _Signature(argument.shape, argument.dtype)
        return tuple(map(freeze, argument)) if isinstance(argument, list | tuple) else argument

    return _run_on_meta(func, *map(freeze, args), **{name: freeze(value) for name, value in kwargs.items()})


@functools.lru_cache(maxsize=4096, typed=True)  # meta kernels are slow, and layers repeat
def _run_on_meta(func: Any, *args: Any, **kwargs: Any) -> Any:
    def thaw(argument: Any) -> Any:
        if isinstance(argument, _Signature):
            return torch.empty(argument.shape, dtype=argument.dtype, device="meta")
        return torch.device("meta") if isinstance(argument, torch.device) else argument

    if any(argument.name == "device" and argument.kwarg_only for argument in get_operator_arguments(func)):
        kwargs["device"] = torch.device("meta")
    with disable_torch_dispatch():
        return func(*tree_map(thaw, args), **tree_map(thaw, kwargs))
