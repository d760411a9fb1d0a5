"""Masks logits by a grammar, with llguidance."""

import json
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from ...custom_ops.errors import InputError
from ..optional import require_packages

with require_packages("Constraining an answer", "llguidance"):
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# The work of compiling the lexer, and of one step. llguidance counts it, so the result is deterministic.
_LIMITS = LLParserLimits(
    initial_lexer_fuel=2_000_000,
    step_lexer_fuel=200_000,
    step_max_items=50_000,
    max_items_in_row=10_000,
    max_lexer_states=250_000,
    verbose_errors=False,
)
# llguidance compiles rules recursively. This much address space holds a chain of MAX_RULE_COUNT of them.
_COMPILER_STACK_BYTES = 255 * 2**20
_stack_size_lock = threading.Lock()
# What each byte of a mask adds to the logits of its eight tokens.
_ADDENDS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.float32(0), np.float32(-np.inf))


class GrammarCompiler:
    """Construction indexes the vocabulary, which takes up to a second, so a model keeps one instance."""

    def __init__(
        self, tokenizer_json: str, special_tokens: Collection[int], stop_tokens: Collection[int]
    ) -> None:
        fields = json.loads(tokenizer_json)
        for token in fields["added_tokens"]:  # so that a marker does not match the text that spells it
            token["special"] |= token["id"] in special_tokens
        self._special_texts = [token["content"] for token in fields["added_tokens"] if token["special"]]
        try:
            self._vocabulary = LLTokenizer(json.dumps(fields), eos_token=sorted(stop_tokens))
        except ValueError as error:
            raise InputError(
                f"Answers cannot be constrained with this model's tokenizer ({error})."
            ) from error

    def compile(self, grammar: str, marker_tokens: Mapping[str, int]) -> "GrammarConstraint":
        vocabulary = self._vocabulary
        spellings = {
            id: vocabulary.greedy_tokenize(text)
            for text, id in marker_tokens.items()
            if id not in vocabulary.eos_tokens
        }
        if any(text in grammar for text in self._special_texts):
            # llguidance would tokenize a forced constant to that special token, and then reject it.
            grammar = f'%llguidance {{"no_forcing": true}}\n{grammar}'
        source = LLMatcher.grammar_from_lark(grammar)
        matcher = _call_with_large_stack(lambda: LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS))
        return GrammarConstraint(matcher, spellings)


def _call_with_large_stack(function: Callable[[], Any]) -> Any:
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # a panic in llguidance is no Exception
            future.set_exception(error)

    with _stack_size_lock:
        previous_size = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            threading.Thread(target=run, name="qmoe-grammar").start()
        finally:
            threading.stack_size(previous_size)
    return future.result()


class GrammarConstraint:
    """As in the parser, a marker token that is not valid as a marker counts as the text that it spells."""

    def __init__(self, matcher: LLMatcher, spellings: Mapping[int, list[int]]) -> None:
        self._matcher, self._spellings = matcher, spellings
        matcher.compute_bitmask()  # so that most errors are raised before the model runs
        self._check_error()

    def mask(self, logits: np.ndarray) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check_error()
        scores = np.empty(len(logits) + 8, np.float32)
        byte_count = min(len(bits), len(scores) // 8)  # the model's vocabulary may exceed the tokenizer's
        _ADDENDS.take(bits[:byte_count], axis=0, out=scores[: byte_count * 8].reshape(-1, 8), mode="clip")
        scores[byte_count * 8 :] = -np.inf
        for token, spelling in self._spellings.items():
            if (
                token < len(logits)
                and scores[token]
                and self._matcher.validate_tokens(spelling) == len(spelling) > 0
            ):
                scores[token] = 0
        return np.add(scores[:-8], logits, out=scores[:-8])

    def accept(self, token: int) -> None:
        is_text = token in self._spellings and not self._matcher.validate_tokens([token])
        for part in self._spellings[token] if is_text else [token]:
            self._matcher.consume_token(part)
        self._check_error()

    def _check_error(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().partition("\n")[0][:200]
            raise InputError(f"The request's json_schema or tool schemas cannot be enforced: {cause}")
