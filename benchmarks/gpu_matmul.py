"""Times `matmul` and `prepack` on a GPU, beside cuBLAS.

    python benchmarks/gpu_matmul.py [SECTION ...] [--formats nvfp4,int4] [--rows 1,16]

A time is the median replay of a graph of back-to-back calls, per call. The calls walk over copies
of the weights that total 300 MB or more, so that none is found in L2; x is the same for all. Every
result is first compared with the spec on sampled rows and columns. `int4` has groups of 128, and
`int4_32` groups of 32.

Back to back, a product's set-up overlaps the one before. `alone` puts a small kernel of torch's
between them, as a model does, and subtracts that kernel's time.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

import blockquant as bq
import blockquant_spec as spec

try:
    import torch

    from gpu_timing import Job, copy_rate, to_host
except ImportError:
    sys.exit("This benchmark needs torch.")

SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)]  # N, K
ROTATED_BYTES = 300e6
SAMPLED_OUTPUTS = 32


def microseconds(jobs: Sequence[Job], rest: float = 0.02, budget: float = 25) -> float:
    """The card rests first, so that every figure starts from a like power state.

    `rest` is in seconds, and `budget` is the milliseconds to replay for.
    """
    jobs[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream()):
        jobs[0]()
        graph.capture_begin()
        for job in jobs:
            job()
        graph.capture_end()
    torch.cuda.synchronize()
    time.sleep(rest)

    def replay(count: int) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(count))

    return replay(max(3, min(30, int(budget / replay(1))))) * 1e3 / len(jobs)


@cache
def _capture_stream() -> Any:
    return torch.cuda.Stream()


def rotated(
    call: Callable[[Any], Any], copies: Sequence[Any], rows: int, is_alone: bool = False
) -> float:
    """Products of many rows are long enough to need only a few calls."""
    walk = copies[:4] if rows > 1024 else list(copies) * -(-16 // len(copies))
    jobs, rest = [partial(call, each) for each in walk], 0.1 if rows >= 256 else 0.02
    if not is_alone:
        return microseconds(jobs, rest)
    between = partial(torch.zeros(1024, device="cuda").add_, 1)
    in_turn = [each for job in jobs for each in (job, between)]
    return 2 * microseconds(in_turn, rest) - microseconds([between] * 64, rest)


def copies_of(make: Callable[[], Any]) -> list[Any]:
    first = make()
    return [first, *(make() for _ in range(max(1, int(ROTATED_BYTES / first.nbytes))))]


def gaussian(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, device="cuda", dtype=dtype)


def quantized(w: Any, name: str) -> tuple[Any, Any]:
    """Return the weights in this format, and their last rows by themselves."""
    if name.startswith("int4"):
        quantize = partial(
            bq.quantize_int4, group_size=int(name.removeprefix("int4_") if "_" in name else 128)
        )
        host = w.cpu()
        return quantize(host).to("cuda"), quantize(host[-SAMPLED_OUTPUTS:])
    q = bq.quantize(w, name)
    given = {"amax": q.tensor_scale} if q.tensor_scale_kind else {}
    return q, bq.quantize(w[-128 if q.recipe.square else -SAMPLED_OUTPUTS :], name, **given)


def check(y: Any, last_row: Any, last_weights: Any) -> None:
    want = spec.matmul(last_row, last_weights, recipe=bq.matmul_recipe(y))
    if to_host(y[-1:, -want.shape[1] :]).tobytes() != want.tobytes():
        raise AssertionError("the product differs from the spec")


def print_row(label: str, figures: Sequence[float], digits: int = 1) -> None:
    print(
        f"| {label} | " + " | ".join(f"{figure:.{digits}f}" for figure in figures) + " |",
        flush=True,
    )


def print_head(title: str, shapes: Sequence[tuple[int, int]]) -> None:
    print(f"\n| {title} | " + " | ".join(f"{n} x {k}" for n, k in shapes) + " |")
    print("|---|" + "--:|" * len(shapes))


def time_weights(
    name: str, n: int, k: int, rows: Sequence[int], dtype: Any, is_alone: bool = False
) -> list[float]:
    """Return the microseconds for each number of rows, in a format or by "cuBLAS"."""
    w, x = gaussian(n, k, dtype=dtype) * 0.02, gaussian(max(rows), k, dtype=dtype)
    if name == "cuBLAS":
        copies, multiply = copies_of(w.clone), torch.nn.functional.linear
    else:
        q, last = quantized(w, name)
        copies, multiply = copies_of(partial(bq.prepack, q)), bq.matmul
        for m in rows:
            check(bq.matmul(x[:m], copies[0]), x[m - 1 : m], last)
    return [rotated(partial(multiply, x[:m]), copies, m, is_alone) for m in rows]


def print_times(
    options: argparse.Namespace,
    shapes: Sequence[tuple[int, int]],
    rows: Sequence[int],
    is_alone: bool,
) -> None:
    dtype = getattr(torch, options.dtype)
    print_head(f"us, {options.dtype} x" + ", alone" * is_alone, shapes)
    for name in ["cuBLAS", *options.formats]:
        times = [time_weights(name, n, k, rows, dtype, is_alone) for n, k in shapes]
        for m, figures in zip(rows, zip(*times, strict=True), strict=True):
            print_row(f"{name}, M = {m}", figures)


def weights_only(options: argparse.Namespace) -> None:
    print_times(options, options.shapes, options.rows, is_alone=False)


def alone(options: argparse.Namespace) -> None:
    """The set-up counts only with few rows, and most of all in a small layer."""
    rows = [m for m in options.rows if m <= 16] or options.rows
    print_times(options, [(1024, 4096), *options.shapes], rows, is_alone=True)


def both_quantized(options: argparse.Namespace) -> None:
    """A training step takes its operands unpacked, as the casts give them."""
    print_head("TFLOP/s, M = 4096", options.shapes)
    for name, direction in (
        ("nvfp4", "row"),
        ("nvfp4", "transpose"),
        ("mxfp8", "row"),
        ("mxfp8", "col"),
    ):
        rates: dict[str, list[float]] = {"prepacked": [], "unpacked": []}
        for n, k in options.shapes:
            w, x = gaussian(n, k) * 0.02, gaussian(4096, k)
            q, xq = (
                bq.quantize(
                    side if direction == "row" else side.T,
                    name,
                    direction=direction,
                    scale_layout="128x4",
                )
                for side in (w, x)
            )
            given = {"amax": xq.tensor_scale} if xq.tensor_scale_kind else {}
            check(bq.matmul(xq, q), bq.quantize(x[-1:], name, **given), quantized(w, name)[1])
            for kind, weights in (("prepacked", bq.prepack(q)), ("unpacked", q)):
                elapsed = rotated(partial(bq.matmul, xq), [weights] * 4, 4096)
                rates[kind].append(2e-6 * 4096 * n * k / elapsed)
        for kind, figures in rates.items():
            print_row(f"{name}, {direction}, {kind}", figures, 0)


def experts(options: argparse.Namespace) -> None:
    rate = copy_rate(gaussian(1 << 29)) / 1e3
    counts = np.random.default_rng(0).integers(1, 17, 128)
    w, x = gaussian(128, 1536, 2048) * 0.02, gaussian(int(counts.sum()), 2048)
    call = partial(bq.matmul, x, group_rows=torch.tensor(counts, device="cuda"))
    print("\n| 128 experts of 1536 x 2048 | us | Weights read, % of a copy's rate |\n|---|--:|--:|")
    for name in (name for name in options.formats if not name.startswith("int4")):
        copies = copies_of(partial(bq.prepack, bq.quantize_grouped(w, name)))
        check(call(copies[0]), x[-1:], quantized(w[-1], name)[1])
        elapsed = rotated(call, copies, 16)
        print_row(name, [elapsed, 100 * copies[0].nbytes / elapsed / rate])


def prepacking(options: argparse.Namespace) -> None:
    print_head("prepack, % of a copy of as many bytes", options.shapes)
    for name in options.formats:
        shares = []
        for n, k in options.shapes:
            w = gaussian(n, k)
            q = quantized(w, name)[0]
            if not torch.equal(bq.prepack(q).unpack().data, q.data):
                raise AssertionError("unpacking does not give the codes back")
            sources = copies_of(partial(lambda q: bq.prepack(q).unpack(), q))
            kept = []  # Results are kept, so that no call writes memory that is still in L2.
            elapsed = rotated(lambda q, kept=kept: kept.append(bq.prepack(q)), sources, 1)
            plain = copies_of(partial(gaussian, q.nbytes // 2))
            copy = rotated(lambda source, kept=kept: kept.append(source + 0), plain, 1)
            shares.append(100 * copy / elapsed)
        print_row(name, shares, 0)


def plans(options: argparse.Namespace) -> None:
    """Shows how near the planner comes to the fastest of Hopper's plans."""
    print("\n| Format | N x K | M | Planned, us | The fastest plans, us |\n|---|---|--:|--:|---|")
    divisions = [(1, "none"), (1, "multicast"), (2, "none"), (1, "split_k"), (2, "split_k")]
    for name, (n, k) in itertools.product(options.formats, options.shapes):
        copies = copies_of(partial(bq.prepack, quantized(gaussian(n, k), name)[0]))[:24]
        for m in options.rows:
            x, times = gaussian(m, k), {}
            widths = [
                rows for rows in (8, 16, 32, 64, 128, 176) if min(m / 4, 64) <= rows < max(2 * m, 9)
            ]
            candidates = [
                bq.MatmulPlan(kernel="wgmma", x_rows=rows, teams=teams, cluster=cluster)
                for rows in widths
                for teams, cluster in divisions
            ]
            if m <= 16:
                candidates.append(bq.MatmulPlan(kernel="mma"))
                candidates += [
                    bq.MatmulPlan(kernel="skinny", weight_rows=16 * tiles, teams=teams)
                    for tiles, teams in itertools.product((1, 2, 4, 7), (1, 2, 4, 8))
                ]
            for plan in [None, *candidates]:
                try:
                    whole = bq.plan_for(bq.matmul, x, copies[0], plan=plan)
                except ValueError:
                    continue
                if whole not in times:
                    jobs = [
                        partial(bq.matmul, x, each, plan=plan)
                        for each in copies * -(-8 // len(copies))
                    ]
                    times[whole] = microseconds(jobs, 0.005, budget=3)
            planned = next(iter(times.values()))
            fastest = sorted(times, key=times.get)[:4]
            listing = "; ".join(
                f"{times[p]:.1f} {p.kernel} {p.x_rows} x {p.weight_rows} x {p.teams} {p.cluster}"
                for p in fastest
            )
            print(f"| {name} | {n} x {k} | {m} | {planned:.1f} | {listing} |", flush=True)


SECTIONS = {
    "weights": weights_only,
    "alone": alone,
    "both": both_quantized,
    "experts": experts,
    "prepack": prepacking,
    "plans": plans,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}")
    parser.add_argument(
        "--formats", type=lambda text: text.split(","), default="nvfp4,mxfp4,mxfp8,int4,fp8_128x128"
    )
    parser.add_argument(
        "--rows", type=lambda text: [int(m) for m in text.split(",")], default="1,16,64,256,4096"
    )
    parser.add_argument(
        "--shapes",
        type=lambda text: [tuple(map(int, shape.split("x"))) for shape in text.split(",")],
        default=SHAPES,
        help="NxK,...",
    )
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}")
    if not torch.cuda.is_available():
        return print("There is no GPU to time.")
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    for name in options.sections or SECTIONS:
        SECTIONS[name](options)


if __name__ == "__main__":
    main()
