"""The whole self-check refuses an export with a planted bug. test_families.py plants each in each family."""

import pytest
from checking import planted_bugs
from graph_runs import read_graph
from qmoe.custom_ops import InputError
from qmoe.export.quantization.config import QuantizationConfig
from qmoe.export.quantization.weight_file import EntryStorage
from qmoe.export.verification import self_check as module
from qmoe.runtime.runners.model_runner import ModelRunner
from tiny_models import tiny_config


def test_an_expert_written_in_anothers_slot_is_named(monkeypatch):
    write = EntryStorage.write

    def write_twice(slot, expert, first_row, *arrays):
        if slot.entry.count == 1 or expert != 1:
            write(slot, expert, first_row, *arrays)
        if slot.entry.count > 1 and expert == 0:
            write(slot, 1, first_row, *arrays)

    monkeypatch.setattr(EntryStorage, "write", write_twice)
    with pytest.raises(InputError, match="expert 1 is stored with an error"):
        module.self_check(tiny_config("mixtral"), QuantizationConfig())


@pytest.mark.parametrize("file", ["model.onnx", "model_fp16.onnx"])
def test_zeroed_state_is_attributed_to_the_cache_of_its_graph(monkeypatch, file):
    save = module.save_graph

    def save_with_zeroed_state(model, plan, path):
        save(model, plan, path)
        if path.name == file:
            graph = planted_bugs.zero_state(read_graph(path.parent, file), "past_key_values.1.value")
            path.write_bytes(graph.SerializeToString())

    monkeypatch.setattr(module, "save_graph", save_with_zeroed_state)
    with pytest.raises(InputError, match=f"in {file}, the logits with the cache"):
        module.self_check(tiny_config("mixtral"), QuantizationConfig())


def test_wrong_logits_with_the_default_cache_are_detected(monkeypatch):
    compute_logits = ModelRunner.compute_logits

    def compute_without_past(runner, cache, token_ids, logits_count=1):
        assert runner.layout.cache_type == "auto"
        return compute_logits(
            runner, runner.create_cache() if cache.length else cache, token_ids, logits_count
        )

    monkeypatch.setattr(ModelRunner, "compute_logits", compute_without_past)
    with pytest.raises(InputError, match="with the default KV cache"):
        module.self_check(tiny_config("mixtral"), QuantizationConfig())
