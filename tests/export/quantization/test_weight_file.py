"""From a plan to bytes and back, with no graph involved."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qmoe.custom_ops import InputError
from qmoe.export.checkpoint.parameters import ModuleWeights, Weights
from qmoe.export.checkpoint.tensors import InMemoryTensor
from qmoe.export.dequantized import ExportedWeights
from qmoe.export.plan import FloatEntry, Part, Plan, QuantizedEntry
from qmoe.export.quantization import tasks
from qmoe.export.quantization.assembly import assemble_rows, view_parts
from qmoe.export.quantization.config import Override, Precision, QuantizationConfig, Role
from qmoe.export.writer.graphs import write_weights


def make_weights(**tensors):
    return ModuleWeights(torch.nn.ParameterDict(tensors))


def make_random_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.data())
def test_any_rows_of_an_entry_equal_those_of_the_full_matrix(data):
    count, columns = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 5))
    parts, tensors, pieces = [], {}, []
    for index in range(data.draw(st.integers(1, 3))):
        values = np.random.default_rng(index).normal(size=(count, 6, columns)).astype(np.float32)
        rows = data.draw(st.sampled_from([range(6), range(2, 4), range(0, 4, 2), range(5, 1, -1)]))
        transposed = data.draw(st.booleans())
        stored = np.ascontiguousarray(values.mT if transposed else values)
        tensors[str(index)] = InMemoryTensor((stored.size,), stored.reshape(-1))
        parts.append(Part(str(index), stored.shape, transposed, rows, scale=2))
        pieces.append(values[:, list(rows)] * 2)
    full_matrix, interleaved = np.concatenate(pieces, axis=1), data.draw(st.booleans())
    if interleaved:
        full_matrix = np.stack(np.split(full_matrix, 2, axis=1), axis=2).reshape(full_matrix.shape)
    full_matrix = np.pad(full_matrix, [(0, 0), (0, 3), (0, 2)])
    entry = FloatEntry("entry", tuple(parts), full_matrix.shape, interleaved=interleaved)
    expert, start = data.draw(st.integers(0, count - 1)), data.draw(st.integers(0, entry.rows - 1))
    stop = data.draw(st.integers(start + 1, entry.rows))

    actual = assemble_rows(entry, view_parts(entry, tensors), expert, range(start, stop))

    np.testing.assert_array_equal(actual, full_matrix[expert, start:stop])


def make_expert_plan(transposed=False):
    part = Part("experts", (3, 40, 40), transposed, scale=0.5)
    return Plan((QuantizedEntry("codes", (part,), (3, 64, 64), 8, 32, interleaved=True),))


def test_square_experts_give_the_same_bytes_in_either_layout(tmp_path):
    experts = make_random_tensor(3, 40, 40)
    write_weights(make_expert_plan(), make_weights(experts=experts), tmp_path / "plain")
    write_weights(
        make_expert_plan(transposed=True), make_weights(experts=experts.mT), tmp_path / "transposed"
    )
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "transposed").read_bytes()


def test_bytes_do_not_depend_on_how_the_work_is_partitioned(tmp_path, monkeypatch):
    weights = make_weights(experts=make_random_tensor(3, 40, 40))
    write_weights(make_expert_plan(), weights, tmp_path / "whole")
    monkeypatch.setattr(tasks, "SLICE_WEIGHTS", 7 * 64)
    monkeypatch.setattr(tasks, "TASK_WEIGHTS", 23 * 64)
    write_weights(make_expert_plan(), weights, tmp_path / "cut")
    assert len(tasks.make_tasks(make_expert_plan(), weights.tensors, tmp_path)) == 9
    assert (tmp_path / "whole").read_bytes() == (tmp_path / "cut").read_bytes()


@pytest.mark.parametrize("transposed", [False, True])
def test_dequantized_weights_come_back_in_their_own_layout(transposed, tmp_path):
    experts = make_random_tensor(3, 40, 40)
    write_weights(make_expert_plan(transposed), make_weights(experts=experts), tmp_path / "data")
    exported = ExportedWeights(make_expert_plan(transposed), tmp_path / "data")
    assert 0 < (exported.read("experts") - experts).abs().max() < experts.abs().max() / 127
    assert exported.read_rows("experts", 33, 85).equal(exported.read("experts").flatten(0, 1)[33:85])


def test_initializers_are_aligned_and_an_alias_takes_no_space():
    entries = tuple(FloatEntry(name, (Part(name, (3, 1)),), (3, 1)) for name in "ab")
    plan = Plan(entries, {"tied": "b"})
    assert [(extent.offset, extent.length) for extent in plan.extents.values()] == [
        (0, 12),
        (64, 12),
        (64, 12),
    ]
    assert plan.size == 76


@pytest.mark.parametrize(
    ("value", "entry"),
    [
        (np.nan, FloatEntry("out", (Part("bad.weight", (1, 32)),), (1, 32))),
        (np.inf, QuantizedEntry("out", (Part("bad.weight", (1, 32)),), (1, 32), 4, 32)),
    ],
)
def test_a_value_that_cannot_be_stored_names_its_tensor(value, entry, tmp_path):
    weights = Weights({"bad.weight": InMemoryTensor((1, 32), np.full((1, 32), value, np.float32))})
    with pytest.raises(InputError, match=r"^bad\.weight: "):
        write_weights(Plan((entry,)), weights, tmp_path / "data")


def test_the_last_override_that_applies_wins():
    quantization = QuantizationConfig.from_options(
        4, 64, 8, ["experts:0, 2-3=8", "experts:3=4/128", "head=32"]
    )
    actual = [quantization.get_precision(Role.EXPERTS, layer) for layer in range(4)]
    assert actual == [Precision(8, 128), Precision(4, 64), Precision(8, 128), Precision(4, 128)]
    assert quantization.get_precision(Role.HEAD).is_float and quantization.get_precision(
        Role.DENSE, 0
    ) == Precision(8, 32)
    assert all(Override.parse(str(override)) == override for override in quantization.overrides)


@pytest.mark.parametrize(
    "text", ["", "8", "router=8", "experts=32", "dense=8/48", "head:1=8", "experts:0-99999=8"]
)
def test_a_bad_override_is_rejected(text):
    with pytest.raises(InputError):
        Override.parse(text)
