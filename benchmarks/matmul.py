"""Times matmul_int4 and mmt4d, beside whichever peers are installed.

int4      each shape of a Llama-2 7B layer, on one thread
layer     all seven products of one layer, in order
mmt4d     the micro-kernels, on one thread
scaling   matmul_int4 on 1, 2, 4, ... threads; it needs no peer, and takes a few seconds
"""

import argparse
import contextlib
import itertools
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin beside ours

import ml_dtypes
import numpy as np

import blockquant as bq
import blockquant_spec as spec
import matmul_peers as peers
from blockquant_spec.products.mmt4d import MMT4D_TYPES
from blockquant_spec.products.tiling import NIBBLE_TYPES
from matmul_peers import GROUP, Calls, Problem, Ready
from timing import best_seconds, print_table

SHAPES = [(4096, 4096), (11008, 4096), (4096, 11008)]
LAYER = [SHAPES[0]] * 4 + [SHAPES[1]] * 2 + [SHAPES[2]]
PEERS = {"onnxruntime": peers.onnxruntime, "torch": peers.torch_bf16, "iree": peers.iree_int4}
OURS = "blockquant"

# IREE takes seconds over a larger product.
IREE_MOST_ROWS = 16
SAMPLED_OUTPUTS = 64


@cache
def weights_of(shape: tuple[int, int]) -> tuple[Any, Any]:
    """Codes, and scales that bfloat16 holds, so that every peer has the same weights."""
    rng = np.random.default_rng(0)
    scales = rng.uniform(0.002, 0.02, (shape[0], shape[1] // GROUP)).astype(ml_dtypes.bfloat16)
    return rng.integers(16, size=shape, dtype=np.uint8), scales.astype(np.float32)


def sample_of(shape: tuple[int, int]) -> spec.Int4Weights:
    return spec.pack_int4(*(each[-SAMPLED_OUTPUTS:] for each in weights_of(shape)), 8)


def activations(rows: int, cols: int) -> Any:
    return np.random.default_rng(1).standard_normal((rows, cols), np.float32)


def copies_of(megabytes: int, size: float) -> int:
    return math.ceil(megabytes * 1e6 / size)


def blockquant(problem: Problem) -> Callable[..., Calls]:
    copies = [bq.pack_int4(problem.codes, problem.scales, 8) for _ in range(problem.copies)]

    def ready(x: Any, threads: int = problem.threads) -> Calls:
        calls: Calls = [partial(bq.matmul_int4, x, w, threads=threads) for w in copies]
        want = spec.matmul_int4(x[-8:], sample_of(problem.codes.shape))
        if calls[0]()[-8:, -SAMPLED_OUTPUTS:].tobytes() != want.tobytes():
            raise SystemExit(f"{bq.last_kernel()} differs from the spec")
        return calls

    return ready


def contenders(args: argparse.Namespace, problem: Problem) -> dict[str, Ready]:
    found: dict[str, Ready] = {OURS: blockquant(problem)}
    for name in list(args.peers):
        try:
            found[name] = PEERS[name](problem)
        except ImportError as error:
            leave_out(args, name, error)
    return found


def leave_out(args: argparse.Namespace, name: str, error: ImportError) -> None:
    print(f"{name} is left out: {error}")
    args.peers.remove(name)


def calls_for(found: Mapping[str, Ready], x: Any) -> dict[str, Calls]:
    return {k: ready(x) for k, ready in found.items() if k != "iree" or len(x) <= IREE_MOST_ROWS}


def relative_error(y: Any, x: Any, shape: tuple[int, int]) -> float:
    y = np.asarray(y.float() if hasattr(y, "float") else y).reshape(len(x), -1)
    exact = x.astype(np.float64) @ spec.dequantize_int4(sample_of(shape)).astype(np.float64).T
    return float(np.linalg.norm(y[:, -SAMPLED_OUTPUTS:] - exact) / np.linalg.norm(exact))


def take_turns(
    calls: Mapping[Any, Calls], seconds: float, clock: Callable[[], float] = time.thread_time
) -> dict[Any, float]:
    """Best times, with each call on the next copy of the weights, over about `seconds` in all.

    The default clock suits one thread, and leaves out the time that other processes take.
    """
    cycles = {k: partial(lambda c: next(c)(), itertools.cycle(v)) for k, v in calls.items()}
    one_round = sum(best_seconds(cycles, 1).values())
    # A turn of short calls is several in a row, as in a model: the first finds its code evicted.
    turn = range(4 if one_round < 0.05 else 1)
    rounds = max(3, round(seconds / one_round / len(turn)))
    times = best_seconds({(k, i): cycles[k] for k in cycles for i in turn}, rounds, clock)
    return {k: min(times[k, i] for i in turn) for k in cycles}


def isa() -> str:
    return bq.last_kernel().rsplit("_", 1)[1]


def beside_ours(times: Mapping[str, float], names: list[str]) -> list[str]:
    return [
        f"{times[name] * 1e3:.3f} ({times[name] / times[OURS]:.2f}x)" if name in times else ""
        for name in names
    ]


def time_int4(args: argparse.Namespace) -> None:
    lines, errors = [], {}
    for n, k in SHAPES:
        size = n * k * 4.5 / 8
        problem = Problem(*weights_of((n, k)), copies_of(args.megabytes, size), 1)
        found = contenders(args, problem)
        for rows in args.rows:
            x = activations(rows, k)
            calls = calls_for(found, x)
            for name, each in calls.items():
                errors[name] = max(errors.get(name, 0.0), relative_error(each[0](), x, (n, k)))
            times = take_turns(calls, args.seconds)
            ours = times[OURS]
            rates = f"{size / ours / 1e9:.1f}", f"{2 * rows * n * k / ours / 1e9:.0f}"
            own = f"{n} x {k}", str(rows), f"{ours * 1e3:.3f}", *rates
            lines.append([*own, *beside_ours(times, args.peers)])
    heading = ["N x K", "M", "ms", "GB/s", "Gop/s", *args.peers]
    print_table(f"matmul_int4 on {isa()}, one thread; peers in ms (times ours)", heading, lines)
    print("\nRelative error:", ", ".join(f"{name} {e:.1e}" for name, e in errors.items()))


def time_layer(args: argparse.Namespace) -> None:
    layers = copies_of(args.megabytes, sum(n * k for n, k in LAYER) * 4.5 / 8)
    found = {
        shape: contenders(args, Problem(*weights_of(shape), LAYER.count(shape) * layers, 1))
        for shape in SHAPES
    }

    def run_layer(calls: list[Calls], index: int) -> None:
        for call in itertools.chain(*(each[index::layers] for each in calls)):
            call()

    lines = []
    for rows in (rows for rows in args.rows if rows <= 128):
        by_shape = [calls_for(found[shape], activations(rows, shape[1])) for shape in SHAPES]
        calls: dict[str, Calls] = {
            name: [partial(run_layer, [each[name] for each in by_shape], i) for i in range(layers)]
            for name in by_shape[0]
        }
        times = take_turns(calls, args.seconds)
        tokens = f"{rows / (32 * times[OURS]):.1f}"
        lines.append(
            [str(rows), f"{times[OURS] * 1e3:.2f}", tokens, *beside_ours(times, args.peers)]
        )
    heading = ["M", "ms", "tokens/s over 32 layers", *args.peers]
    print_table(f"One Llama-2 7B layer on {isa()}, one thread", heading, lines)


def tiles_to_time() -> Iterator[tuple[str, int, tuple[int, int, int], bool]]:
    """Types, rows, a tile, and whether it is the tile of an x86 micro-kernel of IREE's."""
    width = 16 if peers.runs("avx512") else 8
    for types, rows in itertools.product(MMT4D_TYPES, (1, 128)):
        is_irees = types in ("s8s8", "s16s16")
        if is_irees:
            yield types, rows, (min(rows, width), width, 2), True
        if not is_irees or bq.mmt4d_tile(types, rows)[2] != 2:
            yield types, rows, bq.mmt4d_tile(types, rows), False


def time_mmt4d(args: argparse.Namespace) -> None:
    lines, rng, (n, k) = [], np.random.default_rng(0), SHAPES[0]
    for types, rows, (m0, n0, k0), is_irees in tiles_to_time():
        left, right = MMT4D_TYPES[types]
        lhs = bq.pack(rng.integers(-128, 128, (rows, k), np.int8).astype(left), (m0, k0))
        least, limit = (0, 8) if right in NIBBLE_TYPES else (-128, 128)
        rhs = bq.pack(rng.integers(least, limit, (n, k), np.int8).astype(right), (n0, k0))
        count = copies_of(args.megabytes, rhs.nbytes)
        calls: dict[str, Calls] = {
            OURS: [partial(bq.mmt4d, lhs, rhs.copy(), types, threads=1) for _ in range(count)]
        }
        if is_irees and "iree" in args.peers:
            try:
                calls["iree"] = peers.iree_mmt4d(lhs, rhs, count)
            except ImportError as error:
                leave_out(args, "iree", error)
        for name, each in calls.items():
            if not np.array_equal(np.asarray(each[0]())[:, -1:], spec.mmt4d(lhs, rhs[-1:], types)):
                raise SystemExit(f"{name}'s {types} differs from the spec")
        times = take_turns(calls, args.seconds / 2)
        ours = times[OURS]
        rates = f"{rhs.nbytes / ours / 1e9:.1f}", f"{2 * rows * n * k / ours / 1e9:.0f}"
        own = bq.last_kernel(), f"{m0}x{n0}x{k0}", str(rows), f"{ours * 1e3:.3f}", *rates
        lines.append([*own, *beside_ours(times, ["iree"])])
    heading = ["kernel", "tile", "M", "ms", "GB/s", "Gop/s", "iree"]
    print_table(f"mmt4d, N = K = {n}, one thread", heading, lines)


def time_scaling(args: argparse.Namespace) -> None:
    most = args.threads or bq.get_threads()
    counts = sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})
    n, k = SHAPES[1]
    size = n * k * 4.5 / 8
    ready = blockquant(Problem(*weights_of((n, k)), copies_of(args.megabytes, size), 1))
    lines = []
    for rows in args.rows:
        x = activations(rows, k)
        # One count at a time: after a run on few threads the others have gone to sleep.
        times = [
            take_turns({0: ready(x, count)}, args.seconds / 8, time.perf_counter)[0]
            for count in counts
        ]
        rates = f"{size / times[-1] / 1e9:.1f}", f"{2 * rows * n * k / times[-1] / 1e9:.0f}"
        lines.append([str(rows), *(f"{t * 1e3:.3f} ({times[0] / t:.1f}x)" for t in times), *rates])
    heading = ["M", *map(str, counts), f"GB/s on {most}", f"Gop/s on {most}"]
    print_table(f"matmul_int4 on {isa()}, {n} x {k}: ms (speed-up) by threads", heading, lines)


def rerun_without_avx512() -> int:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("hide_features.c"), f"{folder}/hide.so"
        compiler = os.environ.get("CC", "cc")
        subprocess.run([compiler, "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
        arguments = [argument for argument in sys.argv if argument != "--avx2"]
        environment = os.environ | {"LD_PRELOAD": library}
        return subprocess.run([sys.executable, *arguments], env=environment).returncode


def main() -> None:
    parts = {"int4": time_int4, "layer": time_layer, "mmt4d": time_mmt4d, "scaling": time_scaling}
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--avx2", action="store_true", help="hide AVX-512 and VNNI from everyone")
    parser.add_argument("--kernel", help="force this matmul_int4 kernel")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 128, 512], metavar="M")
    parser.add_argument("--threads", type=int, help="the most to scale to; default: all")
    parser.add_argument("--megabytes", type=int, default=280, help="of weights to rotate through")
    parser.add_argument("--seconds", type=float, default=2, help="to spend on each line")
    args = parser.parse_args()
    for name in set(args.parts) - set(parts):
        parser.error(f"there is no part {name!r}; expected {', '.join(parts)}")
    if args.avx2 and peers.runs("avx512"):
        sys.exit(rerun_without_avx512())
    with bq.use_kernel(args.kernel) if args.kernel else contextlib.nullcontext():
        for name in args.parts or parts:
            parts[name](args)


if __name__ == "__main__":
    main()
