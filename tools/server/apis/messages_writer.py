"""The responses and events of Anthropic's /v1/messages."""

import json
import uuid
from collections.abc import Sequence

from ....runtime.output_parsers.reply import Reply
from ..errors import ApiError
from ..protocol import Json, encode_event
from .blocks import Block, BlockWriter, split_reply

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# The type and the field name of each block type's deltas.
_DELTA_FORMATS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients discard thinking blocks whose signature is empty


class MessagesWriter(BlockWriter):
    def __init__(self, model_name: str) -> None:
        super().__init__()
        self._header = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }

    def build_response(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        content = list(map(_format_block, split_reply(reply)))
        return self._header | {"content": content, **_format_stop(reply), "usage": _format_usage(reply)}

    def start_stream(self) -> bytes:
        """The token counts follow in `message_delta`, since only the prefill tells the cached part."""
        usage = {"input_tokens": 0, "output_tokens": 0}
        message = self._header | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return encode_event({"type": "message_start", "message": message})

    def finish_stream(self, replies: Sequence[Reply]) -> bytes:
        (reply,) = replies
        # Anthropic's clients parse incomplete JSON leniently, and would run the call with partial arguments.
        if reply.finish_reason != "length" and not all(map(self._is_complete, self._blocks)):
            raise ApiError(500, "The model wrote a malformed tool call. Try again.")
        delta = {"type": "message_delta", "delta": _format_stop(reply), "usage": _format_usage(reply)}
        return encode_event(delta) + encode_event({"type": "message_stop"})

    def write_error(self, error: ApiError) -> bytes:
        return encode_event(error.to_anthropic())

    def write_keep_alive(self) -> bytes:
        return encode_event({"type": "ping"})

    def _write_block_start(self, block: Block) -> bytes:
        content = _format_block(block)
        return encode_event({"type": "content_block_start", "index": block.index, "content_block": content})

    def _write_fragment(self, block: Block, fragment: str) -> bytes:
        delta_type, field_name = _DELTA_FORMATS[block.type]
        delta = {"type": delta_type, field_name: fragment}
        return encode_event({"type": "content_block_delta", "index": block.index, "delta": delta})

    def _write_block_end(self, block: Block) -> bytes:
        return encode_event({"type": "content_block_stop", "index": block.index})


def _format_block(block: Block) -> Json:
    if block.type == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.type == "text":
        return {"type": "text", "text": block.text}
    return {
        "type": "tool_use",
        "id": block.call_id,
        "name": block.name,
        "input": json.loads(block.text or "{}"),
    }


def _format_stop(reply: Reply) -> Json:
    if reply.stop_string is not None and reply.finish_reason == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
    return {"stop_reason": _STOP_REASONS[reply.finish_reason], "stop_sequence": None}


def _format_usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.prompt_tokens - reply.cached_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.completion_tokens,
        "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
    }
