"""The cache figures of `qmoe inspect` and of a dry run, for a model with a sliding window."""

import json
from dataclasses import fields

from qmoe.export import estimate_export
from qmoe.export.memory_estimate import MemoryEstimate
from qmoe.tools.inspection import inspect


def test_sliding_window_layers_stop_growing(tiny_export, qmoe):
    directory = tiny_export("gpt_oss")
    config, report = json.loads((directory / "config.json").read_text()), inspect(directory)
    assert sorted(config["layer_types"]) == ["full_attention", "sliding_attention"]
    assert report.sliding_window == config["sliding_window"]
    assert report.cache_bytes_per_token == 2 * report.cache_bytes_per_token_past_window > 0
    full_layer_bytes = report.context_length * report.cache_bytes_per_token_past_window
    assert full_layer_bytes < report.context_cache_bytes < 1.01 * full_layer_bytes
    assert "past the sliding window" in " ".join(qmoe("inspect", directory).out.split())


def test_dry_run_reports_the_same_memory_as_inspect(tiny_checkpoint, tiny_export):
    estimate, report = estimate_export(tiny_checkpoint("gpt_oss")), inspect(tiny_export("gpt_oss"))
    for field in fields(MemoryEstimate):
        assert getattr(estimate, field.name) == getattr(report, field.name) > 0
