"""What `Model.chat` returns, and the deltas in which `Model.stream_chat` streams it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ..sampling.logprobs import TokenLogprob

# {"id": ..., "type": "function", "function": {"name": ..., "arguments": a JSON string}}, as OpenAI has it.
ToolCall = dict[str, Any]
FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ToolCallDelta:
    """A fragment of a call's JSON arguments. Only the first delta of an `index` has the `id` and `name`."""

    index: int
    id: str | None
    name: str | None
    arguments: str


@dataclass
class Delta:
    """What some tokens add to a reply. `tool_calls` has a call once it is complete and valid."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list)

    def extend(self, later: "Delta") -> None:
        for name, value in vars(later).items():
            vars(self)[name] += value

    def drain(self) -> "Delta":
        """Move the contents to a new delta."""
        contents = Delta(**vars(self))
        vars(self).update(vars(Delta()))
        return contents


@dataclass(frozen=True)
class Reply:
    content: str | None  # None if there are only tool calls
    reasoning: str | None
    tool_calls: list[ToolCall]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int = field(compare=False)  # those of the prompt that needed no prefill
    tokens: list[int]  # the generated ids, without the stop token
    logprobs: list[TokenLogprob]  # one for each of the tokens, if they were requested
    stop_string: str | None = None  # the one that ended the answer
    reasoning_tokens: int = 0  # the count of `tokens` up to the last of the reasoning
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list, kw_only=True)  # from the second token

    @property
    def completion_tokens(self) -> int:
        return len(self.tokens)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to append to the conversation."""
        optional = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {k: v for k, v in optional.items() if v}
