"""Quantize a checkpoint, repack it in another dialect, or decode it.

A dense SRC is quantized. A quantized SRC keeps its codes where the new format can hold them, and
is otherwise rounded again, or with `--to dense` decoded.
Under torchrun, the ranks divide the shards among them.
"""

import argparse
import os
import re
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from blockquant_spec._support.floats import FLOAT_TYPES

from ..checkpoints import Conversion, convert
from ..checkpoints.choices import ACTIVATIONS, DEFAULT_TARGET, TARGETS
from ..checkpoints.ranks import launched_rank, process_group
from ..dispatch import get_threads
from . import options
from .text import byte_size, counted, natural_order, printable, progress_bar, table, token_progress

# These arguments go to `convert` as they are, under the same names.
_PASSED_ON = ["source", "destination", "to", "include", "exclude", "quantize_head", "activations"]
_PASSED_ON += ["dtype", "revision", "force", "device", "framework"]
_PASSED_ON += ["calibrate", "context", "max_tokens"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=options.MODEL_HELP)
    parser.add_argument(
        "destination", metavar="DST", help="a new folder, or for one file a new *.safetensors"
    )
    parser.add_argument(
        "--to", choices=TARGETS, default=DEFAULT_TARGET, help="the dialect (default: %(default)s)"
    )
    parser.add_argument(
        "--recipe",
        action="append",
        default=[],
        metavar="NAME",
        help="nvfp4, mxfp4, mxfp6_e2m3, mxfp8, fp8 or int4, computed as the dialect's own library "
        "does; or a full name such as mxfp4:ocp (default: SRC's format, else the dialect's first)",
    )
    parser.add_argument(
        "--rule",
        action="append",
        default=[],
        type=_rule,
        metavar="PATTERN=RECIPE",
        help="another recipe, or dense, for the weights that match; repeatable, and the first wins",
    )
    options.add_pattern_options(parser)
    parser.add_argument(
        "--quantize-head", action="store_true", help="quantize the output head too, if it is untied"
    )
    parser.add_argument(
        "--activations",
        choices=ACTIVATIONS,
        help="declare that loaders quantize inputs too: dynamic for MX and FP8 layers, or static "
        "for NVFP4 layers as well, with the scales that --calibrate finds",
    )
    parser.add_argument(
        "--calibrate",
        metavar="TEXT",
        help="run the model over a text file, so that a recipe such as nvfp4:search spares the "
        "inputs that matter most; needs torch and transformers",
    )
    options.add_text_options(parser)
    parser.add_argument(
        "--dtype", choices=FLOAT_TYPES, help="for --to dense (default: the config's, else bfloat16)"
    )
    options.add_revision_option(parser)
    parser.add_argument("--force", action="store_true", help="replace DST if it is a checkpoint")
    options.add_device_options(parser)


def _rule(text: str) -> tuple[str, str]:
    pattern, _, recipe = text.rpartition("=")
    if not (pattern and recipe):
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=RECIPE, as in down_proj=mxfp8")
    return pattern, recipe


def run(args: argparse.Namespace) -> int:
    rank = launched_rank()
    start = time.perf_counter()
    try:
        result = _convert(args, rank)
    except (ValueError, OSError):
        if rank:  # Every rank has the error, and the first prints it.
            return 2
        raise
    if not rank:
        print(_summary(result, args, time.perf_counter() - start))
    return 0


def _convert(args: argparse.Namespace, rank: int | None) -> Conversion:
    with ExitStack() as stack:
        threads = args.threads
        if rank is not None:
            stack.enter_context(process_group())
            threads = threads or max(get_threads() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
        stack.enter_context(_tidy_exit_on_signals())
        bars: list[Any] = []

        def progress(written: int, total: int) -> None:
            if not bars:
                bars.append(stack.enter_context(progress_bar(total, shown=True)))
            bars[0].update(written - bars[0].n)

        chosen = {name: getattr(args, name) for name in _PASSED_ON}
        chosen["recipe"] = args.recipe[-1] if args.recipe else None
        chosen["rules"] = {}
        for pattern, recipe in args.rule:
            chosen["rules"].setdefault(pattern, recipe)
        chosen["progress"] = None if rank or args.no_progress else progress
        chosen["calibration_progress"] = stack.enter_context(token_progress(not args.no_progress))
        return convert(**chosen, threads=threads, distributed=rank is not None)


@contextmanager
def _tidy_exit_on_signals() -> Iterator[None]:
    """Turn a request to stop into an exception, so that the unfinished files are removed."""

    def stop(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP
                    stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _summary(result: Conversion, args: argparse.Namespace, seconds: float) -> str:
    lines = []
    if result.skipped:
        lines += [table([("skipped", "count", "why"), *_families(result.skipped)], [1]), ""]
    layers = counted(len(result.layers), "layer")
    lines.append(f"{result.action.capitalize()} {layers}: {result.recipe}")
    notes = list(result.notes)
    if len(set(args.recipe)) > 1:
        notes.append(f"only the last --recipe, {args.recipe[-1]}, counts; --rule mixes formats")
    lines += [printable(f"Note: {note}") for note in notes]
    sizes = f"{byte_size(result.source_bytes)} to {byte_size(result.written_bytes)}"
    lines.append(printable(f"Wrote {args.destination} ({args.to}): {sizes} in {seconds:.1f} s"))
    lines += map(printable, result.loading.remarks)
    if result.loading.call:
        lines.append(printable(f"Load it with {result.loading.call}"))
    return "\n".join(lines)


def _families(skipped: dict[str, str]) -> Iterator[tuple[str, str, str]]:
    """Yield the table of skipped tensors. Those that differ only in a number share a row."""
    families = defaultdict(list)
    for name in sorted(skipped, key=natural_order):
        families[skipped[name], re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name)
    for (reason, family), names in sorted(families.items(), key=lambda item: item[0][0]):
        yield family if len(names) > 1 else names[0], str(len(names)), reason
