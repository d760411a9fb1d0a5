"""Opens what the exports are compared with: their original, or another export."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...custom_ops.errors import InputError
from ...export.source_model import SourceModel
from ...runtime.model import Model
from ...runtime.model_format.hub import is_export
from ...runtime.progress import Progress
from .original import ReferenceModel
from .runs import ExportUnderTest, LogitsStore, ValidationRun, prefill_window
from .scoring import ReferenceResults
from .workers import WorkerPool


class ReferenceExport:
    """An export that serves as the reference. Only its logits are compared."""

    revision = None

    def __init__(self, export: ExportUnderTest, temporary_directory: Path) -> None:
        self._export, self._logits, self.name = (
            export,
            LogitsStore(temporary_directory),
            str(export.directory.path),
        )
        self.adapter = export.manifest.adapter if export.manifest else None

    def evaluate_runs(self, runs: Sequence[ValidationRun], progress: Progress) -> list[ReferenceResults]:
        windows = dict.fromkeys(window for run in runs for window in run.windows)

        def record(model: Model) -> None:
            check_vocabulary(self.name, model.runner.spec.vocabulary_size, runs)
            for index, window in enumerate(windows):
                progress("Running the reference", index, len(windows))
                self._logits.save(window, prefill_window(model, window))

        if self._export.is_intact() is False:
            raise InputError(f"The weight file of the reference {self.name} is damaged. Export it again.")
        self._export.run_with_model(record)
        return [ReferenceResults(self._logits, reference_bits=self._export.min_bits)] * len(runs)


def open_reference(
    model: str | os.PathLike[str] | None,
    exports: Sequence[ExportUnderTest],
    trust_remote_code: bool,
    load_options: Mapping[str, Any],
    workers: WorkerPool,
    temporary_directory: Path,
) -> ReferenceModel | ReferenceExport:
    if model is None:
        return ReferenceModel(_open_recorded_source(exports, trust_remote_code), workers)
    if is_export(model):
        return ReferenceExport(ExportUnderTest(model, load_options), temporary_directory)
    return ReferenceModel(SourceModel.open(model, trust_remote_code), workers)


def check_vocabulary(reference: str, vocabulary: int, runs: Sequence[ValidationRun]) -> None:
    for export in (run.export for run in runs):
        if export.vocabulary != vocabulary:
            raise InputError(
                f"{reference} has {vocabulary:,} tokens and {export.directory.path} has "
                f"{export.vocabulary:,}. Name the right original with --reference."
            )


def _open_recorded_source(exports: Sequence[ExportUnderTest], trust_remote_code: bool) -> SourceModel:
    manifests = [export.manifest for export in exports if export.manifest]
    if not manifests:
        raise InputError("qmoe did not export this model. Name its original with --reference MODEL.")
    # An early export names a local source by its whole path, and a later one by the directory's name.
    if len({(Path(manifest.source).name, manifest.revision) for manifest in manifests}) > 1:
        raise InputError("These exports have different sources. Name one original with --reference MODEL.")
    try:
        return SourceModel.open_from_manifest(manifests[0], trust_remote_code)
    except InputError as error:
        raise InputError(f"{error} Or name the original with --reference MODEL.") from error
