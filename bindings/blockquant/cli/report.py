"""Quantize a model's weight matrices, and print the error, size and speed of each recipe.

It also says what `convert` would write. The kernels' bytes are checked against the spec. The exit
status is 1 if any differ, or if a matrix holds NaN or Inf.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from blockquant_spec import recipe

from .._io.tensor_files import FLOAT_DTYPES, StoredTensor
from ..checkpoints import CheckpointError
from ..checkpoints.dialects import split_off_quantized
from ..checkpoints.layers import is_finite
from ..checkpoints.patterns import Patterns
from ..checkpoints.sources import Checkpoint, open_checkpoint
from ..dispatch import get_threads, open_device
from . import options
from .forecast import forecast, forecast_table
from .measurement import MatrixBenchmark, Measurement, total
from .plot import new_figure, plot_errors
from .text import byte_size, counted, natural_order, printable, progress_bar, table

DEFAULT_RECIPES = ("nvfp4", "mxfp4", "mxfp8")
JSON_VERSION = 1

_LISTED_WHOLE, _WORST = 20, 10  # Of more matrices than the first, only the second are listed.


class Matrix(NamedTuple):
    name: str
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[], NDArray[Any]]
    file: str


class Layer(NamedTuple):
    matrix: Matrix
    dtype: str
    by_recipe: dict[str, Measurement]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?", metavar="MODEL", help=options.MODEL_HELP)
    source.add_argument("--demo", action="store_true", help="use built-in matrices instead")
    parser.add_argument(
        "--recipe",
        action="append",
        metavar="NAME",
        help=f"a recipe to try; repeatable (default: {', '.join(DEFAULT_RECIPES)})",
    )
    parser.add_argument(
        "--check-all", action="store_true", help="check every row against the spec, not a sample"
    )
    parser.add_argument(
        "--all-layers", action="store_true", help="list every matrix in order, not only the worst"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="plot the error per layer, as PNG, SVG or PDF"
    )
    options.add_revision_option(parser)
    options.add_pattern_options(parser)
    options.add_device_options(parser)


def run(args: argparse.Namespace) -> int:
    recipes = [recipe(name) for name in dict.fromkeys(args.recipe or DEFAULT_RECIPES)]
    figure = new_figure("--plot", args.plot) if args.plot else None
    device = open_device(args.device, args.framework)
    title = "built-in data" if args.demo else args.model
    patterns = Patterns(args.include, args.exclude)
    checkpoint = None if args.demo else open_checkpoint(args.model, args.revision)
    matrices = _chosen_matrices(checkpoint, patterns, title)

    layers, non_finite = [], []
    with progress_bar(sum(matrix.nbytes for matrix in matrices), not args.no_progress) as bar:
        for matrix in matrices:
            x = matrix.read().reshape(-1, matrix.shape[-1])
            if is_finite(x):
                benchmark = MatrixBenchmark(x, device, args.threads)
                results = {
                    chosen.name: benchmark.measure(chosen, args.check_all) for chosen in recipes
                }
                layers.append(Layer(matrix, x.dtype.name, results))
                del benchmark
            else:
                non_finite.append(matrix)
            bar.update(matrix.nbytes)
    for matrix in non_finite:
        line = f"blockquant report: {matrix.file}: {matrix.name} holds NaN or Inf, and is left out"
        print(printable(line), file=sys.stderr)
    if not layers:
        return 1

    totals = {
        name: total([layer.by_recipe[name] for layer in layers]) for name in layers[0].by_recipe
    }
    threads = (args.threads or get_threads()) if device.name == "cpu" else None
    forecasts = {}
    if checkpoint:
        forecasts = {n: forecast(checkpoint, n, args.include, args.exclude) for n in totals}
        checkpoint.check_is_unchanged()
    if args.json:
        run_fields = {"model": title, "device": device.name, "threads": threads}
        run_fields["convert"] = {name: result._asdict() for name, result in forecasts.items()}
        print(
            json.dumps(_document(run_fields, layers, totals, non_finite), indent=2, allow_nan=False)
        )
    else:
        where = device.name if threads is None else f"the CPU, {counted(threads, 'thread')}"
        parts = [_summary(title, where, layers, totals), forecast_table(forecasts)]
        print("\n\n".join(filter(None, [*parts, _layer_table(layers, args.all_layers)])))
    if figure is not None:
        snr = {name: [layer.by_recipe[name].snr_db for layer in layers] for name in totals}
        plot_errors(figure, args.plot, title, [layer.matrix.name for layer in layers], snr)
    return 0 if not non_finite and all(measured.matches_spec for measured in totals.values()) else 1


def _chosen_matrices(checkpoint: Checkpoint | None, patterns: Patterns, title: str) -> list[Matrix]:
    coded = 0
    if checkpoint is None:
        matrices = _built_in_matrices()
    else:
        coded, dense = split_off_quantized(checkpoint)
        tensors = filter(_is_matrix, dense)
        matrices = [Matrix(t.name, t.shape, t.nbytes, t.read, str(t.path)) for t in tensors]
        matrices.sort(key=lambda matrix: natural_order(matrix.name))
    if not matrices:
        raise CheckpointError(f"{title} has no float32, bfloat16 or float16 matrix")
    patterns.check_each_matches([matrix.name for matrix in matrices])
    matrices = [matrix for matrix in matrices if patterns.refusal(matrix.name) is None]
    if not matrices:
        raise ValueError(f"the patterns leave none of the matrices of {title}")
    if coded:
        line = f"blockquant report: {title}: left out {counted(coded, 'quantized weight')}"
        print(printable(line), file=sys.stderr)
    return matrices


def _is_matrix(tensor: StoredTensor) -> bool:
    is_stack = len(tensor.shape) == 3 and "experts" in tensor.name
    has_values = tensor.dtype in FLOAT_DTYPES and tensor.nbytes > 0
    return has_values and (len(tensor.shape) == 2 or is_stack)


def _built_in_matrices() -> list[Matrix]:
    """Draw matrices from four distributions, which tell the formats apart."""
    shape = (2048, 4096)
    random = np.random.default_rng(0)

    def normal() -> NDArray[Any]:
        return random.standard_normal(shape, np.float32)

    draws = {
        "normal": normal(),
        "uniform": random.random(shape, np.float32) * 2 - 1,
        "heavy_tails": normal() * np.exp(normal() / 2),
        "outlier_columns": normal() * np.where(np.arange(shape[1]) % 100, 1, 30).astype("f4"),
    }
    weights = {name: (x * 0.02).astype(ml_dtypes.bfloat16) for name, x in draws.items()}
    return [Matrix(name, shape, x.nbytes, x.view, "") for name, x in weights.items()]


def _layer_table(layers: list[Layer], in_full: bool) -> str:
    """List the matrices in order, or else the worst first, and always those whose bytes differ."""
    recipes, heading = list(layers[0].by_recipe), "Every matrix:"
    if not in_full:

        def differs(layer: Layer) -> bool:
            return not all(measured.matches_spec for measured in layer.by_recipe.values())

        def rank(layer: Layer) -> tuple[bool, float]:
            snr_db = layer.by_recipe[recipes[0]].snr_db
            return not differs(layer), -math.inf if math.isnan(snr_db) else snr_db

        layers, heading = (
            sorted(layers, key=rank),
            f"Every matrix, the worst in {recipes[0]} first:",
        )
        if len(layers) > _LISTED_WHOLE:
            layers = layers[: max(_WORST, sum(map(differs, layers)))]
            heading = f"The {len(layers)} worst in {recipes[0]} (--all-layers lists every matrix):"
    per_layer = [("matrix", "shape", "dtype", *(f"{name} dB" for name in recipes))]
    for matrix, dtype, by_recipe in layers:
        cells = (
            f"{'' if measured.matches_spec else 'DIFFERS '}{measured.snr_db:.2f}"
            for measured in by_recipe.values()
        )
        per_layer.append((matrix.name, " x ".join(map(str, matrix.shape)), dtype, *cells))
    return f"{heading}\n{table(per_layer, range(3, 3 + len(recipes)))}"


def _summary(title: str, where: str, layers: list[Layer], totals: dict[str, Measurement]) -> str:
    per_recipe = [("recipe", "SNR dB", "size", "bits/weight", "GB/s", "kernel", "against the spec")]
    for name, measured in totals.items():
        size, bits = byte_size(measured.output_bytes), 8 * measured.output_bytes / measured.elements
        figures = f"{measured.snr_db:.2f}", size, f"{bits:.2f}", f"{measured.gb_per_s:.1f}"
        rows = counted(measured.checked_rows, "row")
        verdict = f"same bytes in {rows}" if measured.matches_spec else "BYTES DIFFER"
        per_recipe.append((name, *figures, measured.kernel, verdict))
    size = byte_size(sum(layer.matrix.nbytes for layer in layers))
    heading = f"{title}: {counted(len(layers), 'matrix', 'matrices')}, {size}, on {where}"
    return f"{printable(heading)}\n\n{table(per_recipe, range(1, 5))}"


def _document(
    run_fields: dict[str, Any],
    layers: list[Layer],
    totals: dict[str, Measurement],
    non_finite: list[Matrix],
) -> dict[str, Any]:
    return {
        "version": JSON_VERSION,
        **run_fields,
        "recipes": {name: _figures(measured) for name, measured in totals.items()},
        "layers": [
            {
                "name": matrix.name,
                "shape": matrix.shape,
                "dtype": dtype,
                "recipes": {name: _figures(measured) for name, measured in by_recipe.items()},
            }
            for matrix, dtype, by_recipe in layers
        ],
        "non_finite": [matrix.name for matrix in non_finite],
    }


def _figures(measured: Measurement) -> dict[str, Any]:
    names = ("input_bytes", "output_bytes", "gb_per_s", "kernel", "checked_rows", "matches_spec")
    snr_db = measured.snr_db if math.isfinite(measured.snr_db) else None
    return {"snr_db": snr_db} | {name: getattr(measured, name) for name in names}
