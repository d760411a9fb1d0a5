"""The calibration tokens: from a user's file, or sampled from the model."""

from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np

from ....custom_ops.errors import InputError
from ....runtime.cache.memory_budget import MemoryBudget, choose_budget
from ....runtime.engine.engine import Engine
from ....runtime.engine.sequence import GenerationRequest
from ....runtime.model_format.directory import ModelDirectory
from ....runtime.model_format.file_names import CPU_GRAPH_FILE
from ....runtime.model_format.footprint import MemoryFootprint
from ....runtime.progress import Progress
from ....runtime.runners.opening import open_runner
from ....runtime.runners.sessions import SessionConfig
from ....runtime.sampling.sampler import Sampler, SamplingParams
from ....runtime.tokenization.tokenizer import Tokenizer
from ...corpus import WINDOW_TOKENS, Document, split_into_windows

SELF = "self"
# On Granite, each doubling of the text reduces the error by 5% and doubles the time.
MAX_WINDOWS = 64
# Many short samples cover more topics than a few long ones, and are decoded together.
SAMPLES, SAMPLE_TOKENS = 96, 256


def get_calibration_tokens(
    documents: list[Document] | None,
    directory: Path,
    context_length: int | None,
    memory: str | int | None,
    progress: Progress,
) -> np.ndarray:
    """Token ids of the shape `[sequences, length]`, sampled from the model if `documents` is None.

    `directory` has the tokenizer and the uncalibrated export. `memory` limits the sampling.
    """
    if documents is None:
        return _sample_tokens(
            directory, min(SAMPLE_TOKENS, context_length or SAMPLE_TOKENS), memory, progress
        )
    length = min(WINDOW_TOKENS, context_length or WINDOW_TOKENS)
    windows = split_into_windows(
        documents, Tokenizer(directory), MAX_WINDOWS * WINDOW_TOKENS // length, length
    )
    if not windows[0]:
        raise InputError("The calibration file holds no text. Name a file that does.")
    return np.array(windows)


def choose_sampling_budget(footprint: MemoryFootprint, memory: str | int | None) -> MemoryBudget | None:
    """The memory budget for sampling. Raises `InputError` if it is too small."""
    return choose_budget(
        "To write its own text, the model", footprint, memory, "float32", SAMPLES * SAMPLE_TOKENS
    )


def _sample_tokens(directory: Path, length: int, memory: str | int | None, progress: Progress) -> np.ndarray:
    """Each sequence starts from a random token, and goes on at temperature 1."""
    graph, start = ModelDirectory.from_graph(directory / CPU_GRAPH_FILE), Tokenizer(directory).start_tokens
    budget = choose_sampling_budget(MemoryFootprint.from_directory(graph), memory)
    runner = open_runner(graph, SessionConfig.choose("qmoe"), budget, "float32")
    first_tokens = np.random.default_rng(0).integers(runner.spec.vocabulary_size, size=SAMPLES).tolist()
    rows, engine = [[*start, token] for token in first_tokens], Engine(runner)
    samplers = [Sampler(SamplingParams(temperature=1, seed=seed)) for seed in range(SAMPLES)]
    streams = [
        engine.create_stream(
            GenerationRequest(
                list(row), length - len(row), frozenset(), sampler, speculate=False, cache_prompt=False
            )
        )
        for row, sampler in zip(rows, samplers, strict=True)
    ]
    with closing(engine.iterate_ready(streams)) as ready_indices:
        for index in ready_indices:
            rows[index] += islice(streams[index], 1)
            progress("Writing calibration text", sum(map(len, rows)), SAMPLES * length)
    return np.array(rows, np.int64)
