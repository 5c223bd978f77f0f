#!/usr/bin/env python3
"""Draw docs/rows.svg from the table of row counts in docs/performance.md. Needs matplotlib."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
PANELS = {"CUDA": ["CUDA", "shared kernels", "llama.cpp CUDA"], "Vulkan": ["Vulkan", "llama.cpp Vulkan"]}


def read_curves(page: str) -> dict[str, list[tuple[int, float]]]:
    """Each column's rows and milliseconds."""
    table = page[page.index("| prompt rows |") :].split("\n\n")[0].splitlines()
    names, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    return {
        name: [(int(line[0].replace(",", "")), float(line[column].split()[0])) for line in lines if line[column]]
        for column, name in enumerate(names[1:], 1)
    }


def main() -> None:
    curves = read_curves((DOCS / "performance.md").read_text(encoding="utf-8"))
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (api, names) in zip(figure.subplots(1, 2, sharey=True), PANELS.items(), strict=True):
        for name in names:
            is_peer = name.startswith("llama.cpp")
            style = {"color": "grey", "linestyle": "--"} if is_peer else {}
            axes.plot(
                *zip(*curves[name], strict=True), marker=".", label=name if is_peer else f"Quern, {name}", **style
            )
        axes.set_xscale("log", base=2)
        axes.set_yscale("log")
        axes.set(title=api, xlabel="prompt rows", ylabel="ms for one step")
        axes.set_yticks([5, 10, 20, 50, 100, 200])
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "quern"}):
        figure.savefig(DOCS / "rows.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
