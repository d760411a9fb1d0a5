"""Exports of checkpoints that are already quantized, against their own libraries' decoding."""

import re
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from checking.forced_routes import ForcedRoutes
from checkpoint_editing import copy_checkpoint, edit_tensors
from graph_runs import PARITY_TOLERANCE, ROUNDING_TOLERANCE, errors, open_exact_session, run_graph
from qmoe.custom_ops import InputError
from qmoe.custom_ops.native.provider import get_node_placements
from qmoe.export import estimate_export, export_model
from qmoe.export.dequantized import ExportedWeights
from safetensors.numpy import load_file
from sources.formats import (
    EXPERTS,
    from_fixture,
    load_with_transformers,
    to_block_fp8,
    to_compressed,
    to_deepseek_v4,
    to_mxfp4,
)

FAMILY = "qwen3_moe"
EXPERTS_AND_KEYS = rf"{EXPERTS}|[kv]_proj"


@pytest.fixture
def convert_and_export(tiny_checkpoint, tmp_path, monkeypatch):
    """Returns the export's result and the model that the quantized checkpoint encodes."""
    monkeypatch.setattr("qmoe.export.pipeline.self_check", lambda *_: None)  # it reads no checkpoint
    monkeypatch.setattr("qmoe.export.quantization.tasks.SLICE_WEIGHTS", 3000)  # slices end inside words

    def run(family, convert, sizes=None, **options):
        original = tiny_checkpoint(family, **sizes or {})
        source = copy_checkpoint(original, tmp_path)
        reference = load_with_transformers(tmp_path / "reference", original, convert(source))
        return export_model(source, tmp_path / "out", **options), reference

    return run


def make_fixture_converter(kind, **options):
    return partial(from_fixture, kind=kind, **options)


def compute_relative_error(directory, reference, pattern):
    exported = ExportedWeights.open(directory)
    names = [name for name in exported.names if re.search(pattern, name)]
    actual = torch.cat([exported.read(name).flatten() for name in names]).double()
    expected = torch.cat([reference.get_parameter(name).detach().flatten() for name in names]).double()
    return float((actual - expected).norm() / expected.norm())


def is_for_cpus_only(result):
    has_note = any("--portable" in note for note in result.notes)
    assert has_note != (result.folder / "model_fp16.onnx").exists()
    return has_note


@pytest.mark.parametrize(
    ("family", "convert", "options", "exact_pattern", "cpus_only"),
    [
        (FAMILY, to_compressed, {}, EXPERTS, False),
        (FAMILY, partial(to_compressed, group_size=64), {"bits": 8, "block_size": 32}, EXPERTS, False),
        (FAMILY, make_fixture_converter("gptq"), {}, EXPERTS_AND_KEYS, False),
        (FAMILY, make_fixture_converter("gptq-8"), {"bits": 8, "block_size": 64}, EXPERTS_AND_KEYS, False),
        (FAMILY, make_fixture_converter("gptq-asymmetric"), {}, EXPERTS_AND_KEYS, True),
        (FAMILY, make_fixture_converter("awq"), {}, EXPERTS_AND_KEYS, True),
        (FAMILY, make_fixture_converter("awq"), {"bits": 8, "block_size": 64}, EXPERTS_AND_KEYS, False),
        ("gpt_oss", to_mxfp4, {}, EXPERTS, True),
        ("gpt_oss", to_mxfp4, {"bits": 8, "block_size": 32}, EXPERTS, False),
    ],
)
def test_codes_that_fit_are_copied_exactly(
    family, convert, options, exact_pattern, cpus_only, convert_and_export
):
    result, reference = convert_and_export(family, convert, **options)
    assert compute_relative_error(result.folder, reference, exact_pattern) == 0
    assert "100% of those weights were carried over exactly." in result.notes[-1]
    assert is_for_cpus_only(result) == cpus_only


def test_deepseek_v4_keeps_its_experts_and_converts_its_fp8(convert_and_export):
    result, reference = convert_and_export("deepseek_v4", to_deepseek_v4)
    assert compute_relative_error(result.folder, reference, EXPERTS) == 0
    assert 0 < compute_relative_error(result.folder, reference, "shared_experts") < 0.03
    assert is_for_cpus_only(result)


@pytest.mark.parametrize(
    ("family", "convert", "options", "converted"),
    [
        (FAMILY, to_block_fp8, {}, "_proj"),
        (FAMILY, to_compressed, {"block_size": 64}, EXPERTS),
        (FAMILY, make_fixture_converter("modelopt-nvfp4"), {}, EXPERTS_AND_KEYS),
        (FAMILY, make_fixture_converter("gptq-reordered"), {}, EXPERTS_AND_KEYS),
        (FAMILY, make_fixture_converter("awq"), {"portable": True}, EXPERTS),
        ("gpt_oss", to_mxfp4, {"portable": True}, EXPERTS),
    ],
)
def test_other_codes_are_converted_and_the_error_is_stated(
    family, convert, options, converted, convert_and_export
):
    result, reference = convert_and_export(family, convert, **options)
    error = compute_relative_error(result.folder, reference, converted)
    assert 0.01 < error < 0.11
    assert f"error of {error:.2%}" in result.notes[-1]
    assert not is_for_cpus_only(result)


def quantize_all_asymmetric(directory):
    return to_compressed(directory, pattern=r"_proj\.weight", symmetric=False)


@pytest.mark.parametrize(
    ("family", "convert", "sizes", "options"),
    [
        ("gpt_oss", to_mxfp4, {}, {"dense_bits": 32}),
        (FAMILY, make_fixture_converter("awq", pattern=EXPERTS), {}, {"dense_bits": 32}),
        # Experts that need padding, and dense matrices that keep their zero points too.
        (
            FAMILY,
            quantize_all_asymmetric,
            {"moe_intermediate_size": 96},
            {"dense_bits": 4, "overrides": ["head=32", "kv=4"]},
        ),
    ],
)
def test_kept_codes_run_on_both_cpu_providers(family, convert, sizes, options, convert_and_export):
    result, reference = convert_and_export(family, convert, sizes, **options)
    assert "100% of those weights" in result.notes[-1]
    onnx.checker.check_model(result.folder / "model.onnx")
    assert all(node.claimed for node in get_node_placements(result.folder / "model.onnx"))
    ids = np.arange(3, 23)[None]
    routes = ForcedRoutes(result.folder, "model.onnx", ids)
    expected = reference(torch.from_numpy(ids)).logits.detach().numpy()
    # With int8 activations in the experts alone; converting their codes would cost several times this.
    rounding = 0.02 if options["dense_bits"] == 32 else ROUNDING_TOLERANCE
    for provider in ("cpu", "qmoe"):
        assert (
            errors(run_graph(open_exact_session(result.folder, provider), ids), expected).max()
            < PARITY_TOLERANCE
        )
        assert errors(routes.logits(provider), expected).max() < rounding


def test_kept_mxfp4_is_the_checkpoints_bytes(convert_and_export, tmp_path):
    result, _ = convert_and_export("gpt_oss", to_mxfp4, keep_mxfp4=True)
    stored, data = load_file(tmp_path / "checkpoint/model.safetensors"), result.folder / "model.onnx.data"
    codes = [tensor for name, tensor in stored.items() if name.endswith(("_blocks", "_scales"))]
    assert len(codes) == 8 and all(tensor.tobytes() in data.read_bytes() for tensor in codes)


def test_keeping_zero_points_takes_no_more_space(tiny_checkpoint, tmp_path):
    from_fixture(source := copy_checkpoint(tiny_checkpoint(FAMILY), tmp_path), "awq")
    assert estimate_export(source).output_bytes <= estimate_export(source, portable=True).output_bytes


@pytest.mark.parametrize(
    ("family", "convert", "suffix", "value"),
    [("gpt_oss", to_mxfp4, "_scales", 255), (FAMILY, make_fixture_converter("awq"), ".scales", torch.nan)],
)
def test_a_scale_that_is_not_a_number_is_rejected(family, convert, suffix, value, convert_and_export):
    def damaged(directory):
        decoded = convert(directory)
        with edit_tensors(directory) as tensors:
            tensors[next(name for name in tensors if name.endswith(suffix))].view(-1)[3] = value
        return decoded

    with pytest.raises(InputError, match="NaN"):
        convert_and_export(family, damaged)
