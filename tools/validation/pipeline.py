"""The entry points of validation."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...custom_ops.errors import InputError
from ...custom_ops.native.library import get_default_thread_count
from ...export.corpus import WINDOW_TOKENS, read_documents
from ...export.source_model import SourceModel
from ...runtime.model import Model
from ...runtime.model_format.spec import ModelTask
from ...runtime.progress import Progress, ignore_progress
from .advice import get_advice
from .attribution import attribute_failure
from .encoders import TaskValidation, validate_task
from .original import ReferenceModel
from .references import ReferenceExport, check_vocabulary, open_reference
from .results import Validation
from .runs import ExportUnderTest, ValidationRun, record_run
from .scoring import ReferenceResults, Scores, score_runs
from .summary import summarize_run
from .thresholds import apply_thresholds
from .windows import EvaluationText
from .workers import WorkerPool

PathName = str | os.PathLike[str]


def validate(folder: PathName, **options: Any) -> Validation | TaskValidation:
    """Compare a model directory with its original. The options are those of `validate_all`."""
    return validate_all([folder], **options)[0]


def validate_all(
    folders: Sequence[PathName],
    *,
    reference: PathName | None = None,
    text: PathName | None = None,
    windows: int = 8,
    max_kl: float | None = None,
    layers: bool = True,
    report: PathName | None = None,
    trust_remote_code: bool = False,
    progress: Progress = ignore_progress,
    **load_options: Any,
) -> Sequence[Validation | TaskValidation]:
    """Compare exports of one model with their original, which runs once, or with another export.

    They are scored on the file `text`, or on a short sample. `layers=False` is quicker, and checks only the
    logits and the weight file's hash. Other options are those of `load`.

    A classifier, an embedding model or an encoder-decoder gives a `TaskValidation`.
    """
    _check_options(folders, windows, max_kl, report)
    user_text = None if text is None else (str(text), read_documents(text))
    exports, texts = [ExportUnderTest(folder, load_options) for folder in folders], []
    if any(export.directory.task != ModelTask.GENERATION for export in exports):
        _check_task_options(exports, report)
        originals = (_open_original(export, reference, trust_remote_code) for export in exports)
        return [
            validate_task(export, source_model, user_text, windows, max_kl, layers, load_options, progress)
            for export, source_model in zip(exports, originals, strict=True)
        ]

    def get_text(model: Model) -> EvaluationText:
        """Tokenized once, with the first export's tokenizer."""
        texts[:] = texts or [EvaluationText.prepare(model, user_text, windows, WINDOW_TOKENS)]
        model.runner.check_tokens([token for row in texts[0].rows for token in row])
        return texts[0]

    threads = max(load_options.get("threads") or get_default_thread_count(), 1)  # `load` refuses a bad count
    with WorkerPool.start(threads) as workers, tempfile.TemporaryDirectory(prefix="qmoe-") as name:
        temporary_directory = Path(name)
        progress("Opening the reference", 0, 0)
        reference_model = open_reference(
            reference, exports, trust_remote_code, load_options, workers, temporary_directory
        )
        checks_layers = layers and isinstance(reference_model, ReferenceModel)
        runs = [
            record_run(export, get_text, checks_layers, temporary_directory, progress) for export in exports
        ]
        if isinstance(reference_model, ReferenceModel):
            check_vocabulary(reference_model.name, reference_model.vocabulary, runs)
        reference_results = reference_model.evaluate_runs(runs, progress)
        progress("Comparing", 0, 0)
        scores = score_runs(runs, reference_results, workers)
        results = [
            _finish_result(run, reference_model, results_of_run, run_scores, max_kl, progress)
            for run, results_of_run, run_scores in zip(runs, reference_results, scores, strict=True)
        ]

    if report is not None:
        from .reporting.report import write_report  # matplotlib is slow to import

        write_report(results, Path(report))
    return results


def _finish_result(
    run: ValidationRun,
    reference: ReferenceModel | ReferenceExport,
    reference_results: ReferenceResults,
    scores: Scores,
    max_kl: float | None,
    progress: Progress,
) -> Validation:
    result = summarize_run(run, reference, reference_results, scores)
    result = apply_thresholds(result, run.export, reference_results, max_kl)
    attribution = attribute_failure(result, run, reference, reference_results, scores, progress)
    result = replace(result, attribution=attribution)
    plan = run.export.manifest.plan if run.export.manifest else None
    return replace(result, advice=tuple(get_advice(result, reference_results, plan)))


def _open_original(
    export: ExportUnderTest, reference: PathName | None, trust_remote_code: bool
) -> SourceModel:
    if reference is not None:
        return SourceModel.open(reference, trust_remote_code)
    assert export.manifest
    try:
        return SourceModel.open_from_manifest(export.manifest, trust_remote_code)
    except InputError as error:
        raise InputError(f"{error} Or name the original with --reference MODEL.") from error


def _check_task_options(exports: Sequence[ExportUnderTest], report: PathName | None) -> None:
    task, *others = sorted({export.directory.task for export in exports})
    if others:
        raise InputError(f"These exports are for {task} and {others[0]}. Validate them separately.")
    if task == ModelTask.OTHER:
        raise InputError(
            f"{exports[0].directory.path} was exported from a module or an ONNX file, whose inputs qmoe does "
            "not know. Run it and its original on inputs of your own."
        )
    if report is not None:
        raise InputError(f"The report's plots are for chat models, not for {task}. Use --json instead.")


def _check_options(
    folders: Sequence[PathName], windows: int, max_kl: float | None, report: PathName | None
) -> None:
    if isinstance(folders, str | os.PathLike) or not folders:
        raise InputError("validate_all takes a list of one or more folders. For one, call validate.")
    if windows < 1:
        raise InputError(f"Cannot score {windows} windows. Ask for 1 or more.")
    if max_kl is not None and not max_kl > 0:
        raise InputError(f"The KL limit is {max_kl}. Use a number above 0.")
    if report is not None:
        path = Path(report)
        if path.suffix.lower() not in (".html", ".htm") or path.is_dir() or not path.parent.is_dir():
            raise InputError(
                f"Cannot write the report to {path}. Name an .html file in a directory that exists."
            )
