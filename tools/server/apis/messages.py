"""The requests of Anthropic's /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ..errors import ApiError
from ..protocol import (
    GenerationSettings,
    InferenceRequest,
    Json,
    ReasoningEffort,
    ResponseWriter,
    derive_cache_salt,
)
from ..service import Service
from ..transport import ChunkQueue
from .base import (
    Fields,
    GenerationBody,
    Items,
    create_content,
    create_function_tool,
    create_tool_call,
    wrap_text,
)
from .messages_writer import MessagesWriter

# Claude Code sends this metadata as a system block. It varies, so it would defeat the prefix cache.
_BILLING_PREFIX = "x-anthropic-billing-header:"


class _Text(Fields):
    type: Literal["text"]
    text: str


# The discriminator makes the error for an image name its type.
_TextContent = Annotated[Items[Annotated[_Text, Field(discriminator="type")]], BeforeValidator(wrap_text)]


class _Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _TextContent = []
    is_error: bool = False

    def to_message(self) -> Json:
        texts = [part.text for part in self.content] or [""]
        texts[0] = f"Error: {texts[0]}" if self.is_error else texts[0]  # templates have no such flag
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": create_content(texts)}


_Block = Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_Block], BeforeValidator(wrap_text)]

    def to_messages(self) -> list[Json]:
        blocks = self.content
        results = [block.to_message() for block in blocks if isinstance(block, _ToolResult)]
        texts = [block.text for block in blocks if isinstance(block, _Text)]
        reasoning = "".join(block.thinking for block in blocks if isinstance(block, _Thinking))
        calls = [
            create_tool_call(block.id, block.name, block.input)
            for block in blocks
            if isinstance(block, _ToolUse)
        ]
        if self.role != "assistant" and (calls or reasoning):
            raise ApiError(400, "Only an assistant message may have tool_use or thinking.", param="messages")
        message = {"role": self.role, "content": create_content(texts)}
        message |= {"reasoning_content": reasoning or None, "tool_calls": calls or None}
        return [*results, message] if texts or calls or not results else results


class _Tool(Fields):
    type: str = "custom"  # any other type is one of Anthropic's built-in tools
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(Fields):
    effort: ReasoningEffort | None = None
    format: _OutputFormat | None = None


class _Metadata(Fields):
    user_id: str | None = None


class MessagesBody(GenerationBody):
    IGNORED_FIELDS = frozenset(
        {"cache_control", "context_management", "diagnostics", "inference_geo", "service_tier", "speed"}
    )

    messages: Annotated[Items[_Message], Field(min_length=1)]
    system: _TextContent = []
    max_tokens: int | None = None
    stop_sequences: Items[str] = []
    tools: Items[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None  # the earlier name of `output_config.format`
    metadata: _Metadata = _Metadata()
    chat_template_kwargs: Json = {}

    def translate(self, service: Service, api_key: str) -> tuple[InferenceRequest, ResponseWriter]:
        system = [
            part.text for part in self.system if part.text and not part.text.startswith(_BILLING_PREFIX)
        ]
        messages = [{"role": "system", "content": create_content(system)}] if system else []
        messages += [converted for message in self.messages for converted in message.to_messages()]
        output_format = self.output_config.format or self.output_format
        options = self.get_sampling_options() | self._get_tool_options()
        options |= {"max_tokens": self.max_tokens, "stop": self.stop_sequences}
        options["json_schema"] = output_format and output_format.definition
        last = messages[-1]
        is_prefilled = last["role"] == "assistant" and not last.get("tool_calls")
        arguments = self.chat_template_kwargs | ({"continue_final_message": True} if is_prefilled else {})
        think = None if self.thinking is None else self.thinking.type != "disabled"
        settings = GenerationSettings(options, arguments, think, self.output_config.effort)
        cache_salt = derive_cache_salt(api_key, self.metadata.user_id, cache_salt=self.cache_salt)
        return InferenceRequest([messages], settings, cache_salt, self.stream), MessagesWriter(service.name)

    def _get_tool_options(self) -> Json:
        choice = self.tool_choice
        custom_tools = [tool for tool in self.tools if tool.type == "custom"]
        for tool in self.tools:
            is_named = choice.type == "tool" and choice.name == tool.name
            if tool.type != "custom" and (is_named or (choice.type == "any" and not custom_tools)):
                raise ApiError(400, f"This server has no built-in tool {tool.type}.", param="tools")
        named_choice = {"type": "function", "function": {"name": choice.name}}
        return {
            "tools": [
                create_function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
                for tool in custom_tools
            ],
            "tool_choice": {"any": "required", "tool": named_choice}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }


class CountTokensBody(MessagesBody):
    async def respond(self, service: Service, api_key: str, queue: ChunkQueue) -> bytes:
        return await service.compute_response(
            lambda: {"input_tokens": len(service.encode_prompt(self.translate(service, api_key)[0]))}
        )
