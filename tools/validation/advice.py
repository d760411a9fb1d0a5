"""Names the cause of a failed validation and its remedy, or says how to reduce the loss of a passing one."""

import math
from collections.abc import Sequence

from ...export.plan import Plan
from ...export.quantization.config import FLOAT_BITS, Role
from ...export.quantization.roles import get_parameter_roles
from .results import CACHE, PROVIDER, WEIGHTS_AND_PROVIDER, Attribution, LayerResult, Validation
from .scoring import ReferenceResults
from .thresholds import (
    CHECKSUM,
    DECODE_KL,
    IMPLEMENTATION_KL,
    LONG_RUN_IMPLEMENTATION_KL,
    LONG_RUN_KL,
    MAX_IMPLEMENTATION_ERROR,
    MEAN_KL,
    PREFILL_KL,
)

COMPONENT_NAMES = {
    Role.EXPERTS: "the experts",
    Role.DENSE: "the dense matrices",
    Role.KV: "the K and V projections",
    Role.HEAD: "the embedding and LM head",
    CACHE: "the KV cache",
    PROVIDER: "the provider",
    WEIGHTS_AND_PROVIDER: "the weights and provider",
}
# A layer is recommended more bits if its share of the loss exceeds the mean by this factor.
_MIN_LOSS_RATIO = 1.5
# Besides the component with the largest KL, those with at least this fraction of it are named.
_MIN_KL_FRACTION = 0.5
_MAX_LISTED_TENSORS = 3


def get_advice(result: Validation, reference_results: ReferenceResults, plan: Plan | None) -> list[str]:
    """The first item names the most likely cause."""
    failed_names = {check.name for check in result.checks if not check.passed}
    if cause := _diagnose_weights(result, reference_results, is_damaged=CHECKSUM in failed_names):
        return [cause]
    components = _select_components(result.attribution, failed_names) if result.attribution else []
    if components[:1] != [CACHE] and (cause := _diagnose_computation(result, failed_names)):
        return [cause]
    if result.attribution is None:
        return list(filter(None, [_suggest_expert_bits(result.layers)]))
    return [
        f"On {result.attribution.window}, {COMPONENT_NAMES[component]} alone: KL "
        f"{result.attribution.component_kl[component]:.4f} (together: {result.attribution.total_kl:.4f}). "
        + _suggest_remedy(component, result, failed_names, plan)
        for component in components
    ]


def _diagnose_weights(
    result: Validation, reference_results: ReferenceResults, is_damaged: bool
) -> str | None:
    wrong_weights = [weight for weight in reference_results.weights if weight.is_wrong]
    locations = "; ".join(weight.location for weight in wrong_weights[:_MAX_LISTED_TENSORS])
    if is_damaged:
        details = f" Wrong: {locations} ({len(wrong_weights)} in all)." if wrong_weights else ""
        return f"The weight file has changed since it was exported.{details} Copy it again, or export again."
    if reference_results.has_shape_mismatch:
        return f"{result.reference} has other layers than this export. Name its original with --reference."
    if len(wrong_weights) > 0.9 * len(reference_results.weights):
        return (
            f"Almost no tensor resembles that of {result.reference}. Either it is not this export's "
            "original (name that with --reference), or the weight file is damaged (export again)."
        )
    if not wrong_weights:
        return None
    summary = f"{len(wrong_weights)} of {len(reference_results.weights)} tensors are wrong: {locations}."
    if result.adapter and not result.reference_adapter:
        return f"{summary} The export merged the adapter {result.adapter}, and {result.reference} has none."
    return f"{summary} Export again."


def _diagnose_computation(result: Validation, failed_names: set[str]) -> str | None:
    """Causes that are more specific than a component."""
    if not math.isfinite(result.mean_kl):
        indices = [layer.layer for layer in result.layers if not math.isfinite(layer.output_error)]
        location = f" from layer {indices[0]} on" if indices else ""
        return f"The values are not finite{location}. If they overflow fp16 on a GPU, use --provider qmoe."
    for layer in result.layers:
        if (layer.implementation_error or 0) > MAX_IMPLEMENTATION_ERROR:
            return _describe_provider_error(result, f", first in layer {layer.layer}")
    if result.tied_layers:
        return (
            f"The original's router has ties in layer {', '.join(map(str, result.tied_layers))}: several "
            "experts get exactly the same score, as from a router of zeros. PyTorch and ONNX Runtime break "
            "ties differently, and neither is wrong. Check that this router was trained."
        )
    if PREFILL_KL in failed_names and IMPLEMENTATION_KL not in failed_names:
        return (
            "Tokens come out differently when they are decoded with the cache than when they are prefilled. "
            "More bits will not help; compare with another --provider."
        )
    return None


def _select_components(attribution: Attribution, failed_names: set[str]) -> list[str]:
    """Those that dominate a failed check, largest first. Quantization cannot fail an implementation check."""
    component_kl = {name: math.inf if math.isnan(kl) else kl for name, kl in attribution.component_kl.items()}
    ranking = sorted(component_kl, key=lambda name: -component_kl[name])
    candidate_lists = [ranking] if failed_names & {MEAN_KL, DECODE_KL, LONG_RUN_KL} else []
    if failed_names & {IMPLEMENTATION_KL, LONG_RUN_IMPLEMENTATION_KL}:
        candidate_lists.append([name for name in ranking if name in (CACHE, PROVIDER)])
    selected = {
        name
        for candidates in candidate_lists
        for name in candidates
        if component_kl[name] >= _MIN_KL_FRACTION * component_kl[candidates[0]]
    }
    return [name for name in ranking if name in selected]


def _suggest_remedy(component: str, result: Validation, failed_names: set[str], plan: Plan | None) -> str:
    if component == CACHE:
        default = "" if result.cache == "auto" else "--cache auto or "
        return f"Run with {default}--cache float32."
    if component == WEIGHTS_AND_PROVIDER:
        return "To separate them, validate a qmoe export against its original, without --no-layers."
    if component == PROVIDER:
        if LONG_RUN_IMPLEMENTATION_KL in failed_names and IMPLEMENTATION_KL not in failed_names:
            return (
                f"Short texts come out right, but a run of {result.long_run_tokens:,} tokens does not, even "
                "with a float32 cache. The fault is in positions or windows. Compare with another --provider."
            )
        return _describe_provider_error(result)
    if component == Role.EXPERTS:
        return _suggest_expert_bits(result.layers) or "Export with --bits 8, or a smaller --block-size."
    assert plan
    min_bits = min(bits for role, bits in get_parameter_roles(plan).values() if role == component)
    return (
        f"They have {min_bits} bits. Export with --override {component}={8 if min_bits < 8 else FLOAT_BITS}."
    )


def _describe_provider_error(result: Validation, location: str = "") -> str:
    return (
        f"The {result.provider} provider does not compute what the weights say{location}. More bits will not "
        "help; compare with another --provider."
    )


def _suggest_expert_bits(layers: Sequence[LayerResult]) -> str | None:
    narrow_layers = [layer for layer in layers if layer.bits < 8]
    if worst_layers := [layer for layer in narrow_layers if layer.loss_share * len(layers) > _MIN_LOSS_RATIO]:
        indices = ",".join(dict.fromkeys(str(layer.layer) for layer in worst_layers))
        return (
            f"{sum(layer.loss_share for layer in worst_layers):.0%} of the experts' error arises in "
            f"{len(worst_layers)} of {len(layers)} layers. Give those 8 bits with "
            f"`qmoe export --override experts:{indices}=8`."
        )
    if narrow_layers:
        return "No layer stands out. To reduce the experts' error, export with --calibration or --bits 8."
    return None
