"""Which keywords are enforced or checked, and the limits on schemas."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from chatting.parsing import create_object_schema, create_tool, get_harness
from chatting.schema_fuzzer import create_chain
from qmoe.custom_ops import InputError
from qmoe.runtime.output_parsers import validation

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TREE = {
    "type": "object",
    "properties": {"name": STRING, "children": {"type": "array", "items": {"$ref": "#"}}},
}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (create_object_schema(b=INTEGER, a=INTEGER), {"b": 1, "a": 2}, {"a": 2, "b": 1}),
        ({"properties": {"a": {}, "b": {}, "c": {}}, "required": ["b"]}, {"a": 1, "b": 2, "d": 3}, {"a": 1}),
        ({"properties": {"a": {}, "b": {}}, "minProperties": 1}, {"b": 1}, {}),
        ({"additionalProperties": INTEGER, "maxProperties": 1}, {"a": 1}, {"a": 1, "b": 2}),
        ({"propertyNames": {"enum": ["a", "b"]}}, {"b": 1}, {"c": 1}),
        ({"patternProperties": {"^a": INTEGER, "b": {}}, "additionalProperties": False}, {"ax": 1}, {"x": 1}),
        ({"items": {"enum": ["a", "b", "c"]}, "uniqueItems": True}, ["c", "a"], ["a", "a"]),
        ({"prefixItems": [STRING], "items": INTEGER, "minItems": 2, "maxItems": 3}, ["a", 1, 2], ["a"]),
        ({"items": [STRING], "additionalItems": False}, ["a"], ["a", "b"]),
        ({"type": "string", "format": "password", "maxLength": 2}, "é\n", "abc"),
        ({"type": "string", "maxLength": 2**53, "minLength": 1}, "a", ""),
        ({"format": "date-time"}, "2024-02-29T10:00:00Z", "today"),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"type": "number", "multipleOf": 0.01}, 0.07, 0.071),
        ({"enum": [2**64 + 1, {"a": [None]}]}, 2**64 + 1, 2**64),
        ({"allOf": [{"type": ["integer", "null"]}, {"type": "number", "maximum": 5}]}, 5, 6),
        ({"$ref": "#a", "$defs": {"b": {"$anchor": "a", "type": "null"}}}, None, 1),
        (TREE, {"children": [{"name": "a", "children": []}]}, {"children": [{"name": 1}]}),
    ],
)
def test_the_grammar_enforces_a_keyword(schema, valid, invalid):
    harness, text = get_harness("qwen3_instruct_2507"), json.dumps(valid, ensure_ascii=False)
    assert harness.find_rejected_text(text, json_schema=schema) is None
    assert harness.parse(text, json_schema=schema).content == text
    assert harness.find_rejected_text(json.dumps(invalid), json_schema=schema)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "keyword"),
    [
        ({"items": STRING, "uniqueItems": True}, ["a", "b"], ["a", "a"], "uniqueItems"),
        ({"oneOf": [INTEGER, {"type": "number", "minimum": 5}]}, 1, 7, "oneOf"),
        ({"pattern": r"^(?!\.)[a-z.]+$"}, "a.b", ".a", "pattern"),
        ({"maxLength": 5000}, "a", "a" * 5001, "maxLength"),
        ({"not": {"const": 1}}, 2, 1, "not"),
        ({"if": {"minimum": 5}, "then": {"multipleOf": 5}}, 10, 11, "multipleOf"),
        ({"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}, "required"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_other_keywords_are_checked_at_the_end(schema, valid, invalid, keyword):
    harness = get_harness("qwen3_instruct_2507")
    assert harness.find_rejected_text(json.dumps(valid), json_schema=schema) is None
    assert harness.find_rejected_text(json.dumps(invalid), json_schema=schema) is None
    assert harness.parse(json.dumps(valid), json_schema=schema).content == json.dumps(valid)
    with pytest.raises(InputError, match=f"violates json_schema: `{keyword}`"):
        harness.parse(json.dumps(invalid), json_schema=schema)


@pytest.mark.parametrize("template", ["qwen3_coder", "gemma4", "lfm2_v2"])
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "format": "date"}, "2024-02-29", "2024-13-01"),
        ({"type": "string", "pattern": "b/", "maxLength": 4}, "ab/c", "ab/cd"),
        (create_object_schema(b={"items": {"enum": ["x"]}}), {"b": ["x"]}, {"b": ["y"]}),
    ],
)
def test_arguments_are_constrained_in_every_syntax(template, schema, valid, invalid):
    harness = get_harness(template)
    options = {"tools": [create_tool("f", create_object_schema(a=schema))], "tool_choice": "required"}
    for arguments, is_valid in (({"a": valid}, True), ({"a": invalid}, False), ({}, False)):
        text = harness.tokenizer.format.calls.render_calls([{"name": "f", "arguments": arguments}])
        assert (harness.find_rejected_text(text, **options) is None) == is_valid


def test_a_constant_may_spell_a_special_token():
    harness, schema = get_harness("qwen3_instruct_2507"), {"const": "a <tool_call> b <|im_start|> c"}
    tokens = harness.sample(np.random.default_rng(0), 99, json_schema=schema)
    assert json.loads(harness.parse(tokens, json_schema=schema).content) == schema["const"]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (create_chain(1000, lambda child: create_object_schema(next=child)), "nested"),
        ({"allOf": [{"$ref": "#"}]}, "circular"),
        ({"$ref": "other.json"}, "not a subschema"),
        ({"properties": {str(index): {} for index in range(10_001)}}, "10,000 subschemas"),
        ({"properties": {str(index): {} for index in range(1001)}}, "1,000 properties"),
        ({"allOf": [{"anyOf": [{}, {}]} for _ in range(13)]}, "4,096 alternatives"),
        ({"pattern": "^((a{1000}){1000}){1000}$"}, "10,000 unrolled"),
        ({"pattern": "("}, "regular expression"),
        ({"enum": list(range(200_000))}, "1,000,000 bytes"),
        ({"const": "\ud800"}, "not valid JSON"),
        ({"minimum": float("nan")}, "not valid JSON"),
        ({"unevaluatedProperties": False, "allOf": [{"patternProperties": {"a": {}}}]}, "both"),
        ({"minLength": 10_001}, "exceeds 10,000"),
        ({"const": "x" * 10_001}, "10,000 characters"),
        ({"type": "object", "required": ["a"], "additionalProperties": False}, "no value"),
    ],
)
def test_a_schema_beyond_a_limit_is_refused_before_generation(schema, cause):
    with pytest.raises(InputError, match=cause):
        get_harness("qwen3_instruct_2507").compile(json_schema=schema)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": r"^(a|aa)+\1$"}, "a" * 100 + "b"),
        ({"patternProperties": {r"^(a|aa)+\1$": {}}, "additionalProperties": False}, {"a" * 100 + "b": 1}),
        (create_chain(40, lambda child: {"allOf": [child, child]}), 1),
    ],
)
def test_exponential_validation_exhausts_the_time_budget(monkeypatch, schema, value):
    monkeypatch.setattr(validation, "MAX_SCHEMA_SECONDS", 0.1)
    with pytest.raises(InputError, match="CPU time"):
        get_harness("qwen3_instruct_2507").parse(json.dumps(value), json_schema=schema)


@pytest.mark.skipif(sys.platform != "linux", reason="the fuzzer sets resource limits")
def test_random_and_extreme_schemas_neither_crash_nor_give_invalid_output():
    command = [sys.executable, "-m", "chatting.schema_fuzzer", "40"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2] / "support", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert json.loads(result.stdout)["valid"] >= 40


@pytest.mark.parametrize("template", ["qwen3_coder", "MiniMax"])
@pytest.mark.parametrize("max_length", [100, 2083])
def test_a_long_length_bound_is_enforced_in_a_tag(template, max_length):
    harness = get_harness(template)
    tools = [create_tool("f", create_object_schema(a=STRING | {"maxLength": max_length}, b=INTEGER))]
    for length in (3, max_length, max_length + 1):
        calls = [{"name": "f", "arguments": {"a": "x" * length, "b": 1}}]
        reply = harness.tokenizer.format.calls.render_calls(calls)
        rejected_text = harness.find_rejected_text(reply, tools=tools, tool_choice="required")
        assert (rejected_text is None) == (length <= max_length)
