"""Checks the tracing hooks on a config before any weight is read, since a wrong hook yields a valid graph."""

import functools
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from transformers import PreTrainedConfig

from ...custom_ops.errors import InputError
from ...custom_ops.native.provider import create_session
from ...custom_ops.native.session import NativeSession
from ...runtime.model_format.directory import ModelDirectory
from ...runtime.model_format.file_names import CPU_GRAPH_FILE, WEIGHT_FILE
from ...runtime.model_format.migrations import derive_spec
from ...runtime.model_format.onnx_file import read_graph
from ...runtime.model_format.spec import ModelTask
from ...runtime.runners.model_runner import ModelRunner
from ...runtime.runners.opening import create_runner
from ...runtime.runners.sessions import SessionConfig, open_session
from ..checkpoint.parameters import ModuleWeights
from ..dequantized import ExportedWeights
from ..graph.pipeline import Graphs, build_graphs, make_unsupported_error
from ..graph.shrink import TRAINED_LENGTH, build_small_model
from ..graph.step import PAST, PRESENT
from ..quantization.config import QuantizationConfig
from ..writer.graphs import save_graph, write_weights
from .encoders import TaskBatch, compute_relative_errors, create_empty_states
from .exact import make_exact
from .weights import compute_weight_errors

TOLERANCE = 1e-3
"""Maximum relative error of a position's logits. Rounding gives about 1e-6, a wrong hook 1e-2 or more."""

DEFAULT_CACHE_TOLERANCE = 0.3
"""Of the median position. Rounding gives 0.02, and 0.1 where it changes the keys of sparse attention."""

MAX_ATTEMPTS = 3
"""Rounding can flip a near tie in a router, so a failure is retried with other tokens."""

# End index of each chunk: a prefill past every window, a second chunk, and steps across the trained length.
_CHUNK_ENDS = (9, *range(TRAINED_LENGTH - 2, TRAINED_LENGTH + 4))
_PADDING_LENGTH = 3


def self_check(config: PreTrainedConfig, recipe: QuantizationConfig) -> None:
    """Export a shrunken random copy of the model and compare it with transformers. Raises `InputError`."""
    try:
        model = build_small_model(config)
    except Exception as error:  # the model's own code, which can fail in any way
        raise make_unsupported_error(
            config, f"no small copy can be built for the self-check ({error})"
        ) from error
    graphs = build_graphs(model.config, recipe)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        directory = Path(name)
        try:
            write_weights(graphs.plan, ModuleWeights(model), directory / WEIGHT_FILE)
            for file, graph in graphs.models.items():
                save_graph(graph, graphs.plan, directory / file)
            mismatch = next(_find_mismatches(model, graphs, directory), None)
        except (OSError, MemoryError, InputError):
            raise
        except Exception as failure:  # ONNX Runtime's errors share no narrower type
            raise make_unsupported_error(config, f"its self-check could not run ({failure})") from failure
    if mismatch:
        raise make_unsupported_error(config, f"it failed its self-check: {mismatch}")


def _find_mismatches(model: Any, graphs: Graphs, directory: Path) -> Iterator[str]:
    """Compare the weights, then load the dequantized ones into `model` so that only the graph can differ."""
    for weight in compute_weight_errors(ModuleWeights(model), graphs.plan, directory / WEIGHT_FILE):
        if weight.is_wrong:
            yield f"{weight.location} is stored with an error of {weight.error:.1%}"
    ExportedWeights(graphs.plan, directory / WEIGHT_FILE).load_into(model)
    if graphs.task != ModelTask.GENERATION:
        sessions = {
            file: open_exact_session(directory / file, graphs.needs_qmoe_kernels) for file in graphs.models
        }
        yield from filter(None, [_find_task_mismatch(model, graphs.task, sessions)])
        return
    check = ParityCheck(model)
    for file in graphs.models:
        if mismatch := check.find_mismatch(open_exact_session(directory / file, graphs.needs_qmoe_kernels)):
            yield f"in {file}, {mismatch}"
    if mismatch := check.find_runner_mismatch(open_exact_runner(directory / CPU_GRAPH_FILE)):
        yield f"in {CPU_GRAPH_FILE}, {mismatch}"


def _find_task_mismatch(
    model: Any, task: ModelTask, sessions: dict[str, onnxruntime.InferenceSession]
) -> str | None:
    """For a non-generative model: the last attempt's mismatch, or None if any attempt passes."""
    vocab_size, error = model.get_input_embeddings().weight.shape[0], np.inf
    for seed in range(MAX_ATTEMPTS):
        tokens = np.random.default_rng(seed).integers(vocab_size, size=(4, _CHUNK_ENDS[-1]))
        batch = TaskBatch(
            task, [tokens[0].tolist(), tokens[1, : _CHUNK_ENDS[0]].tolist()], tokens[2:, : _CHUNK_ENDS[0]]
        )
        error = compute_relative_errors(batch.run_export(sessions), batch.run_original(model)).max()
        if error < TOLERANCE:
            return None
    return f"its outputs are {error:.1%} away from transformers'"


def open_exact_session(path: Path, needs_qmoe_kernels: bool) -> onnxruntime.InferenceSession:
    """The graph with float32 activations, on ONNX Runtime's own kernels where those can run it so."""
    graph = read_graph(path)
    make_exact(graph)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    # ORT CPU's 8-bit experts round their activations to int8 at every level.
    if needs_qmoe_kernels or any(node.bits == 8 for node in derive_spec(path).experts):
        return create_session(graph.SerializeToString(), options)
    return onnxruntime.InferenceSession(
        graph.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def open_exact_runner(path: Path) -> ModelRunner:
    """The graph with float32 activations, on qmoe's kernels and with the default KV cache."""
    graph, directory, native = read_graph(path), ModelDirectory.from_graph(path), NativeSession()
    make_exact(graph)
    config = SessionConfig.choose(threads=1, session_config=native.config_entries)
    session = open_session(directory, config, graph.SerializeToString())
    runner = create_runner(session, directory.get_spec(), config.provider, native, allows_paging=True)
    runner.calibrate_cache(TRAINED_LENGTH)
    return runner


class ParityCheck:
    """Compares graphs with a model that holds their dequantized weights, at every position."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._expected = functools.cache(self._compute_reference)

    def find_mismatch(self, session: onnxruntime.InferenceSession) -> str | None:
        """The last attempt's mismatch, or None if any attempt passes."""
        has_state = any(value.name.startswith(PAST) for value in session.get_inputs())
        ends, mismatch = _CHUNK_ENDS if has_state else _CHUNK_ENDS[-1:], None
        for seed in range(MAX_ATTEMPTS):
            actual, expected = (
                _run_chunks(session, self._generate_tokens(seed), ends),
                self._expected(seed, ends),
            )
            errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
            if errors.max() < TOLERANCE:
                return None
            phase = "with the cache" if errors[: ends[0]].max() < TOLERANCE else "in prefill"
            mismatch = f"the logits {phase} are {errors.max():.1%} away from transformers'"
        return mismatch

    def find_runner_mismatch(self, runner: ModelRunner) -> str | None:
        """As `find_mismatch`, through the runner's own cache."""
        if not runner.traits.is_paged:
            return None
        error = np.inf
        for seed in range(MAX_ATTEMPTS):
            cache, chunks = runner.create_cache(), np.split(self._generate_tokens(seed)[0], _CHUNK_ENDS[:-1])
            actual = np.concatenate([runner.compute_logits(cache, chunk, len(chunk)) for chunk in chunks])
            error = np.median(compute_relative_errors([actual], [self._expected(seed, _CHUNK_ENDS)]))
            if error < DEFAULT_CACHE_TOLERANCE:
                return None
        return f"the logits with the default KV cache are {error:.1%} away from transformers'"

    def _generate_tokens(self, seed: int) -> np.ndarray:
        vocab_size = self._model.get_input_embeddings().weight.shape[0]
        return np.random.default_rng(seed).integers(vocab_size, size=(1, _CHUNK_ENDS[-1]))

    @torch.no_grad()
    def _compute_reference(self, seed: int, ends: Sequence[int]) -> np.ndarray:
        """One uncached pass, or cached chunks up to `ends` if RoPE depends on the sequence length."""
        model, ids = self._model, torch.from_numpy(self._generate_tokens(seed))
        if len(ends) == 1 or not rope_depends_on_length(model.config):
            return model(ids, use_cache=False).logits[0].numpy()
        cache, logits = None, []
        for start, end in itertools.pairwise([0, *ends]):
            output = model(ids[:, start:end], cache=cache, use_cache=True)
            cache = output.cache
            logits.append(output.logits[0])
        return torch.cat(logits).numpy()


def rope_depends_on_length(config: PreTrainedConfig) -> bool:
    """Whether a token's rotation changes with the number of tokens that follow it."""
    rope = str(getattr(config, "rope_parameters", ""))
    return "longrope" in rope or "dynamic" in rope


def _run_chunks(session: onnxruntime.InferenceSession, ids: np.ndarray, ends: Sequence[int]) -> np.ndarray:
    """The logits of a row that starts with padding, fed up to each of `ends` in turn."""
    states = create_empty_states(session, 1)
    padded, mask = (np.pad(array, [(0, 0), (_PADDING_LENGTH, 0)]) for array in (ids, np.ones_like(ids)))
    logits, names = [], ["logits", *(name.replace(PAST, PRESENT) for name in states)]
    for start, end in itertools.pairwise([0, *(end + _PADDING_LENGTH for end in ends)]):
        feeds = {"input_ids": padded[:, start:end], "attention_mask": mask[:, :end]}
        chunk, *presents = session.run(names, feeds | states)
        logits.append(chunk)
        states = dict(zip(states, presents, strict=True))
    return np.concatenate(logits, 1)[0, _PADDING_LENGTH:]
