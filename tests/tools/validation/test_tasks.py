"""`qmoe validate` on the models that do not chat."""

import functools
import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from checking.encoder_models import make_tiny_task_model, save
from graph_runs import open_session, read_graph
from qmoe.custom_ops import InputError
from qmoe.export import export_model
from qmoe.export.manifest import read_manifest
from qmoe.tools import validate
from tiny_models import tiny_tokenizer
from transformers import AutoModel

MODELS = {
    "classifier": ("mixtral", "MixtralForSequenceClassification", {"num_labels": 6}),
    "scorer": ("mixtral", "MixtralForSequenceClassification", {"num_labels": 1}),
    # Every expert is selected, so that rounding cannot change the routing of the one pooled token.
    "embedder": ("mixtral", "MixtralForCausalLM", {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "translator": ("nllb-moe", "NllbMoeModel", {}),  # as the published one names itself
}
TEXTS = ["A first line.", "The second one is a little longer.", "Third", "Où est la quatrième?", "5"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(kind):
        directory, (family, name, fields) = tmp_path_factory.mktemp(kind), MODELS[kind]
        source = save(
            make_tiny_task_model(family, name, **fields),
            directory / "source",
            "lasttoken" * (kind == "embedder"),
        )
        config = json.loads((source / "config.json").read_text())
        (source / "config.json").write_text(json.dumps(config | {"architectures": [name]}))
        return export_model(source, directory / "out", bits=8).folder

    return export


@pytest.fixture
def text(tmp_path):
    (tmp_path / "texts.txt").write_text("\r\n\r\n".join(TEXTS), encoding="utf-8-sig")
    return tmp_path / "texts.txt"


@pytest.mark.parametrize(
    ("kind", "check"), [("classifier", "mean KL"), ("scorer", "output error"), ("translator", "mean KL")]
)
def test_each_task_has_its_own_metric(exported, text, kind, check):
    result = validate(exported(kind), text=text)
    assert result.passed and result.texts == len(TEXTS)
    assert result.checks[-1].name == check and result.checks[-1].value > 0


@torch.no_grad()
def test_the_cosine_is_that_of_the_pooled_embeddings(exported, text, qmoe):
    directory, cosines = exported("embedder"), []
    model, session = (
        AutoModel.from_pretrained(directory.with_name("source")),
        open_session(directory / "model.onnx", "qmoe"),
    )
    for line in TEXTS:
        ids = np.array([tiny_tokenizer().encode(line)])
        (actual,) = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
        cosines.append(
            float(torch.cosine_similarity(torch.tensor(actual), model(torch.tensor(ids))[0], -1)[0, -1])
        )
    result = json.loads(qmoe("validate", directory, "--text", text, "--json").out)
    assert result["passed"] and result["mean_kl"] is None
    assert 1 - result["mean_cosine"] == pytest.approx(1 - np.mean(cosines), rel=0.02)
    assert "Mean cosine" in qmoe("validate", directory, "--windows", 1, "--provider", "cpu").out


def failed(result):
    return [check.name for check in result.checks if not check.passed]


def test_one_damaged_expert_is_named(exported, text, tmp_path):
    directory = shutil.copytree(exported("translator"), tmp_path / "copy")
    extent = read_manifest(directory).plan.extents["model.decoder.layers.1.ffn.experts.expert_*.fc2.weight"]
    with (directory / "model.onnx.data").open("r+b") as file:
        file.seek(extent.offset + extent.length * 3 // 4)
        file.write(bytes(extent.length // 8))
    result = validate(directory, text=text)
    assert "weight error" in failed(result) and result.checks[1].where.endswith("fc2.weight, expert 3")
    assert "has changed" in result.advice[0]


def test_a_wrong_graph_fails(exported, text, tmp_path, qmoe):
    directory = shutil.copytree(exported("classifier"), tmp_path / "copy")
    graph = read_graph(directory)
    for node in (node for node in graph.graph.node if node.op_type == "QMoE"):
        next(attribute for attribute in node.attribute if attribute.name == "activation_beta").f = 2
    onnx.save(graph, directory / "model.onnx")
    assert "error from the dequantized weights" in failed(validate(directory, text=text))
    assert qmoe("validate", directory, "--text", text, "--no-layers").status == 1


def test_options_that_do_not_suit_the_model_are_refused(exported, tmp_path):
    cases = {
        "there is no KL": {"max_kl": 0.1},
        "applies to chat models": {"cache": "int8"},
        "plots are for chat models": {"report": tmp_path / "report.html"},
        "other tensors": {"reference": exported("classifier").with_name("source")},
    }
    for message, options in cases.items():
        with pytest.raises(InputError, match=message):
            validate(exported("scorer"), **options)


def test_a_classifier_is_no_reference_for_a_chat_model(exported, tiny_export):
    with pytest.raises(InputError, match="is a model for text-classification"):
        validate(tiny_export(), reference=exported("classifier").with_name("source"))
