#!/usr/bin/env python3
"""Measure the rows of docs/performance.md on synthetic models, and print them as its table.

    performance.py gpu build/quern /dev/shm --llama-bench PATH --bandwidth 3000 --tflops 798
    performance.py gpu-rows build/quern /dev/shm --mixes q4_0,q4_k_m
    performance.py gpu-families build/quern /dev/shm --llama-bench PATH --dev Vulkan0
    performance.py cpu build/quern /tmp --llama-bench PATH

The folder gets the models that it lacks: 45 GB for gpu, 15 GB for each of --mixes, 90 GB for gpu-types, 75 GB
for gpu-families, 4 GB for the CPU's. Needs numpy.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import synth_gguf as synth


class Model(NamedTuple):
    shape: str
    mix: str
    layers: int = 0
    vocab: int = 248320

    def label(self) -> str:
        return f"{'slice' if self.layers else self.shape.upper()} {self.mix.upper()}"

    def geometry(self) -> synth.Shape:
        return synth.SHAPES[self.shape]._replace(layers=self.layers or synth.SHAPES[self.shape].layers)

    def cost(self, result: dict[str, Any]) -> tuple[float, float]:
        """The bytes that a generated token reads, and the operations that a prompt token takes."""
        shape = self.geometry()
        weights, products = synth.token_costs(shape, self.mix, self.vocab)
        attended = shape.layers // 4 * synth.HEAD * (result["n_depth"] + result["n_prompt"] / 2)
        return weights + 2 * attended * shape.kv_heads * 34 / 32, products + 4 * attended * shape.heads


class Run(NamedTuple):
    model: Model
    shared_flags: str
    extra_flags: str = ""


Q4_0, Q4_K_M, Q3_K_S = (Model("27b", mix) for mix in ("q4_0", "q4_k_m", "q3_k_s"))
CPU_MODELS = [Model("0.8b", "q4_0"), *(Model("27b", mix, 4, 32768) for mix in ("q4_0", "q4_k_m", "q3_k_s"))]
# llama.cpp has no PQ2_0.
TABLE_MIXES = {mix for mix, form in synth.FORMATS.items() if 16 <= form.id <= 42}
RUNS = {
    "gpu": [
        Run(Q4_0, "-p 512,8192 -n 128", "--rows 4,8,16 --streams 1,8"),
        Run(Q4_0, "-p 0 -n 128", "--streams 16,32"),
        Run(Q4_K_M, "-p 8192 -n 128"),
        Run(Q3_K_S, "-p 8192 -n 128"),
        Run(Q4_0, "-p 4096 -n 64 -d 131072"),
        Run(Q4_0, "-p 8192 -n 0", "--products int8,fp8"),
        Run(Q4_0, "-p 4096 -n 0 -d 131072", "--products int8"),
        Run(Q4_0, "-p 8192 -n 0", "--products int8 --kernels portable"),
        Run(Q4_0, "-p 4096 -n 0 -d 65536", "--products int8 --kernels portable"),
        Run(Q4_0, "-p 8192 -n 0", "--products int8 -dev Vulkan0"),
        Run(Q4_0, "-p 4096 -n 0 -d 32768", "--products int8 -dev Vulkan0"),
        Run(Q4_0, "-p 8192 -n 128", "--kernels portable"),
        Run(Q3_K_S, "-p 8192 -n 128", "--kernels portable"),
        Run(Q4_0, "-p 8192 -n 128", "-dev Vulkan0"),
        Run(Q3_K_S, "-p 8192 -n 128", "-dev Vulkan0"),
        Run(Q4_0, "-p 32768 -n 0", "--spec-type none,draft-mtp"),
        Run(Q4_0, "-p 0 -n 64 -d 0,32768", "--spec-type none,draft-mtp --drafts 3"),
    ],
    "gpu-types": [
        *(Run(Model("27b", mix), "-p 8192 -n 128") for mix in ("q4_0", "iq4_xs", "mxfp4", "nvfp4", "pq2_0")),
        Run(Model("35b-a3b", "q4_k_m"), "-p 8192 -n 128 -ncmoe 0,40"),
    ],
    "cpu-types": [Run(Model("0.8b", mix, 8, 4096), "-p 256 -n 64") for mix in synth.FORMATS if mix in TABLE_MIXES],
    "cpu": [Run(model, "-p 512 -n 64", "--kernels best,portable --products bf16,int8") for model in CPU_MODELS],
}

FAMILIES = [Model(shape, "q4_k_m") for shape in ("gemma4-31b", "gemma4-26b-a4b", "nemotron-30b-a3b")]
FAMILIES += [Model("gpt-oss-20b", "mxfp4")]

# Powers of two, and both sides of each change of kernel or of block.
PROMPT_ROWS = "1,2,4,8,9,16,17,32,33,64,65,128,129,192,193,256,257,512,1024"
BACK_ENDS = {"CUDA": "-dev CUDA0", "shared kernels": "-dev CUDA0 --kernels portable", "Vulkan": "-dev Vulkan0"}


def write_models(models: set[Model], folder: Path) -> dict[Model, Path]:
    paths = {model: folder / f"{model.label().replace(' ', '-')}.gguf" for model in models}
    writers = []
    for model, path in paths.items():
        flags = ["--layers", str(model.layers), "--vocab", str(model.vocab)] if model.layers else []
        if not path.exists():
            command = [sys.executable, synth.__file__, model.shape, model.mix, str(path), *flags]
            writers.append(subprocess.Popen(command, stdout=sys.stderr))
    if any([writer.wait() for writer in writers]):
        raise SystemExit("a model could not be written")
    return paths


def bench(command: list[str]) -> dict[str, Any]:
    results = json.loads(subprocess.run([*command, "-o", "json"], stdout=subprocess.PIPE, check=True).stdout)
    return {test_name(result): result for result in results}


def test_name(result: dict[str, Any]) -> str:
    parts = [f"pp{result['n_prompt']}" if result["n_prompt"] else f"tg{result['n_gen']}"]
    parts += [f"at depth {result['n_depth']}"] * (result["n_depth"] > 0)
    parts += [f"{result[key]} {key[2:]}" for key in ("n_rows", "n_streams") if result.get(key, 1) > 1]
    parts += [result[key] for key in ("kernels", "products") if result.get(key) in ("portable", "int8", "fp8")]
    parts += ["experts on the CPU"] * (result.get("n_cpu_moe", 0) > 0)
    parts += ["Vulkan"] * result.get("devices", "").startswith("Vulkan")
    parts += ["MTP"] * (result.get("spec_type") == "draft-mtp")
    return ", ".join(parts)


def marked(milliseconds: list[float]) -> list[str]:
    """A cliff is a step that is over 10% slower than one with more rows."""
    return [
        f"{step:.1f}" + " (cliff)" * (step > 1.1 * min(milliseconds[index:])) for index, step in enumerate(milliseconds)
    ]


def print_row_sweep(quern: str, path: Path, repetitions: str) -> None:
    command = [quern, "bench", "-m", str(path), "-r", repetitions, *"-ctk q8_0 -ctv q8_0 --products bf16".split()]
    tests = ["-p", PROMPT_ROWS, *"-n 32 --rows 2,4,8,9,16,17,32,64".split()]
    columns: dict[str, list[str]] = {}
    for name, flags in BACK_ENDS.items():
        results = bench([*command, *tests, *flags.split()]).values()
        prompts = sorted((result["n_prompt"], result["avg_ts"]) for result in results if result["n_prompt"])
        generated = sorted((result["n_rows"], result["avg_ts"]) for result in results if not result["n_prompt"])
        columns["rows"] = [f"{rows} generated" for rows, _ in generated] + [f"{rows} prompt" for rows, _ in prompts]
        columns[name] = [
            cell for steps in (generated, prompts) for cell in marked([1e3 * rows / speed for rows, speed in steps])
        ]
    print(f"\nMilliseconds for one step of {path.stem}:\n")
    print("|", " | ".join(columns), "|\n|---|" + "--:|" * len(BACK_ENDS))
    for cells in zip(*columns.values(), strict=True):
        print("|", " | ".join(cells), "|", flush=True)


def print_families(arguments: argparse.Namespace) -> None:
    tests = ["pp16", "pp128", "pp512", "pp8192", "tg128"]
    print("| model |", " | ".join(tests), "|\n|---|" + "--:|" * len(tests))
    for model, path in sorted(write_models(set(FAMILIES), arguments.folder).items()):
        flags = ["-m", str(path), "-r", arguments.repetitions, *"-p 16,128,512,8192 -n 128".split()]
        choices = ["-dev", arguments.dev, *"--products bf16 --tile-shape".split(), arguments.tile_shape]
        ours = {name.split(",")[0]: run for name, run in bench([arguments.quern, "bench", *flags, *choices]).items()}
        cells = [f"{ours[test]['avg_ts']:,.0f}" for test in tests]
        if arguments.llama_bench:
            peer = bench([arguments.llama_bench, *flags, *"-fa 1 -b 8192 -ub 4096".split()])
            for index, test in enumerate(tests):
                theirs = peer[test]["avg_ts"]
                cells[index] += f" / {theirs:,.0f} = {ours[test]['avg_ts'] / theirs:.2f}"
        print(f"| {model.label()} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=[*RUNS, "gpu-rows", "gpu-families"])
    parser.add_argument("quern")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama-bench", help="the peer, to run beside Quern")
    parser.add_argument("--bandwidth", type=float, help="the memory's GB/s, for the share of the ceiling")
    parser.add_argument("--tflops", type=float, help="the same for products in bf16")
    parser.add_argument("--repetitions", default="3")
    parser.add_argument("--mixes", default="q4_0,q4_k_m,q3_k_s,iq4_xs", help="the 27B's types, for gpu-rows")
    parser.add_argument("--dev", default="CUDA0", help="Quern's device, for gpu-families; the peer has the same API")
    parser.add_argument("--tile-shape", default="0", help="for gpu-families")
    arguments = parser.parse_args()
    if arguments.device == "gpu-families":
        print_families(arguments)
        return
    if arguments.device == "gpu-rows":
        models = [Model("27b", mix) for mix in arguments.mixes.split(",")]
        written = write_models(set(models), arguments.folder)
        for model in models:
            print_row_sweep(arguments.quern, written[model], arguments.repetitions)
        return
    runs, gpu = RUNS[arguments.device], arguments.device.startswith("gpu")
    paths = write_models({run.model for run in runs}, arguments.folder)
    print("| model | test | tokens/s | llama.cpp | ratio | share of the ceiling |\n|---|---|--:|--:|--:|--:|")
    for run in runs:
        flags = ["-m", str(paths[run.model]), "-r", arguments.repetitions, *run.shared_flags.split()]
        flags += "-ctk q8_0 -ctv q8_0".split() if gpu else ["-ngl", "0"]
        peer_flags = "-fa 1 -b 8192 -ub".split() + ["4096" if gpu else "512"]
        peer = (
            bench([arguments.llama_bench, *flags, *peer_flags])
            if arguments.llama_bench and run.model.mix != "pq2_0"
            else {}
        )
        # Random weights would not pass the first load's comparison, so the products are named.
        flags += run.extra_flags.split() + ["--products", "bf16"] * ("--products" not in run.extra_flags)
        for name, result in bench([arguments.quern, "bench", *flags]).items():
            speed, single = result["avg_ts"], result["n_rows"] == result["n_streams"] == 1
            # The peer runs on one API, and a Vulkan row is compared only with its Vulkan.
            theirs = peer.get(re.sub(r", (portable|int8|fp8)", "", name), {}).get("avg_ts")
            read, operations = run.model.cost(result)
            rate, cost = (
                (arguments.tflops, operations / 1e12) if result["n_prompt"] else (arguments.bandwidth, read / 1e9)
            )
            comparable = single and not re.search("int8|fp8|MTP|CPU", name)
            share = f"{speed * cost / rate:.0%}" if rate and comparable else ""
            compared = f"{theirs:,.1f} | {speed / theirs:.2f}" if theirs else " | "
            print(f"| {run.model.label()} | {name} | {speed:,.1f} | {compared} | {share} |", flush=True)


if __name__ == "__main__":
    main()
