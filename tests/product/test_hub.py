"""-hf against a stand-in for the hub on loopback. Like some mirrors, it lists a branch but not a commit."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import GREETING, TINY, Server, error_line, quern, wait_for

COMMIT = "c" * 40
MODEL = TINY.read_bytes()
HASH = hashlib.sha256(MODEL).hexdigest()
NAMES = ["mmproj-Q4_0.gguf", "tiny-BF16.gguf", "a folder/tiny-Q4_0.gguf"]
RUN = ("run", "-p", "Hello", "--temp", "0", "-hf")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.seen.append((self.path, self.headers.get("Range"), self.headers.get("Authorization")))
        status, sent = 200, None
        if "search=" in self.path:
            body = json.dumps([{"id": "o/tiny", "downloads": 7}]).encode()
        elif "/o/tiny/" not in self.path or f"/tree/{COMMIT}" in self.path:
            status, body = 404, b"{}"
        elif "/revision/" in self.path:
            body = json.dumps({"sha": COMMIT}).encode()
        elif "/tree/" in self.path:
            entry = {"type": "file", "oid": "0" * 40, "size": len(MODEL), "lfs": {"oid": HASH}}
            body = json.dumps([{**entry, "path": name} for name in hub.names]).encode()
        else:
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            status, body, sent, hub.cut = 206 if start else 200, hub.contents[start:], hub.cut, None
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.seen, server.names, server.contents, server.cut = [], NAMES, MODEL, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def downloads(hub):
    return [request for request in hub.seen if "/resolve/" in request[0]]


def test_a_download_resumes_happens_once_and_starts_offline(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    hub.cut = 1_000_000
    assert quern(*RUN, "o/tiny").stdout.strip() == GREETING
    assert quern(*RUN, "o/tiny:q4_0").stdout.strip() == GREETING
    path = f"/o/tiny/resolve/{COMMIT}/a%20folder/tiny-Q4_0.gguf"
    assert downloads(hub) == [(path, None, "Bearer secret"), (path, "bytes=1000000-", "Bearer secret")]
    cache = tmp_path / "hf/hub/models--o--tiny"
    assert (cache / "refs/main").read_text() == COMMIT
    assert (cache / "snapshots" / COMMIT / NAMES[2]).resolve() == cache / "blobs" / HASH
    hub.shutdown()
    hub.server_close()
    assert quern(*RUN, "o/tiny").stdout.strip() == GREETING


def test_a_plan_downloads_nothing_and_finds_the_projector_above_the_model(hub, tmp_path):
    assert "a plan downloads nothing" in error_line("fit", "-hf", "o/tiny")
    assert hub.seen == []
    quern(*RUN, "o/tiny")
    projector = tmp_path / "hf/hub/models--o--tiny/snapshots" / COMMIT / NAMES[0]
    projector.write_bytes(TINY.with_name("tiny-mmproj-f16.gguf").read_bytes())
    assert json.loads(quern("fit", "-hf", "o/tiny", "-dev", "CPU", "-c", 512, "-o", "json").stdout)["vision"]


def test_the_console_finds_downloads_and_deletes_a_model(hub, tmp_path):
    with Server("--offline", model=None) as server:
        assert server.request("/api/search", {"words": "a"})[0] == 400
    with Server("--hf-token", "secret", model=None) as server:
        assert server.post("/api/search", {"words": "a&b"})["found"] == [{"name": "o/tiny", "downloads": 7}]
        assert hub.seen[0][0].endswith("&search=a%26b")
        assert {"name": NAMES[2], "bytes": len(MODEL)} in server.post("/api/search", {"repository": "o/tiny"})["found"]
        job = server.post("/api/jobs/start", {"kind": "download", "repository": "o/tiny", "file": NAMES[2]})
        wait_for(lambda: server.post("/api/jobs", job)["jobs"][0]["state"] != "running")
        assert list((tmp_path / "hf").rglob(NAMES[0]))
        assert {request[2] for request in hub.seen} == {"Bearer secret"}
        [model] = server.post("/api/models", {})["models"]
        assert model["bytes"] == len(MODEL)
        server.post("/api/models/delete", model)
        assert server.post("/api/models", {})["models"] == []


def test_a_proxy_is_used(hub, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")
    monkeypatch.setenv("http_proxy", hub.url)
    assert quern(*RUN, "o/tiny").stdout.strip() == GREETING
    assert all(request[0].startswith("http://") for request in hub.seen)


def test_a_damaged_download_is_not_kept(hub, tmp_path):
    hub.contents = MODEL[:-1] + bytes([MODEL[-1] ^ 1])
    assert "hash differs" in error_line(*RUN, "o/tiny")
    assert not list((tmp_path / "hf").rglob("blobs/*"))


def test_mistakes_get_one_line(hub):
    assert "404" in error_line(*RUN, "o/absent")
    assert "tiny-BF16.gguf" in error_line(*RUN, "o/tiny:F16")
    assert "OWNER/NAME" in error_line(*RUN, "tiny")
    assert "not been downloaded" in error_line(*RUN, "o/tiny", "--offline")
    hub.names = ["../tiny-Q4_0.gguf"]
    assert "as a path" in error_line(*RUN, "o/tiny")
    assert not downloads(hub)
