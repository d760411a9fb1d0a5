"""The attributes of the QMoE nodes that exports use."""

from dataclasses import dataclass
from typing import Literal

from ..errors import InputError
from .versions import LATE_CLAMP_ADVICE, has_late_clamp

INT8_ACCURACY = 4
"""The `accuracy_level` that allows int8 activations."""


@dataclass(frozen=True)
class Activation:
    """The function between an expert's up and down projections.

    swiglu is `g * sigmoid(alpha * g) * (u + beta)` with `g <= limit` and `|u| <= limit`.
    geglu is `gelu_tanh(g) * u`. The other kinds have no gate.
    """

    kind: Literal["swiglu", "geglu", "relu2", "relu", "gelu", "silu", "identity"] = "swiglu"
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None
    limit_after_activation: bool = False

    @property
    def gated(self) -> bool:
        return self.kind in ("swiglu", "geglu")


def make_qmoe_attributes(
    *, k: int, bits: int, block_size: int, activation: Activation, int8_activations: bool = True
) -> dict[str, int | float | str]:
    """Attributes of a QMoE node in the form that ONNX Runtime's CPU, CUDA and WebGPU kernels all accept.

    Gate and up rows are interleaved. Graphs for GPUs pass `int8_activations=False`.
    """
    attributes: dict[str, int | float | str] = {
        "k": k,
        "expert_weight_bits": bits,
        "block_size": block_size,
        "activation_type": activation.kind,
        "swiglu_fusion": int(activation.gated),
        "normalize_routing_weights": 1,
        "weights_prepacked": 0,
    }
    if activation.kind == "swiglu":
        attributes |= {"activation_alpha": float(activation.alpha), "activation_beta": float(activation.beta)}
    if activation.limit is not None:
        attributes["swiglu_limit"] = float(activation.limit)
    if activation.limit_after_activation:
        if not has_late_clamp():
            raise InputError(f"This model {LATE_CLAMP_ADVICE}. Run `pip install --upgrade onnxruntime`.")
        attributes["swiglu_limit_after_activation"] = 1
    if int8_activations:
        attributes["accuracy_level"] = INT8_ACCURACY
    return attributes
