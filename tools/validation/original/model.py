"""Runs every window through the original and each export's dequantized weights, reading the original once."""

import copy
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ....custom_ops.errors import InputError
from ....export.architectures.model_classes import get_model_task
from ....export.checkpoint.parameters import Weights
from ....export.quantization.config import Role
from ....export.quantization.roles import get_parameter_roles
from ....export.source_model import SourceModel
from ....export.verification.layerwise import LayerwiseModel, Observer, Routing, StreamedExperts
from ....export.verification.self_check import rope_depends_on_length
from ....export.verification.weights import WeightError
from ....runtime.model_format.spec import ModelTask
from ....runtime.progress import Progress
from ..runs import ExportUnderTest, ValidationRun
from ..scoring import ReferenceResults
from ..windows import Window
from ..workers import Wait, WorkerPool
from .layers import LayerComparison, TieCounter
from .loading import Loader, open_loader
from .resident_weights import DequantizedWeights, ResidentWeights, RoleWeights


class ReferenceModel:
    def __init__(self, source_model: SourceModel, workers: WorkerPool) -> None:
        self.name, self.revision = source_model.source.name, source_model.source.revision
        if (task := get_model_task(source_model.config)) != ModelTask.GENERATION:
            raise InputError(f"{self.name} is a model for {task}. Name the right original with --reference.")
        lora = source_model.source.lora
        self.adapter = lora.repository.public_name if lora else None
        self.vocabulary: int = source_model.config.vocab_size
        self._source_model, self._workers = source_model, workers

    def evaluate_runs(self, runs: Sequence[ValidationRun], progress: Progress) -> list[ReferenceResults]:
        """The reference logits for each export, and the comparisons of its layers and weights."""
        meta_model, original = self._loader.meta_model, ResidentWeights()
        model = LayerwiseModel(copy.deepcopy(meta_model))
        inspections = [_WeightInspection.create(run, model, meta_model, self._workers) for run in runs]
        plan_passes = partial(self._plan_passes, runs[0].export.is_diffusion)
        original_passes = plan_passes(original, [window for run in runs for window in run.windows])
        dequantized_passes = [
            plan_passes(inspection.dequantized, run.text.dequantized_windows)
            if inspection.dequantized
            else []
            for run, inspection in zip(runs, inspections, strict=True)
        ]
        ties = original_passes[0].ties = TieCounter({node.experts for node in runs[0].export.experts})
        original_passes[0].comparisons = [
            inspection.layers for inspection in inspections if inspection.layers
        ]
        all_passes = list(itertools.chain(original_passes, *dequantized_passes))
        self._run_passes(all_passes, original, inspections, partial(progress, "Running the original"))
        return [
            ReferenceResults(
                partial(_compute_logits, original_passes),
                dequantized_logits=partial(_compute_logits, passes) if passes else None,
                layers=inspection.layers.get_results() if inspection.layers else (),
                weights=tuple(inspection.weight_errors),
                tied_layers=ties.get_layers(),
                has_shape_mismatch=inspection.has_shape_mismatch,
                unchecked_reader=self._loader.unchecked_reader,
            )
            for inspection, passes in zip(inspections, dequantized_passes, strict=True)
        ]

    def compute_role_logits(
        self, export: ExportUnderTest, window: Window, progress: Progress
    ) -> tuple[Tensor, dict[Role, Tensor]]:
        """The logits with all of the export's dequantized weights, and with only those of each role."""
        assert export.manifest
        plan, original = export.manifest.plan, ResidentWeights()
        dequantized = DequantizedWeights(export.directory.path, plan, self._loader.meta_model)
        quantized_roles = {role for role, _ in get_parameter_roles(plan).values()}
        roles = [role for role in Role if role in quantized_roles]
        variants = [dequantized, *(RoleWeights(role, dequantized, original) for role in roles)]
        passes = [self._plan_passes(export.is_diffusion, weights, [window])[0] for weights in variants]
        report_progress = partial(progress, "Measuring each component")
        self._run_passes(passes, original, [_WeightInspection(dequantized)], report_progress)
        all_roles_logits, *role_logits = (forward_pass.compute_logits(window) for forward_pass in passes)
        return all_roles_logits, dict(zip(roles, role_logits, strict=True))

    @cached_property
    def _loader(self) -> Loader:
        self._source_model.source.download_weights()
        return open_loader(self._source_model)

    def _run_passes(
        self,
        passes: Sequence["_Pass"],
        original: ResidentWeights,
        inspections: Sequence["_WeightInspection"],
        report_progress: Callable[[int, int], None],
    ) -> None:
        """Run `passes` in lockstep, so that each layer is read and dequantized once for all of them."""
        model, layer_indices = passes[0].model, itertools.count()
        exports = [(item.dequantized, item.weight_errors) for item in inspections if item.dequantized]

        def load_tensors(names: list[str]) -> None:
            jobs = [job for weights, _ in exports for job in weights.create_dequantization_jobs(names)]
            self._workers.run([lambda: original.add_tensors(self._loader.load(names)), *jobs])
            for weights, errors in exports:
                errors += itertools.chain(*self._workers.run(weights.add_unquantized(names, original)))

        def load_next_layer() -> None:
            report_progress(layer := next(layer_indices), len(model.layers))
            if layer > 0:
                for weights in (original, *(weights for weights, _ in exports)):
                    weights.remove_tensors(model.get_parameter_names(layer - 1))
            load_tensors(model.get_parameter_names(layer))

        with self._source_model.source.change_detector.require_unchanged():
            load_tensors(model.get_parameter_names(None))
            self._workers.run_in_lockstep([forward_pass.run for forward_pass in passes], load_next_layer)

    def _plan_passes(self, is_diffusion: bool, weights: Weights, windows: Sequence[Window]) -> list["_Pass"]:
        """Sequences of one length share a pass. The first window is in the first row of the first pass."""
        meta_model = self._loader.meta_model
        depends_on_length = is_diffusion or rope_depends_on_length(meta_model.config)
        rows: dict[int, dict[tuple[int, ...], list[Window]]] = {}
        for window in dict.fromkeys(windows):
            # A window that starts a longer one gets its logits from that.
            extensions = (
                other.tokens for other in windows if other.tokens[: len(window.tokens)] == window.tokens
            )
            tokens = window.tokens if depends_on_length else max(extensions, key=len)
            rows.setdefault(len(tokens), {}).setdefault(tuple(tokens), []).append(window)
        passes = []
        for same_length_rows in (list(same_length.items()) for same_length in rows.values()):
            batch_size = math.ceil(len(same_length_rows) / self._workers.count)
            for start in range(0, len(same_length_rows), batch_size):
                model = LayerwiseModel(copy.deepcopy(meta_model))
                passes.append(
                    _Pass(model, weights, dict(same_length_rows[start : start + batch_size]), self._workers)
                )
        return passes


@dataclass
class _WeightInspection:
    """The comparisons of one export's weights and layers. A field is None if it is unavailable."""

    dequantized: DequantizedWeights | None = None
    layers: LayerComparison | None = None
    has_shape_mismatch: bool = False
    weight_errors: list[WeightError] = field(default_factory=list)

    @classmethod
    def create(
        cls, run: ValidationRun, model: LayerwiseModel, meta_model: Any, workers: WorkerPool
    ) -> "_WeightInspection":
        if run.probes is None:
            return cls()
        manifest = run.export.manifest
        dequantized = (
            DequantizedWeights(run.export.directory.path, manifest.plan, meta_model) if manifest else None
        )
        if dequantized and not dequantized.matches_shapes:
            return cls(has_shape_mismatch=True)
        # Some families compute their experts in their own way, or do more to each than the QMoE node does.
        if not model.experts or any(experts.module.has_post_expert_norm for experts in model.experts):
            return cls(dequantized)
        pairs = list(zip(run.probes, model.experts, strict=False))
        if len(run.probes) != len(model.experts) or not all(
            probe.matches(experts) for probe, experts in pairs
        ):
            return cls(has_shape_mismatch=True)
        return cls(
            dequantized,
            LayerComparison({experts.name: probe for probe, experts in pairs}, dequantized, workers),
        )


class _Pass(Observer):
    """A forward pass over a batch. `rows` maps each token sequence to the windows that are its prefixes."""

    def __init__(
        self,
        model: LayerwiseModel,
        weights: Weights,
        rows: dict[tuple[int, ...], list[Window]],
        workers: WorkerPool,
    ) -> None:
        self.model, self._weights, self._workers = model, weights, workers
        self._tokens = torch.tensor(list(rows))
        self.rows = {window: row for row, windows in enumerate(rows.values()) for window in windows}
        self.comparisons: list[LayerComparison] = []
        self.ties: TieCounter | None = None
        self._logits_lock = threading.Lock()  # computing logits patches the model

    def run(self, wait: Wait) -> None:
        with self.ties or nullcontext():
            self._result = self.model.run(self._weights, self._tokens, self, lambda *_: wait())

    def run_experts(self, experts: StreamedExperts, weights: Weights, routing: Routing) -> Tensor:
        for comparison in self.comparisons:
            comparison.compare_experts(experts, weights, routing)
        return experts.run(weights, routing, self._workers.map)

    def finish_layer(self, layer: int, hidden: Tensor) -> None:
        for observer in filter(None, [*self.comparisons, self.ties]):
            observer.finish_layer(layer, hidden)

    def compute_logits(self, window: Window) -> Tensor:
        with self._logits_lock:
            return self.model.compute_logits(self._weights, self._result, self.rows[window], window.positions)


def _compute_logits(passes: Sequence[_Pass], window: Window) -> Tensor:
    return next(forward_pass for forward_pass in passes if window in forward_pass.rows).compute_logits(window)
