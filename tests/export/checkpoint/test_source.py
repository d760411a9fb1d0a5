"""Hub ids, against a small Hub that the tests serve on loopback."""

import json
import shutil
import socket
import threading
import time
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import ModelCard
from qmoe.custom_ops import InputError
from qmoe.export import estimate_export, export_model
from qmoe.export.checkpoint import fetch_checkpoint, open_source
from qmoe.export.manifest import read_manifest
from qmoe.export.source_model import SourceModel
from qmoe.runtime.model_format.hub import MAX_RETRIES
from qmoe.tools import load
from sources.adapters import save_adapter
from sources.hub import Hub, get_commit_hash, set_hub_endpoint
from tiny_models import tiny_model


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    send = httpx2.Client.send

    def send_loopback_only(client, request, **options):
        if request.url.host != "127.0.0.1":
            pytest.fail(f"A request for {request.url} would have left this machine")
        return send(client, request, **options)

    monkeypatch.setattr(httpx2.Client, "send", send_loopback_only)


@pytest.fixture
def hub(tiny_checkpoint, tmp_path, monkeypatch):
    with Hub() as server:
        server.files = server.publish("team/open", tiny_checkpoint("qwen3_moe"))
        server.files["pytorch_model.bin"] = b"another copy of the weights"
        server.publish("team/gated", tiny_checkpoint("qwen3_moe"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        set_hub_endpoint(server.server_port, monkeypatch, tmp_path / "cache")
        yield server
        server.shutdown()


@pytest.fixture
def disconnect_network(tmp_path, monkeypatch):
    with socket.socket() as closed_socket:  # bound and never listening
        closed_socket.bind(("127.0.0.1", 0))
        yield lambda: set_hub_endpoint(closed_socket.getsockname()[1], monkeypatch, tmp_path / "cache")


def test_a_hub_model_exports_with_its_revision(hub, tiny_export, tmp_path):
    directory = export_model("team/open", tmp_path / "out").folder
    manifest = read_manifest(directory)
    assert (manifest.source, manifest.revision) == ("team/open", get_commit_hash("main"))
    assert (directory / "model.onnx.data").read_bytes() == (
        tiny_export("qwen3_moe") / "model.onnx.data"
    ).read_bytes()
    assert "pytorch_model.bin" not in hub.downloads


def test_a_dry_run_downloads_no_weights(hub, tiny_export):
    estimate = estimate_export("team/open")
    assert estimate.output_bytes == (tiny_export("qwen3_moe") / "model.onnx.data").stat().st_size
    assert "model.safetensors" not in hub.downloads


@pytest.fixture
def sleeps(monkeypatch):
    """The durations of the retry loop's sleeps, which return at once."""
    durations = []
    clock = SimpleNamespace(sleep=durations.append, time=time.time)
    monkeypatch.setattr("qmoe.runtime.model_format.hub.time", clock)
    return durations


def test_rate_limited_requests_are_retried_after_the_stated_delay(hub, sleeps):
    date = formatdate(time.time() + 300, usegmt=True)
    hub.rate_limits = {"api": ["3"], "model.safetensors": ["7", date, "soon"]}
    assert "lm_head.weight" in open_source("team/open").read_headers()
    assert sleeps == [3, 7, pytest.approx(300, abs=60), 4]


@pytest.mark.parametrize(("delays", "expected"), [(["1"] * 9, [1] * MAX_RETRIES), (["86400"], [])])
def test_a_persistent_rate_limit_is_reported(delays, expected, hub, sleeps):
    hub.rate_limits["model.safetensors"] = list(delays)
    with pytest.raises(InputError, match="429"):
        open_source("team/open").read_headers()
    assert sleeps == expected


def test_disk_space_is_checked_before_the_download(hub, tmp_path, monkeypatch):
    usage = SimpleNamespace(free=len(hub.files["model.safetensors"]))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match=r"The export .* of disk space"):
        export_model("team/open", tmp_path / "out")
    assert "model.safetensors" not in hub.downloads


def test_an_unsupported_model_is_rejected_before_its_weights_are_downloaded(hub, tmp_path):
    hub.files["config.json"] = json.dumps({"model_type": "no_such_family"}).encode()
    with pytest.raises(InputError, match="no_such_family"):
        export_model("team/open", tmp_path / "out")
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("team/gated", "team/gated is gated"),
        ("team/misspelt", "team/misspelt is neither a directory nor a model"),
        ("/no/such/directory", "no directory /no/such/directory"),
    ],
)
def test_a_bad_name_raises_an_actionable_error(hub, name, message):
    with pytest.raises(InputError, match=message):
        open_source(name)


def test_no_network_is_named_in_the_error(disconnect_network):
    disconnect_network()
    with pytest.raises(InputError, match=r"team/open .*cannot be fetched.*network"):
        open_source("team/open")


def test_a_cached_model_needs_no_network(hub, disconnect_network):
    online = fetch_checkpoint("team/open")
    disconnect_network()
    assert fetch_checkpoint("team/open") == online


def test_a_directory_in_the_hubs_cache_uses_the_model_name(hub):
    assert open_source(fetch_checkpoint("team/open").directory).public_name == "open"


def read_weight_file(directory):
    return (directory / "model.onnx.data").read_bytes()


def test_a_revision_is_exported_and_found_again(hub, qmoe, tiny_checkpoint, tmp_path):
    hub.publish("team/open", tiny_checkpoint("qwen3_moe", num_hidden_layers=1), revision="v1")
    assert qmoe("export", "team/open", "--revision", "v1", "-o", tmp_path / "out").status == 0
    manifest = read_manifest(tmp_path / "out")
    assert manifest.revision == get_commit_hash("v1")
    assert SourceModel.open_from_manifest(manifest, False).config.num_hidden_layers == 1
    with pytest.raises(InputError, match="no such revision"):
        open_source("team/open", "v2")
    with pytest.raises(InputError, match="only the Hub has revisions"):
        open_source(tmp_path, "v1")


def test_an_adapter_on_the_hub_resolves_its_base(hub, tiny_checkpoint, tmp_path):
    save_adapter(tiny_checkpoint("qwen3_moe"), tmp_path / "lora")
    files = hub.publish("team/tuned", tmp_path / "lora")
    settings = json.loads(files["adapter_config.json"]) | {"base_model_name_or_path": "team/open"}
    files |= {"adapter_config.json": json.dumps(settings).encode(), "LICENSE": b"Tuned terms"}
    directory = export_model("team/tuned", tmp_path / "out").folder
    assert read_weight_file(directory) == read_weight_file(
        export_model(tmp_path / "lora", tmp_path / "local").folder
    )
    assert (
        SourceModel.open_from_manifest(read_manifest(directory), False).source.lora.repository.name
        == "team/tuned"
    )
    assert (directory / "ADAPTER_LICENSE").read_bytes() == b"Tuned terms"


def test_an_export_has_the_license_and_a_card(hub, tmp_path):
    card = b"\xef\xbb\xbf---\r\nlicense: other\r\nlicense_name: open-ish\r\nlibrary_name: x\r\n---\r\nOurs."
    hub.files |= {"README.md": card, "LICENSE.txt": b"Terms", "NOTICE": b"Credits"}
    directory = export_model("team/open", tmp_path / "out").folder
    assert [(directory / name).read_bytes() for name in ("LICENSE.txt", "NOTICE")] == [b"Terms", b"Credits"]
    written = ModelCard.load(directory / "README.md")
    expected = {
        "license": "other",
        "license_name": "open-ish",
        "base_model": "team/open",
        "library_name": None,
    }
    assert {name: written.data.get(name) for name in expected} == expected
    assert get_commit_hash("main") in written.text and "(LICENSE.txt)" in written.text


def test_a_gguf_model_on_the_hub_is_named_in_the_error(hub):
    hub.files.clear()
    hub.files |= {"config.json": b"{}", "Q4/model.gguf": b"GGUF"}
    with pytest.raises(InputError, match="team/open holds a GGUF model"):
        open_source("team/open")


@pytest.fixture
def sharded(hub, tmp_path):
    """A model of eight layers in many shards, with the export of its local copy. Gives its shards' sizes."""
    tiny_model("qwen3_moe", num_hidden_layers=8).save_pretrained(tmp_path / "local", max_shard_size="700KB")
    export_model(tmp_path / "local", tmp_path / "expected")
    files = hub.publish("team/large", tmp_path / "local")
    return {name: len(data) for name, data in files.items() if name.endswith(".safetensors")}


def count_downloaded_bytes(tmp_path):
    return sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors") if path.parent.name != "local")


def test_streaming_holds_few_shards_and_fetches_each_once(hub, sharded, tmp_path, monkeypatch):
    downloaded_sizes, free_bytes = (
        [],
        len(read_weight_file(tmp_path / "expected")) + sum(sharded.values()) // 3,
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    with pytest.raises(InputError, match="--stream"):
        export_model("team/large", tmp_path / "out")
    export_model(
        "team/large",
        tmp_path / "out",
        stream=True,
        progress=lambda *_: downloaded_sizes.append(count_downloaded_bytes(tmp_path)),
    )
    assert read_weight_file(tmp_path / "out") == read_weight_file(tmp_path / "expected")
    assert 0 < max(downloaded_sizes) < sum(sharded.values()) / 3 and count_downloaded_bytes(tmp_path) == 0
    assert sorted(name for name in hub.downloads if name in sharded) == sorted(sharded)


def test_streaming_resumes_after_a_failed_download_and_keeps_what_was_cached(hub, sharded, tmp_path):
    names = sorted(sharded)
    cached = huggingface_hub.hf_hub_download("team/large", names[1])
    hub.unavailable.add(names[-3])
    with pytest.raises(InputError, match="cannot be fetched"):
        export_model("team/large", tmp_path / "out", stream=True)
    hub.unavailable.clear()
    export_model("team/large", tmp_path / "out", stream=True)
    assert read_weight_file(tmp_path / "out") == read_weight_file(tmp_path / "expected")
    assert sorted(name for name in hub.downloads if name in sharded) == names
    assert count_downloaded_bytes(tmp_path) == sharded[names[1]] == Path(cached).stat().st_size


@pytest.mark.parametrize("is_hub_id", [True, False])
def test_an_export_in_the_shared_blob_store_loads(is_hub_id, hub, tmp_path):
    hub.publish("team/export", Path(__file__).parents[2] / "fixtures" / "format-2")
    snapshot = Path(huggingface_hub.snapshot_download("team/export"))
    blob, shared_blob = (snapshot / "model.onnx.data").resolve(), tmp_path / "cache/blobs/ab" / ("ab" * 32)
    shared_blob.parent.mkdir(parents=True)
    blob.symlink_to(blob.rename(shared_blob))
    model = load("team/export" if is_hub_id else snapshot)
    assert len(list(model.stream_tokens([5, 9], max_tokens=2, temperature=0))) == 2
    # onnxruntime 1.32 follows this link, but not for a graph in memory, which `validate` and GPUs use.
    weight_file = snapshot / "model.onnx.data"
    assert weight_file.resolve().parent == snapshot and weight_file.samefile(shared_blob)


def test_an_exports_hub_id_works_as_its_directory_does(hub, qmoe, tiny_export, disconnect_network):
    directory = tiny_export("qwen3_moe")
    hub.publish("team/export", directory)

    def tokens(model):
        return json.loads(qmoe("run", model, "Hi", "--max-tokens", 4, "--json").out)["tokens"]

    assert tokens("team/export") == tokens(directory)
    assert qmoe("bench", "team/export", "--prompt-tokens", 4, "--new-tokens", 2).status == 0
    assert qmoe("validate", "team/export", "--reference", directory, "--windows", 1).status == 0
    assert json.loads(qmoe("inspect", "team/export", "--json").out)["qmoe_nodes"] == 2
    assert "qmoe export team/open" in qmoe("run", "team/open", "Hi").err
    assert "model.safetensors" not in hub.downloads
    disconnect_network()
    assert tokens("team/export") == tokens(directory)
