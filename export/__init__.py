"""Export a Mixture-of-Experts checkpoint as ONNX with QMoE nodes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .estimate import Estimate, estimate_export
    from .modules.experts import Experts
    from .modules.own_model import export_module
    from .pipeline import ExportResult, export_model

__all__ = ["Estimate", "Experts", "ExportResult", "estimate_export", "export_model", "export_module"]

# Imported lazily: `qmoe inspect` reads this package's manifest and must not import torch.
_DEFINING_MODULES = {
    "Estimate": ".estimate",
    "estimate_export": ".estimate",
    "Experts": ".modules.experts",
    "export_module": ".modules.own_model",
    "ExportResult": ".pipeline",
    "export_model": ".pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ..runtime.optional import require_full_install

    with require_full_install(f"`{name}`"):
        return getattr(import_module(_DEFINING_MODULES[name], __name__), name)
