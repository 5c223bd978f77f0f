"""Running the HIP plug-in's host code over tests/hip_stand_in, which takes the place of AMD's runtime."""

import os
import subprocess

# It computes nothing, so the first-load check would refuse it.
SHORT_RUN = ["run", "-dev", "HIP0", "--device-check", 0, "-c", 1024, "-p", "a b " * 100, "-n", 9, "--spec-type", "none"]


class StandIn:
    def __init__(self, command, folder, architecture):
        self.command = command
        self.folder = folder
        self.architecture = architecture
        self.report = []

    def quern(self, *arguments, **settings):
        path = self.folder / "report.txt"
        path.write_text("")
        settings = {"architecture": self.architecture, "report": path, **settings}
        variables = {f"STAND_IN_{name.upper()}": str(value) for name, value in settings.items()}
        environment = {**os.environ, "LD_LIBRARY_PATH": str(self.folder), **variables}
        command = list(map(str, [*self.command, *arguments]))
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        self.report = path.read_text().splitlines()
        assert [line for line in self.report if line.startswith("misuse")] == []
        return result

    def graphs(self):
        """The number of kernels in each graph that the last command launched."""
        return [int(line.split()[1]) for line in self.report if line.startswith("graph")]

    def kernels(self):
        """All that the last command launched, in graphs or not."""
        return self.report.count("kernel") + sum(self.graphs())
