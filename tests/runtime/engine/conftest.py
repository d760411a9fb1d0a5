import pytest
from engine_requests import record_passes
from qmoe.runtime.cache import kv_cache
from qmoe.runtime.runners import model_runner


@pytest.fixture
def passes():
    with record_passes() as passes:
        yield passes


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes short sequences span several chunks, and outgrow the cache several times."""
    monkeypatch.setattr(model_runner, "PREFILL_CHUNK", 7)
    monkeypatch.setattr(kv_cache, "SPARE_TOKENS", 2)
