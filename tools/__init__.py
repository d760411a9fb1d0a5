"""Run, validate and time exported models.

>>> from qmoe.tools import load
>>> print(load("granite").generate("Why is the sky blue?"))
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..runtime.loading import load
    from ..runtime.model import Model
    from .benchmark import bench
    from .validation import validate, validate_all

__all__ = ["Model", "bench", "load", "validate", "validate_all"]

# Imported on first use, so that `qmoe --help` loads no runtime and `qmoe run` no torch.
_MODULES = {
    "Model": "..runtime.model",
    "load": "..runtime.loading",
    "bench": ".benchmark",
    "validate": ".validation",
    "validate_all": ".validation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ..runtime.optional import require_full_install

    with require_full_install(f"`{name}`"):
        return getattr(import_module(_MODULES[name], __name__), name)
