"""What /v1/chat/completions and /v1/completions share: fields, and responses with a list of choices."""

import re
import time
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field

from ....runtime.output_parsers.reply import Reply
from ....runtime.tokenization.tokenizer import Tokenizer
from ..errors import ApiError
from ..protocol import Json, ResponseWriter, derive_cache_salt, encode_event
from .base import Fields, GenerationBody

MIN_LOGPROB = -9999.0  # OpenAI's value, since JSON has no infinity
# These concern OpenAI's accounts, billing and latency.
OPENAI_IGNORED_FIELDS = frozenset(
    {"metadata", "prediction", "service_tier", "store"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)


class _StreamOptions(Fields):
    include_usage: bool = False


class ChoicesBody(GenerationBody):
    IGNORED_FIELDS = OPENAI_IGNORED_FIELDS

    n: Annotated[int, Field(ge=1)] = 1
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = Field(
        None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    stop: Any = None
    logit_bias: Json = {}
    json_schema: Json | None = Field(None, validation_alias=AliasChoices("json_schema", "guided_json"))
    user: str | None = None
    safety_identifier: str | None = None

    def get_options(self) -> Json:
        if not all(re.fullmatch(r"[0-9]{1,9}", token) for token in self.logit_bias):
            raise ApiError(400, "The keys of logit_bias must be token ids.", param="logit_bias")
        return self.get_sampling_options() | {
            "max_tokens": self.max_tokens,
            "stop": self.stop,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "json_schema": self.json_schema,
        }

    def get_cache_salt(self, api_key: str) -> str:
        return derive_cache_salt(api_key, self.user, self.safety_identifier, self.cache_salt)


class ChoicesWriter(ResponseWriter):
    ID_PREFIX: ClassVar[str]
    RESPONSE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: ChoicesBody, model_name: str, tokenizer: Tokenizer) -> None:
        self._choices_per_prompt, self._includes_usage = body.n, body.stream_options.include_usage
        self._get_token_bytes = cache(tokenizer.get_token_bytes)
        self._header = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self.CHUNK_OBJECT if body.stream else self.RESPONSE_OBJECT,
            "created": int(time.time()),
            "model": model_name,
        }

    def build_response(self, replies: Sequence[Reply]) -> Json:
        formatted = [self._format_choice(index, reply) for index, reply in enumerate(replies)]
        return {**self._header, "choices": formatted, "usage": self._count_usage(replies)}

    def finish_stream(self, replies: Sequence[Reply]) -> bytes:
        usage = {**self._header, "choices": [], "usage": self._count_usage(replies)}
        return (encode_event(usage) if self._includes_usage else b"") + b"data: [DONE]\n\n"

    def write_error(self, error: ApiError) -> bytes:
        return encode_event(error.to_openai())

    @abstractmethod
    def _format_choice(self, index: int, reply: Reply) -> Json: ...

    def _encode_chunk(self, choice: Json) -> bytes:
        return encode_event({**self._header, "choices": [choice], "usage": None})

    def _get_token_text(self, token: int) -> str:
        return self._get_token_bytes(token).decode(errors="backslashreplace")

    def _count_usage(self, replies: Sequence[Reply]) -> Json:
        """A prompt counts once, whatever its number of choices."""
        first_replies = replies[:: self._choices_per_prompt]
        prompt_tokens = sum(reply.prompt_tokens for reply in first_replies)
        completion_tokens = sum(reply.completion_tokens for reply in replies)
        reasoning_tokens = sum(reply.reasoning_tokens for reply in replies)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in first_replies)},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }


def create_choice(
    index: int, fields: Json, logprobs: Json | None = None, finish_reason: str | None = None
) -> Json:
    return {"index": index, **fields, "logprobs": logprobs, "finish_reason": finish_reason}
