"""The CUDA kernels' speed, as shares of a device copy in the same run. Needs torch.

Bytes are the fewest that a job must move. Every job is checked against the spec before it is timed.
"""

import argparse
import sys
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

import blockquant as bq
import blockquant_spec as spec

try:
    import torch

    from gpu_timing import (
        BAND,
        check_last_band,
        copy_rate,
        has_usable_gpu,
        milliseconds,
        replayed_milliseconds,
        to_host,
    )
except ImportError:
    print("GPU benchmarks skipped: they need torch")
    sys.exit()

ROWS, COLS = 65536, 7168
DATASHEET = 3.35e9  # an H100 SXM's bytes per millisecond
PAIRS = {"mxfp8": ("row", "col"), "nvfp4": ("row", "transpose"), "fp8_1x128": ("row", "transpose")}


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def with_amax(recipe: str, **options: Any) -> dict[str, Any]:
    takes_amax = spec.recipe(recipe).tensor_rule and not spec.recipe(recipe).per_line
    return options | ({"amax": 6.1} if takes_amax else {})


def label_of(recipe: str, options: dict[str, Any]) -> str:
    words = [recipe, "+".join(as_tuple(options.get("direction", "row")))]
    words += [options[key] for key in ("scale_layout", "rounding") if key in options]
    return " ".join(words + [key for key in ("hadamard", "importance") if key in options])


class Bench:
    def __init__(self, kernel: str | None = None) -> None:
        self.kernel = kernel
        self.x = torch.randn(ROWS, COLS, device="cuda", dtype=torch.bfloat16)
        self.copy = copy_rate(self.x)
        print(
            f"{torch.cuda.get_device_name()}, bf16 {ROWS} x {COLS}: copy {self.copy / 1e9:.2f} TB/s"
        )

    def report(self, label: str, moved: int, ms: float, note: str = "") -> None:
        rate = moved / ms
        shares = f"{rate / self.copy:6.1%} of copy {rate / DATASHEET:4.0%} of 3.35 TB/s"
        print(f"{label:50} {ms:6.3f} ms {shares}  {bq.last_kernel()} {note}", flush=True)

    def forced(self, kernel: str | None = None) -> Any:
        kernel = kernel or self.kernel
        return bq.use_kernel(kernel) if kernel else nullcontext()

    def quantize(
        self, recipe: str, kernel: str | None = None, x: Any = None, **options: Any
    ) -> float:
        x = self.x if x is None else x
        options = with_amax(recipe, **options)
        with self.forced(kernel):
            out = bq.quantize(x, recipe, **options)
            for q in as_tuple(out):
                check_last_band(x, q, **options)
            ms = milliseconds(lambda: bq.quantize(x, recipe, out=out, **options))
        label = label_of(recipe, options) + (
            "" if x is self.x else f" {str(x.dtype)[6:]} x {x.shape[1]}"
        )
        self.report(label, x.nbytes + sum(q.nbytes for q in as_tuple(out)), ms)
        return ms

    def rows(self) -> None:
        for recipe in ("mxfp8", "mxfp4", "nvfp4"):
            self.quantize(recipe)
            self.quantize(recipe, scale_layout="128x4")
        for recipe in ("mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxint8", "fp8_1x128"):
            self.quantize(recipe)
        for dtype in (torch.float16, torch.float32):
            self.quantize("nvfp4", x=self.x.to(dtype))
        self.quantize("nvfp4", x=self.x[:, 1:].contiguous())

    def inverse(self) -> None:
        x, y = self.x, torch.empty_like(self.x)
        amax = bq.amax(x)
        assert amax == x.abs().max()
        self.report("amax", x.nbytes, milliseconds(lambda: bq.amax(x, out=amax)))
        jobs: list[tuple[str, dict[str, Any]]] = [
            (name, {}) for name in ("mxfp8", "mxfp4", "nvfp4", "mxfp6_e2m3", "mxint8")
        ]
        jobs.append(("nvfp4", {"scale_layout": "128x4"}))
        for name, direction in [("nvfp4", "transpose"), ("mxfp8", "col"), ("mxfp8", "transpose")]:
            for layout in ("linear", "128x4"):
                jobs.append((name, {"direction": direction, "scale_layout": layout}))
        for recipe, options in jobs:
            options = with_amax(recipe, **options)
            q = bq.quantize(x, recipe, **options)
            want = spec.dequantize(check_last_band(x, q, **options), "bfloat16")
            assert to_host(bq.dequantize(q, out=y)[-BAND:]).tobytes() == want.tobytes()
            ms = milliseconds(partial(bq.dequantize, q, out=y))
            self.report(f"dequantize {label_of(recipe, options)}", y.nbytes + q.nbytes, ms)

    def fake(self) -> None:
        y = torch.empty_like(self.x)
        for recipe in ("mxfp8", "mxfp4", "nvfp4", "mxfp6_e2m3"):
            options = with_amax(recipe)
            job = partial(bq.fake_quantize, self.x, recipe, out=y, **options)
            want = spec.fake_quantize(to_host(self.x[-BAND:]), recipe, **options)
            assert to_host(job()[-BAND:]).tobytes() == want.tobytes()
            self.report(f"fake_quantize {recipe}", 2 * y.nbytes, milliseconds(job))

    def peers(self) -> None:
        """Other libraries' recipes, one of each kind of arithmetic."""
        for name, recipe in spec.RECIPES.items():
            is_variant = name.startswith(("mxfp4:", "nvfp4:", "mxfp8:")) and "torchao-" not in name
            if is_variant and recipe.candidates == "one":
                self.quantize(name)
        self.quantize("mxfp4:torchao-rceil")
        for name in ("nvfp4:compressed-tensors", "nvfp4:torchao", "mxfp4", "mxfp4:modelopt"):
            self.quantize(name, direction=PAIRS["nvfp4"])
        self.quantize("mxfp8:compressed-tensors", direction=PAIRS["mxfp8"])

    def choices(self) -> None:
        """The recipes that try several scales, or that give each row its own tensor scale."""
        for name in ("nvfp4:4over6", "nvfp4:4over6-mse", "nvfp4_per_row", "nvfp4_per_row:4over6"):
            self.quantize(name)
        for cols in (2048, 4096, 14336, 28672):
            self.quantize("nvfp4_per_row", x=self.x.view(-1, cols))
        for name in ("nvfp4:4over6", "nvfp4_2d:4over6"):
            self.quantize(name, direction=PAIRS["nvfp4"], scale_layout="128x4")
        importance = np.random.default_rng(0).lognormal(size=COLS)
        for name in ("nvfp4:search", "mxfp4:search"):
            ms = self.quantize(name, importance=importance)
            print(f"  {self.x.nbytes / ms / 1e6:.0f} GB/s of input")

    def torchao(self) -> None:
        """The fastest peer that runs on this card, if it is installed. Compiling takes a while."""
        try:
            from torchao.prototype.mx_formats.config import ScaleCalculationMode
            from torchao.prototype.mx_formats.mx_tensor import to_mx
            from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
        except ImportError:
            print("torchao skipped: it is not installed")
            return
        factor = torch.tensor(6.1 / 2688, device="cuda")
        jobs = {
            "mxfp8": lambda x: to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL),
            "mxfp4": lambda x: to_mx(x, torch.float4_e2m1fn_x2, 32),
            "nvfp4": lambda x: nvfp4_quantize(x, 16, factor),
        }
        for recipe, job in jobs.items():
            theirs = milliseconds(partial(torch.compile(job, dynamic=False), self.x))
            ours = self.quantize(recipe)
            print(f"  torchao, compiled: {theirs:.3f} ms, {theirs / ours:.1f} times as long")

    def training(self) -> None:
        for recipe, pair in PAIRS.items():
            layout = "mn_major" if recipe == "fp8_1x128" else "128x4"
            self.quantize(recipe, direction=pair)
            self.quantize(recipe, direction=pair, scale_layout=layout)
            self.quantize(recipe, direction=pair[1])
        for recipe in ("mxfp8", "nvfp4"):
            self.quantize(recipe, rounding="stochastic")
            self.quantize(recipe, direction=PAIRS[recipe], rounding="stochastic")
        self.quantize("nvfp4", direction=PAIRS["nvfp4"], hadamard="transpose")
        self.quantize(
            "nvfp4", direction=PAIRS["nvfp4"], hadamard="transpose", rounding="stochastic"
        )
        for recipe, pair in zip(
            ("mxfp8_2d", "nvfp4_2d", "fp8_128x128"), PAIRS.values(), strict=True
        ):
            self.quantize(recipe, direction=pair)
        amax = bq.amax(self.x, hadamard="transpose")
        assert to_host(bq.amax(self.x[:BAND], hadamard="transpose")) == spec.amax(
            to_host(self.x[:BAND]), hadamard="transpose"
        )
        ms = milliseconds(lambda: bq.amax(self.x, hadamard="transpose", out=amax))
        self.report("amax hadamard", self.x.nbytes, ms)

    def kernels(self) -> None:
        """The same jobs on each tile kernel, which is how their order in the table was chosen."""
        for recipe in ("mxfp8", "nvfp4"):
            for direction in ("row", PAIRS[recipe]):
                for kernel in bq.kernels():
                    if (kernel.op, kernel.backend, kernel.limits) == (
                        "quantize",
                        "cuda",
                        "",
                    ) and kernel.runnable:
                        self.quantize(recipe, kernel.name, direction=direction)

    def small(self) -> None:
        inputs = self.x.view(-1, 4096, 4096)[:16]  # ten times the cache
        tiny = self.x[:16]
        for recipe in ("mxfp8", "mxfp4", "nvfp4"):
            options = with_amax(recipe)
            outs = [bq.quantize(x, recipe, **options) for x in inputs]
            check_last_band(inputs[-1], outs[-1], **options)
            ms = replayed_milliseconds(
                [
                    partial(bq.quantize, x, recipe, out=q, **options)
                    for x, q in zip(inputs, outs, strict=True)
                ]
            )
            half = (inputs[0].nbytes + outs[0].nbytes) // 4096 * 1024  # in bf16 elements
            sources = inputs.flatten(1)[:, :half]
            copy_ms = replayed_milliseconds(
                [partial(torch.empty_like(x).copy_, x) for x in sources]
            )
            print(
                f"{recipe} 4096 x 4096, cold: {ms * 1e3:.1f} us,",
                f"{copy_ms / ms:.0%} of a copy of as many bytes",
            )

            out = bq.quantize(tiny, recipe, **options)
            check_last_band(tiny, out, **options)
            job = partial(bq.quantize, tiny, recipe, out=out, **options)
            replayed = replayed_milliseconds([job] * 100) * 1e3
            print(f"{recipe} 16 x {COLS}: {replayed:.2f} us in a graph")

    def grouped(self) -> None:
        for recipe in ("mxfp8", "nvfp4"):
            for direction in ("row", PAIRS[recipe]):
                options = {"direction": direction, "scale_layout": "128x4"}
                alone = self.quantize(recipe, **options)
                for count in (8, 64, 256):
                    rows = skewed_sizes(count, ROWS, 128)
                    self.group(f"{count} members", recipe, self.x, rows, None, options, alone)
                rows = skewed_sizes(256, ROWS, 1)
                self.group("256 ragged", recipe, self.x, rows, None, options, alone)
                cols = skewed_sizes(64, COLS * 64, 128)
                rows = np.full(64, ROWS // 64)
                self.group("64 widths", recipe, self.x.view(-1), rows, cols, options, alone)

    def schedules(self) -> None:
        """The persistent kernel against a launch for each member."""
        for total, multiple in ((ROWS, 128), (512, 1)):
            for direction in ("row", PAIRS["nvfp4"]):
                x, rows = self.x[:total], skewed_sizes(256, total, multiple)
                options = with_amax("nvfp4", direction=direction, scale_layout="128x4")
                with self.forced():
                    job, _ = checked_group("nvfp4", x, rows, None, options)
                    times = {"persistent": replayed_milliseconds([job] * 4)}
                members = [member for member in x.split(rows.tolist()) if len(member)]
                outs = [bq.quantize(member, "nvfp4", **options) for member in members]
                loop = [
                    partial(bq.quantize, member, "nvfp4", out=out, **options)
                    for member, out in zip(members, outs, strict=True)
                ]
                times["loop"] = replayed_milliseconds(loop) * len(loop)
                listing = ", ".join(f"{name} {ms * 1e3:.0f} us" for name, ms in times.items())
                print(f"{label_of('nvfp4', options)}, 256 members, {total} rows: {listing}")

    def group(
        self,
        label: str,
        recipe: str,
        x: Any,
        rows: Any,
        cols: Any,
        options: dict[str, Any],
        alone: float,
    ) -> None:
        with self.forced():
            job, results = checked_group(recipe, x, rows, cols, with_amax(recipe, **options))
            ms = milliseconds(job)
        moved = x.nbytes + sum(int(g.data_offsets[-1] + g.scale_offsets[-1]) for g in results)
        self.report(f"  {label}", moved, ms, f"{alone / ms:.1%} of ungrouped")


def checked_group(
    recipe: str, x: Any, rows: Any, cols: Any, options: dict[str, Any]
) -> tuple[Any, tuple[Any, ...]]:
    """A grouped call with sizes on the device, and its results, whose last member is checked."""
    sizes = {"group_rows": torch.tensor(rows, device="cuda")}
    if cols is not None:
        sizes["group_cols"] = torch.tensor(cols, device="cuda")
    out = bq.quantize_grouped(x, recipe, **sizes, **options)
    last = int(np.flatnonzero(rows if cols is None else rows * cols)[-1])
    for g in as_tuple(out):
        q = g[last]
        check_last_band(x.view(-1)[-q.shape[0] * q.shape[1] :].view(q.shape), q, **options)
    return partial(bq.quantize_grouped, x, recipe, out=out, **sizes, **options), as_tuple(out)


def skewed_sizes(count: int, total: int, multiple: int) -> Any:
    """Log-normal shares, as routers give: a few large members, many small, some empty."""
    rng = np.random.default_rng(count)
    weights = rng.lognormal(size=count)
    return rng.multinomial(total // multiple, weights / weights.sum()) * multiple


SECTIONS = (
    "rows",
    "inverse",
    "fake",
    "small",
    "training",
    "kernels",
    "grouped",
    "schedules",
    "peers",
    "choices",
    "torchao",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--kernel", help="force this quantize kernel")
    arguments = parser.parse_args()
    if not has_usable_gpu():
        return
    bench = Bench(arguments.kernel)
    for section in arguments.only:
        getattr(bench, section)()


if __name__ == "__main__":
    main()
