"""A model's parameters under transformers' names, independent of their storage."""

from collections import ChainMap
from collections.abc import KeysView, Mapping
from itertools import takewhile

import numpy as np
import torch

from ..plan import EACH_EXPERT
from .tensors import ConcatenatedTensor, InMemoryTensor, LazyTensor


class _StackingMap(ChainMap[str, LazyTensor]):
    """A name that contains `EACH_EXPERT` maps to the stack of all experts' tensors."""

    def __missing__(self, name: str) -> LazyTensor:
        expert_tensors = (self.get(name.replace(EACH_EXPERT, str(expert))) for expert in range(len(self)))
        if not (stack := tuple(filter(None, takewhile(bool, expert_tensors)))):
            raise KeyError(name)
        return ConcatenatedTensor((len(stack), *stack[0].shape), stack)


class Weights:
    """Named tensors that are read on demand."""

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self.tensors: Mapping[str, LazyTensor] = _StackingMap(tensors)  # pyright: ignore[reportArgumentType]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    @property
    def names(self) -> KeysView[str]:
        return self.tensors.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[name].shape

    def read(self, name: str) -> torch.Tensor:
        """The complete tensor, in float32."""
        return to_torch(self.tensors[name].read())

    def read_rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Rows `start:stop` in float32, with all axes but the last flattened."""
        return to_torch(self.tensors[name].read_rows(start, stop))


class ModuleWeights(Weights):
    """The parameters and persistent buffers of a PyTorch module."""

    def __init__(self, module: torch.nn.Module) -> None:
        state = module.state_dict().items()
        super().__init__({name: InMemoryTensor(tuple(t.shape), t.float().cpu().numpy()) for name, t in state})


def to_torch(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.float32, order="C"))
