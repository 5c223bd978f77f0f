import subprocess
import sys
import threading

import pytest
from harness import ROOT, Server
from stand_in_hub import Hub


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hf")))
        running = Server("-c", "4096", "--temp", "0", "--cache-disk", "0")
    with running:
        yield running


@pytest.fixture(scope="session")
def hollow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hollow")

    def model(shape, mix):
        path = folder / f"{shape}-{mix}.gguf"
        if not path.exists():
            subprocess.run([sys.executable, ROOT / "tools/synth_gguf.py", shape, mix, path, "--hollow"], check=True)
        return path

    return model


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HOME", str(tmp_path))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "LLAMA_CACHE"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
