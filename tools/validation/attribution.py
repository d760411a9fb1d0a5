"""Attributes a failed KL check to components, by measuring each in isolation on one window."""

import numpy as np
import torch

from ...runtime.progress import Progress
from .original import ReferenceModel
from .references import ReferenceExport
from .results import CACHE, PROVIDER, WEIGHTS_AND_PROVIDER, Attribution, Validation
from .runs import ValidationRun, rerun_window
from .scoring import Logits, ReferenceResults, Scores, compute_kl
from .thresholds import DECODE_KL, IMPLEMENTATION_KL, LONG_RUN_IMPLEMENTATION_KL, LONG_RUN_KL, MEAN_KL
from .windows import Window


@torch.no_grad()
def attribute_failure(
    result: Validation,
    run: ValidationRun,
    reference: ReferenceModel | ReferenceExport,
    reference_results: ReferenceResults,
    scores: Scores,
    progress: Progress,
) -> Attribution | None:
    """None if no KL check failed, or if a wrong tensor already explains the failure."""
    if reference_results.has_shape_mismatch or any(weight.is_wrong for weight in reference_results.weights):
        return None
    failed_windows = _get_failed_windows(result, run)
    if not failed_windows:
        return None
    description, windows = failed_windows
    window = max(windows, key=lambda window: np.nan_to_num(scores.total[window].kl.mean(), nan=np.inf))

    progress("Measuring each component", 0, 0)
    original_logits, exported_logits = reference_results.reference_logits(window), run.logits(window)
    pairs: dict[str, tuple[Logits, Logits]] = {}
    if run.export.cache not in (None, "float32"):
        float32_cache_logits = rerun_window(run, window, cache="float32")
        pairs[CACHE], exported_logits = (float32_cache_logits, exported_logits), float32_cache_logits
    if isinstance(reference, ReferenceModel) and reference_results.dequantized_logits:
        dequantized_logits, role_logits = reference.compute_role_logits(run.export, window, progress)
        pairs |= {str(role): (original_logits, logits) for role, logits in role_logits.items()}
        pairs[PROVIDER] = (dequantized_logits, exported_logits)
    else:
        pairs[WEIGHTS_AND_PROVIDER] = (original_logits, exported_logits)
    component_kl = {component: compute_kl(*pair, window) for component, pair in pairs.items()}
    return Attribution(description, float(scores.total[window].kl.mean()), component_kl)


def _get_failed_windows(result: Validation, run: ValidationRun) -> tuple[str, list[Window]] | None:
    """The windows that the first failed check scored, with a description of the worst of them."""
    long_run = ("the long run", run.text.windows[-1:])
    windows_by_check = {
        IMPLEMENTATION_KL: ("the first window", run.text.short[:1]),
        MEAN_KL: ("the worst window", run.text.short),
        LONG_RUN_IMPLEMENTATION_KL: long_run,
        LONG_RUN_KL: long_run,
        DECODE_KL: ("the worst generation", run.generations),
    }
    failed_names = {check.name for check in result.checks if not check.passed}
    return next((windows for name, windows in windows_by_check.items() if name in failed_names), None)
