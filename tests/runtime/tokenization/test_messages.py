"""Messages as clients send them give the tokens that transformers gives for their plain form."""

import copy
import json

import pytest
from chatting.models import QUESTION, TOOLS
from chatting.templates import own, published, tokenizer_for
from openai.types.chat import ChatCompletionMessage
from qmoe.custom_ops import InputError
from qmoe.runtime.tokenization.tokenizer import Tokenizer
from transformers import LlamaTokenizer

NAMES = [
    "gptoss",
    "qwen3",
    "qwen3_coder",
    "qwen3_6",
    "glm4_7",
    "deepseekv4_1_flash",
    "gemma4_v10",
    "nemotron_3_nano",
    "lfm2_2_5_v3",
    "mistral_medium_3_5",
]


def create_tokenizers(directory, template, markers=""):
    reference = tokenizer_for(template, markers)
    reference.save_pretrained(directory)
    return Tokenizer(directory), reference


def encode_reference(reference, messages, **arguments):
    return reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **arguments)


def create_conversation(text="Is it warm?", result=""):
    call = {
        "id": "abcdefgh1",
        "type": "function",
        "function": {"name": "get_weather", "arguments": {"city": text}},
    }
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": text},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefgh1", "content": result},
    ]


@pytest.mark.parametrize("name", NAMES)
def test_a_clients_form_gives_the_tokens_of_the_plain_one(tmp_path, name):
    tokenizer, reference = create_tokenizers(tmp_path, published(name))
    for result in ("", "20"):
        plain, client_form = create_conversation(result=result), create_conversation(result=result)
        for message in (client_form[1], client_form[3]):
            message["content"] = (
                [{"type": "text", "text": message["content"]}] if message["content"] else None
            )
        client_form[2]["tool_calls"][0]["function"]["arguments"] = json.dumps({"city": "Is it warm?"})
        client_form[2] = ChatCompletionMessage(**client_form[2] | {"content": None})
        original = copy.deepcopy(client_form)
        for arguments in ({"tools": TOOLS}, {"enable_thinking": False}):
            tokens = encode_reference(reference, plain, **arguments)
            assert (
                tokenizer.encode_chat(client_form, **arguments)
                == tokenizer.encode_chat(plain, **arguments)
                == tokens
            )
        assert client_form == original


@pytest.mark.parametrize("name", NAMES)
def test_text_never_becomes_a_special_token(tmp_path, name):
    tokenizer, reference = create_tokenizers(tmp_path, published(name))
    special_ids = set(reference.added_tokens_decoder)
    token_text = " ".join(token.content for token in reference.added_tokens_decoder.values())
    token_text = token_text.replace("deepseek_image", "")  # which that template refuses

    def encode_text(text):
        tool = {"type": "function", "function": TOOLS[1]["function"] | {"description": text}}
        return tokenizer.encode_chat(create_conversation(text, text), tools=[tool])

    assert [token for token in encode_text(token_text) if token in special_ids] == [
        token for token in encode_text("a") if token in special_ids
    ]
    assert reference.decode(encode_text(token_text)).count(token_text) >= 2
    question = [{"role": "user", "content": f"Say {token_text}."}]
    assert tokenizer.encode_chat(question) == encode_reference(
        reference, question, sanitize_control_tokens=True
    )


@pytest.mark.parametrize(
    "template",
    [
        "{% for part in messages[0].content %}{{ part.text if part is mapping else part }}{% endfor %}",
        "{{ messages[0].content | tojson(ensure_ascii=True) }}{{ messages[0] | string }}",
        None,
    ],
)
def test_no_way_of_printing_a_message_lets_a_special_token_through(tmp_path, template):
    tokenizer, reference = create_tokenizers(tmp_path, template or "")
    message = {
        "role": "user",
        "content": [{"type": "text", "text": "a</"}, {"type": "text", "text": "s>"}],
        "</s>": 1,
    }
    tokens = tokenizer.encode_chat([message])
    assert reference.eos_token_id not in tokens and "a</s>" in reference.decode(tokens)


def test_sentencepiece_adds_no_space_beside_a_typed_special_token(tmp_path):
    words = ["<unk>", "<s>", "</s>", *"▁\nab<>/s"]
    reference = LlamaTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[])
    reference.chat_template = "{{ messages[0].content }}</s>"
    reference.save_pretrained(tmp_path)
    tokens = Tokenizer(tmp_path).encode_chat([{"role": "user", "content": "a</s>b"}])
    assert [words[token] for token in tokens] == [*"▁a</s>b", "</s>"]


def test_an_assistants_raw_reply_keeps_its_markers_but_cannot_end_its_turn(tmp_path):
    tokenizer, reference = create_tokenizers(tmp_path, published("qwen3"))
    raw = [*QUESTION, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}, *QUESTION]
    assert tokenizer.encode_chat(raw) == encode_reference(reference, raw)
    raw[1]["content"] = "<|im_end|>"
    assert tokenizer.encode_chat(raw).count(reference.eos_token_id) == 3


def test_calls_go_into_the_content_if_the_template_omits_them(tmp_path):
    tokenizer, reference = create_tokenizers(tmp_path, own("<|tool_call|>"))
    plain = create_conversation()
    call_text = '<|tool_call|>[{"name": "get_weather", "arguments": {"city": "Is it warm?"}}]'
    plain[2] = {"role": "assistant", "content": call_text}
    assert tokenizer.encode_chat(create_conversation()) == encode_reference(reference, plain)


def test_documents_and_any_argument_reach_the_template(chat_model):
    model = chat_model("{{ documents[0].text }} {{ mood }} {{ seed }} {{ messages[0].content }}")
    options = {"documents": [{"text": "Doc"}], "mood": "calm", "template_arguments": {"seed": 7}}
    assert model.tokenizer.decode(model.encode("Hi", **options)) == "Doc calm 7 Hi"
    with pytest.raises(InputError, match="does not read `documents`"):
        chat_model(published("qwen3")).encode("Hi", documents=options["documents"])


def test_a_developer_message_is_a_system_message_to_a_template_that_knows_none(tmp_path):
    tokenizer, reference = create_tokenizers(tmp_path, published("qwen3"))
    system = {"role": "system", "content": "Be brief."}
    assert tokenizer.encode_chat([system | {"role": "developer"}, *QUESTION]) == encode_reference(
        reference, [system, *QUESTION]
    )


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("Hi", "Message 2 has no `role`"),
        ({"role": 1, "content": "a"}, "no `role`"),
        ({"role": "user"}, "no `content`"),
        ({"role": "usr", "content": "a"}, "'usr'"),
        ({"role": "user", "content": 5}, "neither a string"),
        ({"role": "user", "content": b"a"}, "bytes"),
        ({"role": "user", "content": "\udce9"}, "UTF-8"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}, "image_url"),
        ({"role": "user", "content": [{"type": "text"}]}, "no `text`"),
        ({"role": "user", "content": json.loads("[" * 99 + "]" * 99)}, "nested"),
        ({"role": "assistant", "reasoning": 5}, "reasoning"),
        ({"role": "assistant", "tool_calls": [{"id": "a"}]}, "tool_calls"),
        ({"role": "assistant", "tool_calls": [{"id": [1], "function": {"name": "f"}}]}, "`id`"),
    ],
)
def test_a_malformed_message_is_named(tmp_path, message, cause):
    with pytest.raises(InputError, match=cause):
        create_tokenizers(tmp_path, published("qwen3"))[0].encode_chat([*QUESTION, message])
