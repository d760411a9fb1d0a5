"""Inputs and error metrics for comparing a replacement with its original."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

SHAPE_ERRORS = (TypeError, IndexError, ValueError, RuntimeError, AssertionError)
"""What a module raises when it is given an input of an unsupported shape."""

_MIN_OVERFLOW_TOKENS, _MAX_CAPACITY = 1024, 1 << 16


def make_probe_inputs(tokens: int, hidden_size: int, like: torch.Tensor) -> torch.Tensor:
    """Deterministic, and independent of the global random state."""
    return torch.randn(tokens, hidden_size, generator=torch.Generator().manual_seed(0)).to(like)


def get_overflow_token_count(block: nn.Module) -> int:
    """A number of identical tokens that exceeds every capacity in the block's attributes."""
    attributes = (item for module in block.modules() for item in vars(module).items())
    capacities = [value for name, value in attributes if "capacity" in name and type(value) is int]
    return max([_MIN_OVERFLOW_TOKENS, *(value + 1 for value in capacities if value < _MAX_CAPACITY)])


@contextmanager
def deduplicate_linear_rows(block: nn.Module) -> Iterator[None]:
    """Makes the block's linear layers compute identical rows once. The results do not change."""

    def forward(layer: nn.Linear, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if len(rows) < 2 or not (rows == rows[0]).all():
            return nn.Linear.forward(layer, x)
        return nn.Linear.forward(layer, rows[0]).repeat(*x.shape[:-1], 1)

    with ExitStack() as stack:
        for layer in block.modules():
            if type(layer) is nn.Linear and "forward" not in vars(layer):
                stack.enter_context(mock.patch.object(layer, "forward", partial(forward, layer)))
        yield


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Dropout and router noise would invalidate a comparison. Restores each module's mode on exit."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def compute_output_error(actual: Any, expected: Any) -> float:
    """`compute_max_error` for what a block returns, which is a tensor or a tuple of them."""
    actual, expected = (value if isinstance(value, tuple) else (value,) for value in (actual, expected))
    if [getattr(value, "shape", None) for value in expected] != [
        getattr(value, "shape", ()) for value in actual
    ]:
        return torch.inf
    return max(map(compute_max_error, actual, expected))


def compute_max_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest error in any token's output, relative to that output or to a typical one."""
    actual, expected = (tensor.float().flatten(end_dim=-2) for tensor in (actual, expected))
    norms = expected.norm(dim=-1)
    min_norm = norms.mean().clamp(min=torch.finfo(torch.float32).tiny)
    return float(((actual - expected).norm(dim=-1) / norms.maximum(min_norm)).max())


def get_rounding_tolerance(dtype: torch.dtype) -> float:
    """The error that another summation order may cause. The minimum allows for TF32 matmuls."""
    return max(4 * torch.finfo(dtype).eps, 2e-3)
