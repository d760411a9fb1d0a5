"""/v1/responses, through OpenAI's client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from chatting.models import TOOLS
from chatting.serving import MALFORMED_CALL, TOOL_TURN, read_events, run_server
from qmoe.tools.server import response_store

PATH = "/v1/responses"
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]


def create_response(client, **fields):
    return client.responses.create(**{"model": "any", "input": "Is it warm?", **fields})


def stream_response(client, **fields):
    """The final response, after checking that the events add up to its output."""
    *events, last = create_response(client, **fields, stream=True)
    assert [event.sequence_number for event in [*events, last]] == list(range(len(events) + 1))
    done_items = [event.item for event in events if event.type == "response.output_item.done"]
    assert done_items == last.response.output
    for item in done_items:
        deltas = [
            event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id
        ]
        fields = item.model_dump()
        assert "".join(deltas) == (fields.get("arguments") or fields.get("input") or item.content[0].text)
    return last.response


@pytest.mark.parametrize("send", [create_response, stream_response])
def test_each_way_to_continue_a_tool_loop_gives_the_same_prompt(client, script, send):
    prompts = script(TOOL_TURN, "Warm.")
    first = send(client, tools=FUNCTIONS)
    reasoning, message, *calls = first.output
    assert (reasoning.content[0].text, message.content[0].text, first.status) == ("Hm.", "Où?", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [
        ("get_weather", {"city": "東京"}),
        ("clock", {}),
    ]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "9"} for call in calls]
    question = {"role": "user", "content": [{"type": "input_text", "text": "Is it warm?"}]}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for fields in (
        {"input": results, "previous_response_id": first.id},
        {"input": [question, *first.output, *results]},
        {"input": [question, *references, *results]},
    ):
        assert send(client, tools=FUNCTIONS, **fields).output_text == "Warm."
    assert prompts[1] == prompts[2] == prompts[3] and prompts[1].startswith(prompts[0] + TOOL_TURN)


def test_instructions_are_not_inherited_from_a_previous_response(client, script):
    prompts = script("Yes.")
    first = create_response(client, instructions="Old rule.")
    create_response(client, previous_response_id=first.id, instructions="New rule.", input="Sure?")
    assert "Old rule." in prompts[0] and "Old rule." not in prompts[1] and "New rule." in prompts[1]


def test_stored_responses_are_private_and_bounded(model, script, monkeypatch):
    script("Yes.")
    monkeypatch.setattr(response_store, "MAX_BYTES_PER_KEY", 4000)
    with run_server(model, api_keys=["first", "second"]) as server:
        first, second = server.create_client("first"), server.create_client("second")

        def is_stored(client, response, **fields):
            try:
                return bool(create_response(client, previous_response_id=response.id, store=False, **fields))
            except openai.BadRequestError as error:
                assert error.code == "previous_response_not_found"
                return False

        response = create_response(first, user="ann")
        for _ in range(4):
            create_response(second)
        assert is_stored(first, response, user="ann")
        assert not is_stored(second, response, user="ann") and not is_stored(first, response, user="bob")
        assert not is_stored(first, create_response(first, store=False))
        for _ in range(4):
            create_response(first)
        assert not is_stored(first, response, user="ann")


def test_the_client_parses_structured_output(client):
    class Verdict(pydantic.BaseModel):
        sky: Literal["clear", "grey"]

    fields = {"model": "any", "input": "Sky?", "text_format": Verdict, "reasoning": {"effort": "none"}}
    with client.responses.stream(**fields, max_output_tokens=99) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)


@pytest.mark.parametrize("send", [create_response, stream_response])
def test_custom_and_namespaced_tools_are_functions_to_the_model(client, script, send):
    call = '<tool_call>\n{"name": "files__patch", "arguments": {"input": "a\\nb"}}\n</tool_call>'
    prompts = script(call)
    members = [{"type": "custom", "name": "patch"}]
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": members}]
    response = send(client, tools=tools)
    (item,) = response.output
    assert (item.type, item.namespace, item.name, item.input) == (
        "custom_tool_call",
        "files",
        "patch",
        "a\nb",
    )
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Done."}
    send(client, tools=tools, previous_response_id=response.id, input=[result])
    assert call in prompts[1] and "Done." in prompts[1]


def test_a_built_in_tool_is_refused_only_if_it_is_required(client, script):
    prompts = script("Yes.")
    tools = [{"type": "web_search"}]
    assert create_response(client, tools=tools).output_text == "Yes." and "web_search" not in prompts[0]
    for choice in ("required", tools[0], {"type": "allowed_tools", "mode": "required", "tools": tools}):
        with pytest.raises(openai.BadRequestError, match="web_search"):
            create_response(client, tools=tools, tool_choice=choice)


@pytest.mark.parametrize("send", [create_response, stream_response])
@pytest.mark.parametrize(("max_tokens", "status"), [(None, "completed"), (180, "incomplete")])
def test_a_malformed_or_truncated_call_is_never_a_finished_call(client, script, send, max_tokens, status):
    script(MALFORMED_CALL)
    response = send(client, tools=FUNCTIONS, max_output_tokens=max_tokens)
    assert ([item.type for item in response.output], response.status) == (["message"], status)
    assert "Oslo" in response.output_text


def test_an_error_in_a_stream_is_a_failed_response(server, script):
    script("[1, 1]")
    text = {"format": {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}}
    last = read_events(server, PATH, {"input": "a", "text": text, "reasoning": {"effort": "none"}})[-1]
    assert last["type"] == "response.failed" and "schema" in last["response"]["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"input": []}, "input is empty"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"input": [{"id": "msg_0"}]}, "msg_0"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "conversation"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"text": {"format": {"type": "json_schema"}}}, "no schema"),
    ],
)
def test_an_unsupported_request_is_refused_by_name(server, fields, expected_text):
    status, response = server.request_json({"input": "a"} | fields, PATH)
    assert status == 400 and expected_text in response["error"]["message"]
