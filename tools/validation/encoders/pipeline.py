"""Runs some texts through an export, its original, and the original with the export's weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal

from ....custom_ops.errors import InputError
from ....export.architectures import get_architecture
from ....export.architectures.model_classes import get_model_task
from ....export.checkpoint.parameters import ModuleWeights
from ....export.corpus import MAX_CHARACTERS_PER_TOKEN, WINDOW_TOKENS, Document
from ....export.dequantized import ExportedWeights
from ....export.plan import Plan, expand_parameter_name
from ....export.source_model import SourceModel
from ....export.verification.encoders import TaskBatch, compute_relative_errors
from ....export.verification.weights import WeightError, compute_weight_errors
from ....runtime.memory_sizes import get_available_memory
from ....runtime.model_format.directory import ModelDirectory
from ....runtime.model_format.file_names import WEIGHT_FILE
from ....runtime.model_format.spec import ModelTask
from ....runtime.progress import Progress
from ....runtime.runners.sessions import SessionConfig, open_session
from ....runtime.tokenization.messages import get_text
from ....runtime.tokenization.tokenizer import Tokenizer
from ...sample_text import SAMPLE_TEXT
from ..original.loading import describe_unchecked_reader, open_loader
from ..results import Check
from ..runs import ExportUnderTest
from ..thresholds import CHECKSUM
from .metrics import (
    MAX_ARITHMETIC_ERROR,
    TaskValidation,
    compare_distributions,
    compare_embeddings,
    has_distribution,
)

BATCH_SIZE = 4
DECODED_TOKEN_COUNT = 16
_RUNTIME_OPTIONS = {"provider", "threads", "experts_on", "accuracy_level", "session_config"}


def validate_task(
    export: ExportUnderTest,
    source_model: SourceModel,
    text: tuple[str, list[Document]] | None,
    batch_count: int,
    max_kl: float | None,
    checks_layers: bool,
    load_options: Mapping[str, Any],
    progress: Progress,
) -> TaskValidation:
    """`text` is a file's name and contents. With `checks_layers` the weights and kernels are checked too.

    The whole original is held in memory, in float32.
    """
    assert export.manifest
    directory, plan, task, config = (
        export.directory,
        export.manifest.plan,
        export.directory.task,
        source_model.config,
    )
    _check_same_model(export, source_model, plan)
    if unsupported := load_options.keys() - _RUNTIME_OPTIONS:
        raise InputError(
            f"The option {min(unsupported)} applies to chat models, not to {task}. Leave it out."
        )
    if max_kl is not None and not has_distribution(task, config):
        raise InputError("This model's outputs are not probabilities, so there is no KL. Leave out --max-kl.")
    runtime = SessionConfig.choose(**load_options)
    name, rows = _read_rows(directory, text, batch_count * BATCH_SIZE, config.vocab_size)
    sessions = {
        graph.name: open_session(replace(directory, graph=graph), runtime) for graph in directory.cpu_graphs
    }

    progress("Loading the original", 0, 0)
    model, unchecked_reader = _load_original(source_model)
    batches, actual, expected = [], [], []
    for start in range(0, len(rows), BATCH_SIZE):
        progress("Running both", start, len(rows))
        batch_rows = rows[start : start + BATCH_SIZE]
        targets = (
            np.array([_generate_targets(model, row) for row in batch_rows])
            if task == ModelTask.SEQ2SEQ
            else None
        )
        batches.append(TaskBatch(task, batch_rows, targets))
        actual += batches[-1].run_export(sessions)
        expected += batches[-1].run_original(model)

    weights, implementation_error = [], None
    if checks_layers:
        progress("Checking the weights", 0, 0)
        weights = list(compute_weight_errors(ModuleWeights(model), plan, directory.path / WEIGHT_FILE))
        ExportedWeights(plan, directory.path / WEIGHT_FILE).load_into(model)
        dequantized = [output for batch in batches for output in batch.run_original(model)]
        implementation_error = float(np.median(compute_relative_errors(actual, dequantized)))

    metrics: dict[str, Any] = (
        compare_embeddings(actual, expected, directory.path) if task == ModelTask.EMBEDDING else {}
    )
    metrics |= compare_distributions(actual, expected) if has_distribution(task, config) else {}
    result = TaskValidation(
        model=str(directory.path),
        task=task,
        reference=source_model.source.name,
        text=name,
        texts=len(rows),
        provider=runtime.provider.name,
        output_error=float(np.median(compute_relative_errors(actual, expected))),
        implementation_error=implementation_error,
        adapter=export.manifest.adapter,
        unchecked_reader=unchecked_reader,
        notes=(*describe_unchecked_reader(unchecked_reader), *filter(None, [get_architecture(config).note])),
        **metrics,
    )
    return _apply_thresholds(result, export, weights, max_kl)


def _check_same_model(export: ExportUnderTest, source_model: SourceModel, plan: Plan) -> None:
    sizes = {name: tensor.numel() for name, tensor in source_model.meta_model.state_dict().items()}
    parts = (
        (part, expand_parameter_name(part.name, entry.count))
        for entry in plan.entries
        for part in entry.parts
    )
    has_same_sizes = all(
        sizes.get(name, 0) * len(names) == math.prod(part.shape) for part, names in parts for name in names
    )
    if get_model_task(source_model.config) != export.directory.task or not has_same_sizes:
        raise InputError(
            f"{source_model.source.name} has another task or other tensors than {export.directory.path}. "
            "Name the right original with --reference."
        )


def _read_rows(
    directory: ModelDirectory, text: tuple[str, list[Document]] | None, count: int, vocabulary: int
) -> tuple[str, list[list[int]]]:
    """The tokens of each line of a text file, or of each row of JSON Lines."""
    length = min(WINDOW_TOKENS, directory.context_length)
    if text is None and not directory.has_tokenizer:
        random = np.random.default_rng(0)
        lengths = random.integers(1, min(length, 64) + 1, count)
        return "random tokens", [random.integers(vocabulary, size=size).tolist() for size in lengths]
    name, documents = text or ("the built-in sample", [SAMPLE_TEXT])
    texts = [
        document if isinstance(document, str) else "\n".join(map(get_text, document))
        for document in documents
    ]
    texts = [
        document for document in (texts[0].splitlines() if len(texts) == 1 else texts) if document.strip()
    ][:count]
    tokenizer = Tokenizer(directory.config_files)
    rows = [
        row[:length]
        for document in texts
        if (row := tokenizer.encode(document[: length * MAX_CHARACTERS_PER_TOKEN]))
    ]
    if not rows or max(map(max, rows)) >= vocabulary:
        raise InputError(f"{name} gives no tokens, or some that the model lacks. Use another text.")
    return name, rows


def _load_original(source_model: SourceModel) -> tuple[Any, str | None]:
    """The model, and its loader's `unchecked_reader`."""
    needed, available = 4 * source_model.meta_model.num_parameters(), get_available_memory()
    if needed > available:
        raise InputError(
            f"The original takes {decimal(needed)} of memory in float32, and {decimal(available)} is "
            "available. Validate on a machine with more."
        )
    source_model.source.download_weights()
    loader, architecture = open_loader(source_model), get_architecture(source_model.config)
    model = loader.meta_model
    with source_model.source.change_detector.require_unchanged():
        model.load_state_dict(loader.load(list(model.state_dict())), assign=True)
    if architecture.repair:
        architecture.repair(model)
    return model, loader.unchecked_reader


@torch.no_grad()
def _generate_targets(model: Any, row: list[int]) -> list[int]:
    """The original's greedy tokens, from the one that starts a decoder. Both models are then fed these."""
    encoded, cache = model.get_encoder()(torch.tensor([row])), None
    tokens = [getattr(model.config, "decoder_start_token_id", None) or 0]
    while len(tokens) < DECODED_TOKEN_COUNT:
        last = torch.tensor([tokens[-1:]])
        output = model(encoder_outputs=encoded, decoder_input_ids=last, cache=cache, use_cache=True)
        cache = output.cache
        tokens.append(int(output.logits.argmax()))
    return tokens


def _apply_thresholds(
    result: TaskValidation, export: ExportUnderTest, weights: list[WeightError], max_kl: float | None
) -> TaskValidation:
    checks_with_advice = list(_create_checks(result, export, weights, max_kl))
    advice = next(((advice,) for check, advice in checks_with_advice if not check.passed), ())
    return replace(
        result, checks=tuple(check for check, _ in checks_with_advice), advice=advice, passed=not advice
    )


def _create_checks(
    result: TaskValidation, export: ExportUnderTest, weights: list[WeightError], max_kl: float | None
) -> Iterator[tuple[Check, str]]:
    """Each check with the advice for its failure. Root causes come first."""
    changed = Check(CHECKSUM, int(export.is_intact() is False), 0)
    yield changed, "The weight file has changed since it was exported. Copy it again, or export again."
    if worst := max(weights, key=lambda weight: (weight.is_wrong, weight.error / weight.limit), default=None):
        wrong = Check("weight error", worst.error, worst.limit, worst.location)
        yield wrong, f"A tensor is not that of {result.reference}. Name the right original with --reference."
    if result.implementation_error is not None:
        implementation_error = Check(
            "error from the dequantized weights", result.implementation_error, MAX_ARITHMETIC_ERROR
        )
        yield (
            implementation_error,
            f"The {result.provider} provider does not compute what the weights say. Try another --provider.",
        )
    yield (
        result.create_loss_check(export.min_bits, max_kl),
        "Quantizing loses too much. Export with more bits.",
    )
