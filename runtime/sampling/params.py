"""Sampling parameters, and those that a checkpoint recommends."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Self, cast

from ...custom_ops.errors import InputError

DEFAULT_TOP_K = 50  # transformers', for a checkpoint that samples and names none
_APPLIED_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# The other settings of transformers' `generate` that change the output, by the value that turns them off.
_UNSUPPORTED_SETTINGS = {
    0: """bad_words_ids begin_suppress_tokens constraints diversity_penalty dola_layers
    encoder_no_repeat_ngram_size epsilon_cutoff eta_cutoff exponential_decay_length_penalty force_words_ids
    forced_decoder_ids max_new_tokens max_time min_length min_new_tokens no_repeat_ngram_size penalty_alpha
    remove_invalid_values sequence_bias stop_strings suppress_tokens token_healing top_h
    watermarking_config""",
    1: "encoder_repetition_penalty guidance_scale num_beam_groups num_beams num_return_sequences typical_p",
    20: "max_length",
    None: "forced_bos_token_id forced_eos_token_id",
}


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps them all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the tokens of the prompt and the answer
    presence_penalty: float = 0.0  # on those of the answer
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # added to these tokens' logits
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, lambda x: x >= 0, "0 (greedy) or more")
        check_count("top_k", self.top_k, 0, "a positive count, or 0 for no limit")
        check_number("top_p", self.top_p, lambda x: 0 < x <= 1, "a fraction above 0 and at most 1")
        check_number("min_p", self.min_p, lambda x: 0 <= x <= 1, "a fraction from 0 to 1")
        check_number(
            "repetition_penalty",
            self.repetition_penalty,
            lambda x: 0.01 <= x <= 100,
            "0.01 to 100; 1 is none",
        )
        check_number(
            "presence_penalty", self.presence_penalty, lambda x: abs(x) <= 100, "-100 to 100; 0 is none"
        )
        check_number(
            "frequency_penalty", self.frequency_penalty, lambda x: abs(x) <= 100, "-100 to 100; 0 is none"
        )
        if not isinstance(self.logit_bias, Mapping):
            raise InputError("logit_bias is a dict from token ids to numbers.")
        for token, bias in self.logit_bias.items():
            check_count("A token of logit_bias", token, 0, "a token id")
            check_number("A logit_bias", bias, lambda x: abs(x) <= 100, "-100 to 100")
        if self.seed is not None:
            check_count("seed", self.seed, 0, "a whole number, 0 or more")

    @classmethod
    def from_generation_config(cls, generation_config: Mapping[str, Any], **overrides: Any) -> Self:
        """What transformers' `generate` would do with this generation_config.json, but for `overrides`."""
        values = {
            name: value for name in _APPLIED_SETTINGS if (value := generation_config.get(name)) is not None
        }
        if values.get("top_k") == -1:  # vLLM's way to say 0
            values["top_k"] = 0
        if generation_config.get("do_sample"):
            values = {"temperature": 1.0, "top_k": DEFAULT_TOP_K} | values
        else:
            values["temperature"] = 0.0
        return cls(**values | overrides)

    @property
    def has_penalties(self) -> bool:
        return any(
            (self.repetition_penalty != 1, self.presence_penalty, self.frequency_penalty, self.logit_bias)
        )


def get_unsupported_settings(generation_config: Mapping[str, Any]) -> list[str]:
    """The settings in a generation_config.json that would change the output and that qmoe does not apply."""
    return sorted(
        name
        for neutral_value, names in _UNSUPPORTED_SETTINGS.items()
        for name in names.split()
        if generation_config.get(name) not in (None, neutral_value, [], {})
    )


def check_number(name: str, value: Any, is_allowed: Callable[[Any], bool], advice: str) -> None:
    is_number = issubclass(type(value), Real) and type(value) is not bool
    if not (is_number and abs(cast(float, value)) < math.inf and is_allowed(value)):
        raise InputError(f"{name} is {value!r}. Use {advice}.")


def check_count(name: str, value: Any, min_value: int, advice: str, max_value: float = math.inf) -> None:
    check_number(name, value, lambda x: min_value <= x <= max_value and isinstance(x, Integral), advice)
