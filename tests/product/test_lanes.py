import csv
import hashlib
import http.server
import io
import json
import math
import sqlite3
import statistics
import subprocess
import threading
import time
from contextlib import contextmanager

import pytest
from harness import QUERN, TINY, Server, error_line, quern


def lane(*flags, name="100+8"):
    result = quern("bench", "--lane", name, "-o", "json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@contextmanager
def other_server(cached=0):
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(
                (
                    self.path,
                    self.headers["Authorization"],
                    json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
                )
            )
            self.send_response(200)
            self.end_headers()
            if self.path == "/api/speed-tests":
                self.wfile.write(b"{}")
                return
            usage = {"prompt_tokens": 50, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": cached}}
            for event in [{"choices": [{"delta": {"content": "a"}}]}] * 3 + [{"choices": [], "usage": usage}]:
                time.sleep(0.05)
                self.wfile.write(f"data: {json.dumps(event)}\r\n\r\n".encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", received
        server.shutdown()


def test_the_text_is_frozen_and_no_repetition_can_be_cached():
    with other_server() as (url, received):
        run = lane("--url", f"{url}/v1", "-r", "2", name="short")
    first, second = (body["messages"][0]["content"].split("\n", 1) for _, _, body in received)
    assert first[0] != second[0] and first[1] == second[1]
    assert hashlib.sha256(first[1].encode()).hexdigest()[:16] == "190063a2a48c7e5b"
    assert (run["prompt_tokens"], run["samples"][0]["timed_by"]) == (50, "client")
    with other_server(cached=7) as (url, _):
        assert "not cold" in error_line("bench", "--lane", "short", "--url", url)


def test_runs_are_stored_compared_and_exported(tmp_path, monkeypatch):
    model = tmp_path / "=1+1.gguf"
    model.symlink_to(TINY)
    runs = [lane("-m", model, "-dev", "CPU", "-ub", size) for size in (8, 128)]
    assert runs[0]["plan"]["n_ubatch"] == 8 and runs[0]["output_tokens"] == 8
    assert sqlite3.connect(tmp_path / "config/quern/history.sqlite").execute("PRAGMA user_version").fetchone() == (1,)

    with Server(model=None) as server:
        compared = server.post("/api/history/compare", {"first": 1, "second": 2})["seconds"]
    logarithms = [[math.log(sample["seconds"]) for sample in run["samples"]] for run in runs]
    assert compared["ratio"] == pytest.approx(math.exp(statistics.mean(logarithms[1]) - statistics.mean(logarithms[0])))
    error = math.sqrt(sum(statistics.variance(run) / 3 for run in logarithms))
    assert 2.77 < math.log(compared["interval"][1] / compared["ratio"]) / error < 4.31

    lane("-m", model, "-dev", "CPU", "-r", "1", name="100+4")
    assert "not alike" in error_line("history", "compare", "1", "3")
    assert [row["model"] for row in csv.DictReader(io.StringIO(quern("history", "-o", "csv").stdout))] == ["'=1+1"] * 3
    assert json.loads(quern("history", "list", "2", "-o", "jsonl").stdout) == runs[1]
    monkeypatch.setenv("LOCALMAXXING_API_KEY", "secret")
    with other_server() as (url, received):
        assert quern("history", "upload", "2", "--hf-id", "a/b", "--url", url).returncode == 0
    assert received[0][1] == "Bearer secret"
    assert (received[0][2]["hfId"], received[0][2]["tokSOut"]) == ("a/b", runs[1]["decode_tps"])


def test_tune_goes_on_after_an_interruption_and_serve_uses_its_preset():
    quern("presets", "save", TINY.stem, "-m", TINY, "--temp", "0.25")
    command = ["tune", "-m", TINY, "-dev", "CPU", "-c", "1024", "--no-mmproj", "--lane", "100+8"]
    with subprocess.Popen([QUERN, *command], stdout=subprocess.PIPE, text=True) as first:
        lines = [first.stdout.readline().strip() for _ in range(2)]
        first.kill()
    output = quern(*command).stdout.splitlines()
    assert output[:2] == [f"{line} (from before)" for line in lines]
    assert output[-1].startswith(f"saved the preset '{TINY.stem}'")
    with Server() as server:
        loaded = server.post("/api/state", {})["model"]
    assert (loaded["preset"], loaded["plan"]["n_ctx"]) == (TINY.stem, 1024)
    assert loaded["choices"]["temp"] == "0.25"
