"""The output formats of known model families, and their detection."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

from collections.abc import Iterable, Sequence
from typing import TypeVar

from .formats import ObjectSyntax, OutputFormat, ReasoningFormat, ToolCallFormat

_Format = TypeVar("_Format")
_JSON_CALL = '{"name": "$name", "arguments": $arguments}'
_JSON_CALL_WITH_ID = '{"name": "$name", "arguments": $arguments, "id": "$id"}'
_JSON_MISTAKES = (_JSON_CALL_WITH_ID, "$object")
_QWEN_FUNCTION = "<function=$name>\n$arguments</function>"


def _describe_tags(member: str, text_member: str | None = None) -> ObjectSyntax:
    return ObjectSyntax(member, text_member or member, separator="", brackets=("", ""))


def _describe_dsml(space: str, block: str) -> ToolCallFormat:
    """DeepSeek's markup, whose versions differ in the block's name and in a space before each tag name."""
    start, end = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
    member = f'{start}parameter name="$key" string="%s">$value{end}parameter>\n'
    return ToolCallFormat(
        signature=("｜DSML｜", f"{space}{block}>"),
        calls=tuple(f'{start}invoke name="$name">\n$arguments{gap}{end}invoke>\n' for gap in ("", "\n")),
        wrappers=(f"{start}{block}>\n$calls{end}{block}>",),
        syntax=_describe_tags(member % "false", member % "true"),
    )


def _describe_deepseek(signature: str, call: str, separator: str) -> ToolCallFormat:
    return ToolCallFormat(
        signature=("<｜tool▁calls▁begin｜>", signature),
        calls=(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>",),
        wrappers=("<｜tool▁calls▁begin｜>$calls<｜tool▁calls▁end｜>",),
        separator=separator,
    )


def _describe_glm(signature: str, gap: str) -> ToolCallFormat:
    return ToolCallFormat(
        signature=(signature,),
        calls=(f"<tool_call>$name{gap}$arguments</tool_call>",),
        separator=gap,
        syntax=_describe_tags(f"<arg_key>$key</arg_key>{gap}<arg_value>$value</arg_value>{gap}"),
        stop_tokens=("<|user|>", "<|observation|>"),
    )


# A model has the first format whose signature it matches.
TOOL_CALL_FORMATS = {
    "gpt-oss": ToolCallFormat(
        signature=("<|channel|>", "<|call|>"),
        calls=(
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
            " to=functions.$name<|channel|>commentary json<|message|>$arguments",
        ),
        separator=None,
        recovered_calls=tuple(
            f"{channel} to={namespace}$name$header<|message|>$arguments"
            for channel in (
                *(
                    f"<|channel|>commentary{content_type}"
                    for content_type in ("", " json", " <|constrain|>json")
                ),
                *("<|channel|>analysis", ""),
            )
            for namespace in ("functions.", "")
        ),
        stop_tokens=("<|call|>", "<|return|>"),
    ),
    "Gemma 4": ToolCallFormat(
        signature=("<|tool_call>",),
        calls=("<|tool_call>call:$name$arguments<tool_call|>",),
        syntax=ObjectSyntax("$key:$value", separator=",", quote='<|"|>'),
        recovered_calls=("call:$name$arguments<tool_call|>",),
        stop_tokens=("<turn|>", "<|tool_response>"),
    ),
    "Kimi": ToolCallFormat(
        signature=("<|tool_calls_section_begin|>",),
        calls=(
            "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        ),
        wrappers=("<|tool_calls_section_begin|>$calls<|tool_calls_section_end|>",),
        recovered_calls=(
            "<|tool_call_begin|>$name:$index<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        ),
        id_template="functions.$name:$index",
        stop_tokens=("<|im_end|>",),
    ),
    "MiniMax": ToolCallFormat(
        signature=("<minimax:tool_call>",),
        calls=('<invoke name="$name">\n$arguments</invoke>\n',),
        wrappers=("<minimax:tool_call>\n$calls</minimax:tool_call>",),
        syntax=_describe_tags('<parameter name="$key">$value</parameter>\n'),
    ),
    "MiniMax M1": ToolCallFormat(
        signature=("<beginning_of_sentence>", "<tool_calls>"),
        calls=(_JSON_CALL,),
        wrappers=("<tool_calls>\n$calls\n</tool_calls>",),
        separator="\n",
        recovered_calls=_JSON_MISTAKES,
    ),
    "DeepSeek V3.2": _describe_dsml("", "function_calls"),
    "DeepSeek V4.1": _describe_dsml(" ", "calls"),
    "DeepSeek V4": _describe_dsml("", "tool_calls"),
    "DeepSeek V3 and R1": _describe_deepseek(
        "```json", "function<｜tool▁sep｜>$name\n```json\n$arguments\n```", "\n"
    ),
    "DeepSeek V3.1": _describe_deepseek("<｜tool▁sep｜>", "$name<｜tool▁sep｜>$arguments", ""),
    "GLM 4.5": _describe_glm("</arg_key>\n<arg_value>", "\n"),
    "GLM 4.7": _describe_glm("<arg_key>", ""),
    "Qwen3-Coder, Qwen3.5 and Nemotron": ToolCallFormat(
        signature=("<tool_call>", "<function="),
        calls=(f"<tool_call>\n{_QWEN_FUNCTION}\n</tool_call>",),
        separator="\n",
        syntax=_describe_tags("<parameter=$key>\n$value\n</parameter>\n"),
        recovered_calls=(f"{_QWEN_FUNCTION}</tool_call>", _QWEN_FUNCTION, "<tool_call>$object</tool_call>"),
    ),
    "LFM2": ToolCallFormat(
        signature=("<|tool_call_start|>",),
        calls=("$name$arguments",),
        wrappers=("<|tool_call_start|>[$calls]<|tool_call_end|>",),
        separator=", ",
        syntax=ObjectSyntax("$key=$value", brackets=("(", ")"), quote="'"),
        recovered_wrappers=("<|tool_call_start|>$calls<|tool_call_end|>", "[$calls]"),
    ),
    "Mistral with ids": ToolCallFormat(
        ("[TOOL_CALLS]", "[CALL_ID]"),
        ("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments",),
        recovered_calls=("[TOOL_CALLS]$name[ARGS]$arguments",),
    ),
    "Mistral": ToolCallFormat(("[TOOL_CALLS]", "[ARGS]"), ("[TOOL_CALLS]$name[ARGS]$arguments",)),
    "Mixtral": ToolCallFormat(
        signature=("[TOOL_CALLS]",),
        calls=(_JSON_CALL, _JSON_CALL_WITH_ID),
        wrappers=("[TOOL_CALLS][$calls]", "[TOOL_CALLS] [$calls]"),
        separator=", ",
        recovered_calls=("$object",),
        recovered_wrappers=("[TOOL_CALLS]$calls", "[$calls]"),
    ),
    "Granite 3": ToolCallFormat(
        signature=("<|tool_call|>",),
        calls=(_JSON_CALL,),
        wrappers=("<|tool_call|>[$calls]", "<tool_call>[$calls]"),  # the model writes both equally often
        separator=", ",
        recovered_calls=_JSON_MISTAKES,
        recovered_wrappers=(
            "<|tool_call|>$calls",
            "<tool_call>$calls</tool_call>",
            "<tool_call>[$calls]</tool_call>",
            "[$calls]",
        ),
    ),
    "Qwen3 and Granite 4": ToolCallFormat(
        signature=("<tool_call>",),
        calls=(f"<tool_call>\n{_JSON_CALL}\n</tool_call>",),
        separator="\n",
        recovered_calls=(
            *(f"<tool_call>\n{call}\n</tool_call>" for call in _JSON_MISTAKES),
            "$object</tool_call>",
        ),
    ),
}

# For a model whose own format is unknown.
BARE_JSON = ToolCallFormat(signature=(), calls=(_JSON_CALL,), separator=None)

_REASONING_FORMATS = {
    ("<|channel|>", "<|message|>"): ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        next_header="<|start|>assistant",
        answer_header="<|channel|>final<|message|>",
        other_opens=("<|channel|>analysis$header<|message|>",),
        skipped=("<|channel|>$header<|message|>",),
        disable_arguments={"reasoning_effort": "low"},
    ),
    ("<channel|>",): ReasoningFormat("<|channel>thought", "<channel|>"),
    ("[/THINK]",): ReasoningFormat(
        "[THINK]",
        "[/THINK]",
        enable_arguments={"reasoning_effort": "high"},
        disable_arguments={"reasoning_effort": "none"},
    ),
    ("<|END_THINKING|>",): ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),
    ("</mm:think>",): ReasoningFormat(
        "<mm:think>",
        "</mm:think>",
        enable_arguments={"thinking_mode": "enabled"},
        disable_arguments={"thinking_mode": "disabled"},
    ),
    ("</think>",): ReasoningFormat("<think>", "</think>"),
    ("<think>",): ReasoningFormat("<think>", "</think>"),
}


def detect_format(template: str, added_tokens: Iterable[str]) -> OutputFormat:
    """The chat template has priority, since a fine-tune often uses another family's markers."""
    sources = (template, "\0".join(added_tokens))
    call_formats = [(format.signature, format) for format in TOOL_CALL_FORMATS.values()]
    return OutputFormat(
        _find_format(list(_REASONING_FORMATS.items()), sources), _find_format(call_formats, sources)
    )


def _find_format(
    formats: Sequence[tuple[tuple[str, ...], _Format]], sources: Sequence[str]
) -> _Format | None:
    matches = (
        format for text in sources for signature, format in formats if all(s in text for s in signature)
    )
    return next(matches, None)
