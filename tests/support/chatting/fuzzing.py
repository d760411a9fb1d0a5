"""Mutates valid request bodies, and checks that the server answers each without an internal error."""

import json
import random
from contextlib import closing

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "F.", "parameters": SCHEMA, "strict": True}
SAMPLING = {"temperature": 1, "top_k": 5, "top_p": 0.9, "seed": 1, "min_p": 0.1, "repeat_penalty": 1.1}
SAMPLING |= {"stream": False, "cache_salt": "s", "ignore_eos": False}
CHOICES = SAMPLING | {"max_tokens": 2, "n": 1, "stop": ["x"], "logit_bias": {"7": 1}, "user": "u"}
TEXT = {"type": "text", "text": "Hi"}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
CHAT = {
    "messages": [
        {"role": "developer", "content": "S", "name": "n"},
        {"role": "user", "content": [TEXT]},
        {"role": "assistant", "content": "A", "reasoning_content": "R", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "1"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "low"},
}
ALLOWED_TOOLS = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "f"}}]}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": "Hi"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "R"},
                {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}, TEXT]},
        {"role": "assistant", "content": "A"},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}, {"type": "bash_20250124", "name": "bash"}],
    "tool_choice": {"type": "auto", "name": "f"},
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "low"},
}
VALID_BODIES = {
    "/v1/chat/completions": CHOICES
    | CHAT
    | {
        "tool_choice": {"type": "allowed_tools", "allowed_tools": ALLOWED_TOOLS},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "top_logprobs": 2,
        "continue_final_message": False,
    },
    "/v1/completions": CHOICES | {"prompt": ["Hi", [5, 6]], "echo": True, "logprobs": 1},
    "/v1/responses": SAMPLING
    | {
        "instructions": "S",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [
            {"type": "function", **FUNCTION},
            {
                "type": "namespace",
                "name": "n",
                "tools": [{"type": "custom", "name": "g", "format": {"definition": "d"}}],
            },
        ],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "f"}],
        },
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "none"},
        "metadata": {"a": "b"},
        "max_output_tokens": 2,
    },
    "/v1/messages": SAMPLING
    | MESSAGES
    | {"max_tokens": 2, "stop_sequences": ["x"], "metadata": {"user_id": "u"}},
    "/v1/messages/count_tokens": MESSAGES,
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [5, 6]},
}
EMBEDDING_BODY = {"input": ["Hi", [5, 6]], "dimensions": 4, "encoding_format": "base64"}
_VALUES = [
    *(
        None,
        True,
        False,
        0,
        -1,
        1,
        3,
        2**31,
        2**32 - 1,
        2**64,
        -(10**400),
        10**400,
        0.5,
        1e308,
        1e-320,
        "1e999",
    ),
    *("", " ", "\0", "\ud800", "é🙂", "<|im_end|>", "</think>", "{", "{{ x }}", "a" * 3000, "$x", "#"),
    *("function", "user", "tool", "system", "required", "none", "any", "object", "text"),
    *([], {}, [[]], [{}], [None], {"": ""}, {"$ref": "#"}, json.loads("[" * 150 + "]" * 150)),
]


def _list_locations(value):
    """Each (container, key) in a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [location for key in keys for location in [(value, key), *_list_locations(value[key])]]


def mutate_body(body, generator):
    body = json.loads(json.dumps(body))
    if "stream" in body:
        body["stream"] = generator.random() < 0.3
    for _ in range(generator.choice([1, 1, 2, 3])):
        if not (locations := _list_locations(body)):
            break
        (container, key), (other, other_key) = generator.choices(locations, k=2)
        value = generator.choice([other[other_key], *generator.choices(_VALUES, k=3)])
        if generator.random() < 0.15:
            del container[key]
        else:
            container[key] = json.loads(json.dumps(value))
    return json.dumps(body).replace('"1e999"', "1e999").encode()


def find_internal_errors(server, path, valid_body, seed, request_count):
    """The mutated bodies that caused an internal error, and the set of statuses."""
    assert server.request_json(valid_body, path)[0] == 200
    generator, failures, statuses = random.Random(seed), [], set()
    for _ in range(request_count):
        data = mutate_body(valid_body, generator)
        with closing(server.send_request(data, path)) as connection:
            response = connection.getresponse()
            statuses.add(response.status)
            if b"The server failed" in response.read() or response.status >= 500:
                failures.append(data)
    return failures, statuses
