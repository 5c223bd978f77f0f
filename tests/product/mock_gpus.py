"""A copy of the program with mock GPUs beside it. tests/doctor/mock_gpu/plugin.cpp says what they can be told."""

import json
import re
import shutil
import subprocess

from harness import BUILD, QUERN, TINY
from serving import Server

NARROW, WIDE, ATTENTION, DELTA_NET = range(4)


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.program = shutil.copy(QUERN, folder / "quern")

    def plug_in(self, name, bus_address="ffff:01:00.0", **behaviour):
        """Doing so again is an upgrade, after which no verdict holds."""
        plugin = self.folder / f"libquern-{re.match('[A-Za-z]+', name)[0].lower()}.so"
        shutil.copy(BUILD / "libquern-mock-gpu.so", plugin)
        plugin.with_suffix(".so.json").write_text(json.dumps({"name": name, "bus_address": bus_address, **behaviour}))

    def quern(self, *arguments):
        return subprocess.run([self.program, *map(str, arguments)], capture_output=True, text=True, timeout=900)

    def greet(self, *flags, model=TINY):
        return self.quern("run", "-m", model, "-p", "Hello", "--temp", 0, "-c", 2048, "-n", 40, "-ub", 128, *flags)

    def serve(self, *flags, model=TINY):
        return Server(self.program, list(map(str, ["-m", model, "-c", 2048, "-ub", 128, "--temp", 0, *flags])))
