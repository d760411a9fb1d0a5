"""A tiny export with another tokenizer, and a way to dictate what it writes."""

import json
import os
import shutil

import numpy as np
from qmoe.runtime.engine.engine import EngineStats
from qmoe.runtime.engine.sequence import EndOfStream, Sequence
from qmoe.runtime.engine.stream import OutputStream
from qmoe.tools import load

VOCAB_SIZE = 320  # the bytes, and room for markers

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name.", "maxLength": 40},
                "code": {"type": "string", "description": "Its postcode.", "pattern": "^[0-9]{2,4}$"},
                "days": {"type": "integer", "description": "How many.", "minimum": 1, "maximum": 9},
                "unit": {"type": "string", "description": "Of degrees.", "enum": ["C", "F"]},
                "hours": {
                    "type": "array",
                    "description": "Which.",
                    "items": {"enum": [6, 12]},
                    "maxItems": 3,
                },
                "wind": {"type": "boolean", "description": "Whether to include it."},
            },
            "required": ["city"],
        },
    },
}
CLOCK = {
    "type": "function",
    "function": {
        "name": "clock",
        "description": "The time.",
        "parameters": {"type": "object", "properties": {}},
    },
}
TOOLS = [WEATHER, CLOCK]
QUESTION = [{"role": "user", "content": "Is it warm?"}]


def with_tokenizer(export, folder, tokenizer, **settings):
    """A copy of the export, with this tokenizer and these further fields in its tokenizer_config.json."""
    shutil.copytree(export, folder, ignore=shutil.ignore_patterns("*.jinja", "model_fp16.onnx"))
    tokenizer.save_pretrained(folder)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return load(folder, threads=1)


class Script:
    """A mock of a model's engine. Its logits favour the given tokens, and then a stop token."""

    def __init__(self, tokens):
        self.tokens = tokens
        self.requests = []

    def create_stream(self, request):
        return OutputStream(Sequence(request), self._generate, wake=lambda: None)

    def get_stats(self):
        return EngineStats(0, 0, 0, 0)

    def _generate(self, sequence):
        request, sequence.process_id = sequence.request, os.getpid()
        self.requests.append(request)
        with sequence.contain_errors():
            for expected in [*self.tokens, min(request.stop_tokens)][: request.max_tokens]:
                logits = np.zeros(VOCAB_SIZE, np.float32)
                logits[expected] = 30
                if (token := request.sample_token(logits)) in request.stop_tokens:
                    break
                sequence.emit(token)
        sequence.emit(EndOfStream(sequence.error))


def dictate(model, reply):
    """Make the model answer every prompt with this text, or these tokens."""
    tokens = model.tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
    model.engine = Script(tokens)
    return model


def spelled(model, text):
    """The tokens of a text, a character at a time, so that none is a control token."""
    return [
        token for character in text for token in model.tokenizer.encode(character, add_special_tokens=False)
    ]


def calls_in(reply):
    return [
        (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.tool_calls
    ]
