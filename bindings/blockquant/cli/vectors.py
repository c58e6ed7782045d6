"""Write inputs that tell recipes apart, with their expected bytes, as safetensors.

Quantize each <case>.x with your own code, save <case>.data and <case>.scales (and
<case>.tensor_scale, if the recipe has one), and give that file to `blockquant explain`.
"""

import argparse
import tempfile
from pathlib import Path

from blockquant_spec import recipe
from blockquant_spec.casts.geometry import DIRECTIONS
from blockquant_spec.casts.layouts import SCALE_LAYOUTS
from blockquant_spec.oracle.probes import DTYPES, probes

from .._io.vector_files import write_vectors
from .text import byte_size, counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the safetensors file to write")
    parser.add_argument("--recipe", required=True, metavar="NAME", help="such as nvfp4")
    parser.add_argument(
        "--dtype", action="append", choices=DTYPES, help="of the inputs; repeatable (default: all)"
    )
    parser.add_argument("--direction", choices=DIRECTIONS, default="row", help="(default: row)")
    parser.add_argument(
        "--scale-layout", choices=SCALE_LAYOUTS, default="linear", help="(default: linear)"
    )
    parser.add_argument(
        "--importance", action="store_true", help="weigh a search by each <case>.importance"
    )
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def run(args: argparse.Namespace) -> int:
    path: Path = args.file
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"FILE is {path}; expected a file's name in a folder that exists")
    if path.exists() and not (args.force and path.is_file()):
        raise ValueError(f"{path} exists; --force replaces a regular file")
    inputs = probes(recipe(args.recipe), args.dtype or DTYPES, args.direction)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".vectors-") as folder:
        partial = Path(folder, path.name)
        write_vectors(
            partial, inputs, args.recipe, args.direction, args.scale_layout, args.importance
        )
        partial.replace(path)
    size = byte_size(path.stat().st_size)
    print(
        f"Wrote {counted(len(inputs), 'case')} of {args.recipe} to {printable(str(path))} ({size})"
    )
    return 0
