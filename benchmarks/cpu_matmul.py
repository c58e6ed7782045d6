"""Times the CPU's integer recipes of matmul, beside onnxruntime and ggml.

peers     4-bit weights from memory, on one thread
formats   the wider formats, on one thread
host      what a call from Python costs beyond its kernel
scaling   1, 2, 4, ... threads
"""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin beside ours

import numpy as np

import blockquant as bq
import blockquant_spec as spec
import matmul_peers as peers
from blockquant._native.library import Struct, lib
from blockquant_spec.casts.bit_packing import unpack_codes
from matmul import SAMPLED_OUTPUTS, SHAPES, activations, copies_of, rerun_without_avx512, take_turns
from matmul_peers import GROUP, Calls
from timing import best_seconds, print_table

RECIPES = ["i16", "i8"]


class Layer:
    """Gaussian weights in one format, in enough copies to overflow the caches."""

    def __init__(self, name: str, shape: tuple[int, int], megabytes: int) -> None:
        w = np.random.default_rng(0).standard_normal(shape, np.float32)
        self.q: Any
        self.sample: Any
        if name == "int4":
            # Every peer can hold scales that are float16.
            codes, scales, _ = spec.unpack_int4(bq.quantize_int4(w, symmetric=True))
            self.codes, self.scales = codes, scales.astype(np.float16).astype(np.float32)
            self.q = bq.pack_int4(codes, self.scales, 8)
            self.sample = spec.pack_int4(codes[:SAMPLED_OUTPUTS], self.scales[:SAMPLED_OUTPUTS], 8)
            self.values = spec.dequantize_int4(self.sample)
        else:
            self.q = bq.quantize(w, name)
            amax = {"amax": self.q.tensor_scale} if name == "nvfp4" else {}
            self.sample = spec.quantize(w[: 2 * SAMPLED_OUTPUTS], name, **amax)
            self.values = spec.dequantize(self.sample)
        self.copies = [bq.prepack(self.q) for _ in range(copies_of(megabytes, self.q.nbytes))]

    def calls(self, x: Any, recipe: str, threads: int = 1) -> Calls:
        calls: Calls = [
            partial(bq.matmul, x, w, recipe=recipe, threads=threads) for w in self.copies
        ]
        want = spec.matmul(x[-4:], self.sample, recipe=recipe)
        if calls[0]()[-4:, : want.shape[1]].tobytes() != want.tobytes():
            raise SystemExit(f"{bq.last_kernel()} differs from the spec")
        return calls

    def reads(self) -> Calls:
        """Only read the prepacked bytes."""
        return [w._data[: w.nbytes // 8 * 8].view(np.int64).max for w in self.copies]

    def error(self, y: Any, x: Any) -> float:
        exact = x.astype(np.float64) @ self.values.T
        return float(np.linalg.norm(y[:, : len(self.values)] - exact) / np.linalg.norm(exact))


Contenders = dict[str, tuple[Layer, Callable[[Any], Calls]]]


def ours(layers: dict[str, Layer]) -> Contenders:
    return {
        f"{name} {recipe}": (layer, partial(layer.calls, recipe=recipe))
        for name, layer in layers.items()
        for recipe in RECIPES
    }


def theirs(args: argparse.Namespace, layers: dict[str, Layer]) -> Contenders:
    found: Contenders = {}
    int4, mxfp4 = layers["int4"], layers["mxfp4"]
    try:
        problem = peers.Problem(int4.codes, int4.scales, len(int4.copies), 1)
        found["onnxruntime int4"] = int4, peers.onnxruntime(problem)
    except ImportError as error:
        print(f"onnxruntime is left out: {error}")
    if args.ggml:
        ggml = peers.Ggml(args.ggml)

        def products(weights: list[int], x: Any) -> Calls:
            return [ggml.product(w, len(int4.codes), x) for w in weights]

        fp4_codes = unpack_codes(mxfp4.q.data, 4, mxfp4.q.shape[1])
        q4_scales = int4.scales.astype(np.float16).repeat(GROUP // 32, 1)
        for name, layer, parts in (
            ("ggml MXFP4", mxfp4, (ggml.MXFP4, fp4_codes, mxfp4.q.scales)),
            ("ggml Q4_0", int4, (ggml.Q4_0, int4.codes, q4_scales)),
        ):
            found[name] = layer, partial(products, [ggml.weights(*parts) for _ in layer.copies])
    return found


def compare(
    args: argparse.Namespace, shape: tuple[int, int], found: Contenders, reads: dict[str, Calls]
) -> None:
    times, errors = [], {}
    for rows in args.rows:
        x = activations(rows, shape[1])
        calls = {name: ready(x) for name, (_, ready) in found.items()}
        errors = {name: f"{found[name][0].error(calls[name][0](), x):.1e}" for name in calls}
        times.append(take_turns(calls | reads if rows == 1 else calls, args.seconds))
    print_table(
        f"{shape[0]} x {shape[1]}, ms",
        ["", *(f"M = {rows}" for rows in args.rows), "error"],
        (
            [
                name,
                *(f"{t[name] * 1e3:.3g}" if name in t else "" for t in times),
                errors.get(name, ""),
            ]
            for name in [*found, *reads]
        ),
    )


def time_peers(args: argparse.Namespace) -> None:
    for shape in (SHAPES[index] for index in args.shapes):
        layers = {name: Layer(name, shape, args.megabytes) for name in ("mxfp4", "nvfp4", "int4")}
        reads = {f"reading {name}": layer.reads() for name, layer in layers.items()}
        compare(args, shape, ours(layers) | theirs(args, layers), reads)


def time_formats(args: argparse.Namespace) -> None:
    names = ("mxfp8", "mxfp6_e2m3", "mxint8", "fp8_128x128")
    compare(args, SHAPES[0], ours({n: Layer(n, SHAPES[0], args.megabytes) for n in names}), {})


def time_host(args: argparse.Namespace) -> None:
    """The kernel's time is that of bq_matmul, on structs that are already built."""
    size, repeats = 576, 100
    layer, x = Layer("nvfp4", (size, size), 1), activations(1, size)
    call, y, workspace = layer.calls(x, "i16")[0], np.empty_like(x), np.empty(1 << 16, np.uint8)
    matrices = [Struct("bq_matrix")(data=a.ctypes.data, rows=1, cols=size) for a in (x, y)]
    structs = (
        Struct("bq_context")(threads=1),
        Struct("bq_matmul_args")(
            x=matrices[0],
            out=matrices[1],
            weights=layer.copies[0]._struct,
            workspace=workspace.ctypes.data,
            workspace_bytes=workspace.nbytes,
        ),
    )

    def repeated(function: Callable[[], object]) -> Callable[[], object]:
        return lambda: [function() for _ in range(repeats)]

    calls = {"bq.matmul": call, "bq_matmul": partial(lib.bq_matmul, *structs)}
    best = best_seconds({name: repeated(each) for name, each in calls.items()}, 100)
    if y.tobytes() != call().tobytes():
        raise SystemExit("bq_matmul differs from bq.matmul")
    rows = [[name, f"{seconds / repeats * 1e6:.1f}"] for name, seconds in best.items()]
    print_table(f"NVFP4, {size} x {size}, M = 1", ["", "us"], rows)


def time_scaling(args: argparse.Namespace) -> None:
    counts = [1 << i for i in range(bq.get_threads().bit_length())]
    layer, lines = Layer("mxfp4", SHAPES[1], args.megabytes), []
    for recipe in RECIPES:
        for rows in args.rows:
            x = activations(rows, SHAPES[1][1])
            best = [
                take_turns({n: layer.calls(x, recipe, n)}, args.seconds / 8, time.perf_counter)[n]
                for n in counts
            ]
            lines.append([f"{recipe}, M = {rows}", *(f"{t * 1e3:.3g}" for t in best)])
    print_table(f"MXFP4, {SHAPES[1]}, ms by threads", ["", *map(str, counts)], lines)


PARTS = {"peers": time_peers, "formats": time_formats, "host": time_host, "scaling": time_scaling}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 512])
    parser.add_argument("--shapes", nargs="+", type=int, default=[0, 1, 2], help="by their index")
    parser.add_argument("--kernel", help="force this matmul kernel")
    parser.add_argument("--ggml", help="the path of a libggml-cpu.so that was built for this CPU")
    parser.add_argument("--megabytes", type=int, default=280, help="of each contender's copies")
    parser.add_argument("--seconds", type=float, default=2, help="for each shape and M")
    parser.add_argument("--avx2", action="store_true", help="hide AVX-512 from every library")
    args = parser.parse_args()
    if args.avx2 and peers.runs("avx512"):
        sys.exit(rerun_without_avx512())
    with bq.use_kernel(args.kernel) if args.kernel else contextlib.nullcontext():
        for part in args.parts:
            PARTS[part](args)


if __name__ == "__main__":
    main()
