"""/v1/embeddings, against transformers with the export's rounded weights."""

import json

import numpy as np
import openai
import pytest
import torch
from chatting.fuzzing import EMBEDDING_BODY, find_internal_errors
from chatting.serving import create_chat_body, run_server
from checking.encoder_models import make_tiny_task_model, reference, save
from qmoe.custom_ops import InputError
from qmoe.export import export_model
from qmoe.runtime.model_format.directory import ModelDirectory
from qmoe.tools.server.embedding_model import EmbeddingModel
from safetensors.torch import save_file
from torch.nn.functional import normalize

TEXTS = ["Où est Oslo?", "b"]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """The export's directory, and the reference's hidden states for `TEXTS`."""
    root = tmp_path_factory.mktemp("embedding")
    checkpoint = save(make_tiny_task_model("mixtral", "MixtralModel"), root / "checkpoint", "mean_tokens")
    export_model(checkpoint, root / "export", bits=8)
    network, tokenizer = (
        reference(checkpoint, "MixtralModel", root / "export"),
        load_model(root / "export").tokenizer,
    )
    with torch.no_grad():
        return root / "export", [network(torch.tensor([tokenizer.encode(text)]))[0][0] for text in TEXTS]


def load_model(path):
    return EmbeddingModel(ModelDirectory.open(path), {"threads": 1})


def assert_close(actual, expected):
    assert np.linalg.norm(np.array(actual) - expected.numpy()) < 0.05 * expected.norm()


def test_the_client_receives_pooled_and_normalized_vectors(export):
    path, states = export
    with run_server(load_model(path)) as server:
        client = server.create_client()
        client._strict_response_validation = False  # the package's type excludes its default, base64
        for fields in ({}, {"encoding_format": "float"}, {"dimensions": 16}):
            response = client.embeddings.create(model="any", input=TEXTS, **fields)
            for item, rows in zip(response.data, states, strict=True):
                assert_close(item.embedding, normalize(rows.mean(0)[: fields.get("dimensions")], dim=0))
        assert response.usage.prompt_tokens == sum(map(len, states))
        for fields in (
            {"input": ""},
            {"input": [10**6]},
            {"input": "a" * 8193},
            {"input": "a", "dimensions": 9999},
        ):
            with pytest.raises(openai.BadRequestError):
                client.embeddings.create(model="any", **fields)
        assert "embedding model" in server.request_json(create_chat_body())[1]["error"]["message"]
        assert find_internal_errors(server, "/v1/embeddings", EMBEDDING_BODY, 0, 60) == ([], {200, 400})


def test_a_chat_model_refuses_embeddings(client):
    with pytest.raises(openai.BadRequestError, match="not an embedding model"):
        client.embeddings.create(model="any", input="a")


def test_the_modules_of_sentence_transformers_are_applied_in_order(export, tmp_path):
    path, (states, _) = export
    for file in path.iterdir():
        if file.is_file() and file.name != "modules.json":
            (tmp_path / file.name).hardlink_to(file)
    dense = torch.nn.Linear(3 * states.shape[1], 8).requires_grad_(False)
    pooling = {f"pooling_mode_{flag}": True for flag in ("lasttoken", "cls_token", "max_tokens")}
    for name, config in {"1_Pooling": pooling, "2_Dense": {"activation_function": "torch.nn.Tanh"}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    save_file(
        {"linear.weight": dense.weight, "linear.bias": dense.bias}, tmp_path / "2_Dense/model.safetensors"
    )
    modules = [{"path": "1_Pooling", "type": "Pooling"}, {"path": "2_Dense", "type": "Dense"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    model = load_model(tmp_path)
    expected = dense(torch.cat([states[0], states.amax(0), states[-1]])).tanh()
    assert_close(model.embed(model.encode(TEXTS[0])), expected)
    (tmp_path / "modules.json").write_text(json.dumps([*modules, {"path": "3_Other", "type": "Other"}]))
    with pytest.raises(InputError, match="Other module"):
        load_model(tmp_path)


def test_a_prefix_cache_directory_is_refused(export):
    with pytest.raises(InputError, match="--prefix-cache-dir does not apply"):
        EmbeddingModel(ModelDirectory.open(export[0]), {"prefix_cache_directory": "cache"})
