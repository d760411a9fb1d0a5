"""/v1/messages, through Anthropic's client."""

from typing import Literal

import anthropic
import pydantic
import pytest
from chatting.models import QUESTION, TOOLS
from chatting.serving import MALFORMED_CALL, TOOL_TURN, read_events

FUNCTIONS = [tool["function"] for tool in TOOLS]
ANTHROPIC_TOOLS = [
    {"name": item["name"], "description": item["description"], "input_schema": item["parameters"]}
    for item in FUNCTIONS
]
REQUEST = {"model": "any", "messages": QUESTION, "max_tokens": 300}


@pytest.fixture(scope="module")
def client(server):
    with server.create_anthropic_client() as client:
        yield client


def create_message(client, **fields):
    return client.messages.create(**REQUEST | fields)


def stream_message(client, **fields):
    with client.messages.stream(**REQUEST | fields) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("send", [create_message, stream_message])
def test_a_tool_loop_continues_the_models_own_output(client, script, send):
    prompts = script(TOOL_TURN, "Warm.")
    first = send(client, tools=ANTHROPIC_TOOLS)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Hm.", "Où?", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("get_weather", {"city": "東京"}), ("clock", {})]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "9"} for call in calls]
    results[1] |= {"is_error": True, "content": [{"type": "text", "text": "late"}]}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = send(client, tools=ANTHROPIC_TOOLS, messages=QUESTION + turns)
    assert (second.content[0].text, second.stop_reason) == ("Warm.", "end_turn")
    assert prompts[1].startswith(prompts[0] + TOOL_TURN) and "\nError: late\n" in prompts[1]


def test_the_three_apis_give_the_same_tokens(server, client, model):
    call = {"name": "clock", "arguments": '{"zone": "é"}'}
    compact_call = call | {"arguments": r'{"zone":"\u00e9"}'}
    chat_messages = [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        {
            "role": "assistant",
            "content": "Wait.",
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": "c", "function": call}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "9"},
    ]
    items = [
        *QUESTION,
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"role": "assistant", "content": "Wait."},
        {"type": "function_call", "call_id": "c", **compact_call},
        {"type": "function_call_output", "call_id": "c", "output": "9"},
    ]
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "c", "name": "clock", "input": {"zone": "é"}},
    ]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "9"}]}
    conversation = {"messages": [*QUESTION, {"role": "assistant", "content": blocks}, result]}
    conversation |= {"system": "Be brief.", "tools": ANTHROPIC_TOOLS[1:]}
    expected = model.chat(chat_messages, 8, tools=TOOLS[1:], cache_prompt=False)
    chat_messages[2]["tool_calls"][0]["function"] = compact_call
    openai_client = server.create_client()
    reordered_tool = {"function": dict(reversed(FUNCTIONS[1].items()), strict=False), "type": "function"}
    chat = openai_client.chat.completions.create(
        model="any", messages=chat_messages, tools=[reordered_tool], max_tokens=8
    )
    response = openai_client.responses.create(
        model="any",
        instructions="Be brief.",
        input=items,
        tools=[{"type": "function", **FUNCTIONS[1]}],
        max_output_tokens=8,
    )
    message = create_message(client, **conversation, max_tokens=8)
    assert (
        chat.choices[0].message.content == response.output_text == message.content[0].text == expected.content
    )
    assert (
        chat.usage.prompt_tokens
        == client.messages.count_tokens(model="any", **conversation).input_tokens
        == expected.prompt_tokens
    )
    # Only identical tokens are found in the prefix cache. The last one is always computed.
    assert response.usage.input_tokens_details.cached_tokens == expected.prompt_tokens - 1
    assert (message.usage.cache_read_input_tokens, message.usage.input_tokens) == (
        expected.prompt_tokens - 1,
        1,
    )


@pytest.mark.parametrize("send", [create_message, stream_message])
def test_a_final_assistant_message_is_continued_until_a_stop_sequence(client, script, send):
    prompts = script(" warm. Really.")
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    message = send(client, messages=messages, stop_sequences=["?", "."])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        " warm",
        "stop_sequence",
        ".",
    )
    assert prompts[0].endswith("It is") and send(client, max_tokens=2).stop_reason == "max_tokens"


def test_output_and_calls_can_be_constrained(client):
    class Verdict(pydantic.BaseModel):
        sky: Literal["clear", "grey"]

    fields = REQUEST | {"thinking": {"type": "disabled"}}
    assert isinstance(client.messages.parse(**fields, output_format=Verdict).parsed_output, Verdict)
    choice = {"type": "tool", "name": "clock"}
    (call,) = create_message(client, **fields, tools=ANTHROPIC_TOOLS, tool_choice=choice).content
    assert (call.name, call.input) == ("clock", {})


def test_a_malformed_call_is_text_or_an_error_and_never_partial_input(server, client, script):
    script(MALFORMED_CALL)
    assert [block.type for block in create_message(client, tools=ANTHROPIC_TOOLS).content] == ["text"]
    last_event = read_events(server, "/v1/messages", REQUEST | {"tools": ANTHROPIC_TOOLS})[-1]
    assert "malformed tool call" in last_event["error"]["message"]
    with pytest.raises((anthropic.APIStatusError, ValueError)):
        stream_message(client, tools=ANTHROPIC_TOOLS)


def test_each_block_starts_and_stops_once(server, script):
    script(TOOL_TURN)
    events = read_events(server, "/v1/messages", REQUEST | {"tools": ANTHROPIC_TOOLS})
    actual = [
        (event["type"], event.get("index")) for event in events if event["type"] != "content_block_delta"
    ]
    blocks = [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]
    assert actual == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


def test_errors_and_models_have_anthropics_format(client, script):
    script("Yes.")
    assert [model.display_name for model in client.models.list()] == ["owner/tiny"]
    search = {"type": "web_search_20250305", "name": "web_search"}
    assert create_message(client, tools=[search]).content[0].text == "Yes."
    for fields, expected_text in (
        ({"tools": [search], "tool_choice": {"type": "tool", "name": "web_search"}}, "web_search_20250305"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "'image'"),
        ({"system": "a" * 40_000}, "prompt is too long"),
    ):
        with pytest.raises(anthropic.BadRequestError, match=expected_text) as error_info:
            create_message(client, **fields)
        body = error_info.value.body
        assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
