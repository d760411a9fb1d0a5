"""Divides a reply into blocks: the output items of /v1/responses, or the content of /v1/messages."""

import uuid
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from ....runtime.output_parsers.reply import Delta, Reply
from ..protocol import ResponseWriter

BlockType = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    type: BlockType
    fragments: list[str] = field(default_factory=list)  # of the text, or of a call's JSON arguments
    call_id: str = ""
    name: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.fragments)


class BlockWriter(ResponseWriter):
    """Subclasses write the events for the start, each fragment and the end of a block."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._completed_call_ids: set[str] = set()

    def write_delta(self, index: int, delta: Delta) -> bytes:
        events = [self._add_text("reasoning", delta.reasoning), self._add_text("text", delta.content)]
        self._completed_call_ids.update(call["id"] for call in delta.tool_calls)
        for call in delta.tool_call_deltas:
            if call.name is not None:
                events.append(self._start_block("call", call.id or "", call.name))
            events.append(self._add_fragment(self._blocks[-1], call.arguments))
        return b"".join(events)

    def finish_choice(self, index: int, reply: Reply) -> bytes:
        return self._write_block_end(self._blocks[-1]) if self._blocks else b""

    @abstractmethod
    def _write_block_start(self, block: Block) -> bytes: ...

    @abstractmethod
    def _write_fragment(self, block: Block, fragment: str) -> bytes: ...

    @abstractmethod
    def _write_block_end(self, block: Block) -> bytes: ...

    def _is_complete(self, block: Block) -> bool:
        """False for a call that is truncated or malformed, which the parser never completes."""
        return block.type != "call" or block.call_id in self._completed_call_ids

    def _add_text(self, block_type: BlockType, text: str) -> bytes:
        if not text:
            return b""
        is_open = self._blocks and self._blocks[-1].type == block_type
        events = b"" if is_open else self._start_block(block_type)
        return events + self._add_fragment(self._blocks[-1], text)

    def _add_fragment(self, block: Block, fragment: str) -> bytes:
        block.fragments.append(fragment)
        return self._write_fragment(block, fragment) if fragment else b""

    def _start_block(self, block_type: BlockType, call_id: str = "", name: str = "") -> bytes:
        events = self._write_block_end(self._blocks[-1]) if self._blocks else b""
        self._blocks.append(Block(len(self._blocks), block_type, [], call_id, name))
        return events + self._write_block_start(self._blocks[-1])


def split_reply(reply: Reply) -> list[Block]:
    texts: list[tuple[BlockType, str | None]] = [("reasoning", reply.reasoning), ("text", reply.content)]
    blocks: list[Block] = []
    for block_type, text in texts:
        if text:
            blocks.append(Block(len(blocks), block_type, [text]))
    for call in reply.tool_calls:
        function = call["function"]
        blocks.append(Block(len(blocks), "call", [function["arguments"]], call["id"], function["name"]))
    return blocks
