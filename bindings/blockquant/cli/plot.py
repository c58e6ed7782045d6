"""The plot of `blockquant report`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .text import printable

_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_LABELS = 80


def new_figure(option: str, path: Path) -> Any:
    """Check a plot's path and make its figure, before the work starts, so a slip costs no time."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{option} is {path}; expected a name ending in {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{option} is {path}, but {path.parent} is not a writable folder")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError(f"{option} needs matplotlib: pip install matplotlib") from None
    return Figure(layout="constrained")


def plot_errors(
    figure: Any, path: Path, title: str, layers: Sequence[str], snr: Mapping[str, Sequence[float]]
) -> None:
    """Plot the layers down the page, so their names can be read. Exact ones get no mark.

    Each recipe has a panel and a scale of its own, since recipes differ far more than layers do.
    """
    labelled = range(0, len(layers), -(-len(layers) // _MAX_LABELS))
    labels = [printable(layers[index].removesuffix(".weight"))[-60:] for index in labelled]
    figure.set_size_inches(4 + 2.5 * max(len(snr), 2), 2 + 0.17 * len(labels))
    (panels,) = figure.subplots(ncols=len(snr), sharey=True, squeeze=False)
    for number, (axes, (recipe, values)) in enumerate(zip(panels, snr.items(), strict=True)):
        errors = [100 * 10 ** (-value / 20) or float("nan") for value in values]
        axes.plot(errors, range(len(layers)), "o", markersize=4, color=f"C{number}")
        axes.set_title(recipe, fontsize=10)
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.locator_params(axis="x", nbins=4)
        axes.grid(alpha=0.3)
    # A name that holds dollar signs is text, not a formula.
    panels[0].set_yticks(labelled, labels, fontsize=8, parse_math=False)
    panels[0].set_ylim(len(layers) - 0.5, -0.5)
    figure.suptitle(f"Error per layer: {printable(title)[-60:]}", parse_math=False)
    figure.supxlabel("RMS error, % of the layer's RMS weight", fontsize=10)
    figure.savefig(path, dpi=120)
