"""Whether a model completes a loop of two tool calls, and how many constrained completions fit their schema.

python benchmarks/generation/structured_chat.py DIR
"""

import argparse
import json
from pathlib import Path
from typing import Any

import jsonschema
from qmoe.runtime.model import Model
from qmoe.tools import load

# Each needs two calls. The reply must hold these words, which only the tools' results can tell.
QUESTIONS = {
    "What is the temperature in Oslo, and what is it in Lima?": ("17", "23"),
    "Which city does Alice live in, and what is the temperature in Lima?": ("Oslo", "23"),
    "Which city does Alice live in, and which does Bob live in?": ("Oslo", "Lima"),
    # Here the second call needs the result of the first.
    "Find the city where Alice lives, and then get the temperature there.": ("17",),
}
RESULTS = {
    ("get_city", "alice"): {"city": "Oslo"},
    ("get_city", "bob"): {"city": "Lima"},
    ("get_temperature", "oslo"): {"celsius": 17},
    ("get_temperature", "lima"): {"celsius": 23},
}
SUBJECTS = ("Paris", "Lima", "Cairo", "Osaka", "Perth", "Quebec", "Nairobi", "Bergen", "Delhi", "Kraków")
CITY = {
    "type": "object",
    "properties": {
        "country": {"type": "string", "maxLength": 30},
        "millions": {"type": "integer", "minimum": 0, "maximum": 99},
        "coastal": {"type": "boolean"},
        "seasons": {"type": "array", "items": {"enum": ["dry", "wet", "cold", "hot"]}, "maxItems": 3},
    },
    "required": ["country", "millions", "coastal", "seasons"],
    "additionalProperties": False,
}


def make_tool(name: str, description: str, parameter: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    make_tool("get_city", "Get the city where a person lives.", "person"),
    make_tool("get_temperature", "Get the current temperature in a city.", "city"),
]


def run_tool_loop(model: Model, question: str, words: tuple[str, ...]) -> bool:
    messages: list[dict[str, Any]] = [{"role": "user", "content": question}]
    for _ in range(4):
        reply = model.chat(messages, 100, tools=TOOLS, temperature=0)
        messages.append(reply.message)
        if not reply.tool_calls:
            print(f"  {reply.content!r}")
            return all(word in (reply.content or "") for word in words)
        for call in reply.tool_calls:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            result = RESULTS.get((name, "".join(map(str, arguments.values())).lower()), {"error": "unknown"})
            print(f"  {name}({arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
    return False


def matches_schema(reply: str) -> bool:
    try:
        jsonschema.validate(json.loads(reply), CITY)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--answers", type=int, default=100)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    model = load(options.directory, threads=options.threads)
    for question, words in QUESTIONS.items():
        print(question)
        print("  completed" if run_tool_loop(model, question, words) else "  FAILED")
    seeds = range(options.answers)
    prompts = [f"Describe {SUBJECTS[seed % len(SUBJECTS)]} in JSON." for seed in seeds]
    replies = model.generate_batch(prompts, 200, json_schema=CITY, temperature=1, seed=seeds)
    print(
        f"{sum(map(matches_schema, replies))} of {len(replies)} replies match the schema; "
        f"{len(set(replies))} differ"
    )


if __name__ == "__main__":
    main()
