"""Text generation with an exported model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from ..custom_ops.errors import InputError
from .cache.disk_cache import DiskPrefixCache
from .engine.diffusion import DenoisingSchedule, DiffusionSequence
from .engine.engine import Engine
from .engine.sequence import GenerationRequest
from .engine.stream import OutputStream
from .model_format.directory import ContextError, ModelDirectory
from .output_parsers.options import RequestOptions
from .output_parsers.output_parser import OutputParser
from .output_parsers.reply import Reply
from .output_parsers.stream import PrefillProgress, ReplyStream
from .runners.model_runner import ModelRunner
from .runners.sessions import SessionConfig
from .sampling.params import SamplingParams
from .sampling.sampler import Constraint, Sampler
from .tokenization.messages import Messages, get_text, validate_messages
from .tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from .output_parsers.constraint import GrammarCompiler

# A diffusion model runs every position of its answer in every pass, so it needs a default length.
DEFAULT_DIFFUSION_LENGTH = 256

# A user's message, a conversation, or token ids to continue as they are.
Prompt = str | Messages | Sequence[int]


@dataclass(frozen=True)
class _PreparedRequest:
    options: RequestOptions
    request: GenerationRequest
    sampler: Sampler
    prefill: PrefillProgress
    parser: OutputParser | None  # None if the caller needs only token ids


@dataclass(frozen=True)
class DecoderInfo:
    repeatable: bool  # a token's logits have the same bits in any chunk or batch


class Model:
    """A loaded model. Any number of threads may use it at once, and they are decoded together.

    The generating methods take the fields of `RequestOptions` and `SamplingParams`, and the arguments of
    the model's chat template. Without `max_tokens`, an answer may fill the context.
    """

    def __init__(
        self,
        directory: ModelDirectory,
        session_config: SessionConfig,
        runner: ModelRunner,
        disk_cache: DiskPrefixCache | None = None,
    ) -> None:
        self.directory, self.session_config, self.runner = directory, session_config, runner
        self.decoder = DecoderInfo(runner.traits.is_batch_invariant)
        self.experts = runner.native_session  # None unless qmoe's kernels run experts
        self.engine = Engine(runner, disk_cache=disk_cache)

    def chat(self, messages: Prompt, max_tokens: int | None = None, **options: Any) -> Reply:
        """The reply to a conversation: its content, reasoning and tool calls."""
        with self.stream_chat(messages, max_tokens, **options) as stream:
            return stream.reply()

    def stream_chat(self, messages: Prompt, max_tokens: int | None = None, **options: Any) -> ReplyStream:
        """The same reply, incrementally."""
        prepared = self._prepare_request(messages, max_tokens, options)
        return _parse_stream(prepared, self._create_stream(prepared))

    def generate(self, prompt: Prompt, max_tokens: int | None = None, **options: Any) -> str:
        """The answer to `prompt`, without the reasoning before it."""
        return self.chat(prompt, max_tokens, **options).content or ""

    def stream(self, prompt: Prompt, max_tokens: int | None = None, **options: Any) -> Iterator[str]:
        """The same answer, incrementally."""
        return (delta.content for delta in self.stream_chat(prompt, max_tokens, **options) if delta.content)

    def stream_tokens(self, prompt: Prompt, max_tokens: int | None = None, **options: Any) -> Iterator[int]:
        """All the token ids that the model writes, except its stop token."""
        prepared = self._prepare_request(prompt, max_tokens, options, as_text=False)
        if prepared.parser is None:
            return self._create_stream(prepared)
        deltas = _parse_stream(prepared, self._create_stream(prepared))
        return (token for delta in deltas for token in delta.tokens)

    def generate_batch(
        self, prompts: Sequence[Prompt], max_tokens: int | None = None, **options: Any
    ) -> list[str]:
        """The answers to several prompts, decoded together so that each step reads the weights once.

        Each is the answer that `generate` gives. So one `seed` gives equal prompts equal answers, and a
        list gives each prompt its own.
        """
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise InputError("generate_batch takes a list of prompts. For one, call generate.")
        prompts, seed = list(prompts), options.pop("seed", None)
        seeds = list(seed) if isinstance(seed, Iterable) else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise InputError(f"seed has {len(seeds)} entries for {len(prompts)} prompts. Give one for each.")
        requests = [
            self._prepare_request(p, max_tokens, options | {"seed": s})
            for p, s in zip(prompts, seeds, strict=True)
        ]
        streams = list(map(self._create_stream, requests))
        replies = list(map(_parse_stream, requests, streams))
        with closing(self.engine.iterate_ready(streams)) as ready_indices:
            for index in ready_indices:  # so that a stop string ends its sequence at once
                next(replies[index], None)
        return [reply.reply().content or "" for reply in replies]

    def drafts(
        self, prompt: Prompt, max_tokens: int | None = None, **options: Any
    ) -> Iterator[list[int | None]]:
        """A diffusion model's answer after each step, with None where it is still masked."""
        if not self.is_diffusion:
            raise InputError("Only a diffusion model has drafts. Call stream instead.")
        return self._create_stream(
            self._prepare_request(prompt, max_tokens, options, as_text=False), outputs_drafts=True
        )

    def encode(self, prompt: Prompt, **options: Any) -> list[int]:
        """The token ids that the model sees for `prompt`, chat template included."""
        return self._encode_prompt(
            _to_list(prompt), RequestOptions.parse(options, self._has_template_variable)
        )

    def check_may_fit(self, text: str) -> None:
        """Refuse a text that is far longer than the context, without the seconds that encoding it takes."""
        context = self.directory.context_length
        if self.tokenizer.exceeds_token_count(text, 2 * context):
            raise ContextError(
                f"The prompt takes more than {2 * context:,} tokens, but the model's context holds "
                f"{context:,}. Use fewer."
            )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        self._reserve_vocabulary_memory()
        return Tokenizer(self.directory.config_files)

    @property
    def is_diffusion(self) -> bool:
        return not self.runner.spec.states

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return self.directory.stop_tokens.union(
            self.tokenizer.stop_tokens if self.directory.has_tokenizer else ()
        )

    @cached_property
    def mask_token(self) -> int:
        named_token = (
            self.tokenizer.get_named_token_id("mask_token") if self.directory.has_tokenizer else None
        )
        for token in (self.directory.mask_token, named_token):
            if token is not None:
                return token
        raise InputError(
            f"The model names no mask token. Add `mask_token_id` to {self.directory.path}/config.json."
        )

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        """The checkpoint's generation settings, which are not meant for diffusion."""
        return {} if self.is_diffusion else self.directory.config_files.generation_config

    @cached_property
    def _grammar_compiler(self) -> "GrammarCompiler":
        from .output_parsers.constraint import GrammarCompiler

        codec = self.tokenizer.codec
        self._reserve_vocabulary_memory()
        stop_tokens = [token for token in self.stop_tokens if codec.id_to_token(token) is not None]
        if not stop_tokens:
            raise InputError("The model names no stop token, so a constrained answer could not end.")
        return GrammarCompiler(codec.to_str(), set(self.tokenizer.special_tokens.values()), stop_tokens)

    def _reserve_vocabulary_memory(self) -> None:
        """The tokenizer and the grammars are built on first use, when experts may have filled a budget."""
        if budget := self.runner.budget:
            budget.expert_cache.reserve(budget.footprint.tokenizer_bytes)

    def _has_template_variable(self, name: str) -> bool:
        return self.directory.has_tokenizer and self.tokenizer.has_template_variable(name)

    def _prepare_request(
        self, prompt: Prompt, max_tokens: int | None, options: dict[str, Any], as_text: bool = True
    ) -> _PreparedRequest:
        request = RequestOptions.parse(options | {"max_tokens": max_tokens}, self._has_template_variable)
        items = _to_list(prompt)
        sampling = SamplingParams.from_generation_config(self._generation_config, **request.sampling)
        self._check_options(request, sampling)
        tokens = self._encode_prompt(items, request)
        max_count = self.directory.context_length - len(tokens)
        limit = min(
            max_count, request.max_tokens or (DEFAULT_DIFFUSION_LENGTH if self.is_diffusion else max_count)
        )
        needs_parser = as_text or request.stop or request.is_constrained or request.callable_functions
        parser = (
            OutputParser(self.tokenizer, tokens, request, not _is_token_ids(items)) if needs_parser else None
        )
        needs_grammar = parser and parser.needs_grammar and not self.is_diffusion
        constraint = self._compile_constraint(request, parser) if parser and needs_grammar else None
        top_logprobs = request.top_logprobs if request.wants_logprobs else None
        sampler = Sampler(sampling, tokens, constraint, top_logprobs, request.prompt_logprobs)
        prefill = PrefillProgress(len(tokens), request.on_prefill)
        generation_request = GenerationRequest(
            tokens,
            limit,
            frozenset() if request.ignore_eos and not constraint else self.stop_tokens,
            sampler,
            speculate=request.speculate,
            on_prefill=prefill,
            top_logits=sampler.top_logits and min(sampler.top_logits, self.runner.spec.vocabulary_size),
            cache_salt=request.cache_salt,
            cache_prompt=request.cache_prompt,
            has_slow_sampler=constraint is not None,
            on_prompt_logits=None if request.prompt_logprobs is None else sampler.score_prompt_token,
        )
        return _PreparedRequest(request, generation_request, sampler, prefill, parser)

    def _check_options(self, request: RequestOptions, sampling: SamplingParams) -> None:
        if max(sampling.logit_bias, default=0) >= self.runner.spec.vocabulary_size:
            raise InputError(
                f"logit_bias names a token beyond the model's {self.runner.spec.vocabulary_size:,}."
            )
        if not self.is_diffusion and (request.steps or request.block_length):
            raise InputError("Steps and block length are for diffusion models. Leave them out.")
        has_logprobs = request.wants_logprobs or request.prompt_logprobs is not None
        if self.is_diffusion and (request.is_constrained or has_logprobs or sampling.has_penalties):
            raise InputError(
                "A diffusion model does not write from left to right, so it takes no penalties, logprobs, "
                "json_schema or forced tool_choice. Leave them out."
            )

    def _encode_prompt(self, items: list[Any], request: RequestOptions) -> list[int]:
        if _is_token_ids(items):
            if request.tools or request.template_arguments:
                raise InputError(
                    "Token ids go through no chat template. Pass messages to use tools or its arguments."
                )
            tokens = [int(token) for token in items]
        else:
            *_, last = messages = validate_messages(items)
            # Not the earlier reasoning, which most templates leave out.
            fields = [(item["role"], get_text(item), item.get("tool_calls", "")) for item in messages]
            parts = chain(*fields, request.offered_tools, request.template_arguments.values())
            self.check_may_fit(" ".join(map(str, parts)))
            is_empty = last["role"] == "user" and not get_text(last).strip()
            arguments = request.template_arguments | {"tools": request.offered_tools or None}
            messages = request.add_schema_instruction(messages)
            tokens = [] if is_empty else self.tokenizer.encode_chat(messages, **arguments)
        self.runner.check_tokens(tokens)
        self.directory.check_length(len(tokens) + 1, "The prompt, with one new token,")
        return tokens

    def _compile_constraint(self, request: RequestOptions, parser: OutputParser) -> Constraint:
        compiler = self._grammar_compiler  # first, since it reports a missing llguidance
        from .output_parsers.grammar import build_reply_grammar

        return compiler.compile(build_reply_grammar(request, parser), parser.marker_tokens)

    def _create_stream(self, prepared: _PreparedRequest, outputs_drafts: bool = False) -> OutputStream[Any]:
        request, options = prepared.request, prepared.options
        if not self.is_diffusion:
            return self.engine.create_stream(request)
        schedule = DenoisingSchedule.plan(request.max_tokens, options.steps, options.block_length)
        sequence = DiffusionSequence(request, self.mask_token, schedule, options.on_draft, outputs_drafts)
        return self.engine.create_stream(sequence)


def _to_list(prompt: Any) -> list[Any]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if isinstance(prompt, bytes | bytearray | memoryview):
        raise InputError("The prompt is bytes. Decode it to a string.")
    if isinstance(prompt, dict) or not isinstance(prompt, Iterable):
        raise InputError("A prompt is a string, a list of messages, or a list of token ids.")
    return list(prompt)


def _is_token_ids(items: list[Any]) -> bool:
    return all(isinstance(item, int | np.integer) and not isinstance(item, bool) for item in items)


def _parse_stream(prepared: _PreparedRequest, tokens: OutputStream[int]) -> ReplyStream:
    assert prepared.parser is not None
    return ReplyStream(
        tokens, prepared.parser, prepared.sampler, prepared.prefill, prepared.request.max_tokens
    )
