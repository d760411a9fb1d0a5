"""Classifiers and embedding models of the chat families, against transformers."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from checking.encoder_models import make_tiny_task_model, reference, save
from graph_runs import PARITY_TOLERANCE, errors, open_exact_session, random_ids
from qmoe.custom_ops import InputError
from qmoe.export import estimate_export, export_model
from qmoe.tools import load

MODELS = {
    "classifier": ("qwen3_moe", "Qwen3MoeForSequenceClassification", {"num_labels": 3}),
    "tagger": ("mixtral", "MixtralForTokenClassification", {"num_labels": 40}),
    "embedder": ("granitemoe", "GraniteMoeModel", {}),
    "bidirectional embedder": ("mixtral", "MixtralModel", {"is_causal": False, "sliding_window": None}),
    "recurrent classifier": ("qwen3_next", "Qwen3NextForSequenceClassification", {"num_labels": 5}),
    "switch encoder": ("switch_transformers", "SwitchTransformersEncoderModel", {}),
}


def make_padded_batches(left):
    """The padding token is not the config's, as happens when a tokenizer is given one later."""
    for lengths in ([1], [30], [9, 1, 17]):
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        for side in [mask, mask[:, ::-1].copy()][: 1 + left]:
            yield np.where(side, random_ids(*mask.shape, seed=len(lengths)), 2), side


@torch.no_grad()
def check(export, model, batches):
    sessions = [open_exact_session(export, provider) for provider in ("cpu", "qmoe")]
    for ids, mask in batches:
        expected = [
            model(torch.tensor(row[real > 0])[None])[0][0] for row, real in zip(ids, mask, strict=True)
        ]
        for session in sessions:
            (actual,) = session.run(None, {"input_ids": ids, "attention_mask": mask})
            assert np.isfinite(actual).all()  # pooling multiplies the padding by zero
            actual, expected_value = (
                (actual[mask > 0], torch.cat(expected))
                if actual.ndim == 3
                else (actual, torch.stack(expected))
            )
            assert errors(actual, expected_value.numpy()).max() < PARITY_TOLERANCE


@pytest.mark.parametrize("kind", MODELS)
def test_each_kind_matches_at_several_sizes_and_paddings(kind, tmp_path):
    family, name, fields = MODELS[kind]
    source, export = save(make_tiny_task_model(family, name, **fields), tmp_path / "source"), tmp_path / "out"
    export_model(source, export)
    session = open_exact_session(export)
    assert [x.name for x in session.get_inputs()] == ["input_ids", "attention_mask"]
    assert not session.get_overridable_initializers()
    assert [x.name for x in session.get_outputs()] == [
        "last_hidden_state" if name.endswith("Model") else "logits"
    ]
    # Switch counts padding on the left against its capacity, so there a row alone is no reference.
    check(export, reference(source, name, export), make_padded_batches(left=kind != "switch encoder"))


@pytest.mark.parametrize("name", ["MixtralForSequenceClassification", "MixtralModel"])
def test_every_expert_in_turn(name, tmp_path):
    """Token 10 + e points along expert e's row of the router, and attention is too weak to turn it."""
    model = make_tiny_task_model("mixtral", name, num_hidden_layers=1, num_local_experts=8)
    layer, tokens = model.base_model.layers[0], 10 + np.arange(8)
    model.base_model.embed_tokens.weight.data[tokens] = 100 * layer.mlp.gate.weight.data
    export_model(source := save(model, tmp_path / "source"), tmp_path / "out")
    model, expert_indices = reference(source, name, tmp_path / "out"), []
    experts = model.base_model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda _, arguments: expert_indices.append(int(arguments[1][0, 0])))
    check(tmp_path / "out", model, [(tokens[:, None].repeat(3, 1), np.ones((8, 3), np.int64))])
    assert expert_indices == list(range(8))


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export_model(
        save(make_tiny_task_model("mixtral", "MixtralForSequenceClassification"), Path("source")),
        "classifier",
    )
    page = Path(__file__).parents[3] / "docs" / "encoders.md"
    exec(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1], example := {})
    assert example["logits"].shape == (2, 2)
    # The checkpoint has transformers 5's name for this class, which optimum's transformers 4 cannot load.
    assert '"PreTrainedTokenizerFast"' in Path("classifier/tokenizer_config.json").read_text()


@pytest.fixture(scope="module")
def sentence_model(tmp_path_factory):
    """Saved from the chat model's class, head and all, as Qwen's embedding models are."""
    return save(
        make_tiny_task_model("mixtral", "MixtralForCausalLM"), tmp_path_factory.mktemp("st"), "lasttoken"
    )


def test_a_sentence_transformer_keeps_its_modules_and_loses_its_head(
    sentence_model, tiny_checkpoint, tmp_path
):
    export_model(sentence_model, tmp_path)
    check(tmp_path, reference(sentence_model, "MixtralModel", tmp_path), make_padded_batches(left=False))
    with pytest.raises(InputError, match="feature-extraction, which is not a chat model"):
        load(tmp_path)

    (tmp_path / "1_Pooling/mine.txt").write_text("mine")
    export_model(sentence_model, tmp_path, bits=8, force=True)
    for name in ("modules.json", "1_Pooling/config.json"):
        assert (tmp_path / name).read_bytes() == (sentence_model / name).read_bytes()
    export_model(tiny_checkpoint(), tmp_path, force=True)
    assert [path.name for path in (tmp_path / "1_Pooling").iterdir()] == ["mine.txt"]

    (tmp_path / "1_Pooling/config.json").write_text("mine")
    with pytest.raises(InputError, match="was not written by qmoe"):
        export_model(sentence_model, tmp_path, force=True)


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        (
            "config.json",
            {"architectures": ["GraniteMoeForTokenClassification"]},
            "no token-classification model",
        ),
        ("config.json", {"auto_map": {"AutoModel": "own.Bidirectional"}}, "has remote code"),
        ("modules.json", [{"path": "../up", "type": "Pooling"}], "not in a directory beside it"),
        ("modules.json", [{"path": "2_Dense", "type": "Dense"}], "no safetensors weights"),
        ("modules.json", {"path": ""}, "is damaged"),
    ],
)
def test_what_cannot_be_exported_faithfully_is_refused(file, contents, message, tmp_path):
    source = save(make_tiny_task_model("granitemoe", "GraniteMoeModel"), tmp_path)
    if file == "config.json":
        contents = json.loads((source / file).read_text()) | contents
    (source / file).write_text(json.dumps(contents))
    with pytest.raises(InputError, match=message):
        estimate_export(source)
