"""The examples of the pages on chat and serving, with a tiny model instead of Granite."""

import re
from pathlib import Path

import pytest
from chatting.serving import run_server
from chatting.templates import published

DOCS = Path(__file__).resolve().parents[3] / "docs/running"


@pytest.mark.parametrize("page", ["chat.md", "serving.md", "clients.md"])
def test_the_examples_run(chat_model, page, tmp_path, monkeypatch):
    model, names = chat_model(published("qwen2_5")), {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("granite").symlink_to(model.directory.path)
    with run_server(model) as server:
        for provider, path in (("OPENAI", "/v1"), ("ANTHROPIC", "")):
            monkeypatch.setenv(f"{provider}_BASE_URL", f"http://127.0.0.1:{server.port}{path}")
            monkeypatch.setenv(f"{provider}_API_KEY", "unused")
        for block in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
            exec(block.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}"), names)
    assert names["reply"]
