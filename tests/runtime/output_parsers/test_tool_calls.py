"""Malformed calls, recovered mistakes, reasoning markers and argument deltas."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json
import os
from random import Random

import pytest
from chatting.parsing import (
    RENDERERS,
    create_object_schema,
    create_tool,
    get_harness,
    list_calls,
)
from qmoe.custom_ops import InputError

STRING = {"type": "string"}
TOOLS = [create_tool("f", create_object_schema(a=STRING, b=STRING))]
CALL = ("f", {"a": "x"})
JSON_CALL = '{"name": "f", "arguments": {"a": "x"}}'
FUNCTION = "<function=f>\n<parameter=a>\nx\n</parameter>\n</function>"
XML_CALL = f"<tool_call>\n{FUNCTION}\n</tool_call>"
DSML_PARAMETER = '<｜DSML｜ parameter name="a" string="true">x</｜DSML｜ parameter>'
DSML_INVOKE = f'<｜DSML｜ invoke name="f">\n{DSML_PARAMETER}\n</｜DSML｜ invoke>'
HARMONY_START = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("qwen3", 'So:\n<tool_call>\n{"name": "f", "arguments": {oops}}\n</tool_call>\nDone.'),
        ("qwen3", '<tool_call>\n{"name": "f", "arguments": {}}'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": 1, "a": 2}}</tool_call>'),
        ("qwen3", r'<tool_call>{"name": "f", "arguments": {"a": "\ud83d"}}</tool_call>'),
        ("qwen3", r'<tool_call>{"name": "f", "arguments": {"a": "C:\data"}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>'),
        ("qwen3", '<tool_call>{"arguments": {}}</tool_call><tool_call>7</tool_call><tool_call></tool_call>'),
        (
            "qwen3",
            '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 2000 + "]" * 2000 + "}}</tool_call>",
        ),
        ("qwen3", f"Like this:\n{JSON_CALL}"),
        ("qwen3", f"Like this:\n```xml\n<tool_call>\n{JSON_CALL}\n</tool_call>\n```\nDone."),
        ("qwen3", f"Write `<tool_call>\n{JSON_CALL}\n</tool_call>`."),
        ("qwen3", r'<tool_call>{"name": "f", "arguments": {"a": "grep \x41"}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "a": "x", "arguments": {}}</tool_call>'),
        *(
            ("qwen3_coder", XML_CALL.replace("</function>", f"{tag}\ny\n</parameter>\n</function>"))
            for tag in ('<parameter name="b">', "<parameter=b", "<b>")
        ),
        (
            "deepseekv4_1_flash",
            DSML_INVOKE.replace(">x", '>x</｜DSML｜ parameter>\n<｜DSML｜ parameter name="b">y'),
        ),
        ("gemma4", '<|tool_call>call:f{a: <|"|>x, b: <|"|>y<|"|>}<tool_call|>'),
        ("gemma4", '<|tool_call>call:f{a:[<|"|>x<|"|> <|"|>y<|"|>]}<tool_call|>'),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\nOs"),
        ("qwen3_coder", XML_CALL.replace("</parameter>\n", "")),
        ("qwen3_coder", XML_CALL.replace("x\n", "x\n<parameter=b>\ny\n")),
        ("qwen3_coder", XML_CALL.replace("</parameter>\n", "") + XML_CALL),
        ("qwen3_coder", XML_CALL.replace("</function>", "<parameter=a>\ny\n</parameter>\n</function>")),
        ("qwen3_coder", FUNCTION.replace("=f", "=unknown")),
        ("qwen3_coder", f"Like this:\n```\n{FUNCTION}\n```"),
        ("qwen3_coder", f"Write {FUNCTION}"),
        ("deepseekv4_1_flash", DSML_INVOKE.replace(">x", '>x\n<｜DSML｜ parameter name="b" string="true">y')),
        ("deepseekv4_1_flash", DSML_INVOKE.replace("true", "false")),
        ("glm4moe", "<tool_call>f\n<arg_key>a</arg_key>\n</tool_call>"),
        (
            "glm4_7",
            "<tool_call>f<arg_key>a</arg_key><arg_value>x<arg_key>b</arg_key><arg_value>y</arg_value></tool_call>",
        ),
        ("gemma4", '<|tool_call>call:f{a:<|"|>x,b:<|"|>y<|"|>}<tool_call|>'),
        ("gptoss", '<|channel|>commentary to=functions.f<|message|>{"a": '),
        ("lfm2_2_5", "<|tool_call_start|>[f(1]<|tool_call_end|>"),
        ("lfm2_2_5", "<|tool_call_start|>[f(1, b=2)]<|tool_call_end|>"),
        ("lfm2_2_5", "[print(a=1)] is a list."),
        ("mistral_medium_3_5", "[TOOL_CALLS]f[ARGS]{} and more"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_is_returned_as_text(template, reply):
    output = get_harness(template).parse(reply, tools=TOOLS)
    assert (output.content, output.tool_calls, output.tool_call_deltas) == (reply, [], [])


@pytest.mark.parametrize(
    ("template", "content", "reply"),
    [
        ("qwen3_coder", "", FUNCTION),
        ("qwen3_coder", "", XML_CALL.replace("=a", '="a"')),
        ("qwen3_5_think", "So.", f"<think>```</think>So.\n{FUNCTION}"),
        ("qwen3_coder", "An unclosed ```", f"An unclosed ```\n{XML_CALL}"),
        ("gptoss", "", '<|channel|>commentary <|constrain|>json to=functions.f<|message|>{"a":"x"}'),
        ("qwen3_coder", "So.", f"So.\n\n{FUNCTION}\n</tool_call>"),
        ("qwen3_coder", "", "<tool_call><function=f><parameter=a>x</parameter></function></tool_call>"),
        ("qwen3_coder", "", f"<tool_call>{JSON_CALL}</tool_call>"),
        ("qwen3", "So.", f"So.\n{JSON_CALL}\n</tool_call>"),
        ("qwen3", "", '<tool_call>{"arguments": {"a": "x"}, "name": "f"}</tool_call>'),
        ("qwen3", "", r'<tool_call>{"name": "f", "arguments": "{\"a\": \"x\"}"}</tool_call>'),
        ("qwen3", "", """<tool_call>{"name":"f","arguments":{'a':"\\u0078",},"id":"1"}</tool_call>"""),
        ("qwen3", "Use <tool_call> tags.", f"Use <tool_call> tags.\n<tool_call>{JSON_CALL}</tool_call>"),
        (
            "qwen3",
            "<tool_call>{x}</tool_call>",
            f"<tool_call>{{x}}</tool_call><tool_call>{JSON_CALL}</tool_call>",
        ),
        ("deepseekv4_1_flash", "", DSML_INVOKE),
        ("Kimi", "", '<|tool_call_begin|>f:3<|tool_call_argument_begin|>{"a": "x"}<|tool_call_end|>'),
        ("MiniMax", "", '<invoke name="f"><parameter name="a">x</parameter></invoke></minimax:tool_call>'),
        ("Granite 3", "", f"<tool_call>[{JSON_CALL}]"),
        ("Granite 3", "", f"<|tool_call|>{JSON_CALL}"),
        ("Granite 3", "", f"[{JSON_CALL}]"),
        ("gemma4", "", 'call:f{ a : "x" }<tool_call|>'),
        ("lfm2_2_5", "", '[f(a = """x""")]'),
        ("gptoss", "", '<|channel|>analysis to=functions.f code<|message|>{"a":"x"}<|end|>'),
    ],
    ids=lambda value: value[:40],
)
def test_a_common_mistake_is_recovered(template, content, reply):
    output = get_harness(template).parse(reply, tools=TOOLS)
    assert (output.content, list_calls(output)) == (content, [CALL])


@pytest.mark.parametrize(
    ("reply", "reasoning", "content", "call_count"),
    [
        (f"Hm.\n{XML_CALL}\n{XML_CALL}", "Hm.", "", 2),
        (f"Hm.\n{XML_CALL}\n</think>\n", "Hm.", "", 1),
        (f"Hm. {XML_CALL} No.\n{XML_CALL}", f"Hm. {XML_CALL} No.", "", 1),
        (f"Hm. {XML_CALL}</think>No.", f"Hm. {XML_CALL}", "No.", 0),
        (f"Hm. {XML_CALL} No.", f"Hm. {XML_CALL} No.", "", 0),
        (f"{XML_CALL[:42]}</think>{XML_CALL}", XML_CALL[:42].rstrip(), "", 1),
        ("Hm.</think>A <think> tag, and </think>.", "Hm.", "A <think> tag, and </think>.", 0),
    ],
)
def test_calls_in_reasoning_count_only_if_they_end_the_turn(reply, reasoning, content, call_count):
    harness = get_harness("qwen3_5_think")
    output = harness.parse(reply, "<think>\n", tools=TOOLS)
    assert (output.reasoning, output.content, list_calls(output)) == (reasoning, content, [CALL] * call_count)
    if "</think>" not in reply:
        output = harness.parse(reply, "<think>\n", tools=TOOLS, is_truncated=True)
        assert (output.reasoning, output.tool_calls) == (reply, [])


@pytest.mark.parametrize(
    ("template", "start", "answer"),
    [
        ("gptoss", f"{HARMONY_START}<|channel|>final code<|message|>", "print(42)"),
        (
            "gptoss",
            f"{HARMONY_START}<|channel|>final json schema<|message|>",
            "Write <|channel|>analysis<|message|>.",
        ),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>", "Done."),
        ("gptoss", HARMONY_START.replace("<|end|>", "") + "<|channel|>final<|message|>", "Done."),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]", "Write [THINK] and [/THINK]."),
        ("gemma4", "<|channel>thought\nHm.<channel|>", "Write <|channel>thought<channel|>."),
    ],
)
def test_markers_are_dropped_only_before_the_answer(template, start, answer):
    output = get_harness(template).parse(start + answer)
    assert (output.reasoning, output.content) == ("Hm.", answer)


def test_a_continued_answer_has_no_reasoning():
    output = get_harness("qwen3").parse("\n<think> is a tag.", continue_final_message=True)
    assert (output.reasoning, output.content) == ("", "\n<think> is a tag.")


def create_xml_call(**texts):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        *(
            ({"type": ["integer", "string"]}, text, text)
            for text in ("0042", "2031_0457", "+5", " 5", "1.5", "٣")
        ),
        ({"type": ["string", "integer"]}, "42", 42),
        ({"anyOf": [STRING, {"type": "integer", "minimum": 10}]}, "5", "5"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"type": "number"}, "9007199254740993", 9007199254740993),
        ({"type": "integer"}, " 5 ", 5),
        ({"type": "integer"}, "five", "five"),
        ({"type": "string", "required": True, "pattern": "("}, "12", "12"),
        ({"type": "STRING"}, "12", "12"),
        (STRING, *['<parameter name="a">1</parameter>\n<parameter name="c">2</parameter>'] * 2),
        ({}, "[1,]", "[1,]"),
        ({}, '"x"', '"x"'),
        ({}, "[1, true]", [1, True]),
    ],
)
def test_the_schema_determines_the_type_of_unquoted_text(schema, text, expected):
    tools = [create_tool("f", create_object_schema(a=schema))]
    [(_, arguments)] = list_calls(get_harness("qwen3_coder").parse(create_xml_call(a=text), tools=tools))
    assert repr(arguments["a"]) == repr(expected)


def test_a_later_discriminator_determines_a_type():
    variants = [
        create_object_schema(id={"type": name}, kind={"const": name}) for name in ("integer", "string")
    ]
    for kind, expected in (("integer", 42), ("string", "42")):
        reply = create_xml_call(id="42", kind=kind)
        output = get_harness("qwen3_coder").parse(reply, tools=[create_tool("f", {"oneOf": variants})])
        assert list_calls(output) == [("f", {"id": expected, "kind": kind})]


def render_call(template, text):
    call_format = get_harness(template).tokenizer.format.calls
    return call_format.render_calls([{"name": "f", "arguments": {"a": text, "b": "y"}}])


STREAMED_TEMPLATES = [
    "gptoss",
    "qwen3",
    "qwen3_coder",
    "glm4_7",
    "gemma4",
    "lfm2_2_5",
    "mistral_nemo",
    *RENDERERS,
]


@pytest.mark.parametrize("template", STREAMED_TEMPLATES)
def test_long_arguments_are_streamed_and_complete_only_when_valid(template):
    harness, text = get_harness(template), 'def f():\n    return {"é": [1]}\n' * 8
    tokens = harness.encode(render_call(template, text))
    assert sum(bool(delta.tool_call_deltas) for delta in harness.stream(tokens, tools=TOOLS)) > 100
    assert list_calls(harness.parse(tokens, tools=TOOLS)) == [("f", {"a": text, "b": "y"})]

    output = harness.parse(tokens[: len(tokens) * 3 // 4], tools=TOOLS, is_truncated=True)
    assert output.tool_call_deltas and not output.tool_calls and "return" in output.content
    strict_tool = create_tool("f", create_object_schema(a=STRING, b={"const": "z"}), strict=True)
    output = harness.parse(tokens, tools=[strict_tool])
    assert output.tool_call_deltas and not output.tool_calls
    assert not "".join(delta.arguments for delta in output.tool_call_deltas).rstrip("]").endswith("}")
    with pytest.raises(InputError, match="const"):
        harness.parse(tokens, tools=[strict_tool], tool_choice="required")


@pytest.mark.parametrize("template", STREAMED_TEMPLATES)
def test_the_grammar_of_a_strict_tool_accepts_text_and_only_valid_calls(template):
    harness, start = get_harness(template), "<|channel|>final<|message|>" if template == "gptoss" else ""
    tools = [create_tool("f", create_object_schema(a={"enum": ["x"]}, b=STRING), strict=True)]
    preamble = "" if template == "gptoss" else "So <b>.\n"
    assert harness.find_rejected_text(f"{start}Any <text> {{here}}.", tools=tools) is None
    assert harness.find_rejected_text(preamble + render_call(template, "x"), tools=tools) is None
    assert harness.find_rejected_text(preamble + render_call(template, "z"), tools=tools).startswith("z")


def test_a_strict_tool_is_constrained_after_an_alternative_wrapper():
    tools = [create_tool("f", create_object_schema(a={"enum": ["x"]}), strict=True)]
    harness, reply = get_harness("Granite 3"), f"So. <tool_call>[{JSON_CALL}]"
    assert harness.find_rejected_text(reply, tools=tools) is None
    assert harness.find_rejected_text(reply.replace("x", "z"), tools=tools).startswith("z")


@pytest.mark.parametrize(
    ("template", "call"),
    [("qwen3_coder", XML_CALL), ("Granite 3", f"<tool_call>[{JSON_CALL}]"), ("llama3", JSON_CALL)],
)
def test_a_schema_allows_calls_and_its_answer(template, call):
    harness = get_harness(template)
    options = {"tools": TOOLS, "json_schema": create_object_schema(name=STRING, nature=STRING)}
    answer = '{"name": "f", "nature": "<tool_call>"}'
    assert list_calls(harness.parse(call, **options)) == [CALL]
    assert harness.parse(answer, **options).content == answer
    assert [harness.find_rejected_text(text, **options) for text in (call, answer)] == [None, None]
    assert harness.find_rejected_text("Text", **options)


@pytest.mark.parametrize("template", STREAMED_TEMPLATES)
def test_a_damaged_reply_raises_nothing_and_loses_no_text(template):
    harness, random = get_harness(template), Random(template)
    call = harness.encode(render_call(template, "Ω"))
    markers = list(harness.create_parser(tools=TOOLS).marker_tokens.values())
    for _ in range(5 * int(os.environ.get("QMOE_FUZZ_EXAMPLES", 8))):
        tokens = call * random.randint(1, 2)
        for _ in range(random.randint(1, 3)):
            index, start = random.randrange(len(tokens) + 1), random.randrange(len(call))
            insertion = random.choice(
                [[], [random.choice(markers)], call[start : start + random.randint(1, 30)]]
            )
            tokens[index : index + random.choice([0, 1, 8])] = insertion
        text = harness.tokenizer.codec.decode(tokens, skip_special_tokens=False)
        output = harness.parse(tokens, tools=TOOLS)
        returned = output.content + output.reasoning + json.dumps(list_calls(output), ensure_ascii=False)
        assert returned.count("Ω") == text.count("Ω"), text
        assert returned.encode()  # no token character remains
