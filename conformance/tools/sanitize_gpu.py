"""Runs the GPU kernels under the tools of compute-sanitizer, and fails on any finding.

The calls are the selftest's, without its sweeps of values, and must give the spec's bytes. Each
array is an allocation of its own and of its exact size, so that a stray access is seen.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import numpy as np

import blockquant as bq
import blockquant_spec as spec
from blockquant.selftest import CASES, check_kernels

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")


def give_counts_that_exceed_x(kernel):
    """The spec refuses these, so they are no case. A GPU can only flag them."""
    import torch

    x, counts = torch.ones(64, 64, device="cuda").bfloat16(), torch.tensor([60, 60], device="cuda")
    with bq.use_kernel(kernel):
        if kernel.op == "quantize" and not kernel.limits:
            assert int(bq.quantize_grouped(x, "nvfp4", group_rows=counts).status) == 2
        elif kernel.op == "matmul" and "one matrix" not in kernel.limits:
            experts = spec.quantize_grouped(np.ones((2, 24, 64), np.float32), "nvfp4").to("cuda")
            assert bq.matmul(x, experts, group_rows=counts).cpu().isnan().all()


def exercise(ops):
    """Returns whether every kernel of these ops that the card can run gave the spec's bytes."""
    kernels = [k for k in bq.kernels() if k.backend == "cuda" and k.runnable and k.op in ops]
    if not kernels:
        sys.exit(f"no GPU kernel of {', '.join(ops)} can run here")
    outcomes = check_kernels(kernels, "cuda", "torch", with_sweep=False)
    for outcome in outcomes:
        print(f"{outcome.kernel}: {outcome.status}, {outcome.cases} cases {outcome.detail}")
    for kernel in kernels:
        give_counts_that_exceed_x(kernel)
    return all(outcome.status == "passed" for outcome in outcomes)


def run_tool(tool, ops):
    """Prints the tool's log when it ends, and returns whether it was clean."""
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command += [sys.executable, __file__, "--exercise", "--ops", *ops]
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        status = subprocess.run(command, stdout=log, stderr=log).returncode
        log.seek(0)
        verdict = f"{'FAILED' if status else 'clean'} in {time.monotonic() - start:.0f} s"
        print(f"== {tool}: {verdict}\n{log.read()}", flush=True)
    return not status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS, help="run at once")
    parser.add_argument(
        "--ops", nargs="+", choices=CASES, default=[*CASES], metavar="OP", help="%(choices)s"
    )
    parser.add_argument("--exercise", action="store_true", help="make the calls, under no tool")
    arguments = parser.parse_args()
    if arguments.exercise:
        return exercise(arguments.ops)
    with ThreadPoolExecutor(len(arguments.tools)) as pool:  # Each tool is slow, and uses one core.
        return all([*pool.map(lambda tool: run_tool(tool, arguments.ops), arguments.tools)])


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
