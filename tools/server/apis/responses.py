"""The requests of OpenAI's /v1/responses."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from ..errors import ApiError
from ..protocol import (
    GenerationSettings,
    InferenceRequest,
    Json,
    ReasoningEffort,
    ResponseWriter,
    derive_cache_salt,
)
from ..response_store import MAX_ENTRY_BYTES
from ..service import Service
from .base import Fields, GenerationBody, Items
from .choices import OPENAI_IGNORED_FIELDS
from .responses_items import (
    InputItem,
    ItemReference,
    Tool,
    ToolChoice,
    convert_items,
    create_builtin_tool_error,
    list_client_tools,
    qualify_name,
)
from .responses_writer import ResponsesWriter

_ITEM_LIST = TypeAdapter(list[InputItem])


class _TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json | None = Field(None, alias="schema")

    def get_schema(self) -> Json | None:
        if self.type == "json_schema" and self.definition is None:
            raise ApiError(400, "text.format has no schema.", param="text.format")
        return {"text": None, "json_object": {"type": "object"}}.get(self.type, self.definition)


class _TextConfig(Fields):
    format: _TextFormat = _TextFormat.model_validate({})


class _ReasoningConfig(Fields):
    effort: ReasoningEffort | None = None


def _wrap_input(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesBody(GenerationBody):
    # `max_tool_calls` limits only built-in tools.
    IGNORED_FIELDS = OPENAI_IGNORED_FIELDS | {"client_metadata", "max_tool_calls", "stream_options"}

    input: Annotated[Items[InputItem], BeforeValidator(_wrap_input)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: Items[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextConfig = _TextConfig()
    reasoning: _ReasoningConfig = _ReasoningConfig()
    include: Items[str] = []
    metadata: Json = {}
    user: str | None = None
    safety_identifier: str | None = None
    chat_template_kwargs: Json = {}
    # Only the default value is supported. A prompt is never truncated: one that does not fit is refused.
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    truncation: Literal["auto", "disabled"] = "disabled"

    def translate(self, service: Service, api_key: str) -> tuple[InferenceRequest, ResponseWriter]:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "For logprobs, use /v1/chat/completions.", "unsupported_value", "include")
        cache_salt = derive_cache_salt(api_key, self.user, self.safety_identifier, self.cache_salt)
        items = self._resolve_items(partial(service.response_store.get_items_json, api_key, cache_salt))
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := messages + convert_items(items)):
            raise ApiError(400, "input is empty.", param="input")
        tools, choice = list_client_tools(self.tools), self.tool_choice
        if choice == "required" and self.tools and not tools:
            raise create_builtin_tool_error(self.tools[0].type)
        options = self.get_sampling_options() | {
            "max_tokens": self.max_output_tokens,
            "tools": [tool.to_function_tool() for tool in tools],
            "tool_choice": choice if isinstance(choice, str) else choice.to_chat_format(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "json_schema": self.text.format.get_schema(),
        }
        settings = GenerationSettings(options, self.chat_template_kwargs, None, self.reasoning.effort)
        history = [item.model_dump() for item in items] if self.store else []

        def store_response(response: Json) -> None:
            if self.store:
                put_items = partial(service.response_store.put_items, api_key, cache_salt)
                for item in response["output"]:
                    put_items(item["id"], [item])
                put_items(response["id"], history + response["output"])

        tools_by_name = {qualify_name(tool.tool.name, tool.namespace): tool for tool in tools}
        writer = ResponsesWriter(self._get_echoed_fields(service.name), tools_by_name, store_response)
        return InferenceRequest([messages], settings, cache_salt, self.stream), writer

    def _resolve_items(self, get_items_json: Callable[[str], str | None]) -> list[InputItem]:
        """The input, after the previous response's conversation, with each reference replaced by its item."""
        loaded_bytes = 0

        def load_items(entry_id: str, param: str, code: str) -> list[InputItem]:
            nonlocal loaded_bytes
            if (text := get_items_json(entry_id)) is None:
                raise ApiError(400, f"{entry_id!r} is not stored. Send the full conversation.", code, param)
            if (loaded_bytes := loaded_bytes + len(text)) > MAX_ENTRY_BYTES:
                raise ApiError(413, f"The referenced items exceed {MAX_ENTRY_BYTES >> 20} MB.", param=param)
            return _ITEM_LIST.validate_json(text)

        items = []
        if self.previous_response_id:
            items = load_items(
                self.previous_response_id, "previous_response_id", "previous_response_not_found"
            )
        for item in self.input:
            items += (
                load_items(item.id, "input", "item_not_found") if isinstance(item, ItemReference) else [item]
            )
        return items

    def _get_echoed_fields(self, model_name: str) -> Json:
        names = {"instructions", "previous_response_id", "store", "max_output_tokens", "parallel_tool_calls"}
        names |= {"metadata", "reasoning", "temperature", "top_p", "user", "safety_identifier"}
        given = self.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
        return {
            "model": model_name,
            "tools": [],
            "tool_choice": "auto",
            **self.model_dump(include=names),
            **given,
        }
