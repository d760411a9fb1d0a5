"""The thresholds that separate a correctly quantized export from a broken one."""

from collections.abc import Iterable
from dataclasses import replace

from ...export.quantization.config import FLOAT_BITS
from .results import Check, Validation
from .runs import ExportUnderTest
from .scoring import ReferenceResults

# By the lowest bit width in the model. Granite's KL is 0.15 with every matrix at 4 bits, and 0.003 at 8.
MAX_KL = {4: 0.3, 8: 0.03}
# Kernels that round activations to 8 bits cost Granite 0.003, much of it through changed routing.
MAX_IMPLEMENTATION_KL = 0.03
# With qmoe's kernels and paged cache, a token has the same bits in decode and in prefill.
MAX_PAGED_CACHE_KL = 0.003
# Three quantized products give a 4-bit layer's output an error of up to 0.2.
MAX_OUTPUT_ERROR = {4: 0.4, 8: 0.1}
# 8-bit activations and fp16 sums each give about 0.02.
MAX_IMPLEMENTATION_ERROR = 0.08

# Check names.
MEAN_KL = "mean KL"
DECODE_KL = "KL of cached decode"
LONG_RUN_KL = "KL of the long run"
PREFILL_KL = "KL of cached decode from prefill"
IMPLEMENTATION_KL = "KL from the dequantized weights"
LONG_RUN_IMPLEMENTATION_KL = "KL of the long run from those weights"
CHECKSUM = "weight file differs from its hash"


def apply_thresholds(
    result: Validation, export: ExportUnderTest, reference_results: ReferenceResults, max_kl: float | None
) -> Validation:
    """Return `result` with its checks and verdict."""
    default_max_kl = MAX_KL[get_bit_class(min(export.min_bits, reference_results.reference_bits))]
    checks = [*_create_logit_checks(result, default_max_kl, max_kl), *_create_layer_checks(reference_results)]
    if (is_intact := export.is_intact()) is not None:
        checks.append(Check(CHECKSUM, int(not is_intact), 0))
    if reference_results.has_shape_mismatch:
        checks.append(Check("differences in shape", 1, 0))
    return replace(result, passed=all(check.passed for check in checks), checks=tuple(checks))


def get_bit_class(bits: int) -> int:
    """The key of `MAX_KL` and `MAX_OUTPUT_ERROR` for a bit width."""
    return 8 if bits >= 8 else 4


def _create_logit_checks(result: Validation, default_max_kl: float, max_kl: float | None) -> list[Check]:
    # A few dozen tokens are too noisy for a user's tighter limit.
    small_sample_max_kl = max(default_max_kl, max_kl or 0)
    metrics = [
        (MEAN_KL, result.mean_kl, default_max_kl if max_kl is None else max_kl),
        (DECODE_KL, result.decode_kl, small_sample_max_kl),
        (LONG_RUN_KL, result.long_run_kl, small_sample_max_kl),
        (PREFILL_KL, result.cache_kl, MAX_PAGED_CACHE_KL if result.cache else MAX_IMPLEMENTATION_KL),
        (IMPLEMENTATION_KL, result.implementation_kl, MAX_IMPLEMENTATION_KL),
        (LONG_RUN_IMPLEMENTATION_KL, result.long_run_implementation_kl, MAX_IMPLEMENTATION_KL),
    ]
    return [Check(name, value, limit) for name, value, limit in metrics if value is not None]


def _create_layer_checks(reference_results: ReferenceResults) -> list[Check]:
    """The worst check of each name."""
    checks = []
    for weight in reference_results.weights:
        name = "float tensor error" if weight.bits == FLOAT_BITS else "weight error"
        checks.append(Check(name, weight.error, weight.limit, weight.location))
    for layer in reference_results.layers:
        location, max_error = f"layer {layer.layer}", MAX_OUTPUT_ERROR[get_bit_class(layer.bits)]
        checks.append(Check("layer output error", layer.output_error, max_error, location))
        if (error := layer.implementation_error) is not None:
            checks.append(Check("layer implementation error", error, MAX_IMPLEMENTATION_ERROR, location))
    names = dict.fromkeys(check.name for check in checks)
    return [_find_worst_check(check for check in checks if check.name == name) for name in names]


def _find_worst_check(checks: Iterable[Check]) -> Check:
    return max(checks, key=lambda check: (not check.passed, check.value / check.limit))
