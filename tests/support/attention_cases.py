"""Random GroupQueryAttention nodes, with their float64 results."""

from dataclasses import dataclass

import numpy as np
from qmoe.custom_ops.graph.single_node import GraphInput, build_single_node_model

POSITIONS = 1400


@dataclass
class Layer:
    heads: int = 4
    kv_heads: int = 2
    size: int = 32
    packed: bool = False
    rotary_dim: int = 0
    interleaved: bool = False
    positions: bool = False
    window: int = -1
    softcap: float = 0.0
    sinks: bool = False
    causal: bool = True
    query_lengths: bool = False
    bias_heads: int = 0  # 1 shares a bias among the heads

    def __post_init__(self):
        self.rng = np.random.default_rng(0)
        self.angles = np.arange(POSITIONS)[:, None] * 0.7 ** np.arange(self.rotary_dim // 2)
        self.sink = self.rng.normal(2, 1, self.heads).astype(np.float32)

    def model(self):
        tables = [f(self.angles).astype(np.float32) if self.rotary_dim else None for f in (np.cos, np.sin)]
        inputs = [
            GraphInput("query"),
            *([None, None] if self.packed else [GraphInput("key"), GraphInput("value")]),
            GraphInput("past_key"),
            GraphInput("past_value"),
            GraphInput("lengths", np.int32),
            GraphInput("total", np.int32),
            *tables,
            GraphInput("positions", np.int64) if self.positions else None,
            GraphInput("bias") if self.bias_heads else None,
            self.sink if self.sinks else None,
            *([None] * 4 + [GraphInput("query_lengths", np.int32)] if self.query_lengths else []),
        ]
        attributes = {
            "num_heads": self.heads,
            "kv_num_heads": self.kv_heads,
            "do_rotary": int(self.rotary_dim > 0),
            "rotary_interleaved": int(self.interleaved),
            "local_window_size": self.window,
            "softcap": self.softcap,
            "causal": int(self.causal),
        }
        return build_single_node_model("GroupQueryAttention", inputs, attributes, outputs=3)

    def case(self, pasts, length, counts=None):
        """Feeds, and each row's expected output for its real tokens."""
        batch, counts = len(pasts), np.array(counts or [length] * len(pasts))
        q, k, v = (self._random(batch, length, heads) for heads in (self.heads, self.kv_heads, self.kv_heads))
        past_key, past_value = (self._random(batch, self.kv_heads, max(pasts)) for _ in "kv")
        positions = np.array(pasts)[:, None] + np.arange(length)
        position_ids = self.rng.integers(0, 1000, positions.shape)
        if self.positions:
            positions = position_ids if max(pasts) or self.query_lengths else position_ids[0, 0] + positions
        flat = [x.reshape(batch, length, -1) for x in (q, k, v)]
        feeds = (
            {"query": np.concatenate(flat, 2)}
            if self.packed
            else dict(zip(("query", "key", "value"), flat, strict=True))
        )
        feeds |= {
            "past_key": past_key,
            "past_value": past_value,
            "total": np.array(max(pasts) + length, np.int32),
        }
        feeds["lengths"] = (pasts + counts - 1).astype(np.int32)
        feeds |= {"positions": position_ids} if self.positions else {}
        feeds |= {"query_lengths": counts.astype(np.int32)} if self.query_lengths else {}
        bias = np.zeros((batch, 1, length, max(pasts) + length), np.float32)
        if self.bias_heads:
            bias = feeds["bias"] = self.rng.normal(0, 1, (batch, self.bias_heads, *bias.shape[2:])).astype(
                "f"
            )

        expected = []
        for b, (past, count) in enumerate(zip(pasts, counts, strict=True)):
            rotated_q, rotated_k = (self._turn(x[b, :count], positions[b, :count]) for x in (q, k))
            keys = np.concatenate([past_key[b, :, :past], rotated_k.swapaxes(0, 1)], 1)
            values = np.concatenate([past_value[b, :, :past], v[b, :count].swapaxes(0, 1)], 1)
            expected.append(self.attend(rotated_q, keys, values, past, bias[b, :, :count, : past + count]))
        return feeds, np.concatenate(expected), counts

    def _random(self, *shape):
        return self.rng.normal(0, 1.5, (*shape, self.size)).astype(np.float32)

    def _turn(self, x, positions):
        x = x.astype(np.float64)
        half = self.rotary_dim // 2
        first, second = (
            (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
            if self.interleaved
            else (slice(half), slice(half, 2 * half))
        )
        rotated_pairs = (x[..., first] + 1j * x[..., second]) * np.exp(1j * self.angles[positions, None])
        x[..., first], x[..., second] = rotated_pairs.real, rotated_pairs.imag
        return x

    def attend(self, queries, keys, values, past=0, bias=0):
        """Queries are `[tokens, heads, size]`, and keys and values `[kv_heads, keys, size]`."""
        keys, values = (x.repeat(self.heads // self.kv_heads, 0) for x in (keys, values))
        scores = queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) / self.size**0.5
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        distances = past + np.arange(len(queries))[:, None] - np.arange(keys.shape[1])
        is_visible = ((distances >= 0) | (not self.causal)) & ((distances < self.window) | (self.window < 0))
        scores = np.where(is_visible, scores + bias, -np.inf)
        sinks = np.where(self.sinks, self.sink.astype(float), -np.inf)[:, None, None]
        weights = np.exp(scores - np.logaddexp(np.logaddexp.reduce(scores, 2, keepdims=True), sinks))
        return (weights @ values).swapaxes(0, 1).reshape(len(queries), self.heads * self.size)
