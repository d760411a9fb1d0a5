"""The handle to a session, and the error codes that it reports."""

import shutil
from pathlib import Path

import onnxruntime
import pytest
from qmoe.custom_ops import InputError, create_session
from qmoe.custom_ops.native.session import NativeSession
from qmoe.tools import load

EXPORT = Path(__file__).parents[1] / "fixtures" / "format-2"


def create_options(native):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry(*native.config_entries.popitem())
    return options


def test_the_error_code_and_not_the_message_selects_the_exception(tmp_path):
    directory = shutil.copytree(EXPORT, tmp_path / "model")
    model = load(directory, threads=1, session_config={"qmoe.expert_memory": "0"})
    with pytest.raises(RuntimeError, match="the weight file"), model.runner.native_session.translate_errors():
        raise RuntimeError("the weight file is only mentioned here")
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        model.runner.compute_logits(model.runner.create_cache(), [10**6])

    with (directory / "model.onnx.data").open("r+b") as file:
        file.truncate(file.seek(0, 2) - 1)
    with pytest.raises(InputError, match=r"^The weight file .*model\.onnx\.data .*load the model again\.$"):
        model.runner.compute_logits(model.runner.create_cache(), [5, 6, 7])


def test_a_handle_does_not_keep_its_session_alive():
    native = NativeSession()
    assert "does not use qmoe's provider" in native.get_ragged_unsupported_reason()
    session = create_session(EXPORT / "model.onnx", create_options(native))
    native.load_all_experts(1)
    assert native.get_expert_cache_stats().bytes_held > 0
    del session
    with pytest.raises(ValueError, match="no open session"):
        native.get_expert_cache_stats()


def test_a_freed_handle_is_refused():
    options = create_options(NativeSession())
    with pytest.raises(Exception, match="was freed"):
        create_session(EXPORT / "model.onnx", options)
