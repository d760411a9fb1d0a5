"""Runs the output parser and the grammar on given tokens, without a model."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json
from functools import cache

import numpy as np
from qmoe.runtime.output_parsers.constraint import GrammarCompiler
from qmoe.runtime.output_parsers.grammar import build_reply_grammar
from qmoe.runtime.output_parsers.options import RequestOptions
from qmoe.runtime.output_parsers.output_parser import OutputParser
from qmoe.runtime.output_parsers.reply import Delta

from .templates import create_byte_tokenizer, own, published

# Inside a marker, this character makes `ParserHarness.encode` spell the marker with ordinary tokens.
TOKEN_BREAK = "ѯ"
_END_TOKEN = "<|end_of_reply|>"


def _dump(value):
    return json.dumps(value, ensure_ascii=False)


def _render_tags(arguments, render):
    return "".join(
        render(key, value if isinstance(value, str) else _dump(value), isinstance(value, str))
        for key, value in arguments.items()
    )


def _render_dsml(block, calls):
    def render(key, text, is_string):
        return f'<｜DSML｜parameter name="{key}" string="{_dump(is_string)}">{text}</｜DSML｜parameter>\n'

    invokes = (f'<｜DSML｜invoke name="{n}">\n{_render_tags(a, render)}</｜DSML｜invoke>\n' for n, a in calls)
    return f"\n\n<｜DSML｜{block}>\n{''.join(invokes)}</｜DSML｜{block}>"


def _render_minimax(calls):
    def render(key, text, is_string):
        return f'<parameter name="{key}">{text}</parameter>\n'

    invokes = (f'<invoke name="{n}">\n{_render_tags(a, render)}</invoke>\n' for n, a in calls)
    return f"\n<minimax:tool_call>\n{''.join(invokes)}</minimax:tool_call>"


def _render_kimi(calls):
    texts = (
        f"<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{_dump(arguments)}<|tool_call_end|>"
        for index, (name, arguments) in enumerate(calls, 12)
    )
    return f"<|tool_calls_section_begin|>{''.join(texts)}<|tool_calls_section_end|>"


def _list_objects(calls):
    return [{"name": name, "arguments": arguments} for name, arguments in calls]


# The formats for which trl has no chat template. Each function renders a list of (name, arguments).
RENDERERS = {
    "Kimi": _render_kimi,
    "MiniMax": _render_minimax,
    "MiniMax M1": lambda calls: "\n".join(
        ["<tool_calls>", *map(_dump, _list_objects(calls)), "</tool_calls>"]
    ),
    "DeepSeek V3.2": lambda calls: _render_dsml("function_calls", calls),
    "DeepSeek V4": lambda calls: _render_dsml("tool_calls", calls),
    "Granite 3": lambda calls: "<|tool_call|>" + _dump(_list_objects(calls)),
    "Mistral with ids": lambda calls: "".join(
        f"[TOOL_CALLS]{name}[CALL_ID]a1b2c3d4e[ARGS]{_dump(arguments)}" for name, arguments in calls
    ),
}


def get_template(name):
    """By a name in `RENDERERS`, or by the name of a template in trl."""
    if name in RENDERERS:
        return own(f"<beginning_of_sentence><think></think>{RENDERERS[name]([('f', {'a': 1})])}")
    return published(name)


def create_tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def create_object_schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def list_calls(output):
    functions = [call["function"] for call in output.tool_calls]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


class ParserHarness:
    def __init__(self, template):
        self.template = template
        self.tokenizer = create_byte_tokenizer(f"{template}{{# {_END_TOKEN} #}}")
        self.end_token = self.tokenizer.special_tokens[_END_TOKEN]
        special_ids = set(self.tokenizer.special_tokens.values())
        self._compiler = GrammarCompiler(self.tokenizer.codec.to_str(), special_ids, [self.end_token])
        self.logits = np.zeros(self.tokenizer.codec.get_vocab_size(), np.float32)

    def encode(self, text):
        return [token for piece in text.split(TOKEN_BREAK) for token in self.tokenizer.encode(piece)]

    def create_parser(self, prompt="", **options):
        return OutputParser(self.tokenizer, self.encode(prompt), RequestOptions.parse(options, bool), True)

    def stream(self, reply, prompt="", is_truncated=False, **options):
        """The deltas for `reply`, which is a text or a list of tokens."""
        parser = self.create_parser(prompt, **options)
        deltas = [
            parser.add_token(token) for token in (self.encode(reply) if isinstance(reply, str) else reply)
        ]
        return [*deltas, parser.finish(None if is_truncated else self.end_token)]

    def parse(self, reply, prompt="", **options):
        """The sum of the deltas, after checking its `tool_call_deltas` against its `tool_calls`."""
        total = Delta()
        for delta in self.stream(reply, prompt, **options):
            total.extend(delta)
        streamed_calls, complete_calls = [], []
        for delta in total.tool_call_deltas:
            if delta.index == len(streamed_calls):
                function = {"name": delta.name, "arguments": ""}
                streamed_calls.append({"id": delta.id, "type": "function", "function": function})
            else:
                assert (delta.index, delta.id, delta.name) == (len(streamed_calls) - 1, None, None)
            streamed_calls[-1]["function"]["arguments"] += delta.arguments
        for call in streamed_calls:
            try:
                assert isinstance(json.loads(call["function"]["arguments"]), dict)
                complete_calls.append(call)
            except json.JSONDecodeError:
                assert call["function"]["arguments"].endswith("]")
        assert complete_calls == total.tool_calls
        return total

    def compile(self, prompt="", **options):
        parser = self.create_parser(prompt, **options)
        grammar = build_reply_grammar(RequestOptions.parse(options, bool), parser)
        return self._compiler.compile(grammar, parser.marker_tokens)

    def find_rejected_text(self, reply, prompt="", **options):
        """None if the grammar accepts `reply`; otherwise `reply` from the first masked token on."""
        constraint, tokens = self.compile(prompt, **options), [*self.encode(reply), self.end_token]
        for index, token in enumerate(tokens):
            if constraint.mask(self.logits)[token] != 0:
                return self.tokenizer.codec.decode(tokens[index:], skip_special_tokens=False)
            constraint.accept(token)
        return None

    def sample(self, generator, max_token_count, prompt="", **options):
        """Random tokens that the grammar accepts, or None if they do not end in time."""
        constraint, tokens = self.compile(prompt, **options), []
        bias = self.logits.copy()
        bias[[*self.encode('"]}),\n'), *self.tokenizer.special_tokens.values()]] = 4  # favors short values
        while len(tokens) < max_token_count:
            token = int(constraint.mask(bias + generator.gumbel(size=len(bias)).astype(np.float32)).argmax())
            if token == self.end_token:
                return tokens
            constraint.accept(token)
            tokens.append(token)
        return None


@cache
def get_harness(name):
    return ParserHarness(get_template(name))
