"""Models under a limit on memory. Where the limit itself is tested, they run in a process of their own."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from qmoe.custom_ops.errors import InputError
from qmoe.export import export_model
from qmoe.export.quantization.calibration.text import get_calibration_tokens
from qmoe.runtime import memory_sizes as sizes
from qmoe.runtime.cache import memory_budget as budget
from qmoe.runtime.memory_sizes import MB, format_size, get_resident_memory, parse_size
from qmoe.runtime.model_format.directory import ModelDirectory
from qmoe.runtime.model_format.footprint import MemoryFootprint
from qmoe.runtime.runners.sessions import get_node_assignment
from qmoe.tools import bench, load
from qmoe.tools.inspection import inspect

ONE_EXPERT = {"qmoe.expert_memory": "0"}
TOKENS = np.random.default_rng(0).integers(3, 250, 40).tolist()
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("8GB", 8e9),
        ("1.5 GiB", 1.5 * 2**30),
        ("900m", 9e8),
        (" .5tb ", 5e11),
        ("4096", 4096),
        (7, 7),
        ("2KiB", 2048),
    ],
)
def test_sizes(text, count):
    assert parse_size(text) == count <= parse_size(format_size(parse_size(text))) < count + 10 * MB


@pytest.mark.parametrize("text", ["", "0", "-1GB", "GB", "8 gigs", "1e9", "nan", "8,5GB", "9" * 400, True])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(InputError, match="not an amount of memory"):
        parse_size(text)


def test_a_cgroup_limit_bounds_the_available_memory(monkeypatch):
    assert 4000 < sizes.get_available_memory() < 2**60
    monkeypatch.setattr(sizes, "get_cgroup_available_memory", lambda: 4000)
    assert sizes.get_available_memory() == 4000


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_next"])
def test_the_same_bits_with_one_expert_in_memory_and_the_cache_as_foretold(family, tiny_export):
    def logits(model):
        cache = model.runner.create_cache()
        return [
            model.runner.compute_logits(cache, chunk)
            for chunk in (TOKENS[:30], *zip(TOKENS[30:], strict=True))
        ]

    directory = tiny_export(family)
    tight = load(directory, memory=get_resident_memory() + 900 * MB, session_config=ONE_EXPERT)
    np.testing.assert_array_equal(
        logits(tight), logits(load(directory, session_config={"qmoe.preload": "1"}))
    )
    # A pass leaves an expert of its last layer in memory. That can be a hit only if there is just one layer.
    counts, one_layer = (
        tight.experts.get_expert_cache_stats(),
        get_node_assignment(tight.runner.session)["qmoe"]["QMoE"] == 1,
    )
    assert counts.misses > 0.9 * (counts.uses - one_layer * len(TOKENS[30:])) > 0
    measured = bench(directory, prompt_tokens=4, new_tokens=4, rounds=1, session_config=ONE_EXPERT)
    assert inspect(directory).cache_bytes_per_token == measured.cache_bytes_per_token
    assert measured.hit_rate < 0.1 + one_layer / 2 and measured.disk_bytes_per_token > 0


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_decode_reads_the_next_layers_likely_experts(family, tiny_export):
    """Wrong guesses show as bytes that were read in vain."""

    def bytes_read(read_ahead):
        model = load(tiny_export(family), session_config=ONE_EXPERT | {"qmoe.read_ahead": read_ahead})
        cache = model.runner.create_cache()
        for token in TOKENS:
            model.runner.decode_tokens([cache], [token])
        return model.experts.get_expert_cache_stats().bytes_read

    assert bytes_read("1") > bytes_read("0")


def test_other_providers_take_no_limit_and_refuse_what_does_not_fit(tiny_export, monkeypatch):
    with pytest.raises(InputError, match="needs the qmoe provider"):
        load(tiny_export("qwen3_moe"), provider="cpu", memory="8GB")
    monkeypatch.setattr(budget, "get_available_memory", lambda: 20 * MB)
    for provider in ("cpu", "qmoe"):
        with pytest.raises(InputError, match=r"needs (at least )?\d+MB of memory.* 20MB is available"):
            load(tiny_export("qwen3_moe"), provider=provider)


def test_replacing_the_export_does_not_disturb_a_running_model(tiny_checkpoint, copy):
    expected = list(load(copy).stream_tokens(TOKENS, 12, temperature=0))
    stream = load(copy, session_config=ONE_EXPERT).stream_tokens(TOKENS, 12, temperature=0, speculate=False)
    first = next(stream)
    export_model(tiny_checkpoint("qwen3_moe"), copy, bits=8, force=True)
    assert [first, *stream] == expected


def run_in_subprocess(program, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@linux
@pytest.mark.parametrize("provider", ["qmoe", "cpu"])
def test_a_loaded_model_ignores_an_overwritten_weight_file(provider, copy):
    model = load(copy, provider=provider, session_config={"qmoe.preload": "1"})
    expected = list(load(copy, provider=provider).stream_tokens(TOKENS, 12, temperature=0))
    weight_file = copy / "model.onnx.data"
    weight_file.write_bytes(bytes(weight_file.stat().st_size))
    assert list(model.stream_tokens(TOKENS, 12, temperature=0)) == expected


def test_a_file_that_is_emptied_in_mid_run_gives_an_error(copy):
    program = """if True:
        import json, os, sys
        from qmoe.custom_ops.errors import InputError
        from qmoe.tools import load
        model = load(sys.argv[1], session_config={"qmoe.expert_memory": "0"})
        try:
            model.generate("Hi", 9, temperature=0, speculate=False)
            os.truncate(sys.argv[1] + "/model.onnx.data", 0)
            model.generate("Ho", 9)
        except InputError as error:
            print(json.dumps(str(error)))"""
    assert "model.onnx.data was truncated or modified" in run_in_subprocess(program, copy)


@pytest.fixture(scope="module")
def large(tiny_checkpoint, tmp_path_factory):
    """A tiny export with 500 MB of experts, and a cache of 9 kB a token: the same bytes over and over."""
    from inflated import inflate_experts

    directory = tmp_path_factory.mktemp("large") / "model"
    sizes = {
        "head_dim": 512,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "max_position_embeddings": 1 << 16,
    }
    export_model(
        tiny_checkpoint("qwen3_moe", num_experts=64, num_experts_per_tok=4, hidden_size=512, **sizes),
        directory,
    )
    inflate_experts(directory, 500 * MB)
    return directory


LIMITED = """if True:
    import json, re, sys
    import numpy as np
    from qmoe.custom_ops.errors import InputError
    from qmoe.tools import load
    model = load(sys.argv[1], memory=sys.argv[2], check_files=False)
    prompts = np.random.default_rng(0).integers(3, 250, (2, 60)).tolist()
    tokens = [list(model.stream_tokens(prompt, 3, temperature=0)) for prompt in prompts]
    cache_sizes = [model.experts.get_expert_cache_stats().bytes_held]
    ballast = np.ones(int(sys.argv[3]), np.uint8) if model.experts.reserve(int(sys.argv[3])) else None
    tokens.append(list(model.stream_tokens(prompts[0][::-1], 3, temperature=0)))
    cache_sizes.append(model.experts.get_expert_cache_stats().bytes_held)
    refusal = ""
    try:
        model.generate([5] * 60_000, 1, on_prefill=lambda *_: 1 / 0)
    except (InputError, ZeroDivisionError) as error:
        refusal = str(error)
    peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
    print(json.dumps({"tokens": tokens, "cache_sizes": cache_sizes, "peak": peak, "refusal": refusal}))"""


@linux
@pytest.mark.slow
def test_the_process_stays_within_the_least_that_a_refusal_names(large):
    refused = subprocess.run(
        [sys.executable, "-c", LIMITED, large, "100MB", "0"], capture_output=True, text=True
    )
    min_bytes = parse_size(
        re.search(r"cannot run in 100MB\. The least memory that works is (\S+)\.", refused.stderr)[1]
    )
    assert inspect(large).least_memory <= min_bytes <= inspect(large).least_memory + 20 * MB
    tight, large_limit_result = (
        run_in_subprocess(LIMITED, large, limit, 50 * MB) for limit in (min_bytes, "4GB")
    )
    assert tight["peak"] <= min_bytes < large_limit_result["peak"]
    assert tight["tokens"] == large_limit_result["tokens"]
    assert tight["cache_sizes"][1] < tight["cache_sizes"][0], "the experts make way for the host's own memory"
    assert re.match(r"A prompt of 60,000 tokens would take .* allow --memory \d", tight["refusal"])
    assert large_limit_result["refusal"] == "division by zero"


CONCURRENT = """if True:
    import json, re, sys
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    from qmoe.tools import load
    model, running_counts = load(sys.argv[1], memory=sys.argv[2], cache="float32", threads=1), []
    prompts = np.random.default_rng(0).integers(3, 250, (4, 400)).tolist()
    def generate(index):
        on_prefill = lambda *_: running_counts.append(model.engine.get_stats().running_count)
        options = {"ignore_eos": True, "on_prefill": on_prefill, "cache_salt": str(index)}
        return list(model.stream_tokens(prompts[index % 4], 12, **options))
    with ThreadPoolExecutor(64) as pool:
        tokens = list(pool.map(generate, range(int(sys.argv[3]))))
    peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
    print(json.dumps({"tokens": tokens, "peak": peak, "running_count": max(running_counts)}))"""


@linux
@pytest.mark.slow
def test_64_requests_complete_within_a_limit_that_holds_4(tiny_checkpoint, tmp_path):
    """Each sequence's cache takes 15 MB, and the salts keep sequences from sharing one."""
    sizes = {"head_dim": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
    directory = export_model(tiny_checkpoint("qwen3_moe", **sizes), tmp_path / "model").folder
    limit_bytes = MemoryFootprint.from_directory(ModelDirectory.open(directory)).get_min_bytes("float32")
    limited = run_in_subprocess(CONCURRENT, directory, limit_bytes, 64)
    unlimited = run_in_subprocess(CONCURRENT, directory, "8GB", 4)
    assert limited["tokens"] == unlimited["tokens"] * 16 and {len(x) for x in limited["tokens"]} == {12}
    assert limited["peak"] <= limit_bytes and limited["running_count"] == 4


@pytest.mark.slow
def test_a_model_that_does_not_fit_runs_from_the_disk_and_says_so(large, monkeypatch, caplog):
    monkeypatch.setattr(budget, "get_available_memory", lambda: 700 * MB)
    model = load(large, check_files=False)
    assert "read experts from the disk" in caplog.text and model.runner.budget.is_streaming
    assert model.runner.get_token_budget() >= 512 and model.generate(TOKENS[:3], 2) is not None


@pytest.mark.slow
def test_earlier_conversations_go_before_a_pass_is_refused(tiny_export):
    program = """if True:
        import json, sys
        from qmoe.custom_ops.errors import InputError
        from qmoe.runtime.memory_sizes import MB, get_resident_memory
        from qmoe.tools import load
        model = load(sys.argv[1], memory=get_resident_memory() + 400 * MB)
        model.generate(list(range(3, 43)), 2)
        kept = model.engine.get_stats().prefix_cache_bytes
        try:
            model.runner.budget.reserve_bytes(500 * MB, "This")
        except InputError as error:
            left = model.engine.get_stats().prefix_cache_bytes
            print(json.dumps([kept, model.engine.limits.prefix_cache_bytes, str(error), left]))"""
    cached_bytes, allowed, refusal, left = run_in_subprocess(program, tiny_export("qwen3_moe"))
    assert cached_bytes > 0 and allowed < 100 * MB
    assert "allow --memory" in refusal and left == 0


@pytest.mark.slow
def test_a_model_writes_the_same_calibration_text_in_groups(tiny_export, monkeypatch):
    def text(memory):
        return get_calibration_tokens(None, tiny_export("qwen3_moe"), 6, memory, lambda *_: None)

    expected = text(None)
    monkeypatch.setattr("qmoe.runtime.engine.scheduler.MAX_RUNNING", 40)
    np.testing.assert_array_equal(text(get_resident_memory() + 900 * MB), expected)


@pytest.mark.slow
def test_validate_passes_under_a_limit(tiny_export, qmoe):
    result = qmoe(
        "validate", tiny_export("qwen3_moe"), "--windows", 1, "--memory", get_resident_memory() + 900 * MB
    )
    assert result.status == 0, result.out + result.err
    result = qmoe("validate", tiny_export("qwen3_moe"), "--memory", "50MB")
    assert result.status == 2 and "The least memory that works is" in result.err
