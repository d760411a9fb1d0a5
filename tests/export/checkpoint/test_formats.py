"""Quantized checkpoints are decoded as their own libraries decode them."""

import json
import pickle
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from checkpoint_editing import assert_matches_model, copy_checkpoint, edit_json, edit_tensors
from qmoe.custom_ops import InputError
from qmoe.export.checkpoint import Checkpoint, open_source
from sources.formats import (
    FP8_ROWS,
    INT8_ROWS,
    MXFP4,
    NVFP4,
    from_fixture,
    load_with_transformers,
    to_block_fp8,
    to_compressed,
    to_deepseek_v4,
    to_mxfp4,
)
from tiny_models import tiny_model

FAMILY = "qwen3_moe"
FIXTURES = ["gptq", "gptq-8", "gptq-asymmetric", "gptq-reordered", "awq", "modelopt-nvfp4", "modelopt-fp8"]


def apply_three_schemes(directory):
    decoded = to_compressed(directory) | to_compressed(directory, pattern="q_proj", num_bits=8)
    return decoded | to_compressed(directory, "float-quantized", "o_proj", **FP8_ROWS)


def apply_mixed_modelopt(directory):
    return from_fixture(directory, "modelopt-fp8", "k_proj") | from_fixture(
        directory, "modelopt-nvfp4", "experts"
    )


CONVERSIONS = {
    "fp8": (FAMILY, to_block_fp8),
    "fp8 in partial blocks": (FAMILY, partial(to_block_fp8, block=(48, 80))),
    "gpt-oss": ("gpt_oss", to_mxfp4),
    "deepseek-v4": ("deepseek_v4", to_deepseek_v4),
    "compressed int4": (FAMILY, to_compressed),
    "compressed int2": (FAMILY, partial(to_compressed, num_bits=2)),
    "compressed zero points": (FAMILY, partial(to_compressed, symmetric=False)),
    "compressed int8": (FAMILY, partial(to_compressed, num_bits=8, group_size=64)),
    "compressed int8 rows": (
        FAMILY,
        partial(to_compressed, layout="int-quantized", symmetric=False, **INT8_ROWS),
    ),
    "compressed fp8": (FAMILY, partial(to_compressed, layout="float-quantized", **FP8_ROWS)),
    "compressed nvfp4": (FAMILY, partial(to_compressed, layout="nvfp4-pack-quantized", **NVFP4)),
    "compressed mxfp4": (FAMILY, partial(to_compressed, layout="mxfp4-pack-quantized", **MXFP4)),
    "compressed mixture": (FAMILY, apply_three_schemes),
    "modelopt mixture": (FAMILY, apply_mixed_modelopt),
} | {kind: (FAMILY, partial(from_fixture, kind=kind)) for kind in FIXTURES}


@pytest.fixture(scope="module")
def model():
    return tiny_model(FAMILY)


@pytest.fixture
def directory(tiny_checkpoint, tmp_path):
    return copy_checkpoint(tiny_checkpoint(FAMILY), tmp_path)


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_each_format_is_decoded_bit_exactly(kind, tiny_checkpoint, tmp_path):
    family, convert = CONVERSIONS[kind]
    directory = copy_checkpoint(tiny_checkpoint(family), tmp_path)
    decoded = convert(directory)
    reference = load_with_transformers(tmp_path / "reference", tiny_checkpoint(family), decoded)
    checkpoint = Checkpoint(directory, reference)
    checkpoint.tensors = pickle.loads(pickle.dumps(checkpoint.tensors))  # as a worker gets them
    assert decoded
    assert_matches_model(checkpoint, reference)


@pytest.mark.parametrize(
    ("kind", "file", "fields"),
    [
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("modelopt-nvfp4", None, None),
        ("modelopt-fp8", None, None),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
    ],
)
def test_the_format_may_be_described_outside_the_config(
    kind, file, fields, directory, tiny_checkpoint, tmp_path
):
    reference = load_with_transformers(
        tmp_path / "reference", tiny_checkpoint(FAMILY), from_fixture(directory, kind)
    )
    with edit_json(directory / "config.json") as config:
        del config["quantization_config"]
    if file:
        (directory / file).write_text(json.dumps(fields))
    assert_matches_model(Checkpoint(directory, reference), reference)


def test_gptq_v2_stores_its_zero_points_as_they_are(directory, tiny_checkpoint, tmp_path):
    reference = load_with_transformers(
        tmp_path / "reference", tiny_checkpoint(FAMILY), from_fixture(directory, "gptq")
    )
    with edit_tensors(directory) as tensors:
        tensors.update({name: t + 0x11111111 for name, t in tensors.items() if name.endswith("qzeros")})
    with edit_json(directory / "config.json") as config:
        config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    assert_matches_model(Checkpoint(directory, reference), reference)


K_PROJ = "model.layers.0.self_attn.k_proj"


def pack_fields(fields, bits):
    """Pack the last axis into 32-bit words, which are returned as int64."""
    return (fields.reshape(len(fields), -1, 32 // bits) << np.arange(0, 32, bits)).sum(-1)


def write_gptq_k_proj(directory, zero_points, encoding, bits=4, **config):
    """Store random codes with `zero_points[groups, outputs]` as k_proj, and return their values."""
    words = {
        "unchanged": pack_fields(zero_points, bits),
        "per field": pack_fields((zero_points - 1) % 2**bits, bits),
        "per word": pack_fields(zero_points, bits) - pack_fields(np.ones_like(zero_points), bits),
    }[encoding]
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": False} | config
    with edit_tensors(directory, quantization_config=config) as tensors:
        codes = np.random.default_rng(0).integers(2**bits, size=tensors.pop(f"{K_PROJ}.weight").shape)
        tensors[f"{K_PROJ}.qweight"] = torch.tensor(pack_fields(codes, bits).T.astype(np.int32))
        tensors[f"{K_PROJ}.qzeros"] = torch.tensor(words.astype(np.int32))
        tensors[f"{K_PROJ}.scales"] = torch.full(zero_points.shape, 0.5)
    return 0.5 * (codes - zero_points.T.repeat(codes.shape[1] // len(zero_points), 1))


def read_k_proj(directory, model):
    return Checkpoint(directory, model).read(f"{K_PROJ}.weight").numpy()


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    ("quantizer", "encoding"),
    [
        (["optimum:1.24.0", "gptqmodel:7.7.0"], "per word"),
        ("gptqmodel:0.9.9", "per word"),
        (["gptqmodel:7.8.0"], "per field"),
        (["gptqmodel:7.8.0-dev"], None),
        (None, None),
    ],
)
def test_gptq_zero_points_of_0_are_exact_or_rejected(quantizer, encoding, bits, directory, model):
    zero_points = np.random.default_rng(1).choice([0, 0, 1, 2**bits - 1], (4, 64))
    expected = write_gptq_k_proj(
        directory, zero_points, encoding or "per word", bits, meta={"quantizer": quantizer}
    )
    with nullcontext() if encoding else pytest.raises(InputError, match="zero point of 0"):
        np.testing.assert_array_equal(read_k_proj(directory, model), expected)


@pytest.mark.parametrize(("format_name", "encoding"), [("gptq", "unchanged"), ("gptq_v2", "per field")])
def test_symmetric_gptq_with_the_wrong_format_name_is_exact(format_name, encoding, directory, model):
    expected = write_gptq_k_proj(
        directory, np.full((4, 64), 8), encoding, sym=True, checkpoint_format=format_name
    )
    np.testing.assert_array_equal(read_k_proj(directory, model), expected)


@pytest.mark.parametrize("is_in_sidecar", [False, True])
def test_the_first_matching_dynamic_rule_applies(is_in_sidecar, directory, model):
    rules = {"+:k_proj": {"group_size": 16}, r"+:.*\.k_proj": {"group_size": 64, "sym": False}, ".*": {}}
    config = {} if is_in_sidecar else {"dynamic": rules}
    expected = write_gptq_k_proj(directory, np.full((2, 64), 7), "per field", sym=True, **config)
    if is_in_sidecar:
        (directory / "quantize_config.json").write_text(json.dumps({"dynamic": rules}))
    np.testing.assert_array_equal(read_k_proj(directory, model), expected)


def test_conflicting_gptq_format_names_are_rejected(directory):
    write_gptq_k_proj(directory, np.full((4, 64), 5), "unchanged", checkpoint_format="gptq")
    (directory / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    with pytest.raises(InputError, match="checkpoint_format is gptq in"):
        open_source(directory)


@pytest.mark.parametrize(
    "targets_by_bits",
    [
        {4: ["re:.*self_attn.*_proj$"], 8: ["re:.*[kv]_proj$", "re:model.*o_proj$"]},
        {4: ["re:.*_proj$"], 8: [K_PROJ]},
        {4: ["Linear"], 8: ["Embedding", "re:.*q_proj"]},
    ],
)
def test_compressed_tensors_schemes_are_those_that_the_library_assigns(targets_by_bits, directory):
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    # The list form names a preset.
    groups = {f"W{bits}A16": targets for bits, targets in targets_by_bits.items()}
    annotated = tiny_model(FAMILY)
    apply_quantization_config(annotated, QuantizationConfig(config_groups=dict(groups)))
    expected = {}
    for name, module in annotated.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            arguments = scheme.weights.model_dump(include={"num_bits", "strategy", "group_size"})
            expected |= to_compressed(directory, pattern=rf"^{name}\.weight$", **arguments)
    with edit_json(directory / "config.json") as config:
        config["quantization_config"]["config_groups"] = groups
    checkpoint = Checkpoint(directory, tiny_model(FAMILY))
    assert {checkpoint.tensors[name].code_format.bits for name in expected} == {4, 8}
    assert all(checkpoint.read(name).equal(values) for name, values in expected.items())


def test_transposed_scales_of_a_square_weight_are_rejected(directory, model):
    to_compressed(directory, "float-quantized", "q_proj", **FP8_ROWS)
    with edit_tensors(directory) as tensors:
        tensors |= {name: tensor.T for name, tensor in tensors.items() if name.endswith("_scale")}
    with pytest.raises(InputError, match=r"shape \(1, 128\), but config.json implies \(128, 1\)"):
        Checkpoint(directory, model)


def make_compressed_config(**weights):
    weights = {"type": "int", "num_bits": 4} | weights
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "method 'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "repacked for marlin"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "gemv layout"),
        ({"quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        ({"quant_method": "modelopt", "quantized_layers": {"a": {"quant_algo": "IQ1_S"}}}, "IQ1_S"),
        (make_compressed_config(actorder="group"), "reordered groups"),
        (make_compressed_config(num_bits=3), "3-bit int"),
        (make_compressed_config() | {"transform_config": {"a": 1}}, "rotated"),
        ({"quant_method": "compressed-tensors"}, "malformed"),
        ("fp8", "malformed"),
    ],
)
def test_another_format_is_rejected_by_name_from_the_config_alone(settings, cause, directory):
    with edit_json(directory / "config.json") as config:
        config["quantization_config"] = settings
    with pytest.raises(InputError, match=cause):
        open_source(directory)


@pytest.mark.parametrize(
    ("convert", "change", "message"),
    [
        (to_block_fp8, {"weight_block_size": [16, 64]}, r"scales of model\.layers"),
        (partial(from_fixture, kind="awq"), {"group_size": 32}, r"scales of model\.layers"),
        (partial(from_fixture, kind="gptq-reordered"), {"desc_act": False}, "g_idx does not match"),
    ],
)
def test_tensors_that_contradict_the_config_are_named(convert, change, message, directory, model):
    convert(directory)
    with edit_json(directory / "config.json") as config:
        config["quantization_config"].update(change)
    with pytest.raises(InputError, match=message):
        Checkpoint(directory, model).read("model.layers.0.self_attn.k_proj.weight")
