"""Runs an export through qmoe's runtime, and stores the logits. At most one session is open at a time."""

import gc
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...custom_ops.errors import InputError
from ...export.manifest import read_manifest
from ...runtime.engine.sequence import GenerationRequest
from ...runtime.loading import load
from ...runtime.model import Model
from ...runtime.model_format.checksums import is_weight_file_intact
from ...runtime.model_format.directory import ModelDirectory
from ...runtime.progress import Progress
from ...runtime.runners.forward_batch import BatchEntry, ForwardBatch
from .probes import ExpertsProbe, probe_experts
from .windows import EvaluationText, Window

CONTINUATION_COUNT = 3
PROMPT_TOKEN_COUNT = 24
NEW_TOKEN_COUNT = 24
# On a loaded machine, spinning threads starve the threads that they wait for.
_NO_SPINNING = {"session.intra_op.allow_spinning": "0"}

Result = TypeVar("Result")


class ExportUnderTest:
    """A model directory. Attributes that need a session are set by the first `run_with_model`."""

    def __init__(self, path: str | os.PathLike[str], load_options: Mapping[str, Any]) -> None:
        self.directory = ModelDirectory.open(path)
        self.manifest = read_manifest(self.directory.path) if self.directory.is_qmoe_export else None
        spec = self.directory.get_spec()
        self.experts = spec.experts
        self.min_bits = min((node.bits for node in (*spec.experts, *spec.dense)), default=32)
        # A damaged weight file is opened too, so that the report can say where the damage is.
        self._options = {**load_options, "check_files": False}
        self._options["session_config"] = _NO_SPINNING | dict(load_options.get("session_config") or {})

    def run_with_model(self, function: Callable[[Model], Result], **option_overrides: Any) -> Result:
        """Load the model for `function`, and free it."""
        model = load(self.directory.path, **self._options | option_overrides)
        if not option_overrides:
            self._record_attributes(model)
        result = function(model)
        del model
        gc.collect()
        return result

    def _record_attributes(self, model: Model) -> None:
        self.session_config, self.budget = model.session_config, model.runner.budget
        self.cache = model.runner.layout.cache_type
        self.layer_cache_types = model.runner.footprint.layer_cache_types
        self.vocabulary, self.is_diffusion = model.runner.spec.vocabulary_size, model.is_diffusion
        self.decode = model.tokenizer.decode if self.directory.has_tokenizer else str

    def is_intact(self) -> bool | None:
        return is_weight_file_intact(self.directory.path) if self.manifest else None


class LogitsStore:
    """The logits of windows, on disk, since those of a long text take gigabytes."""

    def __init__(self, temporary_directory: Path) -> None:
        self._directory, self._paths = Path(tempfile.mkdtemp(dir=temporary_directory)), {}

    def save(self, window: Window, logits: np.ndarray) -> None:
        path = self._paths[window] = self._directory / f"{len(self._paths)}.npy"
        try:
            np.save(path, logits)
        except OSError as error:
            raise InputError(
                f"Cannot store the logits in {self._directory} ({error}). Score fewer windows, or set TMPDIR "
                "to a directory with more free space."
            ) from error

    def __call__(self, window: Window) -> np.ndarray:
        return np.load(self._paths[window])


@dataclass(frozen=True)
class ValidationRun:
    """The recorded outputs of one export."""

    export: ExportUnderTest
    text: EvaluationText
    generations: list[Window]  # prompts with their greedy continuations, which are the targets
    logits: LogitsStore  # of all the windows; of the generations, as they were decoded
    prefilled: LogitsStore  # of the generations, computed again without decoding
    probes: list[ExpertsProbe] | None

    @property
    def windows(self) -> list[Window]:
        return [*self.text.windows, *self.generations]


def record_run(
    export: ExportUnderTest,
    get_text: Callable[[Model], EvaluationText],
    layers: bool,
    temporary_directory: Path,
    progress: Progress,
) -> ValidationRun:
    logits, prefilled = LogitsStore(temporary_directory), LogitsStore(temporary_directory)

    def record(model: Model) -> tuple[EvaluationText, list[Window]]:
        text = get_text(model)
        for index, window in enumerate(text.short):
            progress("Running the export", index, len(text.short))
            logits.save(window, prefill_window(model, window))
        if text.long:
            logits.save(text.long, _decode_window(model, text.long))
        generations = [] if model.is_diffusion else _generate_continuations(model, text, logits)
        for window in generations:
            prefilled.save(window, prefill_window(model, window))
        return text, generations

    progress("Loading", 0, 0)
    text, generations = export.run_with_model(record)
    probes = (
        probe_experts(export.directory, export.session_config, export.budget, text.short[0].tokens)
        if layers
        else None
    )
    return ValidationRun(export, text, generations, logits, prefilled, probes)


def rerun_window(run: ValidationRun, window: Window, **option_overrides: Any) -> np.ndarray:
    """The logits of `window`, computed as `record_run` did but with other options of `load`."""
    compute_logits = prefill_window if window in run.text.short else _decode_window
    return run.export.run_with_model(lambda model: compute_logits(model, window), **option_overrides)


def prefill_window(model: Model, window: Window) -> np.ndarray:
    runner, cache = model.runner, model.runner.create_cache()
    if model.is_diffusion:
        entry = BatchEntry(cache, window.tokens, window.positions.tolist())
        return runner.execute_batch(ForwardBatch([entry]))[0]
    return runner.compute_logits(cache, window.tokens, len(window.positions))


def _decode_window(model: Model, window: Window) -> np.ndarray:
    """A prompt in several chunks, and then the scored tokens one at a time."""
    prompt, forced = window.tokens[: window.positions[0] + 1], iter(window.targets.tolist())
    if not model.runner.traits.rope.has_same_frequencies(len(prompt), len(window.tokens)):
        return prefill_window(model, window)  # steps would not be comparable with the original's one pass
    return _decode_logits(model, prompt, len(window.targets), lambda _: next(forced))


def _generate_continuations(model: Model, text: EvaluationText, logits: LogitsStore) -> list[Window]:
    """Continue prompts taken at even distances through the text."""
    tokens = [token for row in text.rows for token in row]
    half = min(len(text.rows[0]), model.runner.traits.rope.switch_length) // 2
    size, count = min(PROMPT_TOKEN_COUNT, half), min(NEW_TOKEN_COUNT, half)
    start_tokens = model.tokenizer.start_tokens if model.directory.has_tokenizer else []
    windows = []
    for start in np.linspace(0, len(tokens) - size, CONTINUATION_COUNT, endpoint=False, dtype=int):
        prompt = [*start_tokens, *tokens[start + len(start_tokens) : start + size]]
        rows = _decode_logits(model, prompt, count, lambda row: int(row.argmax()))
        windows.append(Window.causal(prompt + rows.argmax(-1).tolist(), count))
        logits.save(windows[-1], rows)
    return windows


def _decode_logits(
    model: Model, prompt: list[int], count: int, select_token: Callable[[np.ndarray], int]
) -> np.ndarray:
    """The logits that the engine gives for each of `count` tokens."""
    rows = []

    def record(row: np.ndarray) -> int:
        rows.append(row.copy())
        return select_token(row)

    list(model.engine.create_stream(GenerationRequest(prompt, count, frozenset(), record)))
    return np.stack(rows)
