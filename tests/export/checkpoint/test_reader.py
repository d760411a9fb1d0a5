import codecs
import pickle

import pytest
import torch
from checkpoint_editing import (
    assert_matches_model,
    copy_checkpoint,
    edit_json,
    edit_tensors,
)
from qmoe.custom_ops import InputError
from qmoe.export.checkpoint import Checkpoint, open_source
from tiny_models import tiny_model

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
NORM = "model.norm.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3_moe")


@pytest.fixture
def directory(tiny_checkpoint, tmp_path):
    return copy_checkpoint(tiny_checkpoint("qwen3_moe"), tmp_path)


@pytest.fixture
def sharded(model, tmp_path):
    model.save_pretrained(tmp_path / "sharded", max_shard_size="300KB")
    return tmp_path / "sharded"


# Renamed and tied; a module per expert; transposed; ungated; through transformers' own converter.
@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "gpt_oss", "nemotron_h", "kimi_linear"])
def test_reads_what_transformers_saved(family, tiny_checkpoint):
    model = tiny_model(family)
    checkpoint = Checkpoint(tiny_checkpoint(family), model)
    checkpoint.tensors = pickle.loads(pickle.dumps(checkpoint.tensors))  # as a worker gets them
    assert_matches_model(checkpoint, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_reads_shards_in_every_float_type(dtype, tmp_path):
    model = tiny_model("qwen3_moe", num_experts=12).to(dtype)  # expert 10 must not sort before expert 2
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches_model(Checkpoint(tmp_path, model), model)


def test_json_files_may_have_a_bom_and_crlf(sharded, model):
    for path in (sharded / "config.json", sharded / INDEX):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_matches_model(Checkpoint(open_source(sharded).directory, model), model)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(NORM), f"missing tensors .*{NORM}"),
        (lambda t: t.pop(EXPERT), f"{EXPERT} is missing"),
        (lambda t: t.update({EXPERT.replace(".3.", ".99."): t.pop(EXPERT)}), f"{EXPERT} is missing"),
        (
            lambda t: t.update({EXPERT.replace(".3.", ".99."): t[EXPERT] * 2}),
            "experts.99.up_proj.weight is unused",
        ),
        (lambda t: t.update({"model.extra.weight": torch.ones(2)}), "unused tensors.*model.extra.weight"),
        (lambda t: t.update({"norm.weight": t[NORM] * 2}), "unused tensors.*norm.weight"),
        (lambda t: t.update({EXPERT: t[EXPERT][1:]}), f"{EXPERT} has the shape"),
        (lambda t: t.update({NORM: t[NORM][1:]}), f"{NORM} has the shape"),
        (lambda t: t.update({EXPERT: t[EXPERT].to(torch.float8_e4m3fn)}), f"{EXPERT} .*scales are missing"),
    ],
)
def test_a_wrong_tensor_is_named_in_the_error(edit, message, directory, model):
    with edit_tensors(directory) as tensors:
        edit(tensors)
    with pytest.raises(InputError, match=message):
        Checkpoint(directory, model)


def test_tied_tensors_may_be_saved_twice_only_if_equal(tiny_checkpoint, tmp_path):
    directory, model = copy_checkpoint(tiny_checkpoint("granitemoe"), tmp_path), tiny_model("granitemoe")
    with edit_tensors(directory) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    Checkpoint(directory, model).checks[0].run()
    with edit_tensors(directory) as tensors:
        tensors["lm_head.weight"][-1, -1] += 1
    with pytest.raises(InputError, match="tie_word_embeddings"):
        Checkpoint(directory, model).checks[0].run()


@pytest.mark.parametrize("kept_bytes", [None, 0, 4, 100, -1])
def test_a_missing_or_truncated_shard_is_named_in_the_error(kept_bytes, sharded, model):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink() if kept_bytes is None else shard.write_bytes(shard.read_bytes()[:kept_bytes])
    with pytest.raises(InputError, match=f"{shard.name} is (missing|truncated)"):
        Checkpoint(sharded, model)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_may_not_point_outside_its_directory(absolute, sharded, model):
    with edit_json(sharded / INDEX) as index:
        shard = index["weight_map"][NORM]
        moved = (sharded / shard).rename(sharded.parent / shard)
        new_name = str(moved) if absolute else f"../{shard}"
        index["weight_map"] = {k: new_name if v == shard else v for k, v in index["weight_map"].items()}
    with pytest.raises(InputError, match="outside its directory"):
        Checkpoint(sharded, model)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers = 1000000000.*1,024"),
        ({"num_local_experts": 10**12}, "num_local_experts"),
        ({"hidden_size": 0}, "hidden_size = 0"),
        ({"text_config": {"vocab_size": 1e30}}, "vocab_size"),
    ],
)
def test_a_bad_config_is_rejected_before_a_model_is_built(fields, message, directory):
    with edit_json(directory / "config.json") as config:
        config.update(fields)
    with pytest.raises(InputError, match=message):
        open_source(directory)
