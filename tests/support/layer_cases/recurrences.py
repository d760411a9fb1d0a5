"""Random cases of the operators with a state, and what they should give, in float64 and token by token."""

from dataclasses import asdict, dataclass, field

import numpy as np

from .calls import make_call_model


@dataclass(frozen=True)
class Recurrence:
    offset: int | None = field(default=None, kw_only=True)  # of every input within a wider row

    def feeds(self, real_counts, tokens, first_positions=None, seed=0):
        rng, batch = np.random.default_rng(seed), len(real_counts)
        first = np.array(first_positions or [7] * batch)[:, None]
        margins = [(0, 0), (0, 0), (0, 0) if self.offset is None else (self.offset, 3)]
        rows = self.rows(lambda width: rng.standard_normal((batch, tokens, width)))
        floats = {name: np.pad(x, margins, constant_values=9) for name, x in rows.items()} | self.weights(rng)
        return {
            "past": rng.standard_normal((batch, *self.state_shape), np.float32),
            "positions": first + np.arange(tokens),
            "real_count": np.array(real_counts)[:, None],
        } | {name: x.astype(np.float32) for name, x in floats.items()}

    @property
    def widths(self):
        return {name: x.shape[-1] for name, x in self.rows(lambda width: np.ones(width)).items()}

    def model(self):
        offsets = {} if self.offset is None else {f"{name}_offset": self.offset for name in self.widths}
        attributes = {name: value for name, value in asdict(self).items() if name not in ("offset", "extra")}
        attributes = {
            name: value if isinstance(value, float) else int(value) for name, value in attributes.items()
        }
        return make_call_model(
            type(self).__name__, self.feeds([1], 1), attributes | offsets, [np.float32] * 2
        )

    def expected(self, feeds):
        """For each row, its real tokens' outputs and its last state."""
        start, results = self.offset or 0, []
        for row, (count,) in enumerate(feeds["real_count"]):
            state, outputs = feeds["past"][row].astype(np.float64) * (feeds["positions"][row, 0] > 0), []
            for token in range(count):
                own = {
                    name: feeds[name][row, token, start : start + width]
                    for name, width in self.widths.items()
                }
                output, state = self.step(
                    state, **{k: v.astype(np.float64) for k, v in own.items()}, feeds=feeds
                )
                outputs.append(output)
            results.append((np.array(outputs), state))
        return results

    def weights(self, rng):
        return {}


@dataclass(frozen=True)
class CausalConvolution(Recurrence):
    channels: int = 37
    width: int = 4
    silu: bool = True
    extra: bool = True  # a bias

    @property
    def state_shape(self):
        return self.width - 1, self.channels

    def rows(self, normal):
        return {"x": normal(self.channels)}

    def weights(self, rng):
        bias = {"bias": rng.standard_normal(self.channels)} if self.extra else {}
        return {"weights": rng.standard_normal((self.width, self.channels))} | bias

    def step(self, state, x, feeds):
        window = np.vstack([state, x])
        total = (window * feeds["weights"]).sum(0) + feeds.get("bias", 0)
        return total / (1 + np.exp(-total)) if self.silu else total, window[1:]


@dataclass(frozen=True)
class LinearRecurrence(Recurrence):
    heads: int = 4
    key_heads: int = 2
    key_size: int = 24
    value_size: int = 64
    decay_by_key: bool = False
    scale: float = 0.5
    extra: bool = True  # the delta rule

    @property
    def state_shape(self):
        return self.heads, self.key_size, self.value_size

    def rows(self, normal):
        keys = self.key_heads * self.key_size
        return {
            "query": normal(keys),
            "key": normal(keys) * self.key_size**-0.5,
            "value": normal(self.heads * self.value_size),
            "decay": -0.2 * abs(normal(self.heads * (self.key_size if self.decay_by_key else 1))),
        } | ({"beta": 0.5 + 0.4 * np.tanh(normal(self.heads))} if self.extra else {})

    def step(self, state, query, key, value, decay, feeds, beta=None):
        query, key = (
            x.reshape(self.key_heads, -1).repeat(self.heads // self.key_heads, 0) for x in (query, key)
        )
        state, value = state * np.exp(decay).reshape(self.heads, -1, 1), value.reshape(self.heads, -1)
        if beta is not None:
            value = beta[:, None] * (value - np.einsum("hk,hkv->hv", key, state))
        state = state + np.einsum("hk,hv->hkv", key, value)
        return self.scale * np.einsum("hk,hkv->hv", query, state).ravel(), state


@dataclass(frozen=True)
class SelectiveScan(Recurrence):
    size: int = 5
    channels: int = 77

    @property
    def state_shape(self):
        return self.size, self.channels

    def rows(self, normal):
        wide, narrow = self.channels, self.size
        return {"x": normal(wide), "step": 0.3 * abs(normal(wide)), "b": normal(narrow), "c": normal(narrow)}

    def weights(self, rng):
        return {"rates": -rng.random(self.state_shape)}

    def step(self, state, x, step, b, c, feeds):
        state = state * np.exp(feeds["rates"] * step) + np.outer(b, x * step)
        return c @ state, state


CASES = [
    CausalConvolution(),
    CausalConvolution(channels=2100, width=3, silu=False, extra=False, offset=5),
    LinearRecurrence(),
    LinearRecurrence(heads=9, key_heads=9, key_size=19, value_size=43, decay_by_key=True, offset=2),
    LinearRecurrence(heads=8, key_heads=1, value_size=32, extra=False, offset=0),
    SelectiveScan(),
    SelectiveScan(size=16, channels=64, offset=1),
]
