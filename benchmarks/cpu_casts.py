"""Speed of the CPU casts, as bytes of the unquantized matrix per second.

Each result is first checked against the spec on sampled rows.
"""

import argparse
import dataclasses
import importlib.util
import platform
import re
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec.casts.quantize import scale_matrix
from timing import best_seconds, print_table

COLS = 7168
SAMPLE = 128  # rows, which is whole blocks in every direction
SAMPLE_COLS = 512
SEARCH_ROWS = 2048  # A search is bound by arithmetic, so more rows would only take longer.
AMAX = 6.0
MAIN_RECIPES = ("mxfp8", "mxfp4", "nvfp4")
PAIR = ("row", "transpose")

Matrix = NDArray[Any]
Call = Callable[..., object]


class Case(NamedTuple):
    name: str
    op: str
    prepare: Callable[[int], Call]  # runs once on this many threads, checks, and returns the call
    baseline: str | None = None  # the case whose time this one's is compared with


def random_matrix(rows: int, dtype: Any = ml_dtypes.bfloat16) -> Matrix:
    """Gaussian values. A prime number of rows repeats, which is quicker than drawing them all."""
    drawn = np.random.default_rng(0).standard_normal((509, COLS), np.float32)
    return drawn.astype(dtype)[np.arange(rows) % len(drawn)]


def require_equal(what: str, found: Any, wanted: Any) -> None:
    if np.asarray(found).tobytes() != np.asarray(wanted).tobytes():
        raise SystemExit(f"{what} differ from the spec's")


def check_corner(q: spec.Quantized, x: Matrix, options: dict[str, Any]) -> spec.Quantized:
    """Compares q's last rows and columns with the spec's, and returns those."""
    top = max(len(x) - 1, 0) // SAMPLE * SAMPLE
    left = 0 if q.recipe.per_line else COLS - SAMPLE_COLS
    if "importance" in options:
        options = options | {"importance": options["importance"][left:]}
    alone: dict[str, Any] = {
        "direction": q.direction,
        "scale_layout": "linear",
        "origin": (top, left),
    }
    alone["hadamard"] = None if q.hadamard_signs is None else q.direction
    wanted: spec.Quantized = spec.quantize(x[top:, left:], q.recipe, **options | alone)
    for what, whole, corner in (
        ("codes", q.data, wanted.data),
        ("scales", scale_matrix(q), scale_matrix(wanted)),
    ):
        require_equal(f"{q.recipe}'s {what}", whole[-len(corner) :, -corner.shape[1] :], corner)
    return wanted


def with_amax(recipe: str, options: dict[str, Any]) -> dict[str, Any]:
    takes_amax = spec.recipe(recipe).tensor_rule and not spec.recipe(recipe).per_line
    return {"amax": AMAX} | options if takes_amax else options


def measured(q: spec.Quantized, options: dict[str, Any]) -> dict[str, Any]:
    """A sample needs the whole matrix's amax."""
    return {"amax": q.tensor_scale} if options.get("amax", AMAX) is None else {}


def each_side(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def quantizing(
    x: Matrix,
    recipe: str,
    note: str = "",
    baseline: str | None = None,
    **options: Any,
) -> Case:
    options = with_amax(recipe, options)

    def prepare(threads: int) -> Call:
        call = partial(bq.quantize, x, recipe, threads=threads, **options)
        result = call()
        for q in each_side(result):
            check_corner(q, x, options | measured(q, options))
        return partial(call, out=result)

    return Case(f"{recipe} {note}".strip(), "quantize", prepare, baseline)


def grouping(x: Matrix, recipe: str, note: str, sizes: Any, baseline: str, **options: Any) -> Case:
    options = with_amax(recipe, options)

    def prepare(threads: int) -> Call:
        call = partial(bq.quantize_grouped, x, recipe, group_rows=sizes, threads=threads, **options)
        result = call()
        last = int(np.flatnonzero(sizes)[-1])
        for g in each_side(result):
            check_corner(g[last], x[len(x) - sizes[last] :], options)
        return partial(call, out=result)

    return Case(f"{recipe} {note}", "quantize", prepare, baseline)


def dequantizing(x: Matrix, y: Matrix, recipe: str, direction: str = "row") -> Case:
    options = with_amax(recipe, {"direction": direction})

    def prepare(threads: int) -> Call:
        q = bq.quantize(x, recipe, **options)
        call = partial(bq.dequantize, q, y.dtype, out=y, threads=threads)
        wanted = spec.dequantize(check_corner(q, x, options), y.dtype)
        require_equal(f"{recipe}'s values", call()[-len(wanted) :, -SAMPLE_COLS:], wanted)
        return call

    return Case(f"dequantize {recipe} {direction}", "dequantize", prepare)


def measuring(x: Matrix, hadamard: str | None = None) -> Case:
    def prepare(threads: int) -> Call:
        call = partial(bq.amax, hadamard=hadamard, threads=threads)
        require_equal("amaxes", call(x[:SAMPLE]), spec.amax(x[:SAMPLE], hadamard=hadamard))
        return partial(call, x)

    return Case(f"amax, Hadamard {hadamard}" if hadamard else "amax", "amax", prepare)


def skewed_sizes(rows: int, members: int, multiple: int) -> NDArray[np.int64]:
    weights = np.random.default_rng(members).permutation(1 / np.arange(1, members + 1))
    ends = np.rint(np.cumsum(weights) / weights.sum() * (rows // multiple)).astype(np.int64)
    return np.diff(ends * multiple, prepend=0)


def row_cases(x: Matrix, y: Matrix) -> Iterator[Case]:
    for recipe in (*MAIN_RECIPES, "mxfp8_e5m2", "mxfp6_e2m3", "mxint8", "fp8_1x128"):
        yield quantizing(x, recipe)
    yield quantizing(x, "nvfp4", "128x4", "nvfp4", scale_layout="128x4")
    yield quantizing(x, "nvfp4", "amax measured", "nvfp4", amax=None)
    yield measuring(x)
    for recipe in ("mxfp8", "nvfp4"):
        yield dequantizing(x, y, recipe)
    for dtype in ("float16", "float32"):
        wide = random_matrix(x.nbytes // COLS // np.dtype(dtype).itemsize, dtype)
        yield quantizing(wide, "nvfp4", f"from {dtype}")


def training_cases(x: Matrix, y: Matrix) -> Iterator[Case]:
    for recipe in ("mxfp8", "nvfp4"):
        variant = partial(quantizing, x, recipe, baseline=recipe)
        yield quantizing(x, recipe)
        yield variant("col", direction="col")
        yield variant("transpose", direction="transpose")
        yield variant("row + col", direction=("row", "col"))
        yield variant("row + transpose", direction=PAIR)
        yield variant("row + transpose, 128x4", direction=PAIR, scale_layout="128x4")
        yield variant("stochastic", rounding="stochastic")
    yield variant("stochastic pair", direction=PAIR, rounding="stochastic")
    yield variant("Hadamard rows", hadamard="row")
    yield variant("pair, Hadamard transpose", direction=PAIR, hadamard="transpose")
    yield quantizing(x, "nvfp4_2d", "", "nvfp4")
    yield quantizing(x, "fp8_1x128")
    yield quantizing(x, "fp8_1x128", "row + transpose", "fp8_1x128", direction=PAIR)
    yield quantizing(x, "fp8_128x128", "", "fp8_1x128")
    yield measuring(x, "transpose")
    yield dequantizing(x, y, "nvfp4", "transpose")


def grouped_cases(x: Matrix, y: Matrix) -> Iterator[Case]:
    for recipe in ("mxfp8", "nvfp4"):
        for note, direction in (("rows", "row"), ("pair", PAIR)):
            whole = quantizing(x, recipe, note, direction=direction)
            yield whole
            for kind, members, multiple in (("", 8, 128), ("", 64, 128), (" ragged", 256, 1)):
                sizes = skewed_sizes(len(x), members, multiple)
                label = f"{note}, {members}{kind} members"
                yield grouping(x, recipe, label, sizes, whole.name, direction=direction)


def recipe_cases(x: Matrix, y: Matrix) -> Iterator[Case]:
    seen = set()
    for name in sorted(spec.RECIPES):
        arithmetic = dataclasses.replace(spec.recipe(name), name="")
        if arithmetic not in seen and not arithmetic.square and not arithmetic.searches:
            seen.add(arithmetic)
            yield quantizing(x, name, baseline=name.partition(":")[0] if ":" in name else None)


def searching_int4(x: Matrix, name: str, **options: Any) -> Case:
    def prepare(threads: int) -> Call:
        call = partial(bq.quantize_int4, x, search=True, threads=threads, **options)
        wanted = spec.quantize_int4(x[-8:], search=True, **options)
        for whole, rows in zip(bq.unpack_int4(call()), spec.unpack_int4(wanted), strict=True):
            require_equal("int4 weights", whole[-8:], rows)
        return call

    return Case(name, "quantize_int4", prepare)


def search_cases(x: Matrix, **options: Any) -> Iterator[Case]:
    for recipe in ("nvfp4:search", "mxfp4:search"):
        yield quantizing(x, recipe, **options)
    yield searching_int4(x, "int4", **options)
    yield searching_int4(x, "int4, symmetric", symmetric=True, **options)


class Bench:
    def __init__(
        self, rows: int, rounds: int, isas: list[str], pattern: str, clock: Callable[[], float]
    ) -> None:
        self.clock = clock
        self.x = random_matrix(rows)
        self.y = self.x.copy()
        self.rounds = rounds
        self.isas = isas
        self.pattern = pattern

    def copy(self) -> None:
        np.copyto(self.y.view(np.uint8), self.x.view(np.uint8))

    def forced(self, case: Case, isa: str) -> Call:
        with bq.use_kernel(f"{case.op}_{isa}"):
            call = case.prepare(1)

        def run() -> None:
            with bq.use_kernel(f"{case.op}_{isa}"):
                call()

        return run

    def rate(self, seconds: float) -> str:
        return f"{self.x.nbytes / seconds / 1e9:.1f}"

    def compare(self, title: str, make: Callable[[Matrix, Matrix], Iterator[Case]]) -> None:
        cases = {case.name: case for case in make(self.x, self.y)}
        forced = lru_cache(2 * len(self.isas) + 1)(self.forced)  # keeps a baseline between its uses
        rows = []
        for case in cases.values():
            if not re.search(self.pattern, case.name):
                continue
            calls: dict[Any, Call] = {"copy": self.copy}
            for isa in self.isas:
                calls[isa] = forced(case, isa)
                if case.baseline:
                    calls[isa, "baseline"] = forced(cases[case.baseline], isa)
            best = best_seconds(calls, self.rounds, self.clock)
            row = [case.name, self.rate(best["copy"])]
            for isa in self.isas:
                relative = f"{best[isa] / best[isa, 'baseline']:.2f}" if case.baseline else ""
                row += [self.rate(best[isa]), f"{best['copy'] / best[isa]:.0%}", relative]
            rows.append(row)
        columns = [each for isa in self.isas for each in (f"{isa} GB/s", "of copy", "time")]
        print_table(title, ["one thread", "copy GB/s", *columns], rows)

    def searches(self) -> None:
        x = self.x[:SEARCH_ROWS]
        importance, rows = np.random.default_rng(0).lognormal(size=COLS), []
        for pair in zip(search_cases(x), search_cases(x, importance=importance), strict=True):
            if re.search(self.pattern, pair[0].name):
                calls = [self.forced(case, isa) for isa in self.isas for case in pair]
                best = best_seconds(dict(enumerate(calls)), self.rounds, self.clock)
                rows.append([pair[0].name, *(f"{x.size / t / 1e6:.0f}" for t in best.values())])
        header = ["one thread", *(each for isa in self.isas for each in (isa, "weighted"))]
        print_table(f"Searches of {len(x)} rows, in millions of weights a second", header, rows)

    def threads(self) -> None:
        most = bq.get_threads()
        counts = sorted({most, *(1 << i for i in range(most.bit_length()))})
        x, sizes = self.x, skewed_sizes(len(self.x), 256, 1)
        cases = [quantizing(x, recipe) for recipe in MAIN_RECIPES]
        cases.append(quantizing(x, "nvfp4", "row + transpose", direction=PAIR))
        cases.append(grouping(x, "nvfp4", "256 ragged members", sizes, ""))
        cases += [measuring(x), dequantizing(x, self.y, "nvfp4")]
        rows = []
        for case in cases:
            with bq.use_kernel(f"{case.op}_{self.isas[0]}"):
                call = case.prepare(most)
                best = best_seconds({n: partial(call, threads=n) for n in counts}, self.rounds)
            rows.append([case.name, *map(self.rate, best.values())])
        print_table(f"GB/s by thread count, {self.isas[0]}", ["", *map(str, counts)], rows)

    def torchao(self, compiled: bool) -> None:
        if not importlib.util.find_spec("torchao"):
            print("\ntorchao is not installed, so it is not compared")
            return
        import torch
        from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

        torch.set_num_threads(1)
        sample = torch.from_numpy(self.x[:2048].view(np.int16)).view(torch.bfloat16)
        peers: dict[str, list[Call]] = {
            "mxfp8": [partial(mx_tensor.to_mx, sample, torch.float8_e4m3fn, 32)],
            "mxfp4": [partial(mx_tensor.to_mx, sample, torch.float4_e2m1fn_x2, 32)],
            "nvfp4": [partial(nvfp4_tensor.nvfp4_quantize, sample, 16)],
        }
        if compiled:  # torch's CPU backend cannot compile the MX casts
            peers["nvfp4"].append(partial(torch.compile(nvfp4_tensor.nvfp4_quantize), sample, 16))
        rows = []
        for recipe, forms in peers.items():
            theirs = sample.nbytes / min(
                best_seconds(dict(enumerate(forms)), 3, self.clock).values()
            )
            ours = {isa: self.forced(quantizing(self.x, recipe), isa) for isa in self.isas}
            rates = [
                self.x.nbytes / each
                for each in best_seconds(ours, self.rounds, self.clock).values()
            ]
            rows.append([recipe, f"{theirs / 1e9:.2f}", *(f"{r / theirs:.0f}x" for r in rates)])
        title = f"Against torchao, {'eager or compiled' if compiled else 'eager'}"
        print_table(title, ["one thread", "torchao GB/s", *self.isas], rows)


TABLES = {
    "rows": ("Rows; time is relative to plain nvfp4", row_cases),
    "training": ("Training casts; time is relative to rows alone", training_cases),
    "grouped": ("Groups of skewed sizes; time is relative to the ungrouped call", grouped_cases),
    "recipes": ("Recipes; time is relative to the format's default recipe", recipe_cases),
}
SECTIONS = (*TABLES, "search", "threads", "torchao")


def processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()


def main() -> None:
    kernels = [k for k in bq.kernels() if k.backend == "cpu" and k.op == "quantize" and k.runnable]
    isas = [kernel.name.removeprefix("quantize_") for kernel in kernels]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, help="default: all")
    parser.add_argument("--kernels", nargs="+", choices=isas, default=isas[:-1] or isas)
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run")
    parser.add_argument("--rows", type=int, default=16384, help=f"of {COLS} bfloat16 values")
    parser.add_argument("--rounds", type=int, help="each figure is the best of these; default: 7")
    parser.add_argument("--quick", action="store_true", help="3 rounds of rows and threads")
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="for a busy machine: time one thread by its CPU clock",
    )
    arguments = parser.parse_args()
    if arguments.rows <= 0 or arguments.rows % (2 * SAMPLE):
        parser.error(f"--rows is {arguments.rows}; expected a positive multiple of {2 * SAMPLE}")
    rounds = max(arguments.rounds or (3 if arguments.quick else 7), 1)
    clock = time.thread_time if arguments.cpu_time else time.perf_counter
    bench = Bench(arguments.rows, rounds, arguments.kernels, arguments.only, clock)
    print(f"{processor()}, bfloat16 {arguments.rows} x {COLS}, best of {rounds}")
    for section in arguments.sections or (("rows", "threads") if arguments.quick else SECTIONS):
        if section == "search":
            bench.searches()
        elif section == "threads":
            bench.threads()
        elif section == "torchao":
            bench.torchao(compiled=not arguments.quick)
        else:
            bench.compare(*TABLES[section])


if __name__ == "__main__":
    main()
