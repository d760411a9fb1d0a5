import pytest
from qmoe.tools.validation import pipeline


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr(pipeline, "WINDOW_TOKENS", 64)
