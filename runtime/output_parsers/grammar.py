"""The grammar of a whole reply: free reasoning, then an answer or tool calls in the model's own format."""

import re

from .formats import ToolCallFormat
from .lark import ANY_TEXT, GrammarBuilder, quote
from .options import RequestOptions
from .output_parser import OutputParser
from .schema_grammar import SchemaGrammar

_NEWLINES = r"/\n{1,2}/?"
_PATTERNS = {": ": "/: ?/", ", ": "/, ?/", "$index": "/[0-9]{1,6}/", "$id": "/[a-zA-Z0-9]{9}/"}


def build_reply_grammar(options: RequestOptions, parser: OutputParser) -> str:
    builder, choices = GrammarBuilder(parser.marker_tokens), []
    reasoning, calls = parser.format.reasoning, parser.format.calls
    header = reasoning.answer_header if reasoning and not parser.continues_answer else ""
    answer_header = builder.build_marker(header)
    wrappers = [wrapper.split("$calls") for wrapper in calls.wrappers] if calls else []
    # Free text must end at an opening that has no special token, or the lexer would read the call as text.
    openings = [opening for opening, _ in wrappers if opening and not builder.split_marker(opening)[1]]
    free_text = " & ".join([ANY_TEXT, *(f"~({ANY_TEXT} {quote(text)} {ANY_TEXT})" for text in openings)])
    if not options.is_constrained:  # only the arguments of strict tools are
        choices.append(f"{answer_header} {builder.add_terminal(free_text)}")
    elif not options.requires_call:
        choices.append(
            f"{answer_header} {SchemaGrammar(builder, options.schemas.response_schema, True).build_root()}"
        )
    if calls and options.callable_functions:
        call_list = _build_call_list(builder, calls, options)
        for opening, closing in wrappers:
            if options.is_constrained or answer_header:
                prefix = builder.build_marker(opening)
            else:
                prefix = builder.build_text_until(opening, free_text) if opening else ANY_TEXT
            choices.append(f'{prefix} {call_list} {builder.build_marker(closing)} "\\n"?')
    start = f"{_build_reasoning(builder, parser)} ({' | '.join(choices)})"
    return "\n".join([f"start: {start}", *builder.rules])


def _build_reasoning(builder: GrammarBuilder, parser: OutputParser) -> str:
    reasoning = parser.format.reasoning
    if not reasoning or parser.continues_answer:
        return ""
    if parser.starts_after_reasoning:
        return _NEWLINES
    separator = builder.build_marker(reasoning.next_header) or _NEWLINES
    rest = f"{builder.build_text_until(reasoning.close)} {separator}"
    if parser.starts_in_reasoning:
        return rest
    return f"{'' if reasoning.next_header else _NEWLINES} ({builder.build_marker(reasoning.open)} {rest})?"


def _build_call_list(builder: GrammarBuilder, format: ToolCallFormat, options: RequestOptions) -> str:
    open_schema = options.schemas.get_tool_schema(None)
    open_arguments, choices = SchemaGrammar(builder, open_schema, False).build_root(format.syntax), []
    for name in options.callable_functions:
        arguments = open_arguments
        if options.enforces_schema(name):
            schema = options.schemas.get_tool_schema(name)
            arguments = SchemaGrammar(builder, schema, is_answer=False).build_root(format.syntax)
        for template in format.calls:
            head, tail = (_build_template(builder, part, name) for part in template.split("$arguments"))
            choices.append(f"{head} {arguments} {tail}")
    call = builder.add_rule(" | ".join(choices))
    if options.allows_one_call or format.separator is None:
        return call
    separator = f"{quote(format.separator)}?" if format.separator.isspace() else quote(format.separator)
    return f"{call} ({separator} {call})*"


def _build_template(builder: GrammarBuilder, template: str, name: str) -> str:
    """Literals are split where JSON terminals end, so that a JSON answer can start like a call."""
    parts = re.split(r'(\{|"[^"]*"|[:,] )' if template.startswith("{") else r"(\$index|\$id)", template)
    return " ".join(
        _PATTERNS.get(part) or builder.build_marker(part.replace("$name", name)) for part in parts
    )
