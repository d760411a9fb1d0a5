"""Random cases of the operators that open a step. Each gives a model and its feeds."""

import numpy as np

from .calls import make_call_model

VOCAB_SIZE = 50


def place_tokens(rng):
    batch, tokens, past = rng.integers(1, [4, 9, 6])
    feeds = {
        "input_ids": rng.integers(VOCAB_SIZE, size=(batch, tokens)),
        "attention_mask": rng.integers(2, size=(batch, past - 1 + tokens)),
        "logits_positions": rng.integers(-tokens, tokens, rng.integers(4)),
    }
    return make_call_model("PlaceTokens", feeds, {"vocab_size": VOCAB_SIZE}, [np.int64] * 6), feeds


def attention_lengths(rng):
    batch, tokens = rng.integers(1, [4, 9])
    has_cache, has_capacity = rng.integers(2, size=2)
    past = has_cache * rng.integers(6)
    cached = rng.integers(past + 1, size=(batch, 1))
    feeds = {
        "positions": cached + np.arange(tokens),
        "real_count": rng.integers(tokens + 1, size=(batch, 1)),
        "cached_count": cached,
        "total": np.array(past + tokens),
    }
    if has_cache:
        feeds["past_key"] = np.zeros((batch, 2, past + has_capacity * (tokens + 1), 8), np.float32)
    return make_call_model("AttentionLengths", feeds, {}, [np.int32] * 2), feeds


def rotary_tables(rng):
    feeds = {
        "positions": rng.integers(5000, size=(2, 1)) + np.arange(rng.integers(1, 300)),
        "total": np.array(5300),
        "rates": rng.random(37, np.float32),
    }
    return make_call_model(
        "RotaryTables", feeds, {"scale": float(rng.choice([1, 1.25]))}, [np.float32] * 2
    ), feeds
