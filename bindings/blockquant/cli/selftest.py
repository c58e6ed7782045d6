"""Check every kernel that this machine can run against the spec.

GPU kernels need torch or CuPy, to hold their memory. The exit status is 1 if a kernel's bytes
differ, 2 if a kernel that runs here could not be checked, and otherwise 0.
"""

import argparse
import dataclasses
import fnmatch
import json
import platform
from collections import Counter

from tqdm import tqdm

from blockquant_spec import __version__

from .._arrays import GPU_BACKENDS
from ..dispatch import cuda_unsupported_reason, kernels
from ..selftest import Outcome, check_kernels
from .text import table

JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kernel",
        action="append",
        metavar="PATTERN",
        help="check only kernels that match a glob such as 'quantize_*'; repeatable",
    )
    parser.add_argument(
        "--device", help="check only the kernels of cpu, cuda or cuda:N (default: cpu and cuda)"
    )
    parser.add_argument("--framework", choices=GPU_BACKENDS, help="what holds the GPU's memory")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    rows = kernels()
    for pattern in args.kernel or ():
        if not fnmatch.filter((kernel.name for kernel in rows), pattern):
            raise ValueError(f"--kernel is {pattern!r}; expected a match in `blockquant info`")
    patterns = args.kernel or ["*"]
    rows = [kernel for kernel in rows if any(fnmatch.fnmatch(kernel.name, p) for p in patterns)]
    # The bar shows only on a terminal.
    with tqdm(unit=" calls", leave=False, disable=None) as bar:
        outcomes = check_kernels(rows, args.device, args.framework, bar.update)

    counts = Counter(outcome.status for outcome in outcomes)
    if args.json:
        machine = {
            "blockquant": __version__,
            "cpu": platform.machine(),
            "no_cuda": cuda_unsupported_reason(),
        }
        listing = [dataclasses.asdict(outcome) for outcome in outcomes]
        print(json.dumps({"version": JSON_VERSION, **machine, "kernels": listing}, indent=2))
    else:
        _print(outcomes, counts)
    if counts["FAILED"]:
        return 1
    return 2 if counts["NOT CHECKED"] or not counts["passed"] else 0


def _print(outcomes: list[Outcome], counts: Counter[str]) -> None:
    rows = [
        (outcome.kernel, str(outcome.cases), outcome.status, outcome.detail) for outcome in outcomes
    ]
    print(table([("kernel", "cases", "result", ""), *rows], right_aligned={1}), end="\n\n")
    print("Kernels: " + ", ".join(f"{count} {status}" for status, count in counts.items()) + ".")
    if reason := cuda_unsupported_reason():
        print(f"No GPU kernel was checked: {reason}.")
