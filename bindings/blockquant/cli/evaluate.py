"""Measure what a quantized model has lost, by running it and its source over a text.

It prints their sizes and perplexities, the KL divergence of DST's predictions from SRC's, and how
often they agree on the next token. It needs torch and transformers.
"""

import argparse
import dataclasses
import json
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from blockquant_spec._support.floats import FLOAT_TYPES

from ..quality import Evaluation, KindCost, Suggestion, evaluate
from . import options
from .plot import new_figure
from .text import byte_size, counted, printable, table, token_progress

JSON_VERSION = 1

# These arguments go to `evaluate` as they are, under the same names.
_PASSED_ON = ["source", "destination", "text", "weights_only", "context", "max_tokens", "dtype"]
_PASSED_ON += ["revision", "device", "threads"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="the original: a model folder or a hub name")
    parser.add_argument("destination", metavar="DST", help="the quantized model, likewise")
    parser.add_argument(
        "--text", required=True, metavar="FILE", help="UTF-8 text, of a few thousand tokens or more"
    )
    options.add_text_options(parser)
    parser.add_argument(
        "--layers",
        action="store_true",
        help="rank the kinds of layer by what each costs, and suggest --rule options",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="plot that as PNG, SVG or PDF; implies --layers"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--weights-only",
        action="store_true",
        help="leave layers' inputs as they are, even if DST declares that they are quantized",
    )
    parser.add_argument(
        "--dtype",
        choices=FLOAT_TYPES,
        help="the type to run in (default: float32 on the CPU, bfloat16 on a GPU)",
    )
    options.add_revision_option(parser)
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    options.add_thread_option(parser)
    options.add_progress_option(parser)


def run(args: argparse.Namespace) -> int:
    figure = args.plot and new_figure("--plot", args.plot)
    with token_progress(not args.no_progress) as progress:
        chosen = {name: getattr(args, name) for name in _PASSED_ON}
        result = evaluate(**chosen, layers=args.layers or bool(figure), progress=progress)
    print(_json(result, args) if args.json else _tables(result))
    if figure and result.layers:
        _plot(figure, args.plot, args.destination, result.layers)
    return 0


def _json(result: Evaluation, args: argparse.Namespace) -> str:
    names = {name: getattr(args, name) for name in ("source", "destination", "text")}
    figures = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in dataclasses.asdict(result).items()
    }
    return json.dumps({"version": JSON_VERSION, **names, **figures}, indent=2)


def _tables(result: Evaluation) -> str:
    formats = [f"{counted(count, 'layer')} of {name}" for name, count in result.formats.items()]
    rows = [
        ("", "SRC", "DST"),
        ("size", byte_size(result.source_bytes), byte_size(result.nbytes)),
        ("perplexity", f"{result.source_perplexity:.2f}", f"{result.perplexity:.2f}"),
        ("KL divergence, nats", "", _with_error(result.kl, result.kl_error)),
        ("same top token", "", f"{result.top1_agreement:.1%}"),
    ]
    inputs = "no layer's inputs were quantized"
    if result.rounded_inputs:
        inputs = f"the inputs of {result.rounded_inputs} were quantized too"
    lines = [
        table(rows, [1, 2]),
        "",
        f"DST has {', '.join(formats) or 'no quantized layer'}; {inputs}.",
        f"{result.tokens} tokens were scored, in windows of {result.context}, in {result.dtype}. "
        "+- is one standard error.",
        *(printable(f"Note: {note}") for note in result.notes),
    ]
    if result.layers and result.suggestion:
        lines += ["", _ranking(result.layers), "", _advice(result.suggestion)]
    return "\n".join(lines)


def _ranking(costs: Sequence[KindCost]) -> str:
    rows = [("kind", "layers", "format", "size", "KL alone", "share", "next recipe", "adds")]
    rows += [
        (
            " ".join(cost.patterns),
            str(cost.count),
            ", ".join(cost.formats),
            byte_size(cost.nbytes),
            _with_error(cost.kl, cost.kl_error),
            f"{cost.share:.0%}",
            cost.wider,
            byte_size(cost.added_bytes),
        )
        for cost in costs
    ]
    return table(rows, [1, 3, 4, 5, 7])


def _advice(suggestion: Suggestion) -> str:
    if not suggestion.rules:
        return "No kind of layer costs anything on this text."
    rules = (("--rule", f"{pattern}={recipe}") for pattern, recipe in suggestion.rules.items())
    return (
        f"To remove about {suggestion.share:.0%} of the divergence for "
        f"{byte_size(suggestion.added_bytes)} more, convert again with this before any other "
        f"rule:\n  {printable(' '.join(map(shlex.join, rules)))}"
    )


def _with_error(value: float, error: float) -> str:
    """Show the error to two digits, and the value to the same place."""
    places = min(max(1 - math.floor(math.log10(error)), 0), 8) if 0 < error < math.inf else 0
    return f"{value:.{places}f} +- {error:.{places}f}"


def _plot(figure: Any, path: Path, title: str, costs: Sequence[KindCost]) -> None:
    figure.set_size_inches(9, 1.5 + 0.5 * len(costs))
    axes, places = figure.subplots(), range(len(costs))
    errors = [cost.kl_error for cost in costs]
    bars = axes.barh(places, [cost.kl for cost in costs], xerr=errors, capsize=3)
    prices = [f"{cost.wider} adds {byte_size(cost.added_bytes)}" for cost in costs]
    axes.bar_label(bars, prices, padding=5, fontsize=9)
    # A name that holds dollar signs is text, not a formula.
    labels = [printable(" ".join(cost.patterns))[-60:] for cost in costs]
    axes.set_yticks(places, labels, parse_math=False)
    axes.set_title(f"Cost of each kind of layer: {printable(title)[-60:]}", parse_math=False)
    axes.set_xlabel("KL divergence if only this kind is quantized, in nats, with standard error")
    axes.margins(x=0.3)
    axes.set_xlim(left=0)
    axes.invert_yaxis()
    figure.savefig(path, dpi=120)
