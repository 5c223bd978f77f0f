"""Runs Quern on Mesa's drivers for Radeon and Arc cards that are not there, and compiles the shaders that it uses.

scripts/check-drivers unpacks the drivers and builds the parts from tools/drivers.
"""

import hashlib
import json
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from listings import Report, count_instructions

ROOT = Path(__file__).resolve().parents[1]
RADEONS = ("gfx1201", "navi31", "strix1", "navi21", "vega20")
ARCS = {"b70": "e223", "b580": "e20b", "a770": "56a0"}
LIBRARIES = "usr/lib/x86_64-linux-gnu"
PRODUCTS = ("bf16", "int8")
MOST_GENERATED_ROWS = 16
WARM_UP_ROWS = 128  # as warm_up in src/engine/engine.cpp


class Model(NamedTuple):
    path: Path
    drafter: Path | None = None


class Pipeline(NamedTuple):
    shader: str
    code: bytes
    subgroup: int
    constants: tuple[int, ...]

    def digest(self) -> str:
        return hashlib.sha256(self.code + repr((self.subgroup, self.constants)).encode()).hexdigest()[:12]


def stage_program(drivers: Path, build: Path, plugin: Path, folder: Path) -> Path:
    """Copies Quern there, for the drivers' newer C library, beside a form of the plug-in that loads no weights."""
    quern = Path(shutil.copy(build / "quern", folder))
    subprocess.run(["patchelf", "--set-interpreter", drivers / LIBRARIES / "ld-linux-x86-64.so.2", quern], check=True)
    wrapper = folder / "skip_weights.o"
    flags = "-std=c++20 -Wall -Wextra -Werror -fPIC -Isrc -c tools/drivers/skip_weights.cpp".split()
    subprocess.run(["ccache", "g++", *flags, "-o", wrapper], cwd=ROOT, check=True)
    subprocess.run(["g++", "-shared", wrapper, "-o", folder / plugin.name], check=True)
    return quern


def bench_command(quern: Path, device: str, model: Model, shape: int, rows: list[int], products: str) -> list[str]:
    """It prints a line for one row and for each larger count, with each of the comma-separated `products`."""
    command = [str(quern), "bench", "-m", str(model.path), "-dev", device, "--tile-shape", str(shape)]
    command += ["-ctk", "q8_0", "-ctv", "q8_0", "-t", "1", "-r", "1", "--no-warmup", "-o", "jsonl", "-p", "0"]
    command += ["--products", products, "--kv-copy", "on", "-ub", str(max(*rows, 256))]
    if model.drafter:
        # The test of one row then drafts whole rounds, with a shortened head.
        command += ["-md", str(model.drafter), "--spec-type", "draft-dflash", "--spec-draft-vocab", "1024"]
        command += ["--drafts", "7", "-n", "16"]
    else:
        command += ["-n", "1"]
    for count in sorted(set(rows) - {1}):
        command += ["--rows", str(count)] if count <= MOST_GENERATED_ROWS else ["-pg", f"{count},0"]
    return command


class Mesa:
    def __init__(self, drivers: Path, build: Path, scratch: Path) -> None:
        self.drivers = drivers
        self.libraries = drivers / LIBRARIES
        self.scratch = scratch
        self.plugin = build / "libquern-vulkan.so"
        self.shaders = {}
        for path in (build / "src/backends/vulkan").glob("*.inc"):
            words = [int(word, 16) for word in re.findall(r"0x\w+", path.read_text())]
            self.shaders[struct.pack(f"<{len(words)}I", *words)] = path.stem
        self.quern = stage_program(drivers, build, self.plugin, scratch)

    def environment(self, chip: str, *preloaded: Path) -> dict[str, str]:
        card = self.drivers / "xe_stand_in.so" if chip in ARCS else self.libraries / "libamdgpu_noop_drm_shim.so"
        driver = "intel" if chip in ARCS else "radeon"
        return {
            **({"STAND_IN_CARD": ARCS[chip]} if chip in ARCS else {"AMDGPU_GPU_ID": chip}),
            "LD_LIBRARY_PATH": str(self.libraries),
            "LD_PRELOAD": " ".join(map(str, (card, *preloaded))),
            "VK_DRIVER_FILES": f"{self.drivers}/usr/share/vulkan/icd.d/{driver}_icd.json",
            "XDG_CACHE_HOME": str(self.scratch),
            "QUERN_REAL_PLUGIN": str(self.plugin),
        }

    def pipelines(self, chip: str, model: Model, shape: int, rows: list[int]) -> dict[int, list[Pipeline]] | None:
        """What a step of each row count uses, or None if the chip has no such tile shape."""
        command = bench_command(self.quern, "Vulkan0", model, shape, [*rows, WARM_UP_ROWS], ",".join(PRODUCTS))
        environment = self.environment(chip, self.drivers / "list_pipelines.so")
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=600)
            if "has no tile shape" in done.stderr:
                return None
            if done.returncode != 0:
                raise SystemExit(f"quern failed on {chip} with status {done.returncode}:\n{done.stderr}")
            used = self.read_events(done.stdout.splitlines(), Path(folder))
        # The first test's list also has the engine's warm-up.
        used[1] = [pipeline for pipeline in used[1] if pipeline not in used[WARM_UP_ROWS]]
        return {count: used[count] for count in rows}

    def read_events(self, lines: Iterable[str], modules: Path) -> dict[int, list[Pipeline]]:
        """The lines of list_pipelines.c, and after each test that of quern bench."""
        created: dict[int, Pipeline] = {}
        bound: set[int] = set()
        used: dict[int, list[Pipeline]] = {}
        for event in map(json.loads, lines):
            if "created" in event:
                code = (modules / f"{event['module']}.spv").read_bytes()
                if code not in self.shaders:
                    raise SystemExit(f"{self.plugin} is older than the shaders beside it; build it again")
                pipeline = Pipeline(self.shaders[code], code, event["subgroup"], tuple(event["constants"]))
                created[event["created"]] = pipeline
            elif "bound" in event:
                bound.add(event["bound"])
            else:
                known = used.setdefault(event["n_prompt"] or event["n_rows"], [])
                known += [created[handle] for handle in sorted(bound) if created[handle] not in known]
                bound.clear()
        return used

    def reports(self, chip: str, pipelines: Iterable[Pipeline]) -> dict[Pipeline, Report]:
        """Listings are kept with the drivers, so only a shader that has changed is compiled again."""
        kept = self.drivers / "listings" / chip
        kept.mkdir(parents=True, exist_ok=True)
        listings = {pipeline: kept / f"{pipeline.shader}-{pipeline.digest()}.txt" for pipeline in pipelines}
        missing = {pipeline: path for pipeline, path in listings.items() if not path.exists()}
        if missing:
            print(f"{chip}: compiling {len(missing)} shaders", file=sys.stderr)
            self.compile(chip, missing)
        return {pipeline: read_listing(pipeline, path) for pipeline, path in listings.items()}

    def compile(self, chip: str, listings: dict[Pipeline, Path]) -> None:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            jobs = ""
            for pipeline, path in listings.items():
                Path(folder, f"{path.stem}.spv").write_bytes(pipeline.code)
                numbers = " ".join(map(str, (pipeline.subgroup, len(pipeline.constants), *pipeline.constants)))
                jobs += f"{path.name} {path.stem}.spv {numbers}\n"
            program = self.drivers / "compile_pipelines"
            done = subprocess.run(
                program, env=self.environment(chip), cwd=folder, input=jobs, capture_output=True, text=True
            )
            if done.returncode != 0:
                failed = [path.stem for path in listings.values() if not Path(folder, path.name).exists()][:1]
                raise SystemExit(f"the driver for {chip} failed on {failed}, status {done.returncode}:\n{done.stderr}")
            for path in listings.values():
                shutil.move(Path(folder, path.name), path)


def read_listing(pipeline: Pipeline, path: Path) -> Report:
    text = path.read_text(errors="replace")
    figures = {name: int(value) for name, value in re.findall(r"^# (.+): (\d+)$", text, re.M)}
    # The registers are those that are live at once. Both drivers give a shader more wherever that costs nothing.
    if "VGPRs" in figures:
        costs = figures["Pre-Sched VGPRs"], figures["Scratch size"], figures["Spilled VGPRs"]
    else:
        costs = figures["Max live registers"], figures["Scratch Memory Size"], figures["Spills"]
    # The constants before 8 describe the device.
    variant = f"{pipeline.constants[0]} threads: {' '.join(map(str, pipeline.constants[8:]))}"
    return Report(pipeline.shader, variant, *costs, count_instructions(text), str(path))
