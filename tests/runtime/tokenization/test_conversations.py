"""Every part of a valid OpenAI conversation reaches the model, with each published chat template."""

import json
import random
import re
from itertools import count

import pytest
from chatting.templates import create_byte_tokenizer, list_published_templates, published
from qmoe.custom_ops import InputError
from qmoe.runtime.tokenization import sandbox

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
USER = {"role": "user", "content": "Why?"}


class ConversationGenerator:
    """Generates valid requests in which each text is a unique word, `word{N}x`."""

    def __init__(self, seed):
        self.random, self.counter = random.Random(seed), count()

    def create_word(self):
        return f"word{next(self.counter)}x"

    def create_content(self):
        if self.random.random() < 0.7:
            return self.create_word()
        return [{"type": "text", "text": self.create_word()} for _ in range(self.random.randint(1, 2))]

    def create_schema(self, depth=0):
        leaves = [
            {"type": "string"},
            {"type": "integer", "enum": [1, 2], "default": 2},
            {"type": ["string", "null"]},
            {"anyOf": [{"type": "number"}, {"type": "null"}], "default": None},
            {"type": "array"},
            {},
            True,
        ]
        if depth and (depth > 2 or self.random.random() < 0.7):
            return self.random.choice(leaves)
        properties = {self.create_word(): self.create_schema(depth + 1) for _ in range(2)}
        schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
        if depth:
            return self.random.choice([schema, {"type": "array", "items": schema}, {"oneOf": [schema]}])
        if self.random.random() < 0.2:
            schema["$defs"] = {"Item": self.create_schema(1)}
            properties[self.create_word()] = {"$ref": "#/$defs/Item"}
        return schema

    def create_tool(self):
        function = {"name": self.create_word()}
        if self.random.random() < 0.7:
            function["description"] = self.create_word()
        if self.random.random() < 0.8:
            function["parameters"] = self.create_schema()
        return {"type": "function", "function": function}

    def create_tool_turn(self):
        calls = []
        for _ in range(self.random.randint(1, 3)):
            value = self.random.choice([self.create_word(), [self.create_word(), None, 1.5], {"a": True}])
            arguments = self.random.choice([json.dumps({self.create_word(): value}), "{}", ""])
            if self.random.random() < 0.1:
                arguments = '{"path": "' + self.create_word()
            function = {"name": self.create_word(), "arguments": arguments}
            calls.append({"id": f"call_{next(self.counter)}", "type": "function", "function": function})
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": self.create_content()} for call in calls
        ]
        self.random.shuffle(results)
        content = self.random.choice([None, self.create_content()])
        return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]

    def create_request(self):
        messages = []
        for _ in range(self.random.randint(1, 7)):
            role = self.random.choice(["system", "developer", "user", "user", "assistant", "tool"])
            if role == "tool":
                messages += self.create_tool_turn()
            else:
                content = self.create_content() if self.random.random() < 0.9 else ""
                messages.append({"role": role, "content": content})
        for message in messages:
            if message["role"] == "assistant" and self.random.random() < 0.4:
                message["reasoning_content"] = "Hm."  # which templates may omit by design
        arguments = {"tools": [self.create_tool() for _ in range(self.random.randint(0, 2))] or None}
        if self.random.random() < 0.5:
            arguments["reasoning_effort"] = self.random.choice(EFFORTS)
        return messages, arguments


def render_prompt(tokenizer, messages, **arguments):
    return tokenizer.codec.decode(tokenizer.encode_chat(messages, **arguments), skip_special_tokens=False)


def check_random_requests(template, seed, request_count):
    tokenizer, generator = create_byte_tokenizer(template), ConversationGenerator(seed)
    for _ in range(request_count):
        messages, arguments = generator.create_request()
        request = json.dumps([messages, arguments])
        prompt = render_prompt(tokenizer, messages, **arguments)
        assert [word for word in re.findall(r"word\d+x", request) if word not in prompt] == [], request
        assert "'type': 'text'" not in prompt and "zq" not in prompt, request
        assert json.dumps([messages, arguments]) == request


@pytest.mark.parametrize("name", list_published_templates())
def test_every_fragment_of_a_random_request_is_in_the_prompt(name):
    check_random_requests(published(name), name, request_count=4)


def create_call(call_id, name):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": '{"a": 1}'}}


PARALLEL_CALLS = [
    USER,
    {"role": "assistant", "tool_calls": [create_call("call_1", "first"), create_call("call_2", "second")]},
    {"role": "tool", "tool_call_id": "call_2", "content": "two"},
    {"role": "tool", "tool_call_id": "call_1", "content": "one"},
]
KIMI_TEMPLATE = (
    "{% for message in messages %}{{ message.tool_call_id }}={{ message.content }};"
    "{% for call in message.tool_calls %}{{ call.id }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "messages", "pattern"),
    [
        (
            "gptoss",
            [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, USER],
            r"# Instructions\n\nA\n\nB\n\n<\|end\|><\|start\|>user<\|message\|>Why",
        ),
        (
            "gptoss",
            PARALLEL_CALLS,
            r'to=functions.first.*functions.first to=.*"one".*functions.second to=.*"two"',
        ),
        ("qwen3", PARALLEL_CALLS, r"<tool_response>\none\n</tool_response>\n<tool_response>\ntwo"),
        (
            "mistral_nemo",
            PARALLEL_CALLS,
            r'"first".*?"id": "(\w{9})".*\[TOOL_RESULTS\].*one, "call_id": "\1"',
        ),
        (
            "cohere2",
            [{"role": "developer", "content": "Rule"}, USER],
            r"<\|SYSTEM_TOKEN\|>.*Rule.*<\|USER_TOKEN\|>Why",
        ),
        ("qwen3_6", [USER, {"role": "system", "content": "Rule"}], r"user\nWhy\?.*user\nRule"),
        ("qwen3", [USER, {"role": "assistant", "content": "A </think> B"}, USER], "A </think> B"),
        ("deepseekv3", PARALLEL_CALLS, r'first\n```json\n\{"a": 1\}.*tool▁output▁begin.>one'),
        (KIMI_TEMPLATE, PARALLEL_CALLS, r'functions.second:1\{"a": 1\}functions.first:0=one'),
    ],
)
def test_an_adapted_conversation_uses_the_templates_own_markup(template, messages, pattern):
    tokenizer = create_byte_tokenizer(template if "{" in template else published(template))
    assert re.search(pattern, render_prompt(tokenizer, messages), re.DOTALL)


@pytest.mark.parametrize(
    ("name", "requested", "expected"),
    [
        ("qwen3_8", "high", "xhigh"),
        ("qwen3_8", "minimal", "low"),
        ("gptoss", "max", "high"),
        ("gptoss", "none", "low"),
        ("mistral_medium_3_5", "minimal", "high"),
        ("mistral_medium_3_5", "none", "none"),
        ("glm5_3", "medium", "high"),
    ],
)
def test_reasoning_effort_maps_to_the_nearest_supported_level(name, requested, expected):
    fixed_template = f"{{% set reasoning_effort = '{expected}' %}}{published(name)}"
    actual = render_prompt(create_byte_tokenizer(published(name)), [USER], reasoning_effort=requested)
    assert actual == render_prompt(create_byte_tokenizer(fixed_template), [USER])


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3", "assistant\n<think>\n\n</think>\n\nBecause "),
        ("gptoss", "<|channel|>final<|message|>Because "),
    ],
)
def test_a_continued_message_ends_the_prompt(name, ending):
    tokenizer = create_byte_tokenizer(published(name))
    messages = [USER, {"role": "assistant", "content": "Because "}]
    assert render_prompt(tokenizer, messages, continue_final_message=True).endswith(ending)
    with pytest.raises(InputError, match="final assistant message"):
        tokenizer.encode_chat([USER], continue_final_message=True)


def test_json_escapes_in_arguments_do_not_become_a_special_token():
    tokenizer = create_byte_tokenizer("{% for m in messages %}{{ m.content }}{% endfor %}<|end|>")
    call = {"function": {"name": "f", "arguments": r'{"a": "\u003c|end|>"}'}}
    tokens = tokenizer.encode_chat([USER, {"role": "assistant", "tool_calls": [call]}])
    assert tokens.count(tokenizer.special_tokens["<|end|>"]) == 1


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3_coder_v2"])
def test_the_values_of_a_referenced_enum_are_in_the_prompt(name):
    schema = {"properties": {"unit": {"$ref": "#/$defs/Unit"}}, "$defs": {"Unit": {"enum": ["kelvin"]}}}
    tokenizer, messages = create_byte_tokenizer(published(name)), [{"role": "user", "content": "Hi."}]
    assert "kelvin" in render_prompt(tokenizer, messages, tools=[{"name": "f", "parameters": schema}])


def test_a_template_that_omits_a_message_is_an_error():
    with pytest.raises(InputError, match="omits"):
        create_byte_tokenizer("{{ messages[-1].content }}").encode_chat(PARALLEL_CALLS)


def test_the_work_of_a_template_is_limited(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_LOOKUPS", 20_000)
    tokenizer = create_byte_tokenizer(published("gptoss"))
    tokenizer.encode_chat(PARALLEL_CALLS * 5)
    with pytest.raises(InputError, match="20,000 lookups"):
        tokenizer.encode_chat(PARALLEL_CALLS * 100)
