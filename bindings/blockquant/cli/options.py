"""Options that several commands share."""

import argparse

from .._arrays import GPU_BACKENDS
from .._io.texts import DEFAULT_CONTEXT
from .._native.library import lib

MODEL_HELP = (
    "a model folder, a safetensors file, or a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct"
)


def add_revision_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", metavar="NAME", help="a hub model's branch, tag or commit")


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument(
        "--framework",
        choices=GPU_BACKENDS,
        help="what holds the GPU's memory (default: the first that sees a GPU)",
    )
    add_thread_option(parser)
    add_progress_option(parser)


def add_thread_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=_thread_count, metavar="N", help="CPU threads (default: one per CPU)"
    )


def add_progress_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-progress", action="store_true", help="show no progress bar")


def add_text_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--context",
        type=int,
        metavar="N",
        help=f"the tokens in a window of the text (default: {DEFAULT_CONTEXT})",
    )
    parser.add_argument(
        "--max-tokens", type=int, metavar="N", help="use only the text's first N tokens"
    )


def add_pattern_options(parser: argparse.ArgumentParser) -> None:
    for name, effect in (("include", "take only"), ("exclude", "skip")):
        parser.add_argument(
            f"--{name}",
            action="append",
            default=[],
            metavar="PATTERN",
            help=f"{effect} weights that match: a glob such as '*.mlp.*', or re:REGEX; repeatable",
        )


def _thread_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= lib.BQ_MAX_THREADS:
        raise argparse.ArgumentTypeError(f"{text!r} is not from 1 to {lib.BQ_MAX_THREADS}")
    return int(text)
