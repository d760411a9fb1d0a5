"""The prefix cache's directory. Loading the model again simulates a restart."""

import errno
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest
from chatting.serving import ServerHandle
from engine_requests import make_request, make_tokens
from qmoe.custom_ops.errors import InputError
from qmoe.export import export_model
from qmoe.runtime.cache.disk_cache import CacheDirectory
from qmoe.runtime.cache.memory_budget import MemoryBudget
from qmoe.tools import load
from tiny_models import save_tiny_checkpoint

PROMPT = make_tokens(210, 0)
# Plain, windowed, latent, sparse, a delta rule with three equal convolutions, and Mamba.
FAMILIES = ["qwen3_moe", "gpt_oss", "deepseek_v3", "deepseek_v32", "kimi_linear", "jamba"]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and signals")


def generate(model, prompt=PROMPT, token_count=3, **options):
    """Returns the number of cached prompt tokens, and the logits."""
    progress = []
    request = make_request(prompt, token_count, on_prefill=lambda n, _: progress.append(n), **options)
    model.engine.generate_all([request])
    return progress[0], np.array(request.sample_token.logits)


def restart_and_generate(export, directory, prompt=PROMPT, load_options=None, **options):
    model = load(export, **{"threads": 1, "prefix_cache_directory": directory} | (load_options or {}))
    result = generate(model, prompt, **options)
    model.engine.clear_prefix_cache()  # waits for the writes
    return result


def list_files(directory):
    """In the order of their tokens."""
    return sorted((x for x in directory.rglob("*") if x.is_file()), key=lambda x: -x.stat().st_mtime_ns)


@pytest.fixture
def export(tiny_export):
    return tiny_export("qwen3_moe")


@pytest.mark.parametrize("family", FAMILIES)
def test_restored_prefixes_give_the_bits_of_recomputed_ones(tiny_export, tmp_path, family):
    export = tiny_export(family)
    assert restart_and_generate(export, tmp_path)[0] == 0
    reference = load(export, threads=1)
    model = load(export, threads=2, prefix_cache_directory=tmp_path)
    # The second prompt extends pages in memory with blocks from the disk.
    for prompt, expected_length in [(PROMPT[:150] + make_tokens(30, 1), 128), (PROMPT, 192)]:
        cached_length, logits = generate(model, prompt, 20)
        assert cached_length == expected_length
        np.testing.assert_array_equal(logits, generate(reference, prompt, 20, cache_prompt=False)[1])


def test_generated_tokens_are_stored_and_earlier_blocks_are_not_rewritten(export, tmp_path):
    reply = make_tokens(70, 1)
    restart_and_generate(export, tmp_path, PROMPT[:130], token_count=70, script=reply)
    inodes = [path.stat().st_ino for path in list_files(tmp_path)]
    cached_length, logits = restart_and_generate(export, tmp_path, PROMPT[:130] + reply)
    assert cached_length == 192
    np.testing.assert_array_equal(logits, generate(load(export, threads=1), PROMPT[:130] + reply)[1])
    assert [path.stat().st_ino for path in list_files(tmp_path)] == inodes


def test_longrope_keys_are_restored_only_under_the_same_frequencies(tmp_path):
    rope = {
        "rope_type": "longrope",
        "original_max_position_embeddings": 150,
        "factor": 4.0,
        "rope_theta": 1e4,
    }
    rope |= {"short_factor": [1.0] * 16, "long_factor": np.linspace(1, 4, 16).tolist()}
    source, export, directory = tmp_path / "source", tmp_path / "export", tmp_path / "cache"
    save_tiny_checkpoint(
        "mixtral", source, sliding_window=None, rope_parameters=rope, max_position_embeddings=600
    )
    export_model(source, export)
    reference = load(export, threads=1)
    # As for a long prompt that is cancelled just after its match: the keys have the long frequencies.
    model = load(export, threads=1, prefix_cache_directory=directory)
    model.runner.compute_logits(cache := model.runner.create_cache(), PROMPT)
    cache.truncate(128)
    model.engine._prefix_cache.insert_prefix(None, PROMPT, cache)
    assert generate(model, PROMPT[:64] + make_tokens(9, 1))[0] == 0
    model.engine.clear_prefix_cache()
    for length, expected_length in [(210, 0), (140, 64), (160, 128), (135, 128)]:
        cached_length, logits = restart_and_generate(export, directory, PROMPT[:length])
        assert cached_length == expected_length
        np.testing.assert_array_equal(logits, generate(reference, PROMPT[:length], cache_prompt=False)[1])


def test_salts_partition_the_files_and_are_not_stored(export, tmp_path):
    restart_and_generate(export, tmp_path, cache_prompt=False)
    assert not list_files(tmp_path)
    salts = ["secret-a", "secret-b", None, "", "secret-a"]
    assert [restart_and_generate(export, tmp_path, cache_salt=x)[0] for x in salts] == [0, 0, 0, 0, 192]
    assert restart_and_generate(export, tmp_path, cache_prompt=False)[0] == 0
    assert not any(b"secret" in path.name.encode() + path.read_bytes() for path in list_files(tmp_path))


def test_entries_of_another_configuration_are_not_used(export, tiny_export, tmp_path, monkeypatch):
    directory = tmp_path / "cache"
    restart_and_generate(export, directory)
    copied = shutil.copytree(export, tmp_path / "copied")
    assert restart_and_generate(copied, directory, load_options={"memory": "64GB"})[0] == 192
    with (copied / "model.onnx.data").open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last_byte = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last_byte ^ 1]))
    assert restart_and_generate(copied, directory, load_options={"check_files": False})[0] == 0
    assert restart_and_generate(tiny_export("qwen3_moe", bits=8), directory)[0] == 0
    for options in [{"cache": "float16"}, {"session_config": {"qmoe.isa": "portable"}}]:
        assert restart_and_generate(export, directory, load_options=options)[0] == 0
    for name in ["importlib.metadata.version", "qmoe.runtime.loading.get_instruction_set"]:
        with monkeypatch.context() as patch:
            patch.setattr(name, lambda *_: "another")
            assert restart_and_generate(export, directory)[0] == 0


DAMAGES = {
    "flipped bit": lambda data, _: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    "truncated": lambda data, _: data[: len(data) // 2],
    "extended": lambda data, _: data + b"\0",
    "empty": lambda *_: b"",
    "another block": lambda _, other_data: other_data,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_block_is_a_miss_and_is_replaced(export, tmp_path, damage):
    _, expected = restart_and_generate(export, tmp_path)
    first, *others = list_files(tmp_path)
    for path in others:
        path.write_bytes(DAMAGES[damage](path.read_bytes(), first.read_bytes()))
    for expected_length in (64, 192):
        cached_length, logits = restart_and_generate(export, tmp_path)
        assert cached_length == expected_length
        np.testing.assert_array_equal(logits, expected)


def test_a_damaged_state_falls_back_to_an_earlier_one(tiny_export, tmp_path):
    _, expected = restart_and_generate(tiny_export("jamba"), tmp_path)
    last_state = next(path for path in list_files(tmp_path) if path.suffix == ".state")
    last_state.write_bytes(bytes(last_state.stat().st_size))
    cached_length, logits = restart_and_generate(tiny_export("jamba"), tmp_path)
    assert cached_length == 128
    np.testing.assert_array_equal(logits, expected)


def test_eviction_removes_the_end_of_the_oldest_prefix_and_no_other_file(export, tmp_path):
    restart_and_generate(export, tmp_path)
    block = list_files(tmp_path)[0]
    block_bytes, foreign_file = block.stat().st_size, block.with_name("notes.block")
    foreign_file.touch()
    os.utime(foreign_file, (0, 0))
    restart_and_generate(export, tmp_path, make_tokens(210, 1), {"prefix_cache_size": 5 * block_bytes})
    assert sum(path.stat().st_size for path in list_files(tmp_path)) == 5 * block_bytes
    assert restart_and_generate(export, tmp_path)[0] == 128
    for _ in range(2):  # a prompt that exceeds the limit keeps its start
        cached_length, _ = restart_and_generate(
            export, tmp_path, make_tokens(210, 2), {"prefix_cache_size": block_bytes}
        )
    assert cached_length == 64
    assert len(list_files(tmp_path)) == 2 and foreign_file.exists()


@posix_only
def test_files_and_directories_are_private(export, tmp_path):
    restart_and_generate(export, directory := tmp_path / "cache")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in [directory, *directory.rglob("*")]]
    assert modes == [0o700, 0o700, 0o600, 0o600, 0o600]


@pytest.mark.parametrize(("function", "code"), [("os.mkdir", errno.EROFS), ("os.replace", errno.ENOSPC)])
def test_a_failed_write_fails_no_request(export, tmp_path, monkeypatch, caplog, function, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(function, fail)
    assert len(restart_and_generate(export, tmp_path)[1]) == 3
    assert not list_files(tmp_path)
    assert caplog.text.count(os.strerror(code)) == 1


def test_generation_does_not_wait_for_writes(export, tmp_path, monkeypatch):
    is_released, write_file = threading.Event(), CacheDirectory.write_file
    monkeypatch.setattr(CacheDirectory, "write_file", lambda *x: is_released.wait(30) and write_file(*x))
    model = load(export, threads=1, prefix_cache_directory=tmp_path)
    _, expected = generate(model)
    generate(model, PROMPT[:100] + make_tokens(100, 1))  # overwrites a page that a queued write shares
    assert not list_files(tmp_path)
    is_released.set()
    model.engine.clear_prefix_cache()
    cached_length, logits = restart_and_generate(export, tmp_path)
    assert cached_length == 192
    np.testing.assert_array_equal(logits, expected)


SLOW_WRITER = """
import signal, sys, time
from qmoe.runtime.cache.disk_cache import CacheDirectory
from qmoe.runtime.loading import load

write_file = CacheDirectory.write_file
CacheDirectory.write_file = lambda *arguments: time.sleep(0.2) or write_file(*arguments)
model = load(sys.argv[1], threads=1, prefix_cache_directory=sys.argv[2])
list(model.stream_tokens(list(map(int, sys.argv[4:])), 1))
if sys.argv[3] == "SIGTERM":
    signal.raise_signal(signal.SIGTERM)
"""


@posix_only
@pytest.mark.parametrize(("ending", "status"), [("exit", 0), ("SIGTERM", -signal.SIGTERM)])
def test_concurrent_processes_finish_their_writes(tiny_export, tmp_path, ending, status):
    export = tiny_export("kimi_linear")
    command = [sys.executable, "-c", SLOW_WRITER, export, tmp_path, ending, *map(str, PROMPT)]
    processes = [subprocess.Popen(command) for _ in range(2)]
    assert [process.wait(120) for process in processes] == [status, status]
    cached_length, logits = restart_and_generate(export, tmp_path)
    assert cached_length == 192
    np.testing.assert_array_equal(logits, generate(load(export, threads=1))[1])


@posix_only
def test_a_restarted_server_keeps_each_api_key_its_own_prefixes(export, tmp_path):
    def serve_and_complete(api_keys):
        command = [sys.executable, "-c", "from qmoe.tools.cli import main; main()", "serve", export]
        command += ["--port", "0", "--threads", "1", "--prefix-cache-dir", tmp_path]
        command += ["--api-key", "first", "--api-key", "second"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                server = ServerHandle(int(re.search(r":(\d+)/v1", process.stderr.readline())[1]))
                clients = map(server.create_client, api_keys)
                responses = [x.completions.create(model="any", prompt=PROMPT, max_tokens=1) for x in clients]
                process.send_signal(signal.SIGTERM)
                assert process.wait(60) == 0
            finally:
                process.kill()
        return [response.usage.prompt_tokens_details.cached_tokens for response in responses]

    assert serve_and_complete(["first"]) == [0]
    assert serve_and_complete(["second", "first"]) == [0, 192]


def test_a_restore_that_the_memory_limit_refuses_is_a_miss(export, tmp_path, monkeypatch):
    restart_and_generate(export, tmp_path)

    def reserve_bytes(_budget, _nbytes, purpose):
        if purpose == "Restoring a prefix":
            raise InputError(purpose)

    monkeypatch.setattr(MemoryBudget, "reserve_bytes", reserve_bytes)
    assert restart_and_generate(export, tmp_path, load_options={"memory": "64GB"})[0] == 0


def test_run_takes_the_options(export, tmp_path, qmoe):
    options = ["--raw", "--max-tokens", 1, "--prefix-cache-dir", tmp_path, "--prefix-cache-size"]
    assert "not an amount" in qmoe("run", export, "Hello.", *options, "large").err
    assert qmoe("run", export, "Hello.", *options, "1GB").status == 0
    assert (tmp_path / "qmoe-prefixes").is_dir()


def test_unsupported_arguments_are_refused(export, tiny_export, tmp_path):
    with pytest.raises(InputError, match="needs the qmoe provider, not cpu"):
        load(export, provider="cpu", prefix_cache_directory=tmp_path)
    with pytest.raises(InputError, match="all run on qmoe's kernels"):
        load(tiny_export("zaya"), prefix_cache_directory=tmp_path)
    with pytest.raises(InputError, match="--prefix-cache-dir"):
        load(export, prefix_cache_size="1GB")
    with pytest.raises(InputError, match="Cannot keep the prefix cache"):
        load(export, prefix_cache_directory=export / "qmoe.json")
