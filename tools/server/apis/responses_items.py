"""Converts the input items and the tools of /v1/responses to the format of Chat Completions."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from ..errors import ApiError
from ..protocol import Json
from .base import Fields, Items, create_content, create_function_tool, create_tool_call, wrap_text

# A custom tool takes free text. Models know only functions, so it becomes one with a single parameter.
CUSTOM_TOOL_PARAMETER = "input"
_CUSTOM_TOOL_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_TOOL_PARAMETER: {"type": "string"}},
    "required": [CUSTOM_TOOL_PARAMETER],
}


class _Part(Fields):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


# The discriminator makes the error for an image name its type.
_Content = Annotated[Items[Annotated[_Part, Field(discriminator="type")]], BeforeValidator(wrap_text)]


class _Message(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(Fields):
    type: Literal["reasoning"]
    content: _Content = []
    summary: _Content = []


class _Call(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = Field(validation_alias=AliasChoices("arguments", "input"))

    def to_tool_call(self) -> Json:
        arguments = (
            self.arguments if self.type == "function_call" else {CUSTOM_TOOL_PARAMETER: self.arguments}
        )
        return create_tool_call(self.call_id, qualify_name(self.name, self.namespace), arguments)


class _CallOutput(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content


class ItemReference(Fields):
    type: Literal["item_reference"]
    id: str


def _infer_type(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "message" if "role" in item or "id" not in item else "item_reference"}
    return item


InputItem = Annotated[
    _Message | _Reasoning | _Call | _CallOutput | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_infer_type),
]


def convert_items(items: list[InputItem]) -> list[Json]:
    """Consecutive reasoning, text and call items form one assistant message."""
    messages: list[Json] = []
    for item in items:
        if isinstance(item, _CallOutput):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _convert(item.output)})
        elif isinstance(item, _Call):
            _get_reply(messages).setdefault("tool_calls", []).append(item.to_tool_call())
        elif isinstance(item, _Reasoning):
            if reasoning := "".join(part.text for part in item.content or item.summary):
                _get_reply(messages, "reasoning_content")["reasoning_content"] = reasoning
        elif isinstance(item, _Message):
            if item.role != "assistant":
                messages.append({"role": item.role, "content": _convert(item.content)})
            else:
                reply = _get_reply(messages, "content")
                reply["content"] = _convert(item.content)
    return messages


def _get_reply(messages: list[Json], field_name: str | None = None) -> Json:
    """The final assistant message, or a new one if there is none or it already has `field_name`."""
    if not messages or messages[-1]["role"] != "assistant" or field_name in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _convert(parts: list[_Part]) -> str | list[Json]:
    return create_content([part.text for part in parts])


class Tool(Fields):
    type: str  # any type but "function", "custom" and "namespace" is one of OpenAI's built-in tools
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    format: Json = {}  # of a custom tool
    tools: Items["Tool"] = []  # of a namespace


@dataclass(frozen=True)
class ClientTool:
    """A tool that the client runs."""

    tool: Tool
    namespace: str | None

    def to_function_tool(self) -> Json:
        tool, name = self.tool, qualify_name(self.tool.name, self.namespace)
        if tool.type == "function":
            return create_function_tool(name, tool.description, tool.parameters, tool.strict)
        grammar = tool.format.get("definition")
        suffix = f"\n\n`{CUSTOM_TOOL_PARAMETER}` must match this grammar:\n{grammar}" if grammar else ""
        return create_function_tool(name, (tool.description or "") + suffix, _CUSTOM_TOOL_SCHEMA, False)


def list_client_tools(tools: list[Tool]) -> list[ClientTool]:
    return [
        ClientTool(member, tool.name if tool.type == "namespace" else None)
        for tool in tools
        for member in (tool.tools if tool.type == "namespace" else [tool])
        if member.type in ("function", "custom")
    ]


def qualify_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class ToolChoice(Fields):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"  # of the type "allowed_tools"
    tools: Items["ToolChoice"] = []

    def to_chat_format(self) -> Json:
        if self.type in ("function", "custom"):
            return {"type": "function", "function": {"name": qualify_name(self.name, self.namespace)}}
        if self.type != "allowed_tools":
            raise create_builtin_tool_error(self.type)
        allowed = [tool for tool in self.tools if tool.type in ("function", "custom")] or self.tools
        tools = [tool.to_chat_format() for tool in allowed]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}


def create_builtin_tool_error(tool_type: str) -> ApiError:
    return ApiError(400, f"This server has no built-in tool {tool_type}.", "unsupported_value", "tool_choice")
