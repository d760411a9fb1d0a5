"""Arguments that a chat template renders parse back to the same JSON, and the grammar accepts the text."""

import json
import os
import re
from random import Random

import pytest
from chatting.parsing import RENDERERS, TOKEN_BREAK, create_tool, get_harness, list_calls
from qmoe.runtime.output_parsers.call_writer import ToolCallWriter
from qmoe.runtime.output_parsers.known_formats import TOOL_CALL_FORMATS
from qmoe.runtime.output_parsers.options import RequestOptions
from qmoe.runtime.output_parsers.reply import Delta
from qmoe.runtime.output_parsers.reply_parser import ReplyParser
from qmoe.runtime.output_parsers.scanner import Scanner
from transformers.utils.chat_template_utils import render_jinja_template

EXAMPLE_COUNT = int(os.environ.get("QMOE_FUZZ_EXAMPLES", 8))
# One template for each way in which those in trl render calls.
TEMPLATE_NAMES = [
    *("gptoss", "qwen3", "qwen3_coder", "qwen3_coder_v2", "qwen3_5_think", "qwen3_6", "nemotron_3_nano"),
    *("glm4moe", "glm4_7", "laguna_v4", "deepseekv3_v2", "deepseekv3_v5", "deepseekv4_1_flash", "gemma4"),
    *("gemma4_v10", "lfm2_v2", "lfm2_2_5_v3", "mistral_7b_v0_3", "mistral_nemo", "mistral_medium_3_5"),
    *RENDERERS,
]
NAMES = ["write_file", "write", "mcp.fs-read", "ns:tool", "my tool"]
KEYS = [
    "path",
    "Content-Type",
    "a b",
    "xml:lang",
    "名前",
    "$filter",
    "a>b",
    'say "x"',
    "1",
    "a=b",
    "a",
    "x[0]",
    "",
]
TEXTS = [
    " ",
    "\n",
    "\n\n",
    "\t",
    '"',
    "'",
    "\\",
    "\\n",
    "é🙂",
    "\x01",
    "\x7f",
    "\ufdd0",
    "{",
    "}",
    "]",
    ",",
    "<",
    "&lt;",
]
LITERAL_TEXTS = [
    "",
    "42",
    "0042",
    "1_000",
    "1e5",
    "true",
    "None",
    "null",
    "[1]",
    '{"a": 1}',
    '"quoted"',
    " 7",
    "NaN",
]
NUMBERS = [0, -7, 2**53 + 1, -(10**30), 10**400, 0.1, -2.5, 1e30, 1e-7, 1.7976931348623157e308, 3.0]


def render_reply(name, calls):
    """The prompt's end and the reply, as the template renders them."""
    if name in RENDERERS:
        return "", RENDERERS[name](calls)
    convert = (lambda value: json.dumps(value, ensure_ascii=False)) if name.startswith("deepseekv3") else dict
    tool_calls = [
        {
            "id": f"abcdefgh{index}",
            "type": "function",
            "function": {"name": tool, "arguments": convert(arguments)},
        }
        for index, (tool, arguments) in enumerate(calls)
    ]
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": tool_calls},
    ]
    options = {"chat_template": get_harness(name).template, "bos_token": "", "eos_token": "</s>"}
    [prompt], _ = render_jinja_template([messages[:1]], add_generation_prompt=True, **options)
    [text], _ = render_jinja_template([messages], **options)
    prompt = os.path.commonprefix([prompt, text]).removesuffix("<").removesuffix("<|")  # noqa: RUF071
    prompt += "</think>" if name == "glm4_7" else ""  # as with enable_thinking=False
    stop_tokens = r"</s>|<\|im_end\|>|<\|call\|>|<\|tool_response>|<｜end▁of▁sentence｜>|</assistant>"  # noqa: RUF001
    return prompt, re.sub(rf"({stop_tokens})\s*\Z", "", text[len(prompt) :])


class ExampleGenerator:
    """Generates values together with schemas that they satisfy."""

    def __init__(self, name, seed):
        self.random, self.definitions = Random(f"{name}{seed}"), {}
        sample = "".join(render_reply(name, [("f", {"k": "v"})])) + "<think></think>"
        self.markers = sorted(
            set(re.findall(r"<[^<>\n]+>|\[[A-Z_]+\]|```", sample[sample.find("Go.") + 1 :]))
        )
        # The grammar masks turn delimiters, and reads DSML's `</` as the start of a closing tag.
        harness = get_harness(name)
        turn_tokens = harness.tokenizer.special_tokens.keys() - harness.create_parser().marker_tokens.keys()
        self.spelled_markers = turn_tokens | {
            marker for marker in self.markers if re.match("</.DSML", marker)
        }

    def create_text(self):
        random = self.random
        if random.random() < 0.25:
            return random.choice(LITERAL_TEXTS)
        parts = []
        for _ in range(random.randint(1, 6)):
            marker = random.choice(self.markers)
            if random.random() < 0.5 or marker in self.spelled_markers:
                marker = TOKEN_BREAK.join(marker)
            # No format can represent a closing marker that is directly followed by further markup.
            marker = f"x{marker}{random.choice(['x', ' x', chr(10) + 'x'])}"
            parts.append(marker if random.random() < 0.5 else random.choice(TEXTS))
        return "".join(parts)

    def create_value(self, depth):
        random = self.random
        kind = random.choice(
            ["string"] * 3 + ["number", "boolean", "null"] + ["array", "object"] * (depth < 3)
        )
        if kind == "object":
            value, schema = self.create_object(depth + 1)
        elif kind == "array":
            pairs = [self.create_value(depth + 1) for _ in range(random.randint(0, 3))]
            value = [item for item, _ in pairs]
            schema = {"type": "array", "items": {"anyOf": [schema for _, schema in pairs] or [True]}}
        else:
            value = {
                "string": self.create_text(),
                "number": random.choice(NUMBERS),
                "boolean": random.random() < 0.5,
            }.get(kind)
            schema = {"type": "integer" if type(value) is int else kind}
        return value, self.compose_schema(schema, remove_breaks(value))

    def create_object(self, depth):
        pairs = {key: self.create_value(depth) for key in self.random.sample(KEYS, self.random.randint(0, 4))}
        keys = self.random.sample(list(pairs), len(pairs))
        properties = {key: pairs[key][1] for key in keys} | {"unused": {"type": "integer"}}
        schema = {"type": "object", "properties": properties, "required": keys[1:]}
        return {key: value for key, (value, _) in pairs.items()}, schema

    def compose_schema(self, schema, value):
        other = {"type": "object", "properties": {"other": {"const": 1}}, "required": ["other"]}
        name = f"name/{len(self.definitions)}"
        self.definitions[name] = schema
        reference = {"$ref": f"#/$defs/{name.replace('/', '~1')}"}
        choices = [
            schema,
            reference,
            {"anyOf": [other, schema]},
            {"oneOf": [reference, other]},
            {"allOf": [{}, reference]},
        ]
        is_constant = value is not None and "<" not in repr(value)
        return self.random.choice(choices + [{"enum": [value]}] * is_constant)

    def create_tool(self, name):
        arguments, schema = self.create_object(0)
        schema = self.compose_schema(schema, None)
        return arguments, create_tool(name, schema | {"$defs": dict(self.definitions)})


def remove_breaks(value):
    return json.loads(json.dumps(value, ensure_ascii=False).replace(TOKEN_BREAK, ""))


def parse_chunks(harness, prompt, reply, chunk_lengths, tools):
    """Parse with chunk boundaries that no tokenizer needs to have."""
    options, output = RequestOptions(tools=tools), Delta()
    parser = harness.create_parser(prompt, tools=tools)
    scanner = Scanner(parser.marker_tokens)
    text = "".join(map(scanner.encode_marker, reply.split(TOKEN_BREAK)))
    writer = ToolCallWriter(options, (), output, lambda: False)
    parse = ReplyParser(scanner, parser.format, options, writer, len, len).parse_reply(
        parser.starts_in_reasoning, False
    )
    while len(scanner.text) < len(text):
        scanner.text = text[: len(scanner.text) + chunk_lengths()]
        next(parse)
    scanner.is_complete = True
    next(parse, None)
    return list_calls(output)


def test_every_format_has_a_template():
    formats = [get_harness(name).tokenizer.format.calls for name in TEMPLATE_NAMES]
    assert [name for name, format in TOOL_CALL_FORMATS.items() if format not in formats] == []


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_rendered_calls_parse_back_and_satisfy_the_grammar(name):
    harness = get_harness(name)
    for seed in range(EXAMPLE_COUNT):
        generator = ExampleGenerator(name, seed)
        random = generator.random
        tool_names = random.sample(NAMES, 1 if name == "gptoss" else random.randint(1, 2))
        arguments, tools = zip(*map(generator.create_tool, tool_names), strict=True)
        prompt, reply = render_reply(name, list(zip(tool_names, arguments, strict=True)))
        expected, tools = list(zip(tool_names, remove_breaks(arguments), strict=True)), list(tools)

        for tool_choice in ("auto", "required"):
            output = harness.parse(reply, prompt, tools=tools, tool_choice=tool_choice)
            assert json.dumps(list_calls(output), sort_keys=True) == json.dumps(expected, sort_keys=True), (
                reply
            )
            assert not (output.content + output.reasoning).strip(), reply
        for chunk_lengths in (lambda: 10**9, lambda random=random: random.randint(1, 20)):
            assert parse_chunks(harness, prompt, reply, chunk_lengths, tools) == expected, reply
        assert harness.find_rejected_text(reply, prompt, tools=tools, tool_choice="required") is None, reply
