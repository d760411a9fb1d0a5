"""Scores an original model and its exports on GSM8K (Cobbe et al., 2021), greedily and with no examples.

python benchmarks/gsm8k.py test.jsonl --original MODEL --exports DIR_8_BIT DIR_4_BIT
"""

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

from qmoe.tools import load

INSTRUCTION = "\nSolve it in a few short steps, and end with the answer as a number."
NUMBER = re.compile(r"(?:(?<![\w)])-)?\d[\d,]*(?:\.\d+)?")


def parse_last_number(text: str) -> float | None:
    numbers = NUMBER.findall(text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def generate_with_reference(name: str, prompts: list[str], max_tokens: int) -> list[str]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, prefill_chunk_size=32)
    return tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def print_accuracy(name: str, completions: list[str], expected_numbers: list[float | None]) -> None:
    is_correct = [
        parse_last_number(completion) == expected_number
        for completion, expected_number in zip(completions, expected_numbers, strict=True)
    ]
    share = sum(is_correct) / len(is_correct)
    error = math.sqrt(share * (1 - share) / len(is_correct))
    marks = "".join("+" if mark else "." for mark in is_correct)
    print(
        f"{name}: {sum(is_correct)} of {len(is_correct)}, {share:.0%} (standard error {error:.0%})\n{marks}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, help="JSON Lines with `question` and `answer`")
    parser.add_argument("--original", help="a Hub id or a directory, run in float32 by transformers")
    parser.add_argument("--exports", nargs="*", default=[], metavar="DIR")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()

    lines = options.problems.read_text("utf-8-sig").split("\n")
    problems = [json.loads(line) for line in lines if line.strip()][: options.count]
    prompts = [problem["question"] + INSTRUCTION for problem in problems]
    expected_numbers = [parse_last_number(problem["answer"]) for problem in problems]
    if options.original:
        print_accuracy(
            options.original,
            generate_with_reference(options.original, prompts, options.max_tokens),
            expected_numbers,
        )
    for directory in options.exports:
        completions = load(directory, threads=options.threads).generate_batch(prompts, options.max_tokens)
        print_accuracy(directory, completions, expected_numbers)


if __name__ == "__main__":
    main()
