"""Features that the oldest supported ONNX Runtime lacks."""

import onnxruntime

LATE_CLAMP_ADVICE = "needs onnxruntime 1.32 or newer to clamp after the activation"


def has_late_clamp() -> bool:
    """Whether QMoE has `swiglu_limit_after_activation`. Without it no provider is even offered the node."""
    return _get_version() >= (1, 32)


def has_group_router() -> bool:
    """Whether there is a `MoEGroupRouter` operator."""
    return _get_version() >= (1, 32)


def _get_version() -> tuple[int, ...]:
    return tuple(int(part) for part in onnxruntime.__version__.split(".")[:2])
