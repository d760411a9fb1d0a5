"""/v1/chat/completions, /v1/completions and the auxiliary endpoints, through OpenAI's client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from chatting.models import CLOCK, QUESTION, TOOLS
from chatting.serving import TOOL_TURN, create_chat_body, run_server
from openai.types import ErrorObject, completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from prometheus_client.parser import text_string_to_metric_families
from qmoe.tools.server.apis.chat_completions import ChatBody
from qmoe.tools.server.apis.completions import CompletionBody
from qmoe.tools.server.protocol import GenerationSettings


def create_chat(client, **fields):
    return client.chat.completions.create(**create_chat_body(**fields))


def stream_chat(client, **fields):
    """The completion that the client puts together from the chunks."""
    with client.chat.completions.stream(
        **create_chat_body(**fields), stream_options={"include_usage": True}
    ) as stream:
        return stream.until_done().current_completion_snapshot


def test_the_model_is_listed(client, server):
    assert [model.id for model in client.models.list()] == ["owner/tiny"]
    assert client.models.retrieve("owner/tiny").object == "model"
    with pytest.raises(openai.NotFoundError) as error_info:
        client.models.retrieve("other")
    assert error_info.value.code == "model_not_found"
    assert server.request_json(path="/health") == (200, {"status": "ok", "answers": 0})


@pytest.mark.parametrize("send", [create_chat, stream_chat])
def test_an_answer_is_the_models_own_with_every_control(client, model, send):
    shared = {"temperature": 0.9, "top_p": 0.9, "seed": 5, "presence_penalty": 0.5, "frequency_penalty": 0.2}
    extensions = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2}
    expected = model.chat(QUESTION, 30, logit_bias={70: 3}, top_logprobs=2, **shared, **extensions)
    fields = {"logit_bias": {"70": 3}, "logprobs": True, "top_logprobs": 2, "max_completion_tokens": 30}
    completion = send(client, **shared, **fields, extra_body=extensions)
    (choice,), usage = completion.choices, completion.usage
    assert (choice.message.content, choice.finish_reason) == (expected.content, expected.finish_reason)
    assert (usage.prompt_tokens, usage.completion_tokens) == (
        len(model.encode(QUESTION)),
        len(expected.tokens),
    )
    assert [
        (entry.logprob, [top.logprob for top in entry.top_logprobs]) for entry in choice.logprobs.content
    ] == [(entry.logprob, list(entry.top.values())) for entry in expected.logprobs]


@pytest.mark.parametrize("send", [create_chat, stream_chat])
def test_reasoning_and_calls_come_apart_and_go_back_in(client, model, script, send):
    prompts = script(TOOL_TURN)
    (choice,) = send(client, tools=TOOLS, max_tokens=None, logprobs=True).choices
    message = choice.message
    assert (message.reasoning_content, message.reasoning, message.content) == ("Hm.", "Hm.", "Où?")
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert (calls, choice.finish_reason) == ([("get_weather", {"city": "東京"}), ("clock", {})], "tool_calls")
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == TOOL_TURN
    results = [{"role": "tool", "tool_call_id": call.id, "content": "9"} for call in message.tool_calls]
    send(client, messages=[*QUESTION, message, *results], tools=TOOLS)
    assert f"{TOOL_TURN}<|im_end|>\n<|im_start|>user\n<tool_response>\n9" in prompts[1]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "function": {"name": "clock"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}},
    ],
)
def test_a_call_can_be_forced(client, choice):
    fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    (call,) = create_chat(client, max_tokens=99, **fields).choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("clock", "{}")


def test_the_client_parses_an_answer_into_its_class(client, script):
    class Verdict(pydantic.BaseModel):
        sky: Literal["clear", "grey"]
        warm: bool

    fields = create_chat_body(max_tokens=99, reasoning_effort="none")
    completion = client.chat.completions.parse(**fields, response_format=Verdict)
    assert isinstance(completion.choices[0].message.parsed, Verdict)
    script("[1]")
    completion = create_chat(client, **fields, response_format={"type": "json_object"})
    assert completion.choices[0].message.content.startswith("{")


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, True),
        ({"reasoning_effort": "high"}, True),
        ({"reasoning_effort": "none"}, False),
        ({"enable_thinking": False}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_each_way_to_switch_reasoning_reaches_the_template(server, model, script, fields, thinks):
    prompts = script("")
    assert server.request_json(create_chat_body(**fields))[0] == 200
    assert prompts[0].endswith("</think>\n\n") != thinks


def test_events_are_framed_as_openai_frames_them(server):
    response = server.send_request(create_chat_body(stream=True)).getresponse()
    *events, done, end = response.read().decode().split("\n\n")
    assert (response.headers.get_content_type(), done, end) == ("text/event-stream", "data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert len({chunk["id"] for chunk in chunks}) == 1 and not any(chunk["usage"] for chunk in chunks)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks][-2:] == [None, "length"]


@pytest.mark.parametrize("send", [create_chat, stream_chat])
def test_several_choices_each_have_a_seed(client, model, send):
    completion = send(client, n=3, seed=-1, temperature=1, max_tokens=12)
    expected = [model.generate(QUESTION, 12, temperature=1, seed=seed) for seed in (2**64 - 1, 0, 1)]
    assert [choice.message.content for choice in completion.choices] == expected
    assert completion.usage.prompt_tokens == len(model.encode(QUESTION))


def test_a_text_is_continued_with_no_template(client, model):
    ids = [model.tokenizer.encode(text) for text in ("Où", "b")]
    expected = [model.generate(prompt, 16) for prompt in ids]
    for prompt, count in (("Où", 1), (ids[0], 1), (["Où", "b"], 2), (ids, 2)):
        completion = client.completions.create(model="any", prompt=prompt)
        assert [choice.text for choice in completion.choices] == expected[:count]
    assert (
        client.completions.create(model="any", prompt=ids[0], echo=True).choices[0].text == "Où" + expected[0]
    )


def test_a_text_streams_with_its_logprobs_and_stops(server, script):
    script("é!?x")
    client = server.create_client()
    client._strict_response_validation = False  # the package's type lacks a chunk's null `finish_reason`
    chunks = client.completions.create(model="any", prompt="Où", stream=True, logprobs=1, stop="?")
    choices = [chunk.choices[0] for chunk in chunks]
    assert ("".join(entry.text for entry in choices), choices[-1].finish_reason) == ("é!", "stop")
    logprobs = [entry.logprobs for entry in choices if entry.logprobs]
    assert [entry.tokens[0] for entry in logprobs] == [r"\xc3", r"\xa9", "!", "?"]
    assert [entry.text_offset[0] for entry in logprobs] == [2, 3, 3, 4]
    assert np.allclose([entry.top_logprobs[0][entry.tokens[0]] for entry in logprobs], 0, atol=1e-6)


def test_answers_under_load_are_those_given_alone(client, model):
    def answer(seed):
        messages = [{"role": "user", "content": f"{seed} " * (1 + 9 * seed)}]
        choice = stream_chat(
            client, messages=messages, max_tokens=24, temperature=1, seed=seed, logprobs=True
        )
        return [(entry.bytes, entry.logprob) for entry in choice.choices[0].logprobs.content]

    alone = list(map(answer, range(12)))
    model.engine.clear_prefix_cache()
    with ThreadPoolExecutor(12) as clients:
        assert list(clients.map(answer, range(12))) == alone


def test_usage_shows_what_a_second_turn_found_in_the_cache(client, model):
    model.engine.clear_prefix_cache()
    first = create_chat(client).usage
    for user in range(7):
        create_chat(client, messages=[{"role": "user", "content": str(user)}])
    second = create_chat(
        client, messages=[*QUESTION, {"role": "assistant", "content": "No."}, *QUESTION]
    ).usage
    assert first.prompt_tokens_details.cached_tokens == 0
    assert first.prompt_tokens <= second.prompt_tokens_details.cached_tokens < second.prompt_tokens


def test_each_of_openais_fields_is_read_ignored_or_knowingly_refused():
    chat_fields = set(chat_create_params.CompletionCreateParamsStreaming.__annotations__)
    refused = {"audio", "function_call", "functions", "moderation", "web_search_options"}
    assert chat_fields - ChatBody.get_field_names() == refused
    text_fields = set(completion_create_params.CompletionCreateParamsStreaming.__annotations__)
    assert text_fields <= CompletionBody.get_field_names()


def test_harmless_fields_and_nulls_change_nothing(server):
    more = {"user": "a", "store": False, "audio": None, "stop": None, "top_k": -1, "verbosity": "low"}
    assert (
        server.request_json(create_chat_body(**more))[1]["choices"]
        == server.request_json(create_chat_body())[1]["choices"]
    )
    assert (
        server.request_json(create_chat_body(top_p=0, temperature=5))[1]["choices"]
        == server.request_json(create_chat_body())[1]["choices"]
    )


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": "\xff"}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        (b"[]", "not a JSON object"),
        ({"model": "any"}, "messages"),
        (create_chat_body(messages=[]), "messages"),
        (create_chat_body(messages=[1, 2]), "messages.0"),
        (create_chat_body(messages=[{"content": "a"}]), "role"),
        (create_chat_body(messages=[{"role": "user", "content": "\ud800"}]), "not valid JSON"),
        (create_chat_body(temperature="1"), "temperature"),
        (create_chat_body(temperature=-1, stream=True), "temperature"),
        (create_chat_body(temprature=1), "temprature"),
        (create_chat_body(max_tokens=0), "max_tokens"),
        (create_chat_body(n=17), "16 choices"),
        (create_chat_body(top_logprobs=21), "top_logprobs"),
        (create_chat_body(logit_bias={"a": 1}), "logit_bias"),
        (create_chat_body(logit_bias={"999": 1}), "logit_bias"),
        (create_chat_body(modalities=["audio"]), "modalities"),
        (create_chat_body(tools=[{"type": "custom", "custom": {"name": "a"}}]), "Tool 1"),
        (create_chat_body(tools=TOOLS, tool_choice={"type": "allowed_tools"}), "allowed_tools"),
        (create_chat_body(response_format={"type": "json_schema"}), "json_schema"),
        (
            create_chat_body(
                response_format={"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}
            ),
            "schema",
        ),
        ({"prompt": ""}, "empty"),
        ({"prompt": [1.5]}, "prompt"),
        ({"prompt": [10**30]}, "Token ids"),
        ({"prompt": [-1], "echo": True}, "Token ids"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "echo": True, "logprobs": 1, "stream": True}, "stream"),
    ],
)
def test_a_bad_request_is_refused_in_openais_form(server, body, expected_text):
    path = "/v1/completions" if isinstance(body, dict) and "prompt" in body else "/v1/chat/completions"
    status, response = server.request_json(body, path)
    error = ErrorObject.model_validate(response["error"], strict=True)
    assert (status, error.type) == (400, "invalid_request_error") and expected_text in error.message


@pytest.mark.parametrize("length", [40_000, 4_000_000])
def test_a_prompt_past_the_context_has_the_code_that_agents_look_for(client, model, length, monkeypatch):
    encoded, encode = [], model.tokenizer.encode
    monkeypatch.setattr(
        model.tokenizer, "encode", lambda text, **k: encoded.append(text) or encode(text, **k)
    )
    for send in (
        lambda text: create_chat(client, messages=[{"role": "user", "content": text}]),
        lambda text: client.completions.create(model="any", prompt=text),
    ):
        with pytest.raises(openai.BadRequestError) as error_info:
            send("a" * length)
        assert error_info.value.code == "context_length_exceeded"
    assert sum(map(len, encoded)) < 400_000


def test_other_paths_and_methods_are_refused_in_that_form_too(server):
    for path, status in (("/docs", 404), ("/v1/files", 404), ("/v1/completions", 405)):
        actual_status, response = server.request_json(path=path)
        assert actual_status == status and path in response["error"]["message"]


def test_tool_arguments_are_streamed_in_fragments(client, script):
    script(TOOL_TURN.replace("東京", "a" * 150))
    chunks = client.chat.completions.create(**create_chat_body(tools=TOOLS, max_tokens=None), stream=True)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    fragments = [call.function.arguments for call in calls if call.index == 0]
    assert json.loads("".join(fragments)) == {"city": "a" * 150}
    assert len(fragments) > 20
    assert [call.function.name for call in calls if call.id] == ["get_weather", "clock"]


def test_strict_tools_beside_a_schema_reach_the_grammar(client, script):
    script('<tool_call>\n{"name": "get_weather", "arguments": {"city": "Rome"}}\n</tool_call>')
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    function = {"name": "get_weather", "parameters": schema | {"additionalProperties": False}, "strict": True}
    fields = {"tools": [{"type": "function", "function": function}], "parallel_tool_calls": False}
    for response_format in ({"type": "text"}, {"type": "json_object"}):
        completion = create_chat(
            client, **fields, response_format=response_format, reasoning_effort="none", max_tokens=200
        )
        assert json.loads(completion.choices[0].message.tool_calls[0].function.arguments) == {"city": "Oslo"}


def test_top_logprobs_of_a_text_include_the_sampled_token(client):
    fields = {"prompt": "a", "max_tokens": 1, "logit_bias": {"70": 100}}
    logprobs = client.completions.create(model="any", logprobs=0, **fields).choices[0].logprobs
    assert logprobs.top_logprobs == [{logprobs.tokens[0]: logprobs.token_logprobs[0]}]


def test_an_echoed_prompt_has_the_logprobs_with_which_it_was_generated(server, model):
    start = model.tokenizer.encode("ab")
    generated = model.chat(start, 6, logprobs=True, ignore_eos=True)
    body = {"prompt": start + generated.tokens, "echo": True, "logprobs": 1}
    # lm-eval discards the last entry, which must exist even if the model ends the text.
    eos_bias = {str(min(model.stop_tokens)): 100}
    for fields, extra_count in (({"max_tokens": 0}, 0), ({"max_tokens": 1, "logit_bias": eos_bias}, 1)):
        logprobs = server.request_json(body | fields, "/v1/completions")[1]["choices"][0]["logprobs"]
        assert (logprobs["tokens"][:2], logprobs["text_offset"][:2]) == (["a", "b"], [0, 1])
        assert logprobs["token_logprobs"][0] is None and len(logprobs["tokens"]) == 8 + extra_count
        assert logprobs["token_logprobs"][2:8] == pytest.approx(
            [entry.logprob for entry in generated.logprobs]
        )


def test_the_spellings_of_other_servers_have_their_effect(server, model, script):
    def get_reply(**fields):
        return server.request_json({"messages": QUESTION} | fields)[1]

    penalized = get_reply(n_predict=20, repeat_penalty=9)["choices"][0]["message"]["content"]
    assert penalized == model.generate(QUESTION, 20, repetition_penalty=9) != model.generate(QUESTION, 20)
    assert get_reply(max_tokens=1, cache_prompt=False)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    eos_bias = {str(min(model.stop_tokens)): 100}
    assert get_reply(max_tokens=3, ignore_eos=True, logit_bias=eos_bias)["usage"]["completion_tokens"] == 3
    constrained = get_reply(json_schema={"const": 7}, enable_thinking=False, max_tokens=9)
    assert constrained["choices"][0]["message"]["content"].strip() == "7"
    prompts = script("x" * 40)
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    assert (
        get_reply(max_tokens=-1, messages=messages, continue_final_message=True)["usage"]["completion_tokens"]
        == 40
    )
    assert prompts[0].endswith("It is")


def test_a_request_overrides_the_servers_defaults(model, script):
    prompts = script("x" * 9)
    defaults = GenerationSettings({"max_tokens": 3}, enable_thinking=False)
    with run_server(model, defaults=defaults) as server:
        replies = [
            server.request_json({"messages": QUESTION} | fields)[1]
            for fields in ({}, {"max_tokens": -1, "reasoning_effort": "low"})
        ]
        replies.append(server.request_json({"prompt": "a"}, "/v1/completions")[1])
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [3, 9, 3]
    assert [prompt.endswith("</think>\n\n") for prompt in prompts] == [True, False, False]


def test_tokenize_and_detokenize_are_inverses(server, model):
    text = "Où<|im_end|>"
    for field in ("prompt", "content"):
        tokens = server.request_json({field: text}, "/tokenize")[1]["tokens"]
        assert len(tokens) == 4 and server.request_json({"tokens": tokens}, "/detokenize")[1][field] == text
    chat_tokens = server.request_json({"messages": QUESTION, "tools": TOOLS}, "/tokenize")[1]["tokens"]
    assert chat_tokens == model.encode(QUESTION, tools=TOOLS)
    assert server.request_json(path="/tokenizer_info")[1]["eos_token"] == "<|im_end|>"


def test_metrics_count_requests_and_tokens(model):
    with run_server(model) as server:
        usage = server.request_json(create_chat_body())[1]["usage"]
        server.request_json(create_chat_body(temperature=-1))
        text = server.send_request(path="/metrics").getresponse().read().decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(sample.name, sample.labels.get("outcome")): sample.value for sample in samples}
    assert values["qmoe_requests_total", "ok"] == values["qmoe_requests_total", "error"] == 1
    assert values["qmoe_prompt_tokens_total", None] == usage["prompt_tokens"]
    assert values["qmoe_generated_tokens_total", None] == usage["completion_tokens"]
    assert values["qmoe_first_token_seconds_count", None] == 1
    assert values["qmoe_sequences", None] == values["qmoe_engine_waiting_sequences", None] == 0
