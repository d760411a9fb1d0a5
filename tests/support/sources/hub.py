"""A small Hub that the tests serve on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub

_PATH = re.compile(
    r"(?P<api>/api/models)?/(?P<name>[^/]+/[^/]+)(/(?P<verb>\w+)/(?P<revision>[^/]+)/?(?P<file>.*))?"
)


class Hub(ThreadingHTTPServer):
    """Names that end in `gated` refuse their files, and those in `unavailable` are answered with an error."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models, self.downloads, self.unavailable = {}, [], set()
        self.rate_limits = {}  # {file name, or "api": the Retry-After values of its next 429 responses}

    def publish(self, name, directory, revision="main"):
        """Returns the model's files, which the test may change."""
        files = {path.name: path.read_bytes() for path in directory.iterdir()}
        self.models.setdefault(name, {})[get_commit_hash(revision)] = files
        return files


def get_commit_hash(revision):
    return revision if len(revision) == 40 else _hash_bytes(revision.encode())


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        match = _PATH.fullmatch(unquote(urlsplit(self.path).path))
        if not match or match["name"] not in self.server.models:
            return self.send_error_response(404, "RepoNotFound")
        commit, name = get_commit_hash(match["revision"] or "main"), match["file"]
        if (files := self.server.models[match["name"]].get(commit)) is None:
            return self.send_error_response(404, "RevisionNotFound")
        if delays := self.server.rate_limits.get("api" if match["api"] else name):
            return self.send_body(429, b"{}", {"Retry-After": delays.pop(0)})
        if match["verb"] == "tree":
            listing = [
                {"type": "file", "path": n, "size": len(b), "oid": _hash_bytes(b)} for n, b in files.items()
            ]
            return self.send_body(200, json.dumps(listing).encode())
        if match["api"]:
            info = {"id": match["name"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.send_body(200, json.dumps(info).encode())
        if match["name"].endswith("gated"):
            return self.send_error_response(403, "GatedRepo")
        if name not in files:
            return self.send_error_response(404, "EntryNotFound")
        headers = {"ETag": _hash_bytes(files[name]), "X-Repo-Commit": commit}
        if span := self.headers.get("Range"):
            start, end = map(int, span.removeprefix("bytes=").split("-"))
            return self.send_body(206, files[name][start : end + 1], headers)
        if name in self.server.unavailable:
            return self.send_error_response(403, "Unavailable")
        if self.command == "GET":
            self.server.downloads.append(name)
        return self.send_body(200, files[name], headers)

    do_HEAD = do_GET

    def send_error_response(self, status, code):
        self.send_body(status, b"{}", {"X-Error-Code": code})

    def send_body(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def _hash_bytes(contents):
    return hashlib.sha1(contents).hexdigest()


def set_hub_endpoint(port, monkeypatch, cache):
    endpoint, constants = f"http://127.0.0.1:{port}", huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
