"""Fixtures that every test directory shares."""

import functools
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

# Tests run side by side on few cores, and tiny models gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache_directory(tmp_path_factory):
    """Exports record their sources in the user's cache. The Hub's downloads stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(Path(cache, "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """`tiny_checkpoint(family)` gives a shared directory with a tokenizer. Copy it before changing it."""
    from tiny_models import save_tiny_checkpoint

    @functools.cache
    def checkpoint(family="granitemoe", **overrides):
        return save_tiny_checkpoint(family, tmp_path_factory.mktemp(family), tokenizer=True, **overrides)

    return checkpoint


@pytest.fixture(scope="session")
def tiny_export(tiny_checkpoint, tmp_path_factory):
    """`tiny_export(family, bits=8)` gives a shared export of that checkpoint. Copy it before changing it."""
    from qmoe.export import export_model

    @functools.cache
    def export(family="granitemoe", **options):
        directory = tmp_path_factory.mktemp(f"{family}-export") / "model"
        export_model(tiny_checkpoint(family), directory, **options)
        return directory

    return export


@pytest.fixture(scope="session")
def chat_model(tiny_checkpoint, tmp_path_factory):
    """`chat_model(template)` loads a tiny model that has this chat template, and tokens for its markers."""
    from chatting.models import VOCAB_SIZE, with_tokenizer
    from chatting.templates import tokenizer_for
    from qmoe.export import export_model

    export = tmp_path_factory.mktemp("chat-export") / "model"
    export_model(tiny_checkpoint("qwen3_moe", vocab_size=VOCAB_SIZE), export)

    def model(template, markers="", **settings):
        directory = tmp_path_factory.mktemp("chat") / "model"
        return with_tokenizer(export, directory, tokenizer_for(template, markers), **settings)

    return model


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def qmoe(monkeypatch, capfd):
    """Runs the command line in this process, and captures what native code prints too."""
    from qmoe.tools import cli

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["qmoe", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return Outcome(stop.value.code or 0, *capfd.readouterr())

    return run


@pytest.fixture
def copy(tiny_export, tmp_path):
    """An export that the test may damage, under a name with a space, an accent and markup."""
    return shutil.copytree(tiny_export("qwen3_moe"), tmp_path / "mon modèle [red]<b>")
