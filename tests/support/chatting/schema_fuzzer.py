"""Compiles and samples random and extreme schemas, with limits on memory, stack size and CPU time.

Usage: python -m chatting.schema_fuzzer EXAMPLE_COUNT [FIRST_SEED]. A crash ends the process, so tests run it
as a subprocess.
"""

import json
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import jsonschema
import numpy as np
from qmoe.custom_ops import InputError

from .parsing import create_object_schema, create_tool, get_harness, list_calls

TEMPLATES = ["qwen3_instruct_2507", "qwen3_coder", "gemma4", "lfm2_v2", "glm4_7", "deepseekv4_1_flash"]
KEYS = ["a", "b", "a b", "ab"]
VALUES = [0, 1, -1.5, "", "a", "12", True, None, [], [1, "a"], {}, {"a": 1}]
INVALID_VALUES = [
    *VALUES,
    -1,
    2**64,
    10**400,
    1e308,
    float("nan"),
    float("inf"),
    "\ud800",
    "#/x",
    "(",
    [[]],
    [None],
]
PATTERNS = ["^[a-c]{1,3}$", "b", r"^\d+$", "^(?!a).", "^a|b$", r"^(a)\1$", "^a/b$", "", "^$"]


def create_schema(random, depth=0):
    def create_child():
        return (
            create_schema(random, depth + 1) if depth < 3 and random.random() < 0.9 else random.random() < 0.8
        )

    def create_children():
        return [create_child() for _ in range(random.randint(1, 3))]

    factories = {
        "type": lambda: random.sample(
            ["object", "array", "string", "number", "integer", "boolean", "null"], 2
        ),
        "properties": lambda: dict(zip(random.sample(KEYS, 3), create_children(), strict=False)),
        "patternProperties": lambda: {random.choice(PATTERNS): create_child()},
        "required": lambda: random.sample(KEYS, random.randint(0, 2)),
        "enum": lambda: random.sample(VALUES, 4),
        "const": lambda: random.choice(VALUES),
        "pattern": lambda: random.choice(PATTERNS),
        "format": lambda: random.choice(["date", "uuid", "password"]),
        "uniqueItems": lambda: True,
        "multipleOf": lambda: random.choice([2, 0.5]),
        "$ref": lambda: random.choice(["#", "#/$defs/other"]),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], create_children),
        **dict.fromkeys(["items", "additionalProperties", "propertyNames", "not", "contains"], create_child),
        **{
            bound + noun: lambda: random.randint(0, 3)
            for bound in ("min", "max")
            for noun in ("imum", "Length", "Items", "Properties")
        },
    }
    keywords = random.sample([*factories, "type", "type", "properties", "properties"], random.randint(1, 3))
    schema = {
        key: random.choice(INVALID_VALUES) if random.random() < 0.02 else factories[key]() for key in keywords
    }
    return schema if depth else schema | {"$defs": {"other": create_schema(random, 2)}}


def create_chain(length, wrap):
    definitions = {str(index): wrap({"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {"const": 1}}}


def list_extreme_schemas():
    wrappers = [
        lambda child: child,
        lambda child: create_object_schema(a=child, b=child),
        lambda child: {"type": "object", "properties": {"a": child}, "additionalProperties": child},
        lambda child: {"type": "array", "prefixItems": [child] * 10, "items": child, "minItems": 1000},
        lambda child: {"allOf": [child, child]},
        lambda child: {"oneOf": [child, child]},
    ]
    patterns = [
        "((a{1000}){1000}){1000}",
        "a{9990}",
        "(" * 5000 + ")" * 5000,
        "a?" * 4990,
        "(a|b)*a(a|b){200}c",
        r"(\p{L}{0,999}){0,999}",
    ]
    return [
        *(create_chain(length, wrap) for length in (95, 1000) for wrap in wrappers),
        *({"type": "string", "pattern": f"^{pattern}$"} for pattern in patterns),
        *(
            {"type": "object", "properties": {f"k{i}": {"type": "string"} for i in range(n)}}
            for n in (1000, 10_000)
        ),
        {"type": "array", "prefixItems": [{"const": index} for index in range(1000)]},
        {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]},
        {"enum": [f"value{index}" for index in range(20_000)]},
        *({"const": "x" * length} for length in (9990, 300_000)),
        {"type": "number", "minimum": 1e-300, "maximum": 1.7e308, "multipleOf": 1e-12},
        {"type": "string", "minLength": 10**8},
    ]


def run_example(schema, seed, is_answer, max_token_count=80):
    """Any outcome but InputError, or an output that an independent validator accepts, is a bug."""
    harness = get_harness(TEMPLATES[0 if is_answer else seed % len(TEMPLATES)])
    options = {"json_schema": schema}
    if not is_answer:
        if schema.get("type") != "object" and (seed % 4 or max_token_count < 10):
            schema = create_object_schema(a=schema) | {"$defs": schema.get("$defs", {})}
        options = {"tools": [create_tool("f", schema)], "tool_choice": {"function": {"name": "f"}}}
    try:
        harness.compile("</think><channel|>", **options)
    except InputError:
        return "refused"
    prompt = harness.tokenizer.format.reasoning.close if harness.tokenizer.format.reasoning else ""
    try:
        if (
            tokens := harness.sample(np.random.default_rng(seed), max_token_count, prompt, **options)
        ) is None:
            return "truncated"
        print(repr(harness.tokenizer.codec.decode(tokens, skip_special_tokens=False)), file=sys.stderr)
        output = harness.parse(tokens, prompt, **options)
    except InputError as error:
        print(error, file=sys.stderr)
        return f"reported {type(error).__name__}"
    value = json.loads(output.content) if is_answer else list_calls(output)[0][1]
    if jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA).is_valid(schema):
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker(["date", "uuid"]))
    return "valid"


def parse_repetitive_replies():
    """Each fragment starts a construct and never ends it, which is quadratic for a backtracking parser."""
    tools, fragments = (
        [create_tool("f", {})],
        ['\n{"a":[', "\n<function=f><parameter=a>[", '\ncall:f{a:<|"|>'],
    )
    for name, fragment in zip(TEMPLATES, fragments, strict=False):
        assert get_harness(name).parse(f"x{fragment * 200}", tools=tools).content == f"x{fragment * 200}"


def run_examples(example_count, first_seed):
    parse_repetitive_replies()
    outcomes, max_seconds = Counter(), 0
    examples = [(index, schema, 3) for index, schema in enumerate(list_extreme_schemas())] * (first_seed == 0)
    examples += [
        (seed, create_schema(Random(seed)), 150) for seed in range(first_seed, first_seed + example_count)
    ]
    for seed, schema, max_token_count in examples:
        for is_answer in (True, False):
            start_time = time.thread_time()
            print(seed, is_answer, repr(schema)[:1000], file=sys.stderr)
            outcome = run_example(schema, seed, is_answer, max_token_count)
            print(f"{outcome} in {time.thread_time() - start_time:.2f} s", file=sys.stderr)
            outcomes[outcome] += 1
            max_seconds = max(max_seconds, time.thread_time() - start_time)
    return dict(outcomes, max_seconds=max_seconds)


if __name__ == "__main__":
    import resource

    example_count, first_seed = int(sys.argv[1]), int([*sys.argv, 0][2])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (120 + example_count, 120 + example_count))
    threading.stack_size(2**20)  # the smallest default of the supported systems
    with ThreadPoolExecutor(1) as executor:
        print(json.dumps(executor.submit(run_examples, example_count, first_seed).result()))
