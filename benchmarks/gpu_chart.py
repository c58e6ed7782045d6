"""Draws the README's chart: the time of one layer's product by its rows, beside cuBLAS.

    python benchmarks/gpu_chart.py docs/matmul-speed.svg

It needs a GPU and the plot extra. The times are taken as gpu_matmul.py takes them.
"""

import argparse
from pathlib import Path

import matplotlib
import torch
from matplotlib.figure import Figure

from gpu_matmul import time_weights

N, K = 14336, 4096
ROWS = [1, 2, 4, 8, 16, 32, 64, 128, 256]
LINES = {
    "cuBLAS": ("bfloat16, cuBLAS", "#707070"),
    "mxfp8": ("MXFP8, blockquant", "#d55e00"),
    "nvfp4": ("NVFP4, blockquant", "#0072b2"),
}


def draw(times: dict[str, list[float]], card: str, path: Path) -> None:
    figure = Figure(figsize=(6.4, 2.9), layout="constrained")
    axes = figure.subplots()
    for name, (label, colour) in LINES.items():
        axes.plot(ROWS, times[name], "o-", color=colour, markersize=4)
        first = times[name][0]
        axes.annotate(
            f"{label}: {first:.0f} us",
            (ROWS[0], first),
            (0, -13 if name == "nvfp4" else 6),
            textcoords="offset points",
            color=colour,
        )
    axes.set_xscale("log", base=2)
    axes.set_xticks(ROWS, [str(rows) for rows in ROWS])
    axes.set(xlabel="Tokens, in bfloat16", ylabel="Microseconds", ylim=(0, None))
    axes.set_title(f"A {N} x {K} layer on an {card}; lower is faster", loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "blockquant"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", type=Path, help="an .svg or .png file")
    path = parser.parse_args().path
    if not torch.cuda.is_available():
        return print("There is no GPU to time.")
    times = {name: time_weights(name, N, K, ROWS, torch.bfloat16) for name in LINES}
    for name, figures in times.items():
        print(name, *(f"{figure:.1f}" for figure in figures))
    draw(times, torch.cuda.get_device_name(), path)


if __name__ == "__main__":
    main()
