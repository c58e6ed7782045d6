"""The picture of `blockquant explain --map`."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockquant_spec import Report

_MAX_CELLS = 256  # along an axis, so that a single wrong block still fills some pixels
_LEGEND = {
    "equal": "#f0f0f0",
    "codes differ": "#0072b2",
    "scale differs": "#e69f00",
    "both differ": "#9b1d20",
}


def plot_mismatches(figure: Any, path: Path, report: Report) -> None:
    """Draw one cell for each block, or for several, placed as the blocks are in x."""
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    case, geometry, mismatches = report.map
    cells = (mismatches.codes > 0).view(np.uint8) | mismatches.scales.view(np.uint8) << 1
    sizes = [1, geometry.recipe.block]
    if geometry.direction != "row":
        cells, sizes = cells.T, sizes[::-1]
    for axis in (0, 1):
        cells, merged = _pooled(cells, axis)
        sizes[axis] *= merged

    figure.set_size_inches(9, 8)
    axes = figure.subplots()
    axes.imshow(
        cells,
        cmap=ListedColormap(list(_LEGEND.values())),
        vmin=0,
        vmax=len(_LEGEND) - 1,
        extent=(0, cells.shape[1] * sizes[1], cells.shape[0] * sizes[0], 0),
        aspect="auto",
        interpolation="nearest",
    )
    axes.set(xlim=(0, geometry.cols), ylim=(geometry.rows, 0), xlabel="column", ylabel="row")
    axes.spines[:].set_position(("outward", 4))  # or the frame would hide a last row
    for ticks in (axes.xaxis, axes.yaxis):
        ticks.set_major_locator(MaxNLocator(integer=True))
    kind = "unexplained " if "unexplained" in report.differences else ""
    axes.set_title(
        f"{case[-50:]}: {int(mismatches.blocks.sum()):,} of {mismatches.codes.size:,} blocks "
        f"have {kind}differences from {report.nearest}\n"
        f"(a cell is {sizes[0]} x {sizes[1]} elements)",
        fontsize=10,
        pad=12,
        parse_math=False,
    )
    patches = [Patch(color=color, label=label) for label, color in _LEGEND.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=len(patches))
    figure.savefig(path, dpi=120)


def _pooled(cells: NDArray[Any], axis: int) -> tuple[NDArray[Any], int]:
    merged = -(-cells.shape[axis] // _MAX_CELLS)
    starts = np.arange(0, cells.shape[axis], merged)
    return np.bitwise_or.reduceat(cells, starts, axis=axis), merged
