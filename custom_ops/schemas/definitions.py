"""Maps a node to its function, for the qmoe operators whose attributes determine the definition."""

from collections.abc import Iterable

import onnx_ir as ir

from ..graph.domains import DOMAIN
from .head_matmul import HEAD_MATMUL, define_head_matmul
from .index_scores import INDEX_SCORES, define_index_scores
from .preamble import ATTENTION_LENGTHS, PLACE_TOKENS, define_attention_lengths, define_place_tokens
from .recurrent import OPERATORS, define_recurrent
from .rotary_tables import ROTARY_TABLES, define_rotary_tables

_DEFINERS = dict.fromkeys(OPERATORS, define_recurrent) | {
    PLACE_TOKENS: define_place_tokens,
    ATTENTION_LENGTHS: define_attention_lengths,
    HEAD_MATMUL: define_head_matmul,
    INDEX_SCORES: define_index_scores,
    ROTARY_TABLES: define_rotary_tables,
}


def define_calls(nodes: Iterable[ir.Node], opset: int) -> list[ir.Function]:
    """The functions that these nodes call. Each node's overload is set to match its function's."""
    calls = [node for node in nodes if node.domain == DOMAIN and node.op_type in _DEFINERS]
    return [_DEFINERS[call.op_type](call, opset) for call in calls]
