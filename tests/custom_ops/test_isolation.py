"""A session gives the right result or a clear error after its weight file changes, and after a fork."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from moe_cases import Case, session_options
from qmoe.custom_ops import create_session, register
from qmoe.custom_ops.graph.single_node import serialize_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

WEIGHT_FILE = "weights.bin"
CHILD_TIMEOUT_SECONDS = 60
CASE = Case(experts=40)
FEEDS = CASE.feeds(30) | {"ids": np.arange(0, 300, 7)}


def save_model(directory, seed=0):
    """A QMoE node, and a Gather from a table, which ONNX Runtime maps. Every such file has the same mtime."""
    model = onnx.load_from_string(serialize_model(Case(experts=40, seed=seed).model()))
    table = np.random.default_rng(seed).random((300, 64), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    model.graph.node.append(onnx.helper.make_node("Gather", ["table", "ids"], ["rows"]))
    model.graph.input.append(onnx.helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, [None]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("rows", onnx.TensorProto.FLOAT, [None, 64]))
    directory.mkdir(exist_ok=True)
    path = directory / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location=WEIGHT_FILE, size_threshold=64)
    os.utime(directory / WEIGHT_FILE, (1, 1))
    return path


@pytest.fixture
def path(tmp_path):
    return save_model(tmp_path / "model")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return create_session(save_model(tmp_path_factory.mktemp("intact"))).run(None, FEEDS)


@pytest.fixture(scope="module")
def other_file(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("other"), seed=1).with_name(WEIGHT_FILE)


def assert_outputs(session, expected):
    for actual_output, expected_output in zip(session.run(None, FEEDS), expected, strict=True):
        np.testing.assert_array_equal(actual_output, expected_output)


def create_mapped_session(path, **entries):
    """As a host that calls ONNX Runtime itself, so that the table stays mapped."""
    options = session_options(**entries)
    register(options)
    return onnxruntime.InferenceSession(path, options, enable_fallback=0)


MODIFICATIONS = {
    "overwrite": lambda file, other: shutil.copyfile(other, file),
    "overwrite with the same mtime": lambda file, other: shutil.copy2(other, file),
    "truncate": lambda file, other: os.truncate(file, 0),
}
METADATA_CHANGES = {
    "replace": lambda file, other: Path(shutil.copy(other, file.with_name("new"))).replace(file),
    "rename": lambda file, other: file.rename(file.with_name("old")),
    "delete": lambda file, other: file.unlink(),
    "chmod": lambda file, other: file.chmod(0o400),
}
ALL_CHANGES = MODIFICATIONS | METADATA_CHANGES | {"touch": lambda file, other: file.touch()}


@pytest.mark.parametrize("change", ALL_CHANGES)
def test_a_loaded_session_does_not_depend_on_its_file(change, path, other_file, expected):
    session = create_session(path, session_options(preload=1))
    ALL_CHANGES[change](path.with_name(WEIGHT_FILE), other_file)
    assert_outputs(session, expected)


def test_a_file_behind_a_symbolic_link_is_copied_too(tmp_path, other_file, expected):
    """The layout of the Hub's cache."""
    blobs, snapshot = save_model(tmp_path / "blobs").parent, tmp_path / "snapshot"
    snapshot.mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    session = create_session(snapshot / "model.onnx", session_options(preload=1))
    shutil.copyfile(other_file, blobs / WEIGHT_FILE)
    assert_outputs(session, expected)


def test_the_mappings_of_earlier_sessions_are_not_copied(path):
    def count_mappings():
        return Path("/proc/self/maps").read_text().count(str(path.with_name(WEIGHT_FILE)))

    sessions = [create_mapped_session(path)]
    expected_count = count_mappings()
    sessions.append(create_session(path))
    assert count_mappings() == expected_count > 0


SESSIONS_THAT_READ_THE_FILE = {
    "experts on disk": lambda path: create_session(path, session_options(expert_memory=0)),
    "mapped table": lambda path: create_mapped_session(path, preload=1),
}


@pytest.mark.parametrize("kind", SESSIONS_THAT_READ_THE_FILE)
@pytest.mark.parametrize("change", MODIFICATIONS)
def test_a_session_that_needs_a_modified_file_fails(change, kind, path, other_file, expected):
    session = SESSIONS_THAT_READ_THE_FILE[kind](path)
    assert_outputs(session, expected)
    MODIFICATIONS[change](path.with_name(WEIGHT_FILE), other_file)
    for _ in range(2):
        with pytest.raises(Exception, match=f"{WEIGHT_FILE} was truncated or modified"):
            session.run(None, FEEDS)


@pytest.mark.parametrize("kind", SESSIONS_THAT_READ_THE_FILE)
@pytest.mark.parametrize("change", METADATA_CHANGES)
def test_a_session_keeps_reading_an_unmodified_file(change, kind, path, other_file, expected):
    session = SESSIONS_THAT_READ_THE_FILE[kind](path)
    METADATA_CHANGES[change](path.with_name(WEIGHT_FILE), other_file)
    assert_outputs(session, expected)


def run_in_child(function):
    """The exit code of a forked child that calls `function`: 1 for an exception, -SIGALRM for a hang."""
    if (process_id := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(CHILD_TIMEOUT_SECONDS)
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])


@pytest.mark.parametrize("entries", [{}, {"preload": 1}, {"expert_memory": 0}, {"memory": "50GB"}], ids=str)
def test_parent_and_child_both_run_after_a_fork(entries, path, expected):
    session = create_session(path, session_options(**entries))
    for _ in range(2):  # before the first run and after it
        assert run_in_child(lambda: assert_outputs(session, expected)) == 0
        assert_outputs(session, expected)


def test_a_child_forked_during_a_run_gets_an_error(path, expected):
    session, stop = create_session(path, session_options(expert_memory=0)), threading.Event()
    long_feeds = FEEDS | CASE.feeds(20_000)

    def run_until_stopped():
        while not stop.is_set():
            session.run(None, long_feeds)

    def check_child():
        try:
            assert_outputs(session, expected)  # the fork fell between two runs
        except Exception as error:
            assert "forked while another thread" in str(error)
            os._exit(2)

    thread = threading.Thread(target=run_until_stopped)
    thread.start()
    try:
        exit_codes = (run_in_child(check_child) for _ in range(100))
        assert next(code for code in exit_codes if code != 0) == 2
    finally:
        stop.set()
        thread.join()
    assert_outputs(session, expected)


def test_a_child_that_drops_an_inherited_session_exits(path):
    program = f"""if True:
        import os, signal, sys
        os.environ.pop("ORT_DISABLE_TELEMETRY", None)  # inherited from this test process
        from qmoe.custom_ops import create_session
        import onnxruntime
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = create_session(sys.argv[1], options)
        if os.fork() == 0:
            signal.alarm({CHILD_TIMEOUT_SECONDS})
            del session
            sys.exit(0)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))"""
    subprocess.run([sys.executable, "-c", program, path], check=True)
