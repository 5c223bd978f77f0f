"""Presets, swapping models, and the console's routes."""

import json
import shutil

import pytest
from harness import GREETING, TINY, Server, error_line, quern, user, wait_for


@pytest.fixture
def presets(tmp_path):
    (tmp_path / "config/quern").mkdir(parents=True)
    return tmp_path / "config/quern/presets.ini"


def context_of(server):
    return server.post("/api/state", {})["model"]["plan"]["n_ctx"]


def test_a_hand_edited_file_loads_and_keeps_its_comments(presets):
    lines = [
        "\ufeff; mine",
        "Version = 1",
        "[small]",
        f"  M = {TINY}",
        "CTX_SIZE=512  # enough",
        'stop = "a # b"',
        "",
        "# end",
    ]
    presets.write_bytes("\r\n".join(lines).encode())
    assert quern("presets", "save", "other", "-c", "7", "--no-warmup").returncode == 0
    assert quern("presets").stdout.splitlines() == [
        "other: quern serve --ctx-size 7 --no-warmup",
        f"small: quern serve --ctx-size 512 --model {TINY} --reverse-prompt 'a # b'",
    ]
    assert all(comment in presets.read_text() for comment in ("; mine", "# enough", "# end"))
    assert json.loads(quern("fit", "--preset", "small", "-dev", "CPU", "-o", "json").stdout)["n_ctx"] == 512
    assert (
        json.loads(quern("fit", "--preset", "small", "-dev", "CPU", "-c", "300", "-o", "json").stdout)["n_ctx"] == 300
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ctx-size = many", "ctx-size: "),
        ("colour = red", "'colour'"),
        ("port = 1", "'port'"),
        ("[a]", "used before"),
        ("-c 5", "key = value"),
    ],
)
def test_a_mistake_names_its_line_and_erases_nothing(presets, line, cause):
    presets.write_text(text := f"version = 1\n[a]\n{line}\n")
    message = error_line("presets", "save", "b", "-c", "5")
    assert "line 3" in message and cause in message
    assert presets.read_text() == text


def test_saving_keeps_unchanged_lines_repeats_line_ends_and_links(presets, tmp_path):
    kept = b'stop = "a" # not "b"\r\n# why\r\nstop = c\r\n'
    (tmp_path / "own.ini").write_bytes(b"[a]\r\nctx-size = 5\r\n" + kept)
    presets.symlink_to(tmp_path / "own.ini")
    assert quern("presets", "save", "a", "--preset", "a", "-c", 6, "-l", "5+1", "-l", "6+1").returncode == 0
    added = b"[a]\r\nctx-size = 6\r\nlogit-bias = 5+1\r\nlogit-bias = 6+1\r\n"
    assert (tmp_path / "own.ini").read_bytes() == added + kept
    assert quern("presets").stdout.endswith("--logit-bias 6+1 --reverse-prompt a --reverse-prompt c\n")


def test_a_preset_that_fails_does_not_cost_other_clients_their_model():
    quern("presets", "save", "huge", "-m", TINY, "--memory-limit", 1)
    with Server("-c", "512", "--temp", "0") as server:
        assert server.request("/v1/chat/completions", {"model": "huge", "messages": [user("Hi")]})[0] == 503
        assert server.chat([user("Hello!")])["choices"][0]["message"]["content"] == GREETING


def test_deleting_a_link_leaves_content_that_others_use(tmp_path):
    blob = tmp_path / "repository/blobs/1"
    blob.parent.mkdir(parents=True)
    shutil.copy(TINY, blob)
    links = [tmp_path / folder / "m.gguf" for folder in ("mine", "repository/snapshots/a", "repository/snapshots/b")]
    for group in (links[:1], links[1:]):
        for link in group:
            link.parent.mkdir(parents=True)
            link.symlink_to(blob)
        for link in group:
            assert blob.exists()
            assert quern("models", "delete", link, "--models-dir", tmp_path).returncode == 0
    assert not blob.exists()


def test_a_request_that_names_a_preset_loads_it():
    for name, context in (("a", 512), ("b", 768)):
        quern("presets", "save", name, "-m", TINY, "-c", context)
    with Server("--temp", "0", model=None) as server:
        assert (
            server.request("/health")[0] == server.request("/v1/chat/completions", {"messages": [user("Hi")]})[0] == 503
        )
        assert [model["id"] for model in server.request("/v1/models")[1]["data"]] == ["a", "b"]
        for name, context in (("a", 512), ("b", 768), ("any other", 768)):
            assert server.chat([user("Hello!")], model=name)["choices"][0]["message"]["content"] == GREETING
            assert context_of(server) == context
        assert quern("load", "a", "--url", server.url).returncode == 0
        assert context_of(server) == 512
        assert quern("load", "none", "--url", server.url).returncode == 0
        assert server.post("/api/state", {})["phase"] == "empty"


def test_an_idle_model_sleeps_until_the_next_request():
    with Server("-c", "512", "--temp", "0", "--sleep-idle-seconds", "1") as server:
        wait_for(lambda: server.post("/api/state", {})["phase"] == "asleep")
        assert server.request("/health")[0] == 200
        assert server.chat([user("Hello!")])["choices"][0]["message"]["content"] == GREETING


def test_a_failed_load_leaves_the_server_up_with_the_reason():
    with Server("-c", "512") as server:
        status, answer = server.request("/api/load", {"choices": {"model": str(TINY), "memory-limit": 1}})
        assert status == 400
        assert server.post("/api/state", {})["error"] == answer["error"]["message"]
        assert server.post("/api/load", {"choices": {"model": str(TINY)}})["phase"] == "ready"


def test_management_needs_the_key_the_same_origin_and_the_model_folders(tmp_path):
    (tmp_path / "models").mkdir()
    inside, outside = shutil.copy(TINY, tmp_path / "models/a.gguf"), shutil.copy(TINY, tmp_path / "b.gguf")
    key = {"Authorization": "Bearer secret"}
    with Server(
        "--api-key", "secret", "--cors-origins", "*", "--models-dir", tmp_path / "models", model=None
    ) as server:
        assert server.open("/").status == 200
        assert server.request("/api/models")[0] == 401
        assert server.request("/api/models", headers={**key, "Origin": "https://example.org"})[0] == 403
        assert server.request("/api/unload", headers=key)[0] == 405
        for path in (outside, tmp_path / "models/../b.gguf"):
            for route in ("fit", "load", "presets/save"):
                answer = server.request(f"/api/{route}", {"name": "a", "choices": {"model": str(path)}}, key)[1]
                assert "outside the model folders" in answer["error"]["message"]
            assert server.request("/api/models/delete", {"path": str(path)}, key)[0] == 400
        choices = {"model": str(inside), "chat-template-file": str(outside)}
        assert server.request("/api/load", {"choices": choices}, key)[0] == 403
        assert server.request("/api/models/delete", {"path": str(inside)}, key)[0] == 200
    assert outside.exists() and not inside.exists()


def test_the_inspector_explains_a_miss_and_keeps_text_only_if_asked(server):
    with Server("-c", "1024", "--keep-prompts") as keeping:
        for last in ("table", "river"):
            keeping.chat([{"role": "system", "content": "Be brief. " * 30}, user(f"Repeat: {last}")], max_tokens=2)
        latest = keeping.post("/api/monitor", {})["requests"][0]
        assert (latest["timings"]["cache_miss"]["reason"], latest["timings"]["cache_miss"]["message"]) == ("changed", 1)
        assert "river" in keeping.post("/api/request", {"id": latest["id"]})["text"]
    server.chat([user("Hello!")], max_tokens=1)
    assert not server.post("/api/monitor", {})["requests"][0]["has_text"]


def test_a_job_can_be_cancelled_and_the_model_comes_back():
    with Server("-c", "65536") as server:
        job = server.post("/api/jobs/start", {"kind": "lane", "lane": "long", "choices": {"model": str(TINY)}})
        wait_for(lambda: server.post("/api/state", {})["phase"] == "lent")
        assert server.request("/api/jobs/start", {"kind": "doctor"})[0] == 409
        server.post("/api/jobs/cancel", job)
        wait_for(lambda: server.post("/api/jobs", job)["jobs"][0]["state"] == "cancelled")
        assert server.chat([user("Hello!")], max_tokens=1)["usage"]["completion_tokens"] == 1
