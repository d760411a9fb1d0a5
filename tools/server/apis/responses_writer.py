"""The responses and events of OpenAI's /v1/responses."""

import json
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

from ....runtime.output_parsers.reply import Reply
from ..errors import ApiError
from ..protocol import Json, encode_event
from .blocks import Block, BlockWriter, split_reply
from .responses_items import CUSTOM_TOOL_PARAMETER, ClientTool

_TEXT_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


class ResponsesWriter(BlockWriter):
    def __init__(
        self, echoed_fields: Json, tools: Mapping[str, ClientTool], on_response: Callable[[Json], None]
    ) -> None:
        """`tools` is keyed by the names that the model sees. `on_response` receives the final response."""
        super().__init__()
        self._tools, self._on_response, self._sequence_numbers = tools, on_response, count()
        self._response = echoed_fields | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def build_response(self, replies: Sequence[Reply]) -> Json:
        return self._finish_response(replies[0], split_reply(replies[0]))

    def start_stream(self) -> bytes:
        return self._encode("created", response=self._response) + self.write_keep_alive()

    def finish_stream(self, replies: Sequence[Reply]) -> bytes:
        response = self._finish_response(replies[0], list(filter(self._is_complete, self._blocks)))
        return self._encode(response["status"], response=response)

    def write_error(self, error: ApiError) -> bytes:
        details = {
            "code": "server_error" if error.status >= 500 else "invalid_prompt",
            "message": error.message,
        }
        return self._encode("failed", response=self._response | {"status": "failed", "error": details})

    def write_keep_alive(self) -> bytes:
        """An event, since the idle timeout of some clients ignores comment lines."""
        return self._encode("in_progress", response=self._response)

    def _write_block_start(self, block: Block) -> bytes:
        item = self._format_item(block) | {"status": "in_progress"}
        if block.type == "call":
            return self._encode("output_item.added", output_index=block.index, item=item)
        events = self._encode("output_item.added", output_index=block.index, item=item | {"content": []})
        return events + self._encode_for_block("content_part.added", block, part=item["content"][0])

    def _write_fragment(self, block: Block, fragment: str) -> bytes:
        if block.type != "call":
            return self._encode_for_block(
                f"{_TEXT_TYPES[block.type]}.delta", block, delta=fragment, logprobs=[]
            )
        if self._is_custom_call(block):  # its input is known only when the JSON around it is complete
            return b""
        return self._encode_for_block("function_call_arguments.delta", block, delta=fragment)

    def _write_block_end(self, block: Block) -> bytes:
        if not self._is_complete(block):  # clients run a call when its item is done
            return b""
        item = self._format_item(block)
        if block.type != "call":
            events = self._encode_for_block(
                f"{_TEXT_TYPES[block.type]}.done", block, text=block.text, logprobs=[]
            )
            events += self._encode_for_block("content_part.done", block, part=item["content"][0])
        elif self._is_custom_call(block):
            events = self._encode_for_block("custom_tool_call_input.delta", block, delta=item["input"])
            events += self._encode_for_block("custom_tool_call_input.done", block, input=item["input"])
        else:
            events = self._encode_for_block("function_call_arguments.done", block, arguments=block.text)
        return events + self._encode("output_item.done", output_index=block.index, item=item)

    def _finish_response(self, reply: Reply, blocks: list[Block]) -> Json:
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        output = list(map(self._format_item, blocks))
        response = self._response | {"status": "completed", "output": output, "usage": usage}
        if reply.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        self._on_response(response)
        return response

    def _format_item(self, block: Block) -> Json:
        item = {"id": _get_item_id(block), "status": "completed"}
        if block.type == "reasoning":
            part = {"type": "reasoning_text", "text": block.text}
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        if block.type == "text":
            part = {"type": "output_text", "text": block.text, "annotations": []}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        tool = self._tools.get(block.name)
        item |= {"call_id": block.call_id, "name": tool.tool.name if tool else block.name}
        item |= {"namespace": tool.namespace} if tool and tool.namespace else {}
        if not self._is_custom_call(block):
            return item | {"type": "function_call", "arguments": block.text}
        text = json.loads(block.text or "{}").get(CUSTOM_TOOL_PARAMETER)
        return item | {"type": "custom_tool_call", "input": text if isinstance(text, str) else block.text}

    def _is_custom_call(self, block: Block) -> bool:
        return block.name in self._tools and self._tools[block.name].tool.type == "custom"

    def _encode_for_block(self, name: str, block: Block, **fields: Any) -> bytes:
        position = {"item_id": _get_item_id(block), "output_index": block.index}
        return self._encode(
            name, **position, **({} if block.type == "call" else {"content_index": 0}), **fields
        )

    def _encode(self, name: str, **fields: Any) -> bytes:
        return encode_event(
            {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}
        )


def _get_item_id(block: Block) -> str:
    return {"reasoning": "rs_", "text": "msg_", "call": "fc_"}[block.type] + block.id
