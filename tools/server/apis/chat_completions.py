"""OpenAI's /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ....runtime.output_parsers.reply import Delta, Reply, ToolCallDelta
from ....runtime.sampling.logprobs import TokenLogprob
from ....runtime.tokenization.messages import get_function
from ..errors import ApiError
from ..protocol import GenerationSettings, InferenceRequest, Json, ReasoningEffort, ResponseWriter
from ..service import Service
from .base import Fields, Items, TopLogprobCount, create_function_tool, normalize_arguments
from .choices import MIN_LOGPROB, ChoicesBody, ChoicesWriter, create_choice


class _NamedSchema(Fields):
    definition: Json = Field({"type": "object"}, alias="schema")


class _ResponseFormat(_NamedSchema):
    """llama.cpp accepts a `schema` beside the type `json_object`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema | None = None

    def get_schema(self) -> Json | None:
        if self.type != "json_schema":
            return self.definition if self.type == "json_object" else None
        if self.json_schema is None:
            raise ApiError(400, "response_format has no json_schema.", param="response_format")
        return self.json_schema.definition


class ChatBody(ChoicesBody):
    IGNORED_FIELDS = ChoicesBody.IGNORED_FIELDS | {"verbosity"}

    messages: Annotated[Items[Json], Field(min_length=1)]
    tools: Items[Json] = []
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat = _ResponseFormat.model_validate({})
    logprobs: bool = False
    top_logprobs: TopLogprobCount = 0
    reasoning_effort: ReasoningEffort | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: Json = {}
    documents: list[Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    modalities: Items[Literal["text"]] = []

    def translate(self, service: Service, api_key: str) -> tuple[InferenceRequest, ResponseWriter]:
        for message in self.messages:
            _normalize_calls(message.get("tool_calls"))
        options = self.get_options() | {"tools": list(map(_normalize_tool, self.tools))}
        for name in ("tool_choice", "parallel_tool_calls", "logprobs", "top_logprobs"):
            options[name] = getattr(self, name)
        if (schema := self.response_format.get_schema()) is not None:
            if self.json_schema is not None:
                raise ApiError(400, "Give json_schema or response_format, not both.", param="json_schema")
            options["json_schema"] = schema
        names = ("documents", "add_generation_prompt", "continue_final_message")
        arguments = {name: value for name in names if (value := getattr(self, name)) is not None}
        settings = GenerationSettings(
            options, arguments | self.chat_template_kwargs, self.enable_thinking, self.reasoning_effort
        )
        request = InferenceRequest(
            [self.messages], settings, self.get_cache_salt(api_key), self.stream, self.n
        )
        return request, _ChatWriter(self, service.name, service.model.tokenizer)


class _ChatWriter(ChoicesWriter):
    ID_PREFIX, RESPONSE_OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def start_stream(self) -> bytes:
        fields = {"delta": {"role": "assistant", "content": ""}}
        choices = (create_choice(index, fields) for index in range(self._choices_per_prompt))
        return b"".join(map(self._encode_chunk, choices))

    def write_delta(self, index: int, delta: Delta) -> bytes:
        fields = {"content": delta.content, "tool_calls": list(map(_format_call, delta.tool_call_deltas))}
        fields = {name: value for name, value in fields.items() if value} | _format_reasoning(delta.reasoning)
        if not fields and not delta.logprobs:
            return b""
        return self._encode_chunk(
            create_choice(index, {"delta": fields}, self._format_logprobs(delta.logprobs))
        )

    def finish_choice(self, index: int, reply: Reply) -> bytes:
        return self._encode_chunk(create_choice(index, {"delta": {}}, None, reply.finish_reason))

    def _format_choice(self, index: int, reply: Reply) -> Json:
        fields = {"message": reply.message | _format_reasoning(reply.reasoning) | {"refusal": None}}
        return create_choice(index, fields, self._format_logprobs(reply.logprobs), reply.finish_reason)

    def _format_logprobs(self, logprobs: list[TokenLogprob]) -> Json | None:
        content = [
            self._format_token(entry.token, entry.logprob)
            | {"top_logprobs": [self._format_token(*pair) for pair in entry.top.items()]}
            for entry in logprobs
        ]
        return {"content": content, "refusal": None} if content else None

    def _format_token(self, token: int, logprob: float) -> Json:
        token_bytes = list(self._get_token_bytes(token))
        return {
            "token": self._get_token_text(token),
            "logprob": max(logprob, MIN_LOGPROB),
            "bytes": token_bytes,
        }


def _normalize_tool(tool: Json) -> Json:
    """Any other shape passes unchanged to the model, which validates it."""
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict):
        return tool
    return create_function_tool(*map(function.get, ("name", "description", "parameters", "strict")))


def _normalize_calls(calls: Any) -> None:
    for function in map(get_function, calls if isinstance(calls, list) else []):
        if isinstance(function, dict):
            function["arguments"] = normalize_arguments(function.get("arguments"))


def _format_call(delta: ToolCallDelta) -> Json:
    if delta.name is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"index": delta.index, "id": delta.id, "type": "function", "function": function}


def _format_reasoning(text: str | None) -> Json:
    """OpenAI has no such field, and clients differ in which name they read."""
    return {"reasoning_content": text, "reasoning": text} if text else {}
