"""Tracing shares transformers' code with whatever else the process runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from qmoe.export import export_model
from qmoe.export.graph import build_meta_model
from qmoe.export.graph.hooks import install_hooks
from tiny_models import tiny_config, tiny_model
from transformers import masking_utils
from transformers.models.qwen3_next import modeling_qwen3_next


@pytest.mark.parametrize("family", ["qwen3_next", "jamba", "deepseek_v32", "mixtral"])
def test_a_live_model_on_another_thread_is_untouched(family):
    model, ids = tiny_model(family), torch.arange(3, 15)[None]
    two_packed_sequences = torch.arange(12)[None] % 6

    def logits():
        return model(ids, position_ids=two_packed_sequences, use_cache=False).logits

    with ThreadPoolExecutor(1) as other_thread:
        before = other_thread.submit(logits).result()
        with install_hooks(build_meta_model(tiny_config(family)), {}):
            concurrent_logits = other_thread.submit(logits).result()
    assert torch.equal(concurrent_logits, before)


def test_exports_on_two_threads_write_what_they_write_alone(tiny_checkpoint, tiny_export, tmp_path):
    serial_export, checkpoint = tiny_export("qwen3_next"), tiny_checkpoint("qwen3_next")
    shared_code = [dict(vars(module)) for module in (modeling_qwen3_next, masking_utils)]
    directories = [tmp_path / "first", tmp_path / "second"]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda directory: export_model(checkpoint, directory), directories))
    for directory in directories:
        for file in ("model.onnx", "model.onnx.data"):
            assert (directory / file).read_bytes() == (serial_export / file).read_bytes()
    assert [dict(vars(module)) for module in (modeling_qwen3_next, masking_utils)] == shared_code
