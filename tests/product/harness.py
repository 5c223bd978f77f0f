"""Runs the built program as a user would."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

from serving import Server as AnyServer

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("QUERN_BUILD", ROOT / "build"))
QUERN = BUILD / "quern"
TINY = ROOT / "tests/fixtures/tiny-qwen35-q4_0.gguf"
MIXTURE = ROOT / "tests/fixtures/tiny-qwen35moe-q4_k_m.gguf"
EXPECTED = json.loads((ROOT / "tests/fixtures/expected.json").read_text())
GREETING = "Hello! I am a tiny test model."
READ_FILE = {
    "name": "read_file",
    "description": "Reads a file.",
    "parameters": {
        "type": "object",
        "properties": {"path": {"type": "string"}, "limit": {"type": "integer"}},
        "required": ["path"],
    },
}
WRITE_FILE = {
    "name": "write_file",
    "parameters": {
        "type": "object",
        "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
        "required": ["path", "content"],
    },
}
TOOLS = [{"type": "function", "function": READ_FILE}]


def quern(*arguments, **options):
    return subprocess.run([QUERN, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def error_line(*arguments):
    result = quern(*arguments)
    assert result.returncode == 1, result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


def wait_for(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    raise AssertionError("it did not happen")


def user(text):
    return {"role": "user", "content": text}


class ChatServer(AnyServer):
    def chat(self, messages, **fields):
        return self.post("/v1/chat/completions", {"messages": messages, **fields})


class Server(ChatServer):
    def __init__(self, *arguments, model=TINY):
        super().__init__(QUERN, [*(["-m", str(model)] if model else []), "-dev", "CPU", *map(str, arguments)])


def simulated_server(folder, model, *flags):
    """A copy of the program in `folder`, which runs the shared GPU kernels on a simulated RDNA 4 card."""
    # With its time, so that what one server remembers of the device holds for the next.
    shutil.copy2(BUILD / "libquern-simulator.so", folder / "libquern-hip.so")
    quickly = "-dev HIP-rdna4 -np 1 --device-check 0 --no-warmup --cache-disk 0".split()
    return ChatServer(shutil.copy(QUERN, folder / "quern"), list(map(str, ["-m", model, *quickly, *flags])))
