#!/usr/bin/env python3
"""Run clang-tidy on every source that has changed, with what it includes, since it last passed.

    tidy.py BUILD_FOLDER...

The shared GPU kernels are checked as the simulator compiles them. The few files that only a vendor's compiler reads
are left to their compilers' warnings, since the distribution's clang-tidy cannot read their headers.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONFIG = ROOT / ".clang-tidy"
PASSED = ROOT / ".cache/tidy"


def flags_by_source(builds: list[str]) -> dict[str, list[str]]:
    def kept(flag: str) -> bool:
        return flag.startswith(("-I", "-D", "-std", "-isystem"))

    sources: dict[str, list[str]] = {}
    covered: set[str] = set()
    for build in builds:
        for entry in json.loads((Path(build) / "compile_commands.json").read_text()):
            unit = entry["file"]
            # A unity build's unit covers the sources that it includes, and reads their headers once.
            members = set(re.findall(r'#include "(.+)"', Path(unit).read_text()) if "/Unity/" in unit else [unit])
            if "quern-cuda" not in entry["command"] and not members <= covered:
                covered |= members
                words = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
                sources[unit] = list(filter(kept, words))
    return sources


def check(source: str, flags: list[str]) -> bool:
    expanded = subprocess.run(["clang++", "-E", "-C", "-w", *flags, source], capture_output=True, check=True).stdout
    stamp = PASSED / hashlib.sha256(expanded + CONFIG.read_bytes()).hexdigest()
    if stamp.exists():
        return True
    result = subprocess.run(
        ["clang-tidy", "--quiet", f"--config-file={CONFIG}", source, "--", "-w", *flags], capture_output=True, text=True
    )
    if result.returncode == 0:
        stamp.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    PASSED.mkdir(parents=True, exist_ok=True)
    sources = flags_by_source(sys.argv[1:])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(check, sources, sources.values()))
    print(f"clang-tidy: {sum(results)} of {len(results)} units pass")
    return int(not all(results))


if __name__ == "__main__":
    raise SystemExit(main())
