"""Show the library's kernels, and which of them this machine can run."""

import argparse
import platform
import shlex
import textwrap

from blockquant_spec import RECIPES, __version__

from .._native.library import HEADER_PATH, LIBRARY_PATH
from ..dispatch import cuda_unsupported_reason, get_threads, kernels
from .text import counted, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cflags", action="store_true", help="print only a C compiler's flags")
    parser.add_argument("--libs", action="store_true", help="print only a linker's flags")


def run(args: argparse.Namespace) -> int:
    if args.cflags or args.libs:
        folder = LIBRARY_PATH.resolve().parent
        libs = [f"-L{folder}", "-lblockquant", "-Xlinker", "-rpath", "-Xlinker", str(folder)]
        print(shlex.join([f"-I{HEADER_PATH.parent}"] * args.cflags + libs * args.libs))
        return 0
    machine = [
        ("blockquant", __version__),
        ("library", str(LIBRARY_PATH)),
        ("CPU", f"{platform.machine()}, {counted(get_threads(), 'thread')}"),
        ("CUDA", cuda_unsupported_reason() or "ready"),
    ]
    listing = [
        (
            kernel.name,
            kernel.op,
            kernel.limits or "any call",
            "yes" if kernel.runnable else kernel.reason,
        )
        for kernel in kernels()
    ]
    print(table(machine), end="\n\n")
    print(table([("kernel, fastest first", "op", "takes", "runs here"), *listing]), end="\n\n")
    print(textwrap.fill(f"Recipes: {', '.join(RECIPES)}", 100, break_on_hyphens=False))
    return 0
