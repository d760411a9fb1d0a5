"""The effect of a request's options on its reply, through `Model`."""

import json

import jsonschema
import pytest
from chatting.models import QUESTION, TOOLS, calls_in, dictate, spelled
from chatting.templates import own, published
from qmoe.custom_ops import InputError

CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def qwen(chat_model):
    return chat_model(published("qwen3"))


def test_a_call_is_text_unless_tools_are_offered(qwen):
    dictate(qwen, CALL)
    assert qwen.generate(QUESTION) == qwen.chat(QUESTION, tools=TOOLS, tool_choice="none").content == CALL


def test_parallel_calls_can_be_switched_off(qwen):
    dictate(qwen, f"{CALL}\n{CALL}")
    assert len(qwen.chat(QUESTION, tools=TOOLS).tool_calls) == 2
    reply = qwen.chat(QUESTION, tools=TOOLS, parallel_tool_calls=False)
    assert (len(reply.tool_calls), reply.content, reply.finish_reason) == (1, None, "tool_calls")


def test_a_marker_that_the_model_only_spells_is_text(qwen):
    text = f"<think>Use </think> or {CALL}."
    assert dictate(qwen, spelled(qwen, text)).chat(QUESTION, tools=TOOLS).content == text
    start, end = qwen.tokenizer.encode("<tool_call></tool_call>")
    call = json.dumps({"name": "get_weather", "arguments": {"city": "</tool_call>"}})
    reply = dictate(qwen, [start, *spelled(qwen, call), end]).chat(QUESTION, tools=TOOLS)
    assert calls_in(reply) == [("get_weather", {"city": "</tool_call>"})]


def test_an_unknown_format_loses_no_text(chat_model):
    turn = '\n<|muse|>Hm.<|say|>Yes. <|use|>{"name": "clock"}\n'
    assert dictate(chat_model(own(""), turn), turn).chat(QUESTION, tools=TOOLS).content == turn


def test_arguments_get_their_types_through_references_and_unions(chat_model):
    properties = {
        "at": {"$ref": "#/$defs/At"},
        "n": {"enum": [1, 2]},
        "s": {"type": ["string", "null"]},
        "x": {},
    }
    schema = {"type": "object", "properties": properties, "$defs": {"At": {"type": "object"}}}
    values = {"at": '{"h": 1}', "n": "2", "s": "12", "x": "[1]"}
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    model = dictate(
        chat_model(published("qwen3_coder")), f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"
    )
    for choice in ("auto", "required"):
        reply = model.chat(QUESTION, tools=[{"name": "f", "parameters": schema}], tool_choice=choice)
        assert calls_in(reply) == [("f", {"at": {"h": 1}, "n": 2, "s": "12", "x": [1]})]


@pytest.mark.parametrize("opening", [{"open": "<|muse|>"}, {"open_pattern": r"<\|mus\w\|>"}])
def test_a_response_template_with_unknown_markers_is_used(chat_model, opening):
    call = {
        "open_pattern": r"<\|use\|>(?P<name>\w+)",
        "close": "<|im_end|>",
        "content": "json",
        "repeats": True,
    }
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": opening | {"close": "<|say|>"}, "tool_calls": call, "content": {}}
    template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    model = chat_model(published("qwen3"), "<|muse|><|say|><|use|>", response_template=template)
    reply = dictate(model, "<|muse|>Hm.<|say|>\nYes.<|im_end|>").chat(QUESTION)
    assert (reply.reasoning, reply.content) == ("Hm.", "Yes.")
    reply = dictate(model, '<|muse|>Hm.<|say|>So.<|use|>clock{"a": 1}<|im_end|>').chat(QUESTION, tools=TOOLS)
    assert (reply.reasoning, reply.content, calls_in(reply)) == ("Hm.", "So.", [("clock", {"a": 1})])
    reply = dictate(model, "So.<|use|>clock{oops<|im_end|>").chat(QUESTION, tools=TOOLS)
    assert (reply.content, reply.tool_calls) == ("So.<|use|>clock{oops", [])


def test_a_response_template_with_tags_gets_types_and_no_corrupt_arguments(chat_model):
    call = {
        "open_pattern": r"<\|use\|>(?P<name>\w+)",
        "close": "<|say|>",
        "content": "xml-inline",
        "repeats": True,
    }
    call["content_args"] = {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</>"}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    template = {"start_anchor": "<|im_start|>assistant\n", "fields": {"tool_calls": call, "content": {}}}
    model = chat_model(published("qwen3"), "<|say|><|use|>", response_template=template)
    reply = dictate(model, "<|use|>get_weather<code>12</><days>3</><|say|>").chat(QUESTION, tools=TOOLS)
    assert calls_in(reply) == [("get_weather", {"code": "12", "days": 3})]
    for turn in ("<|use|>get_weather<code>12<days>3</><|say|>", "<|use|>get_weather<code>12<|say|>"):
        assert dictate(model, turn).chat(QUESTION, tools=TOOLS).content == turn


def test_a_response_template_with_known_markers_uses_our_parser(chat_model):
    call = {"open_pattern": r"<\|tool_call>call:(?P<name>\w+)", "close": "<tool_call|>", "content": "json"}
    fields = {
        "thinking": {"open": "<|channel>thought\n", "close_pattern": r"<channel\|>\s*"},
        "tool_calls": call,
    }
    model = chat_model(published("gemma4"), response_template={"start_anchor": "<|turn>", "fields": fields})
    reply = dictate(model, "<|tool_call>call:clock{a-b:1}<tool_call|>").chat(QUESTION, tools=TOOLS)
    assert calls_in(reply) == [("clock", {"a-b": 1})]


def allow_tools(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_allowed_tools_restricts_the_calls(qwen):
    dictate(qwen, CALL)
    assert calls_in(qwen.chat(QUESTION, tools=TOOLS, tool_choice=allow_tools("auto", "clock"))) == [
        ("clock", {})
    ]
    reply = qwen.chat(QUESTION, tools=TOOLS, tool_choice=allow_tools("auto", "get_weather"))
    assert (reply.content, reply.tool_calls) == (CALL, [])
    dictate(qwen, '<tool_call>\n{"name": "get_weather"' + " " * 50)
    reply = qwen.chat(
        QUESTION, tools=TOOLS, tool_choice=allow_tools("required", "clock"), parallel_tool_calls=False
    )
    assert [name for name, _ in calls_in(reply)] == ["clock"]


def test_a_strict_tool_constrains_its_arguments_and_leaves_text_free(qwen):
    schema = {"properties": {"n": {"enum": [7]}}, "required": ["n"]}
    dictate(qwen, 'So.\n<tool_call>\n{"name": "f", "arguments": {"n": 3}}\n</tool_call>')
    for is_strict, expected in ((False, 3), (True, 7)):
        reply = qwen.chat(QUESTION, tools=[{"name": "f", "parameters": schema, "strict": is_strict}])
        assert (reply.content, calls_in(reply)) == ("So.", [("f", {"n": expected})])


def test_a_limit_within_the_reasoning_is_reported(qwen):
    reply = dictate(qwen, "<think>abcdef</think>Yes.").chat(QUESTION, 4)
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("abc", "", "length")
    assert (reply.prompt_tokens, reply.completion_tokens) == (len(qwen.encode(QUESTION)), 4)


@pytest.mark.parametrize(
    ("stop", "content", "last"),
    [("\n\n", "ab", "ab\n\n"), (["d!", "c"], "ab\n\n", "c"), ("abx", "ab\n\ncd a", "cd a"), ("a", "", "\na")],
)
def test_a_stop_string_ends_the_answer_and_not_the_reasoning(qwen, stop, content, last):
    reply = dictate(qwen, "<think>a\n\nc</think>\n\nab\n\ncd a").chat(QUESTION, stop=stop)
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("a\n\nc", content, "stop")
    assert reply.stop_string == {"ab": "\n\n", "ab\n\n": "c", "": "a"}.get(content)
    assert reply.reasoning_tokens == len(qwen.tokenizer.encode("<think>a\n\nc"))
    assert "".join(qwen.stream(QUESTION, stop=stop)) == content
    assert qwen.tokenizer.decode(list(qwen.stream_tokens(QUESTION, stop=stop))).endswith(last)


def test_token_ids_are_continued_with_no_format(qwen):
    assert dictate(qwen, "\n<think>a</think><|im_start|>b").generate([5, 6]) == "\n<think>a</think>b"


SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "maxLength": 5}, "b": {"$ref": "#/$defs/few"}},
    "required": ["a", "b"],
    "additionalProperties": False,
    "$defs": {
        "few": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3}
    },
}


def test_a_random_models_answers_satisfy_a_schema(chat_model):
    model = chat_model(published("qwen3"))
    options = {"json_schema": SCHEMA, "temperature": 2, "enable_thinking": False}
    answers = model.generate_batch(["Hi"] * 20, 200, seed=range(20), **options)
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)
    assert len(set(answers)) > 15
    assert model.generate("Hi", 200, seed=3, speculate=False, **options) == answers[3]


@pytest.mark.parametrize(
    ("template", "start"),
    [
        ("qwen3", "<think>\nNo {json}.\n</think>\n\n"),
        ("qwen3_6", "No {json}.\n</think>\n\n"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>No {json}.<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_a_schema_constrains_the_answer_and_leaves_the_reasoning_free(chat_model, template, start):
    model = chat_model(published(template))
    reply = dictate(model, start + '{"a": "x", "b": [7]}').chat(QUESTION, json_schema=SCHEMA)
    assert (reply.reasoning, reply.content) == ("No {json}.", '{"a": "x", "b": [7]}')
    reply = dictate(model, start + "x" * 99).chat(QUESTION, json_schema=SCHEMA)
    jsonschema.validate(json.loads(reply.content), SCHEMA)


def test_an_answer_that_violates_its_schema_is_never_reported_as_complete(qwen):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    assert dictate(qwen, "[1, 2]").generate(QUESTION, json_schema=schema) == "[1, 2]"
    assert qwen.chat(QUESTION, json_schema=schema, stop="2").finish_reason == "length"
    assert qwen.chat(QUESTION, 3, json_schema=schema).finish_reason == "length"
    with pytest.raises(InputError, match="uniqueItems"):
        dictate(qwen, "[1, 1]").generate(QUESTION, json_schema=schema)


def test_the_prompt_contains_the_schema_once(qwen):
    def decode_prompt(text, **options):
        return qwen.tokenizer.decode(qwen.encode(text, **options))

    for text in ("Tell me about Paris.", f"Use this schema: {json.dumps(SCHEMA, indent=1, sort_keys=True)}"):
        prompt = decode_prompt(text, json_schema=SCHEMA)
        assert text in prompt and prompt.count("maxItems") == 1
    assert "JSON" in decode_prompt("Hi", json_schema={"type": "object"})
    assert decode_prompt("Use JSON.", json_schema={"type": "object"}) == decode_prompt("Use JSON.")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temprature": 1}, "temprature"),
        ({"temprature": None}, "temprature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_k": 1.5}, "top_k"),
        ({"max_tokens": "9"}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"stop": 5}, "stop"),
        ({"stop": ["a"] * 65}, "64"),
        ({"enable_thinking": "no"}, "enable_thinking"),
        ({"top_logprobs": 101}, "top_logprobs"),
        ({"json_schema": "{}"}, "json_schema"),
        ({"json_schema": {"type": "banana"}}, "json_schema.*banana"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "json_schema.*nowhere"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema"),
        ({"tools": TOOLS[0]}, "tools"),
        ({"tools": [{"type": "function"}]}, "Tool 1"),
        ({"tools": TOOLS * 2}, "Two tools"),
        ({"tools": [print]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [{"name": "f", "parameters": {"type": "banana"}}], "tool_choice": "required"}, "banana"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "allowed_tools"),
        ({"tools": TOOLS, "tool_choice": allow_tools("auto", "other")}, "other"),
        ({"tools": [{"name": "f", "parameters": {"type": "banana"}, "strict": True}]}, "banana"),
        ({"documents": [{"text": "a"}]}, "documents"),
    ],
)
def test_bad_options_are_named_before_anything_runs(qwen, options, cause):
    for method in (dictate(qwen, "").stream_chat, qwen.stream, qwen.stream_tokens):
        with pytest.raises(InputError, match=cause):
            method(QUESTION, **options)
