"""Experts that a plain ONNX Runtime session reads from its weight file as it needs them."""

import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from moe_cases import Case, open_qmoe_session, relative_error, session_options
from qmoe.custom_ops import create_session
from qmoe.custom_ops.graph.single_node import serialize_model
from qmoe.custom_ops.native.session import NativeSession

WEIGHTS = "weights.bin"


def save(model, directory):
    directory.mkdir(exist_ok=True)
    onnx.save(
        onnx.load_from_string(serialize_model(model)),
        directory / "model.onnx",
        save_as_external_data=True,
        location=WEIGHTS,
        size_threshold=64,
    )
    return directory / "model.onnx"


def open_with_expert_cache(path, **entries):
    options, expert_cache = session_options(**entries), NativeSession()
    options.add_session_config_entry(*expert_cache.config_entries.popitem())
    return create_session(path, options), expert_cache


def make_routed_feeds(case, *experts):
    """One token, routed to `experts`."""
    return case.feeds(1) | {"logits": np.isin(np.arange(case.experts), experts)[None].astype(np.float32)}


@pytest.mark.parametrize(
    "entries", [{}, {"preload": 1}, {"expert_memory": 0}, {"expert_memory": 60_000}], ids=str
)
@pytest.mark.parametrize(
    "form",
    [
        {"scale_type": np.float16, "level": 4},
        {"bits": (8, 4, 4), "zero_points": True, "bias": True, "level": 4},
        {"bits": (4, 8, 8), "fusion": 0, "bias": True},
        {"block": 0, "zero_points": True, "hidden": 144, "fusion": 2},
        {"fp4": True, "bias": True, "level": 4},
    ],
    ids=str,
)
def test_every_stored_form_gives_the_same_bits_from_a_file(form, entries, tmp_path):
    case = Case(experts=40, **form)
    in_memory, (session, expert_cache) = (
        open_qmoe_session(case.model()),
        open_with_expert_cache(save(case.model(), tmp_path), **entries),
    )
    for tokens in (1, 70, 1, 3):
        feeds = case.feeds(tokens)
        np.testing.assert_array_equal(session.run(None, feeds), in_memory.run(None, feeds))
    assert expert_cache.get_expert_cache_stats().bytes_read > 0
    assert expert_cache.get_expert_cache_stats().bytes_held <= max(
        entries.get("expert_memory", np.inf), 40_000
    )


@pytest.mark.parametrize("exponent", [-24, -23, -14, -13, 16, 17])
def test_mxfp4_scales_at_the_ends_of_float16_stay_exact(exponent):
    """Each expert keeps its scales in 16 bits if it can."""
    case = Case(fp4=True, experts=2)
    stored = case.fc2.scales.view(np.uint8).astype(int) - 127
    case.fc2.values *= np.repeat(2.0 ** (exponent - stored), 32, -1) / case.fc2.global_scale[:, None, None]
    case.fc2.scales = np.full(stored.shape, 2.0**exponent).astype(ml_dtypes.float8_e8m0fnu)
    case.fc2.global_scale[:] = 1
    feeds = case.feeds(4)
    assert relative_error(open_qmoe_session(case.model()).run(None, feeds)[0], case.expected(feeds)) < 1e-5


def test_a_long_input_reads_each_expert_once(tmp_path):
    case = Case(hidden=512, inner=32, experts=4, level=4)
    session, expert_cache = open_with_expert_cache(save(case.model(), tmp_path), expert_memory=0)
    feeds = case.feeds(3000)
    np.testing.assert_array_equal(session.run(None, feeds), open_qmoe_session(case.model()).run(None, feeds))
    assert expert_cache.get_expert_cache_stats().misses == case.experts


def test_a_sweep_through_rare_experts_leaves_the_common_ones_in_memory(tmp_path):
    case = Case(experts=12, k=1)
    session, expert_cache = open_with_expert_cache(
        save(case.model(), tmp_path), expert_memory=50_000
    )  # three of them
    for expert in [0, 1] * 10 + [*range(2, 8)]:
        session.run(None, make_routed_feeds(case, expert))
    before = expert_cache.get_expert_cache_stats()
    for expert in (0, 1):
        session.run(None, make_routed_feeds(case, expert))
    assert (before.misses, expert_cache.get_expert_cache_stats().misses) == (8, 8)


def test_experts_are_loaded_in_the_background_and_then_need_no_reads(tmp_path):
    case = Case(experts=40)
    path = save(case.model(), tmp_path)
    (session, expert_cache), (_preloaded, full) = (
        open_with_expert_cache(path),
        open_with_expert_cache(path, preload=1),
    )
    while expert_cache.get_expert_cache_stats().bytes_held < full.get_expert_cache_stats().bytes_held:
        time.sleep(0.01)
    session.run(None, case.feeds(100))
    assert (
        expert_cache.get_expert_cache_stats().misses == 0 < expert_cache.get_expert_cache_stats().bytes_held
    )


def test_threads_share_a_cache_of_one_expert(tmp_path):
    case = Case(experts=40, k=4)
    in_memory, (session, _) = (
        open_qmoe_session(case.model()),
        open_with_expert_cache(save(case.model(), tmp_path), expert_memory=0),
    )
    feeds = [case.feeds(1 + i % 5) for i in range(40)]
    with ThreadPoolExecutor(6) as threads:
        for inputs, result in zip(
            feeds, threads.map(lambda inputs: session.run(None, inputs), feeds), strict=True
        ):
            np.testing.assert_array_equal(result, in_memory.run(None, inputs))


def test_weights_that_the_host_puts_in_the_files_place_are_the_ones_used(tmp_path):
    case = Case()
    path = save(case.model(), tmp_path)
    case.fc2.codes[3:] ^= 0x55
    name = onnx.load(path, load_external_data=False).graph.node[0].input[5]
    options, codes = (
        session_options(expert_memory=0),
        onnxruntime.OrtValue.ortvalue_from_numpy(case.fc2.codes),
    )
    options.add_initializer(name, codes)
    feeds = case.feeds(20)
    np.testing.assert_array_equal(
        create_session(path, options).run(None, feeds), open_qmoe_session(case.model()).run(None, feeds)
    )


@pytest.mark.parametrize(
    "entries", [{"memory": "8 gigs"}, {"memory": "-1"}, {"memory": "1.5GB"}, {"memory": "9" * 12 + "GB"}]
)
def test_a_limit_that_is_no_size_is_refused(entries):
    with pytest.raises(Exception, match="not a whole number of bytes, MB or GB"):
        open_qmoe_session(Case().model(), **entries)
