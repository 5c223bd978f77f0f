"""Starts `quern serve` on a free port and talks to it, with the standard library alone."""

import http.client
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any


class Server:
    def __init__(self, program: Path, arguments: list[str], launcher: Sequence[str] = ()) -> None:
        self._log = tempfile.NamedTemporaryFile()
        self.process = subprocess.Popen([*launcher, program, "serve", "--port", "0", *arguments], stderr=self._log)
        while not (found := re.search(r"listening on (\S+:(\d+))\s", self.log())):
            if self.process.poll() is not None:
                raise RuntimeError(f"the server did not start: {self.log()}")
            time.sleep(0.02)
        self.url, self.port = found[1], int(found[2])

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None:
            self.process.terminate()
            if self.process.wait(timeout=120) != 0:
                raise RuntimeError(f"the server ended with {self.process.returncode}: {self.log()[-4000:]}")

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def open(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> http.client.HTTPResponse:
        """A GET without a body, and otherwise a POST of bytes or of JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, data, {"Connection": "close", **(headers or {})})
        return connection.getresponse()

    def request(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> tuple[int, Any]:
        with self.open(path, body, headers) as response:
            return response.status, json.load(response)

    def post(self, path: str, body: Any) -> Any:
        status, answer = self.request(path, body)
        if status != 200:
            raise RuntimeError(f"{path} answered {status}: {answer}")
        return answer

    def events(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        with self.open(path, {**body, "stream": True}) as response:
            yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
