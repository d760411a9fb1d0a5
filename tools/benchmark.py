"""Times prefill and decode end to end, through the engine."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import psutil

from ..custom_ops.errors import InputError
from ..custom_ops.native.library import get_default_thread_count, get_weight_bytes_read
from ..custom_ops.native.sequence_cache import PAGE_TOKENS
from ..runtime.engine.diffusion import DEFAULT_BLOCK_LENGTH
from ..runtime.engine.scheduler import MAX_RUNNING
from ..runtime.engine.sequence import GenerationRequest
from ..runtime.loading import load
from ..runtime.model import Model
from ..runtime.model_format.spec import StateKind
from ..runtime.progress import Progress, ignore_progress
from ..runtime.runners.sessions import get_node_assignment
from .sample_text import SAMPLE_TEXT

# Each row has its own cache, so a mistyped batch size above this would exhaust the memory.
MAX_BATCH = 1024


@dataclass(frozen=True)
class Timing:
    prefill_tokens_per_s: float
    decode_tokens_per_s: float


@dataclass(frozen=True)
class BenchResult(Timing):
    """Medians over the rounds. A diffusion model decodes at one token a step."""

    prompt_tokens: int
    new_tokens: int
    context_tokens: int
    batch: int
    provider: str
    threads: int | None
    cache: str | None  # None for the graph's own tensors
    weight_bytes_per_token: int | None  # that a greedy step of one sequence reads; None on other kernels
    cache_bytes_per_token: int
    memory_limit: int | None  # this and the next two are None without a budget
    hit_rate: float | None  # the fraction of decode's expert uses that were in memory
    disk_bytes_per_token: int | None  # that decode read
    load_seconds: float
    memory_bytes: int  # resident after the last round
    placement: dict[str, dict[str, int]]


class DiskReadCounter:
    """Sums the expert cache's statistics over decode. Prefill, which reads most experts, is excluded."""

    def __init__(self, model: Model) -> None:
        entries = model.session_config.entries
        self._expert_cache = model.experts if model.runner.budget or "qmoe.expert_memory" in entries else None
        self._last = self._totals = np.zeros(3, np.int64)
        self._tokens = 0

    def record_step(self, tokens: int) -> None:
        """Call after each pass, with the tokens that it decoded: 0 for the end of a prompt."""
        if self._expert_cache:
            counts = self._expert_cache.get_expert_cache_stats()
            counters = np.array([counts.uses, counts.misses, counts.bytes_read])
            if tokens:
                self._totals = self._totals + counters - self._last
            self._last, self._tokens = counters, self._tokens + tokens

    @property
    def hit_rate(self) -> float | None:
        uses, misses, _ = self._totals.tolist()
        return 1 - misses / uses if uses else None

    @property
    def bytes_per_token(self) -> int | None:
        return int(self._totals[2]) // self._tokens if self._tokens else None


def bench(
    folder: str | os.PathLike[str],
    *,
    prompt_tokens: int = 512,
    new_tokens: int = 64,
    context_tokens: int = 0,
    batch: int = 1,
    rounds: int = 3,
    progress: Progress = ignore_progress,
    **load_options: Any,
) -> BenchResult:
    """Time a prompt, and the decode of `batch` sequences that each hold `context_tokens` already."""
    if min(prompt_tokens, new_tokens, batch, rounds) < 1 or context_tokens < 0:
        raise InputError(
            "Prompt tokens, new tokens, batch and rounds must be 1 or more, and context 0 or more."
        )
    if batch > MAX_BATCH:
        raise InputError(f"A batch of {batch:,} is too large. Use at most {MAX_BATCH:,}.")
    start = time.perf_counter()
    model = load(folder, **load_options)
    load_seconds = time.perf_counter() - start
    model.directory.check_length(max(prompt_tokens, context_tokens + new_tokens + 1), "The benchmark")

    progress("Timing", 0, rounds)
    time_model(model, min(prompt_tokens, 64), min(new_tokens, 2))  # the first runs plan their memory
    if model.experts:  # as the background would, given time
        model.experts.load_all_experts(model.session_config.threads or get_default_thread_count())
    timings, disk_reads = [], DiskReadCounter(model)
    for round_index in range(rounds):
        prefill = time_prefill(model, prompt_tokens)
        timings.append(
            Timing(prefill, time_decode(model, new_tokens, context_tokens, batch, disk_reads.record_step))
        )
        progress("Timing", round_index + 1, rounds)
    return BenchResult(
        prefill_tokens_per_s=statistics.median(timing.prefill_tokens_per_s for timing in timings),
        decode_tokens_per_s=statistics.median(timing.decode_tokens_per_s for timing in timings),
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        context_tokens=context_tokens,
        batch=batch,
        provider=model.session_config.provider.name,
        threads=model.session_config.threads,
        cache=model.runner.layout.cache_type,
        weight_bytes_per_token=measure_weight_bytes_per_token(model),
        cache_bytes_per_token=_measure_cache_bytes_per_token(model),
        memory_limit=model.runner.budget.limit_bytes if model.runner.budget else None,
        hit_rate=disk_reads.hit_rate,
        disk_bytes_per_token=disk_reads.bytes_per_token,
        load_seconds=load_seconds,
        memory_bytes=psutil.Process().memory_info().rss,
        placement=get_node_assignment(model.runner.session),
    )


def time_model(
    model: Model, prompt_tokens: int = 512, new_tokens: int = 64, context_tokens: int = 0, batch: int = 1
) -> Timing:
    """One round, for callers that interleave several models."""
    return Timing(time_prefill(model, prompt_tokens), time_decode(model, new_tokens, context_tokens, batch))


def time_prefill(model: Model, tokens: int) -> float:
    """Tokens a second, from an empty cache to the first token of the answer."""
    prompt = _make_tokens(model, tokens)
    model.engine.clear_prefix_cache()
    start = time.perf_counter()
    if model.is_diffusion:
        model.runner.compute_logits(model.runner.create_cache(), prompt)
    else:
        model.engine.generate_all([_make_scripted_request(prompt, prompt[:1], [])])
    return tokens / (time.perf_counter() - start)


def time_decode(
    model: Model,
    new_tokens: int,
    context_tokens: int = 0,
    batch: int = 1,
    on_token: Callable[[int], None] | None = None,
) -> float:
    """Tokens a second over all rows, with no drafts, the choice of each token included.

    The context stays cached, so timing again after the same one needs no prefill.
    """
    if batch > 1 and model.is_diffusion:
        raise InputError("This model decodes one sequence at a time. Use a batch of 1.")
    prompt_tokens = context_tokens + 1
    rows = np.array(_make_tokens(model, batch * (prompt_tokens + new_tokens + 1))).reshape(batch, -1)
    if model.is_diffusion:
        return _time_diffusion_steps(model, rows[0, 2:].tolist(), new_tokens)
    scripts = [(row[:prompt_tokens], row[prompt_tokens:]) for row in rows.tolist()]
    if batch > 1:  # with their prompts cached, the rows start decoding together
        model.engine.generate_all(
            [_make_scripted_request(prompt, answer[:1], []) for prompt, answer in scripts]
        )
    times: list[list[float]] = [[] for _ in scripts]
    model.engine.generate_all(
        [_make_scripted_request(*script, row, on_token) for script, row in zip(scripts, times, strict=True)]
    )
    start = max(row[0] for row in times[:MAX_RUNNING])
    timestamps = [timestamp for row in times for timestamp in row if timestamp > start]
    return len(timestamps) / (max(timestamps) - start)


def _make_scripted_request(
    prompt: list[int], answer: list[int], times: list[float], on_token: Callable[[int], None] | None = None
) -> GenerationRequest:
    """Takes the argmax, but continues with `answer`: a model stuck on one token would reuse its experts."""
    script = iter(answer)

    def sample_token(logits: np.ndarray) -> int:
        logits.argmax()
        if on_token:
            on_token(min(len(times), 1))
        times.append(time.perf_counter())
        return next(script)

    return GenerationRequest(prompt, len(answer), frozenset(), sample_token, speculate=False, top_logits=1)


def measure_weight_bytes_per_token(model: Model, step_count: int = 8) -> int | None:
    """As qmoe's kernels count them. The LM head's part varies a little from token to token."""
    if model.session_config.provider.name != "qmoe":
        return None
    cache, tokens = (
        model.runner.create_cache(),
        _make_tokens(model, min(step_count, model.directory.context_length)),
    )
    start_bytes = get_weight_bytes_read()
    for token in tokens:
        model.runner.decode_tokens([cache], [token], top_logits=1)
    return (get_weight_bytes_read() - start_bytes) // len(tokens)


def _measure_cache_bytes_per_token(model: Model) -> int:
    """What each token adds, while no layer's window is full."""
    runner, cache = model.runner, model.runner.create_cache()
    states = chain(*runner.layout.tensor_states.values())
    tensor_bytes = sum(state.get_bytes() for state in states if state.kind != StateKind.RECURRENT)
    if cache.handle is None:
        return tensor_bytes
    runner.compute_logits(cache, [0])
    recurrent_bytes = sum(x.get_bytes() for x in runner.layout.native_states if x.kind == StateKind.RECURRENT)
    return tensor_bytes + (cache.handle.nbytes - recurrent_bytes) // PAGE_TOKENS


def _time_diffusion_steps(model: Model, token_ids: list[int], new_tokens: int) -> float:
    """Every step has the same length, so a few represent all. A block is half masked on average."""
    step_count, masked_count = 4, min(new_tokens, DEFAULT_BLOCK_LENGTH // 2)
    start = time.perf_counter()
    for _ in range(step_count):
        model.runner.compute_logits(model.runner.create_cache(), token_ids, masked_count)
    return step_count / (time.perf_counter() - start)


def _make_tokens(model: Model, count: int) -> list[int]:
    """Real text where possible, since it loads the experts less evenly than random tokens do."""
    if model.directory.has_tokenizer:
        return np.resize(model.tokenizer.encode(SAMPLE_TEXT), count).tolist()
    return np.random.default_rng(0).integers(model.runner.spec.vocabulary_size, size=count).tolist()
