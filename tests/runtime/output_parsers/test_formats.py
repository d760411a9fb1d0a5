"""A turn that a family's chat template renders parses back to the same message, through `Model`."""

import json

import jsonschema
import pytest
from chatting.models import CLOCK, QUESTION, TOOLS, WEATHER, calls_in, dictate
from chatting.parsing import RENDERERS, get_template
from chatting.templates import own, published, tokenizer_for
from qmoe.runtime.output_parsers.known_formats import TOOL_CALL_FORMATS, detect_format

REASONING = "First, <b> 東京.\n\nThen [2]."
CONTENT = "It is 20 °C <in> Oslo.\n\n  {Dry} 🙂"
ARGUMENTS = {"city": ' Saint "Ø", a\\b\n  <c></c> ', "code": "007", "days": 3, "hours": [6, 12], "wind": True}
CALLS = [("get_weather", ARGUMENTS), ("clock", {})]

# Each template in trl, its format, and the features of its turns.
ALL = "reasoning, content beside calls"
PUBLISHED = {
    "gptoss": ("gpt-oss", "reasoning, one call"),
    "qwen3": ("Qwen3 and Granite 4", ALL),
    "qwen3_thinking_2507": ("Qwen3 and Granite 4", ALL),
    "qwen3_instruct_2507": ("Qwen3 and Granite 4", "content beside calls"),
    "qwen3_coder": ("Qwen3-Coder, Qwen3.5 and Nemotron", "content beside calls"),
    "qwen3_5_think": ("Qwen3-Coder, Qwen3.5 and Nemotron", ALL),
    "qwen3_6": ("Qwen3-Coder, Qwen3.5 and Nemotron", ALL),
    "nemotron_3_nano": ("Qwen3-Coder, Qwen3.5 and Nemotron", ALL),
    "glm4moe": ("GLM 4.5", ALL),
    "glm4_7": ("GLM 4.7", ALL),
    "glm5_3": ("GLM 4.7", ALL),
    "deepseekv3_v2": ("DeepSeek V3 and R1", "content beside calls, arguments as a string"),
    "deepseekv3_v5": ("DeepSeek V3.1", "content beside calls, arguments as a string"),
    "deepseekv4_1_flash": ("DeepSeek V4.1", ALL),
    "gemma4_v10": ("Gemma 4", "reasoning"),
    "lfm2_2_5_v3": ("LFM2", ALL),
    "mistral_7b_v0_3": ("Mixtral", ""),
    "mistral_medium_3_5": ("Mistral", ALL),
}

TEMPLATES = {name: get_template(name) for name in [*PUBLISHED, *RENDERERS]}


def test_every_format_is_detected_and_tested():
    expected = {name: format for name, (format, _) in PUBLISHED.items()} | {name: name for name in RENDERERS}
    assert set(expected.values()) == set(TOOL_CALL_FORMATS)
    for name, format in expected.items():
        assert detect_format(TEMPLATES[name], []).calls is TOOL_CALL_FORMATS[format], name


def assert_parses(model, turn, content, reasoning, calls, **options):
    stream = dictate(model, turn).stream_chat(QUESTION, tools=TOOLS, **options)
    deltas, reply = list(stream), stream.reply()
    assert (reply.content, reply.reasoning, calls_in(reply)) == (content, reasoning, calls)
    assert reply.finish_reason == ("tool_calls" if calls else "stop")
    assert "".join(delta.content for delta in deltas) == (content or "")
    assert "".join(delta.reasoning for delta in deltas) == (reasoning or "")
    assert len({call["id"] for call in reply.tool_calls}) == len(calls)
    assert model.generate(QUESTION, tools=TOOLS, **options) == (content or "")
    return reply


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_turn_from_a_published_template_parses_back(chat_model, name):
    model, reference, features = (
        chat_model(TEMPLATES[name]),
        tokenizer_for(TEMPLATES[name]),
        PUBLISHED[name][1],
    )
    reasoning = REASONING if "reasoning" in features else None
    arguments = {"enable_thinking": True} if reasoning else {}

    def render(messages, **options):
        return reference.apply_chat_template(messages, tools=TOOLS, tokenize=False, **arguments, **options)

    prompt = render(QUESTION, add_generation_prompt=True)
    for calls in ([], CALLS[: 1 if "one call" in features else 2]):
        content = CONTENT if not calls or "content beside" in features else None
        form = json.dumps if "as a string" in features else dict
        message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        message["tool_calls"] = [
            {
                "id": f"abcdefgh{index}",
                "type": "function",
                "function": {"name": tool, "arguments": form(values)},
            }
            for index, (tool, values) in enumerate(calls)
        ] or None
        conversation = render([*QUESTION, message])
        turn = conversation.removeprefix(prompt)
        if name == "mistral_7b_v0_3":  # its tokenizer would drop this space
            turn = turn.removeprefix(" ")
        reply = assert_parses(model, turn, content, reasoning, calls, **arguments)

        # The reply goes back into the history as the message that it came from.
        for call, expected_call in zip(reply.tool_calls, message["tool_calls"] or [], strict=True):
            expected_call["id"] = call["id"]
            if "as a string" in features:
                expected_call["function"]["arguments"] = call["function"]["arguments"]
        tools = TOOLS if "tools" in published(name) else None  # else qmoe would describe them itself
        token_ids = model.encode(
            [*QUESTION, reply.message], tools=tools, add_generation_prompt=False, **arguments
        )
        assert reference.decode(token_ids) == render([*QUESTION, message])


@pytest.mark.parametrize("name", RENDERERS)
def test_a_turn_in_another_format_parses_back(chat_model, name):
    model, turn = (
        chat_model(TEMPLATES[name]),
        f"<think>\n{REASONING}\n</think>\n\n{CONTENT}{RENDERERS[name](CALLS)}",
    )
    reply = assert_parses(model, turn, CONTENT, REASONING, CALLS)
    if name == "Kimi":
        assert [call["id"] for call in reply.tool_calls] == ["functions.get_weather:12", "functions.clock:13"]


def test_gpt_oss_preamble_and_call(chat_model):
    model = chat_model(TEMPLATES["gptoss"], "<|constrain|>")
    turn = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>A moment."
        "<|end|><|start|>assistant<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
        f"{json.dumps(ARGUMENTS)}<|call|>never reached"
    )
    reply = assert_parses(model, turn, "A moment.", "Hm.", CALLS[:1])
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "20"}
    assert "Hm.\n\nA moment." in model.tokenizer.decode(model.encode([*QUESTION, reply.message, result]))


def test_deepseek_r1_starts_within_its_reasoning(chat_model):
    assert_parses(chat_model(published("deepseekv3")), "Hm.\n</think>\n\nYes.", "Yes.", "Hm.", [])


def test_minimax_m3_has_its_own_markers_and_switch(chat_model):
    model = chat_model(own("<mm:think></mm:think>") + "{{ '<mm:think>' if thinking_mode == 'enabled' }}")
    assert_parses(model, "</mm:think>Yes.", "Yes.", None, [])
    switch = model.tokenizer.format.thinking_arguments(True)
    assert_parses(model, "Hm.</mm:think>Yes.", "Yes.", "Hm.", [], template_arguments=switch)


def create_model(chat_model, call_format):
    """A model with this format, and the text with which it can skip its reasoning."""
    templates = (text for text in TEMPLATES.values() if detect_format(text, []).calls is call_format)
    model = chat_model(next(templates, own("")))
    reasoning = model.tokenizer.format.reasoning
    prompt = model.tokenizer.codec.decode(model.encode(QUESTION), False).rstrip()
    if not reasoning or prompt.endswith(reasoning.close):
        return model, ""
    opening = "" if prompt.endswith(reasoning.open) else reasoning.open
    return model, opening + reasoning.close + reasoning.next_header


@pytest.mark.parametrize("name", [*TOOL_CALL_FORMATS, "unknown"])
def test_forced_calls_satisfy_their_schema(chat_model, name):
    call_format = TOOL_CALL_FORMATS.get(name)
    model, start = create_model(chat_model, call_format)
    if call_format:
        calls = CALLS[: 1 if call_format.separator is None else 2]
        turn = call_format.render_calls([{"name": tool, "arguments": values} for tool, values in calls])
        assert_parses(model, start + turn, None, None, calls, tool_choice="required")

    dictate(model, model.tokenizer.encode(start) + [0] * 2000)  # token 0 is masked, so sampling is uniform
    schema = WEATHER["function"]["parameters"] | {"required": ["city", "code", "hours"]}
    tools = [{"type": "function", "function": WEATHER["function"] | {"parameters": schema}}, CLOCK]
    for seed in range(3):
        choice = {"type": "function", "function": {"name": "get_weather"}}
        reply = model.chat(QUESTION, tools=tools, tool_choice=choice, temperature=1, seed=seed)
        [(tool, arguments)] = calls_in(reply)
        assert (tool, reply.finish_reason, reply.content) == ("get_weather", "tool_calls", None)
        jsonschema.validate(arguments, schema | {"additionalProperties": False})
