"""Parsing, and the fields and conversions that several APIs share."""

import json
from abc import abstractmethod
from itertools import islice
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from ..errors import ApiError
from ..protocol import InferenceRequest, Json, ResponseWriter
from ..service import Service
from ..transport import ChunkQueue

MAX_TOP_LOGPROBS = 20
# A body of 8 MB can hold millions of values, whose validation would take the CPU from all other requests.
MAX_JSON_VALUES = 100_000
_TOKEN_ID_FIELDS = ("prompt", "input", "tokens")
_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # one error, however many items are invalid
TopLogprobCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class Fields(BaseModel):
    """A JSON object, in which null means the same as an absent field."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class RequestBody(Fields):
    """An unknown field is refused, since the reply might not be the requested one."""

    IGNORED_FIELDS: ClassVar[frozenset[str]] = frozenset()

    model: str = ""  # the server has one model, whatever the client calls it

    @classmethod
    def parse_json(cls, data: bytes) -> Self:
        try:
            fields = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON ({error}).") from error
        if not isinstance(fields, dict):
            raise ApiError(400, "The body is not a JSON object.")
        _check_value_count(fields)
        known = cls.get_field_names()
        for name, value in fields.items():
            if value is not None and name not in known:
                raise ApiError(400, f"{name} is not supported. Leave it out.", "unsupported_parameter", name)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(map(str, first["loc"]))
            raise ApiError(400, f"{param}: {first['msg']}.", param=param) from error

    @classmethod
    def get_field_names(cls) -> set[str]:
        """All the accepted names, including aliases and ignored fields."""
        aliases = [field.validation_alias for field in cls.model_fields.values()]
        names = [str(name) for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices]
        return {*cls.model_fields, *names, *cls.IGNORED_FIELDS}

    @abstractmethod
    async def respond(self, service: Service, api_key: str, queue: ChunkQueue) -> bytes:
        """The response's JSON body. A streamed response goes to `queue` instead."""


class SamplingFields(Fields):
    """The fields that are options of `Model.stream_chat` under the same name. It validates their values."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    speculate: bool | None = None
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None

    def get_sampling_options(self) -> Json:
        return {name: getattr(self, name) for name in SamplingFields.model_fields}


class GenerationBody(RequestBody, SamplingFields):
    stream: bool = False
    cache_salt: str | None = None

    async def respond(self, service: Service, api_key: str, queue: ChunkQueue) -> bytes:
        request, writer = await service.run_blocking(self.translate, service, api_key)
        return await service.generate(request, writer, queue)

    @abstractmethod
    def translate(self, service: Service, api_key: str) -> tuple[InferenceRequest, ResponseWriter]: ...


def _check_value_count(fields: Json) -> None:
    """A list of token ids counts as one value."""
    pending = [
        (value, name in _TOKEN_ID_FIELDS, 0) for name, value in islice(fields.items(), MAX_JSON_VALUES)
    ]
    value_count = len(fields)
    while pending and value_count <= MAX_JSON_VALUES:
        value, may_hold_ids, depth = pending.pop()
        if isinstance(value, list) and may_hold_ids and depth < 2 and set(map(type, value)) == {int}:
            continue
        children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        value_count += len(children)
        pending += [(child, may_hold_ids, depth + 1) for child in islice(children, MAX_JSON_VALUES)]
    if value_count > MAX_JSON_VALUES:
        raise ApiError(413, f"The body has more than {MAX_JSON_VALUES:,} JSON values. Send less.")


def create_function_tool(name: Any, description: Any, parameters: Any, strict: Any) -> Json:
    """Templates print a tool as JSON, so every API must produce the same keys in the same order."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def create_tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    function = {"name": name, "arguments": normalize_arguments(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def normalize_arguments(arguments: Any) -> Any:
    """JSON with the spacing that models write. Clients reformat it, and templates may print it as is."""
    try:
        parsed = from_json(arguments) if isinstance(arguments, str) else arguments
        return (
            json.dumps(parsed, ensure_ascii=False, allow_nan=False) if isinstance(parsed, dict) else arguments
        )
    except ValueError:
        return arguments


def create_content(texts: list[str]) -> str | list[Json]:
    return [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)


def wrap_text(value: Any) -> Any:
    """A string is short for a list of one text part."""
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def list_text_inputs(value: Any, param: str) -> list[str | list[int]]:
    """OpenAI's forms of `prompt` and `input`: a text or token ids, or a list of either."""
    items = value if isinstance(value, list) and value and type(value[0]) is not int else [value]
    for item in items:
        if not (isinstance(item, str) or (isinstance(item, list) and all(type(x) is int for x in item))):
            raise ApiError(
                400, f"{param} is a string or a list of token ids, or a list of those.", param=param
            )
    return items
