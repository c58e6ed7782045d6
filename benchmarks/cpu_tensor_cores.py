"""Time the tensor-core recipes of `matmul` on each of this CPU's instruction sets.

A figure is billions of products a second. One thread is timed by the process's CPU time, and more
by the clock on the wall.
"""

import argparse
import time
from functools import partial
from typing import Any

import numpy as np

import blockquant as bq
import blockquant_spec as spec
from timing import best_seconds, print_table

# The recipe, then the formats of x and of the weights.
CASES = [
    ("sm90", "bfloat16", "nvfp4"),
    ("sm90", "float16", "int4"),
    ("sm90", "mxfp8", "mxfp8"),
    ("sm80", "bfloat16", "nvfp4"),
    ("sm90:fp8", "fp8_1x128", "fp8_128x128"),
    ("sm100:mx", "mxfp8", "mxfp8"),
    ("sm100:mx", "nvfp4", "nvfp4"),
]
CHECKED_ROWS = 2  # of x, which the spec multiplies with all the weights


def in_format(values: Any, name: str) -> Any:
    """A given amax makes a row's codes independent of the other rows."""
    if name.endswith("float16"):
        return values.astype(name)
    if name == "int4":
        return bq.quantize_int4(values)
    return bq.quantize(values, name, amax=6.0 if name == "nvfp4" else None)


def multiply(kernel: bq.Kernel, x: Any, w: bq.PackedWeights, recipe: str, threads: int) -> Any:
    with bq.use_kernel(kernel):
        return bq.matmul(x, w, dtype="float32", recipe=recipe, threads=threads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 128], help="each M")
    parser.add_argument("--size", type=int, default=4096, help="N and K")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    clock = time.process_time if options.threads == 1 else time.perf_counter
    kernels = [k for k in bq.kernels() if k.runnable and k.name.startswith("matmul_tensor_core_")]
    rng = np.random.default_rng(0)
    values = rng.standard_normal((max(options.rows), options.size), np.float32)
    weights = rng.standard_normal((options.size, options.size), np.float32)

    lines = []
    for recipe, x_format, w_format in CASES:
        q = in_format(weights, w_format)
        w, first_rows = bq.prepack(q), in_format(values[:CHECKED_ROWS], x_format)
        want = spec.matmul(first_rows, q, dtype="float32", recipe=recipe)
        for rows in options.rows:
            x = in_format(values[:rows], x_format)
            calls = {k.name: partial(multiply, k, x, w, recipe, options.threads) for k in kernels}
            for name, call in calls.items():
                if call()[:CHECKED_ROWS].tobytes() != want[:rows].tobytes():
                    raise SystemExit(f"{name} differs from the spec: {recipe}, {w_format}")
            seconds = best_seconds(calls, options.rounds, clock).values()
            rates = (f"{rows * options.size**2 / each / 1e9:.1f}" for each in seconds)
            lines.append([f"{recipe}, {x_format} x {w_format}", str(rows), *rates])
    print_table(
        f"Billions of products a second at N = K = {options.size}, threads = {options.threads}",
        ["Recipe, operands", "M", *(kernel.name.rsplit("_", 1)[1] for kernel in kernels)],
        lines,
    )


if __name__ == "__main__":
    main()
