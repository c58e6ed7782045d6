"""Name a checkpoint's dialect, and look for faults in its scales.

It flags NaN scales, inverted tensor scales, and fused layers whose tensor scales differ. The exit
status is 1 if it finds any.
"""

import argparse
import dataclasses
import json

from ..checkpoints import inspect
from . import options
from .text import byte_size, counted, printable, table

JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    options.add_revision_option(parser)
    options.add_progress_option(parser)


def run(args: argparse.Namespace) -> int:
    result = inspect(args.model, revision=args.revision)
    if args.json:
        print(json.dumps({"version": JSON_VERSION, **dataclasses.asdict(result)}, indent=2))
    else:
        formats = [f"{counted(count, 'layer')} of {name}" for name, count in result.formats.items()]
        rows = [
            ("dialect", result.dialect),
            ("quantized", ", ".join(formats) or "nothing"),
            ("other tensors", str(result.other_tensors)),
            ("size", f"{byte_size(result.nbytes)} in {counted(result.shards, 'file')}"),
            ("faults", str(len(result.findings) or "none found")),
        ]
        print(table(rows), *(printable(str(finding)) for finding in result.findings), sep="\n")
    return 1 if result.findings else 0
