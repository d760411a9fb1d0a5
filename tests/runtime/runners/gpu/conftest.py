"""Exports of every family, and a process in which the CUDA provider runs on the mock."""

import functools
import os

import pytest


@pytest.fixture(scope="session")
def mock_directory(tmp_path_factory):
    """Where a CUDA compiler has been named on purpose, as in .ci/run, anything missing is a failure."""
    from cuda_mock import build

    if not build.PROVIDER.is_file() and "CUDACXX" not in os.environ:
        pytest.skip("run `make cuda-packages`, on Linux and x86")
    return build.build(tmp_path_factory.mktemp("cuda_mock"))


@pytest.fixture(scope="session")
def on_cuda(mock_directory):
    """`on_cuda("run_scenario", directory)` calls that function of `cuda_mock.scenarios`."""
    from cuda_mock.worker import Worker

    with Worker(mock_directory) as worker:
        yield worker


@pytest.fixture(scope="session")
def family_export(tmp_path_factory):
    """A tiny export. Latent attention keeps a head as wide as in the published models."""
    from qmoe.export import export_model, pipeline
    from tiny_models import save_tiny_checkpoint, tiny_config

    @functools.cache
    def export(family, **overrides):
        directory = tmp_path_factory.mktemp(family)
        if getattr(tiny_config(family), "kv_lora_rank", None):
            overrides = {"kv_lora_rank": 576} | overrides
        source = save_tiny_checkpoint(family, directory / "source", **overrides)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pipeline, "self_check", lambda *_: None)  # the family tests run it
            return export_model(source, directory / "export").folder

    return export
