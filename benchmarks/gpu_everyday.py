"""The casts at everyday sizes, called with default options but for 128x4 scales. Needs torch.

A time is the median replay of a graph of back-to-back calls, per call. The calls walk over inputs
that total about 200 MB, so that none is found in L2, but over at most 200 of them. A share compares
that with a replayed copy of as many bytes as the cast must move, counting one read of x.
"""

import argparse
import sys
from contextlib import nullcontext
from functools import partial
from typing import Any

import blockquant as bq

try:
    import torch

    from gpu_timing import check_last_band, replayed_milliseconds
except ImportError:
    print("GPU benchmarks skipped: they need torch")
    sys.exit()

COLS = 4096
ROTATED_BYTES = 200e6
MOST_CALLS = 200
CALLS: dict[str, tuple[str, dict[str, Any]]] = {
    "`nvfp4` rows, finding the amax": ("nvfp4", {}),
    "`nvfp4` rows": ("nvfp4", {"amax": 6.1}),
    "`mxfp8` rows": ("mxfp8", {}),
    "`nvfp4` pair": ("nvfp4", {"amax": 6.1, "direction": ("row", "transpose")}),
    "`mxfp8` pair": ("mxfp8", {"direction": ("row", "col")}),
}


def time_call(rows: int, recipe: str, options: dict[str, Any]) -> tuple[float, float]:
    """Return the milliseconds of a call, and of a copy of as many bytes."""
    count = min(max(2, round(ROTATED_BYTES / (2 * rows * COLS))), MOST_CALLS)
    inputs = torch.randn(count, rows, COLS, device="cuda", dtype=torch.bfloat16)
    call = partial(bq.quantize, recipe=recipe, scale_layout="128x4", **options)
    outs = [call(x) for x in inputs]
    results = outs[-1] if isinstance(outs[-1], tuple) else (outs[-1],)
    for q in results:
        largest = options.get("amax", float(inputs[-1].abs().max()))
        check_last_band(inputs[-1], q, **({} if q.tensor_scale is None else {"amax": largest}))
    ours = replayed_milliseconds(
        [partial(call, x, out=out) for x, out in zip(inputs, outs, strict=True)]
    )
    moved = inputs[-1].nbytes + sum(q.nbytes for q in results)
    sources = torch.randn(count, moved // 4096 * 1024, device="cuda", dtype=torch.bfloat16)
    return ours, replayed_milliseconds([partial(torch.empty_like(x).copy_, x) for x in sources])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[16, 128, 2048, 8192])
    parser.add_argument("--only", default="", help="the calls whose label has this text")
    parser.add_argument("--kernel", help="force this quantize kernel")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        return print("There is no GPU to time.")
    print(f"\n| {torch.cuda.get_device_name()} |", *(f"{n} x {COLS} |" for n in options.rows))
    print("|---|" + "--:|" * len(options.rows))
    for label, call in CALLS.items():
        if options.only in label:
            with bq.use_kernel(options.kernel) if options.kernel else nullcontext():
                times = [time_call(rows, *call) for rows in options.rows]
            print(f"| {label} |", *(f"{1e3 * ms:.1f} us, {copy / ms:.0%} |" for ms, copy in times))


if __name__ == "__main__":
    main()
