#!/usr/bin/env python3
"""Report each kernel's registers, scratch, spills and instructions on AMD's and Intel's compilers.

It fails on scratch or spills, and on a hot loop that is 10% longer than the one in driver_counts.json.
Run it as scripts/check-drivers, which brings the drivers. The chip "hip" stands for the HIP plug-in's listings, and
"sycl" for what Intel's compute runtime makes of the SYCL plug-in on a B70 and a B580. "hip-loops" and "sycl-loops"
are attention and the GEMM for one type at a time.

    scripts/check-drivers                                       # everything
    scripts/check-drivers --chips b70 --models 27b-q4_k_m --rows 128 --kernels gemm -v
    scripts/check-drivers --record                              # accept today's counts
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import measured_loops
from check_kernels import Kernel, hip_kernels
from level_zero import TARGETS, TILE_SHAPES, LevelZero
from listings import Counts, Report, count_instructions, count_usual_turn
from mesa_drivers import ARCS, PRODUCTS, RADEONS, Mesa, Model

TOOLS = Path(__file__).resolve().parent
RECORD = TOOLS / "driver_counts.json"
VULKAN_CHIPS = [*RADEONS, *ARCS]
CHIPS = [*VULKAN_CHIPS, "hip", "sycl", "hip-loops", "sycl-loops"]
MODELS = ["27b-q4_k_m", "27b-q3_k_s", "27b-pq2_0", "35b-a3b-q4_k_m"]
# These have kernels of their own. With wider weights, Flash-Next would not fit the memory of Mesa's shim.
OTHER_MODELS = ["nemotron-4b-q4_k_m", "nemotron-30b-a3b-q4_k_m", "flash-next-pq2_0", "27b-q4_k_m+dflash2"]
# Those models would only compile these shaders again at other widths, which takes minutes for each chip.
PRODUCT_SHADERS = re.compile("matvec|gemm|int8")
MOST_GROWTH = 1.1
ROLLED_ADVICE = b"its kernels were built for tests on a CPU"  # as in src/backends/sycl/runtime.cpp

# For each case and kernel, the hot loops of its variants, shortest first.
HotLoops = dict[str, dict[str, list[int]]]


class Case(NamedTuple):
    """A step of one model on one chip, or all that HIP or SYCL has for one target."""

    name: str
    reports: list[Report]


def write_model(name: str, folder: Path) -> Model:
    shape_and_mix, _, drafter = name.partition("+")

    def write(path: Path, *flags: str) -> Path:
        small = ["--layers", "4", "--vocab", "4096", "--hollow"]
        command = [sys.executable, str(TOOLS / "synth_gguf.py"), *shape_and_mix.rsplit("-", 1), str(path), *small]
        subprocess.run([*command, *flags], stdout=subprocess.DEVNULL, check=True)
        return path

    return Model(write(folder / f"{name}.gguf"), write(folder / f"{name}.drafter", f"--{drafter}") if drafter else None)


def vulkan_cases(mesa: Mesa, chip: str, models: list[Model], args: argparse.Namespace) -> list[Case]:
    steps = {}
    for model in models:
        name = model.path.stem
        for shape in args.shapes or itertools.count():
            if (used := mesa.pipelines(chip, model, shape, args.rows)) is None:
                break
            for rows, pipelines in used.items():
                steps[name, rows, shape] = [
                    pipeline
                    for pipeline in pipelines
                    if re.search(args.kernels, pipeline.shader)
                    and not (name in OTHER_MODELS and PRODUCT_SHADERS.match(pipeline.shader))
                ]
    reports = mesa.reports(chip, itertools.chain(*steps.values()))
    cases = []
    for (name, rows, shape), pipelines in steps.items():
        first_shape = steps.get((name, rows, 0), []) if shape > 0 else []
        new_reports = [reports[pipeline] for pipeline in pipelines if pipeline not in first_shape]
        cases.append(Case(f"{chip}, {name}, rows {rows}, shape {shape}", new_reports))
    return cases


def cases_by_target(
    name: str, kernels: Iterable[Kernel], pattern: str, count: Callable[[str], Counts] = count_instructions
) -> list[Case]:
    cases: dict[str, Case] = {}
    for kernel in kernels:
        if re.search(pattern, kernel.name):
            costs = kernel.registers, kernel.scratch_bytes, kernel.spills
            case = cases.setdefault(kernel.target, Case(f"{name}, {kernel.target}", []))
            case.reports.append(Report(kernel.name, "", *costs, count(kernel.code), ""))
    return list(cases.values())


def sycl_kernels(card: str, models: list[Model], args: argparse.Namespace) -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        runtime = LevelZero(card, args.toolchains / "drivers", args.build, args.sycl_plugin, Path(folder))
        for model, shape, products in itertools.product(models, args.shapes or TILE_SHAPES, PRODUCTS):
            runtime.run(model, shape, args.rows, products)
        return runtime.kernels()


def gather(args: argparse.Namespace, folder: Path) -> list[Case]:
    cases: list[Case] = []
    chips = [chip for chip in args.chips if chip in VULKAN_CHIPS]
    models = [write_model(name, folder) for name in args.models] if chips or "sycl" in args.chips else []
    if chips:
        mesa = Mesa(args.toolchains / "drivers", args.build, folder)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            cases += itertools.chain(*pool.map(lambda chip: vulkan_cases(mesa, chip, models, args), chips))
    rocm = args.toolchains / "hip"
    if "hip" in args.chips:
        cases += cases_by_target("hip", hip_kernels(str(args.build / "libquern-hip.so"), f"{rocm}/bin"), args.kernels)
    if "sycl" in args.chips:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            compiled = pool.map(lambda card: sycl_kernels(card, models, args), TARGETS)
            cases += cases_by_target("sycl", itertools.chain(*compiled), args.kernels)
    if "hip-loops" in args.chips:
        cases += cases_by_target("hip-loops", measured_loops.on_radeon(rocm, folder), args.kernels, count_usual_turn)
    if "sycl-loops" in args.chips:
        kernels = measured_loops.on_arc(args.toolchains / "sycl")
        cases += cases_by_target("sycl-loops", kernels, args.kernels, count_usual_turn)
    return [case for case in cases if case.reports]


def hot_loops(case: Case) -> dict[str, list[int]]:
    loops: dict[str, list[int]] = {}
    for report in sorted(case.reports, key=lambda report: (report.kernel, report.counts.hot_loop)):
        loops.setdefault(report.kernel, []).append(report.counts.hot_loop)
    return loops


def spills_of(case: Case) -> Iterator[str]:
    for report in case.reports:
        if report.scratch_bytes or report.spills:
            yield f"{case.name}: {report.kernel} has {report.scratch_bytes} bytes of scratch and {report.spills} spills"


def growth_of(case: Case, recorded: HotLoops) -> Iterator[str]:
    if case.name not in recorded:
        yield f"{case.name}: no counts are recorded"
        return
    for kernel, loops in hot_loops(case).items():
        before = recorded[case.name].get(kernel, [])
        if len(before) != len(loops):
            yield f"{case.name}: {kernel} has {len(loops)} variants, and {len(before)} are recorded"
            continue
        for old, new in zip(before, loops, strict=True):
            if new >= MOST_GROWTH * old:
                yield f"{case.name}: a hot loop of {kernel} has grown from {old} instructions to {new}"


def print_table(cases: list[Case], verbose: bool) -> None:
    for case in cases:
        print(f"\n{case.name}\nregisters scratch spills instructions hot loop products ratio")
        for report in case.reports:
            total, hot_loop, products, overhead = report.counts
            figures = (
                f"{report.registers:9} {report.scratch_bytes:7} {report.spills:6} {total:12} {hot_loop:8} {products:8}"
            )
            others = hot_loop - products
            ratio = f"{others / products:5.1f}" if products else ""
            ratio += f" ({(others - overhead) / products:.1f})" if overhead else ""
            print(figures, f"{ratio:12}", report.kernel, *([report.variant, report.listing] if verbose else []))


def save(recorded: HotLoops) -> None:
    lines = [f"{json.dumps(name)}: {json.dumps(loops)}" for name, loops in sorted(recorded.items())]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--toolchains", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--build", type=lambda path: Path(path).resolve(), default=TOOLS.parent / "build")
    parser.add_argument("--sycl-plugin", type=lambda path: Path(path).resolve(), help="default: the build's")
    parser.add_argument("--chips", nargs="+", type=str.lower, choices=CHIPS, default=CHIPS)
    parser.add_argument(
        "--models", nargs="+", type=str.lower, default=MODELS + OTHER_MODELS, help="synth_gguf.py's SHAPE-MIX[+dflash2]"
    )
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 128, 2048], help="up to 16 are generated rows")
    parser.add_argument("--shapes", nargs="+", type=int, help="tile shapes; default: all that each chip has")
    parser.add_argument("--kernels", default="", help="only those whose names match this pattern")
    parser.add_argument("--record", action="store_true", help="renew the recorded counts of what is run")
    parser.add_argument("-v", "--verbose", action="store_true", help="also each shader's constants and assembly file")
    args = parser.parse_args()
    args.sycl_plugin = args.sycl_plugin or args.build / "libquern-sycl.so"
    plugins = dict.fromkeys(VULKAN_CHIPS, args.build / "libquern-vulkan.so")
    plugins |= {"hip": args.build / "libquern-hip.so", "sycl": args.sycl_plugin}
    for path in (path for chip in args.chips if chip in plugins for path in (args.build / "quern", plugins[chip])):
        if not path.exists():
            parser.error(f"there is no {path}; build it, or name other --chips")
    if "sycl" in args.chips and ROLLED_ADVICE in args.sycl_plugin.read_bytes():
        parser.error(f"{args.sycl_plugin} was built with QUERN_SYCL_ROLLED; name another with --sycl-plugin")
    return args


def main() -> int:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        cases = gather(args, Path(folder))
    print_table(cases, args.verbose)
    recorded: HotLoops = json.loads(RECORD.read_text())
    grown = [fault for case in cases for fault in growth_of(case, recorded)]
    spilled = [fault for case in cases for fault in spills_of(case)]
    print("", *grown, *spilled, sep="\n")
    if args.record:
        for case in cases:
            recorded[case.name] = (recorded.get(case.name, {}) if args.kernels else {}) | hot_loops(case)
        save(recorded)
    elif grown:
        print("If these counts are meant, run the same command with --record.")
    print(f"{sum(len(case.reports) for case in cases)} kernels in {len(cases)} cases; {len(spilled)} spill")
    return int(not cases or bool(spilled) or (bool(grown) and not args.record))


if __name__ == "__main__":
    raise SystemExit(main())
