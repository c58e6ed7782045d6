"""Speed of the CPU's fused quantization beside numpy, and of its transposes beside a copy.

Each result is first checked against the spec on sampled rows.
"""

import argparse
import math
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import blockquant as bq
import blockquant_spec as spec
from blockquant import ops
from cpu_casts import COLS, SAMPLE, Call, Matrix, each_side, random_matrix, require_equal
from timing import best_seconds, print_table

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
ONE = np.float32(1)
SECTIONS = ("fusion", "transposes")

# An op, its call, and the call that it is compared with.
Contest = tuple[str, Call, Call]
# A name, and what prepares and checks its contest.
Case = tuple[str, Callable[[], Contest]]


def wide(x: Matrix) -> Matrix:
    return x.astype(np.float32, copy=False)


def numpy_bias_relu(x: Matrix, b: Matrix) -> Matrix:
    y: Matrix = np.add(x, b, dtype=np.float32)
    return np.maximum(y, 0, out=y)


def numpy_swiglu(x: Matrix) -> Matrix:
    a, b = np.split(wide(x), 2, axis=1)
    y: Matrix = a / (ONE + np.exp(-a)) * b
    return y


def numpy_gelu_backward(gradient: Matrix, x: Matrix) -> Matrix:
    x, k = wide(x), math.sqrt(2 / math.pi)
    square = x * x
    t = np.tanh(x * (k + k * 0.044715 * square))
    y: Matrix = wide(gradient) * 0.5 * (x * (1 - t * t) * (k + k * 0.134145 * square) + 1 + t)
    return y


def fusing(
    f: Callable[..., Any],
    in_numpy: Callable[..., Matrix],
    inputs: tuple[Matrix, ...],
    recipe: str,
    threads: int,
    dbias: bool = False,
    **options: Any,
) -> Contest:
    fused = partial(bq.quantize_fused, f, inputs, recipe, dbias=dbias, threads=threads, **options)
    out = fused()
    first = each_side(out)[0]
    sample = [each[-SAMPLE:] if each.ndim == 2 else each for each in inputs]
    given = {"amax": first.tensor_scale} if first.tensor_scale is not None else {}
    wanted = spec.quantize_fused(f, sample, recipe, **options | given)
    for q, want in zip(each_side(out), each_side(wanted), strict=True):
        require_equal(f"{recipe}'s codes", q.data[-len(want.data) :], want.data)
    if dbias:
        columns = spec.quantize_fused(f, [each[..., :32] for each in inputs], recipe, dbias=True)
        require_equal("the column sums", first.dbias[:32], columns.dbias)
    plain_out = bq.quantize(np.zeros(first.shape, inputs[0].dtype), recipe, **options)

    def unfused() -> None:
        y = in_numpy(*inputs)
        if dbias:
            y.sum(axis=0)
        x = y.astype(inputs[0].dtype, copy=False)
        bq.quantize(x, recipe, out=plain_out, threads=threads, **options)

    return "quantize_fused", partial(fused, out=out), unfused


def fusion_cases(rows: int, threads: int) -> Iterator[Case]:
    for dtype in (BFLOAT16, np.float32):
        x = random_matrix(rows, dtype)
        fuse = partial(partial, fusing, threads=threads, scale_layout="128x4")
        bias_relu = (lambda x, b: ops.relu(x + b), numpy_bias_relu, (x, x[1]), "nvfp4")
        yield f"relu(x + b), nvfp4, {x.dtype}", fuse(*bias_relu, amax=9.0)
        yield f"relu(x + b), nvfp4, measuring amax, {x.dtype}", fuse(*bias_relu)
        yield f"SwiGLU, mxfp8, {x.dtype}", fuse(ops.swiglu, numpy_swiglu, (x,), "mxfp8")
        backward = (lambda g, x: g * ops.dgelu(x), numpy_gelu_backward, (x[::-1].copy(), x))
        name = f"GELU backward, dbias, mxfp8 pair, {x.dtype}"
        yield name, fuse(*backward, "mxfp8", dbias=True, direction=("row", "col"))


def transposing(shape: tuple[int, ...], size: int, axes: Any, threads: int) -> Contest:
    raw = np.resize(
        np.random.default_rng(0).integers(256, size=100_003, dtype=np.uint8),
        math.prod(shape) * size,
    )
    x = raw.view(f"u{size}").reshape(shape)
    out = bq.transpose(x, axes, threads=threads)
    require_equal("the transposed rows", out[-2:], x.transpose(axes)[-2:])
    call = partial(bq.transpose, x, axes, out=out, threads=threads)
    return "transpose", call, partial(np.copyto, out.reshape(shape), x)


def transposing_a_sum(rows: int, threads: int) -> Contest:
    a = random_matrix(rows)
    b = a[::-1].copy()
    add = partial(bq.transpose_fused, lambda a, b: a + b, (a, b), threads=threads)
    out = add()
    require_equal(
        "the sums", out[-8:], spec.transpose_fused(lambda a, b: a + b, (a[:, -8:], b[:, -8:]))
    )
    as_many = np.ones((2, a.nbytes * 3 // 2), np.uint8)
    return "transpose_fused", partial(add, out=out), partial(np.copyto, *as_many)


def transpose_cases(rows: int, threads: int) -> Iterator[Case]:
    def plain(shape: tuple[int, ...], size: int, axes: Any = None) -> Case:
        name = f"{size}-byte, {' x '.join(map(str, shape))}{f', axes {axes}' if axes else ''}"
        return name, partial(transposing, shape, size, axes, threads)

    for size in (1, 2, 4, 8):
        yield plain((rows * 2 // size, COLS), size)
    for size in (1, 2, 4):
        yield plain((rows * 2 // size - 1, COLS + 1), size)
    yield plain((rows, 8192), 2)
    yield plain((rows // 128, 256, 56, 56), 2, (0, 2, 3, 1))
    yield plain((rows // 2048, 2048, 56, 128), 2, (0, 2, 1, 3))
    yield f"bfloat16 a + b, {rows} x {COLS}", partial(transposing_a_sum, rows, threads)


def on_kernel(name: str, call: Call) -> None:
    with bq.use_kernel(name):
        call()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8192, help="a multiple of 2048")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1, help="for blockquant; numpy has one")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    if args.rows <= 0 or args.rows % 2048:
        parser.error(f"--rows is {args.rows}; expected a positive multiple of 2048")
    clock = time.thread_time if args.cpu_time else time.perf_counter
    kernels = [
        k for k in bq.kernels() if (k.op, k.backend, k.runnable) == ("transpose", "cpu", True)
    ]
    isas = [k.name.removeprefix("transpose_") for k in kernels[:-1] or kernels]

    for section, cases, peer, ratio in (
        ("fusion", fusion_cases, "numpy, then quantize", "{:.1f}x"),
        ("transposes", transpose_cases, "copy", "{:.0%}"),
    ):
        if section not in args.sections:
            continue
        lines = []
        for name, prepare in cases(args.rows, args.threads):
            if not re.search(args.only, name):
                continue
            op, call, baseline = prepare()
            calls = {isa: partial(on_kernel, f"{op}_{isa}", call) for isa in isas}
            best = best_seconds({peer: baseline} | calls, args.rounds, clock)
            cells = [f"{best[i] * 1e3:.1f} ms, {ratio.format(best[peer] / best[i])}" for i in isas]
            lines.append([name, f"{best[peer] * 1e3:.1f} ms", *cells])
        if lines:
            print_table(f"{section}, {args.threads} thread(s)", ["", peer, *isas], lines)


if __name__ == "__main__":
    main()
