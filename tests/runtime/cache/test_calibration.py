"""The default KV cache, which is calibrated as a model loads."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from qmoe.custom_ops.native.sequence_cache import PAGE_TOKENS
from qmoe.export import export_model
from qmoe.tools import load
from safetensors.numpy import load_file, save_file

TOKENS = list(range(3, 3 + PAGE_TOKENS))


@pytest.fixture(scope="module")
def export_directory(tiny_checkpoint, tmp_path_factory):
    """Layer 0 has an outlier pair of key channels, and layer 1 large scores."""
    directory = tmp_path_factory.mktemp("outliers")
    path = shutil.copytree(tiny_checkpoint("qwen3_moe"), directory / "source") / "model.safetensors"
    tensors = {name: tensor.copy() for name, tensor in load_file(path).items()}
    pair = [3, 3 + len(tensors["model.layers.0.self_attn.k_norm.weight"]) // 2]
    tensors["model.layers.0.self_attn.k_norm.weight"][pair] *= 128
    tensors["model.layers.0.self_attn.q_norm.weight"][pair] /= 128
    tensors["model.layers.1.self_attn.k_norm.weight"] *= 8
    save_file(tensors, path, metadata={"format": "pt"})
    export_model(directory / "source", directory / "export")
    return directory / "export"


def test_layer_types_are_selected_without_using_an_expert_and_counted_in_the_footprint(export_directory):
    runner = load(export_directory, threads=1, memory="64GB").runner
    assert runner.footprint.layer_cache_types == ("int8", "float16")
    assert runner.native_session.get_expert_cache_stats().uses == 0
    cache = runner.create_cache()
    runner.compute_logits(cache, TOKENS)
    assert runner.native_session.get_expert_cache_stats().uses > 0
    assert cache.nbytes == PAGE_TOKENS * runner.budget.footprint.get_cache_bytes_per_token("auto")


def test_calibrated_logits_do_not_depend_on_threads_or_chunks(export_directory):
    runner, other_runner = (load(export_directory, threads=count).runner for count in (1, 2))
    expected, cache = runner.compute_logits(runner.create_cache(), TOKENS), other_runner.create_cache()
    other_runner.compute_logits(cache, TOKENS[:-1])
    np.testing.assert_array_equal(other_runner.compute_logits(cache, TOKENS[-1:]), expected)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_stored_exports_are_calibrated(name):
    runner = load(Path(__file__).parents[2] / "fixtures" / name, threads=1).runner
    assert len(runner.footprint.layer_cache_types) == len(runner.spec.attention) > 0
