"""Which matrices get how many bits, read back from the codes in the weight file."""

import numpy as np
import pytest
from qmoe.custom_ops import InputError
from qmoe.export import estimate_export
from qmoe.export.manifest import read_manifest


def get_level_bits(directory):
    """For each dense parameter of a model, by its module's name, the bits that its levels span."""
    plan, bits_by_role = read_manifest(directory).plan, {}
    for entry in plan.entries:
        if getattr(entry, "bits", None) and ".experts." not in entry.name:
            extent = plan.extents[entry.name]
            codes = np.fromfile(directory / "model.onnx.data", np.uint8, extent.length, offset=extent.offset)
            codes = codes.reshape(entry.count, entry.rows, -1)
            ends = np.cumsum([len(part.kept_rows) for part in entry.parts])
            for part, rows in zip(entry.parts, np.split(codes, ends, axis=1), strict=False):
                bits = 4 if entry.bits == 4 else int(np.ptp(rows)).bit_length()
                bits_by_role.setdefault(part.name.split(".")[-2], set()).add(bits)
    return {name: bits for name, (bits,) in bits_by_role.items()}


@pytest.mark.parametrize(
    ("options", "query", "key", "head"),
    [
        ({}, 6, 8, 8),
        ({"bits": 8}, 8, 8, 8),
        ({"dense_bits": 8}, 8, 8, 8),
        ({"dense_bits": 5}, 5, 8, 8),
        ({"dense_bits": 4}, 4, 8, 4),
        ({"overrides": ("kv=5", "head=6")}, 6, 5, 6),
    ],
)
def test_keys_and_values_keep_8_bits_beside_narrower_queries(options, query, key, head, tiny_export):
    bits_by_role = get_level_bits(tiny_export("qwen3_moe", **options))
    assert bits_by_role == {
        "q_proj": query,
        "o_proj": query,
        "k_proj": key,
        "v_proj": key,
        "lm_head": head,
        "embed_tokens": head,
    }


@pytest.mark.parametrize(
    ("dense_bits", "override", "expected"),
    [
        (32, "kv=4", {"k_proj": 4, "v_proj": 4}),
        (6, "kv=32", {"q_proj": 6, "o_proj": 6, "lm_head": 8, "embed_tokens": 8}),
    ],
)
def test_float_and_quantized_projections_share_an_input(dense_bits, override, expected, tiny_export):
    """The export's self-check compares the split product, with gpt-oss's biases, with transformers."""
    assert get_level_bits(tiny_export("gpt_oss", dense_bits=dense_bits, overrides=(override,))) == expected


def test_an_override_that_selects_no_matrix_is_rejected(tiny_checkpoint):
    with pytest.raises(InputError, match="experts:0=8 has no effect"):
        estimate_export(tiny_checkpoint("deepseek_v3"), overrides=["experts:0=8"])


def test_a_latent_is_a_key_and_shared_experts_are_dense(tiny_export):
    bits_by_role = get_level_bits(tiny_export("deepseek_v3"))
    assert bits_by_role["kv_a_proj_with_mqa"] == 8
    assert {bits_by_role[name] for name in ("q_b_proj", "o_proj", "gate_proj", "up_proj", "down_proj")} == {6}
