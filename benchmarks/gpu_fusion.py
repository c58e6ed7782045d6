"""Transposes and fused calls on a CUDA card, as shares of a device copy in the same run.

Bytes are the fewest that a job must move. Every job is checked against the spec before it is timed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import blockquant as bq
import blockquant_spec as spec
from blockquant import ops

try:
    import torch

    from gpu_timing import BAND, check_last_band, copy_rate, has_usable_gpu, milliseconds, to_host
except ImportError:
    print("GPU benchmarks skipped: they need torch")
    sys.exit()

ROWS, COLS = 65536, 7168
SECTIONS = ("quantize", "transposes", "first_calls")
SAMPLED_COLS = 64  # of dbias


def bias_relu(x: Any, bias: Any) -> Any:
    return ops.relu(x + bias)


def torchao_bias_relu(x: Any, bias: Any, decode_scale: Any) -> Any:
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    from torchao.prototype.mx_formats.utils import to_blocked

    scales, data = nvfp4_quantize(torch.relu(x + bias), 16, decode_scale)
    return data, to_blocked(scales)


def gelu_backward(x: Any, gradient: Any) -> Any:
    return gradient * ops.dgelu(x)


# The function, its inputs' shapes, the recipe and the options.
SQUARE, SWIZZLED = (ROWS, COLS), {"scale_layout": "128x4"}
PAIR = SWIZZLED | {"direction": ("row", "col")}
FUSED: dict[str, tuple[Any, ...]] = {
    "relu(x + b), nvfp4, given amax": (
        bias_relu,
        [SQUARE, (COLS,)],
        "nvfp4",
        SWIZZLED | {"amax": 9.1},
    ),
    "relu(x + b), nvfp4, amax pass": (bias_relu, [SQUARE, (COLS,)], "nvfp4", SWIZZLED),
    "swiglu, mxfp8": (ops.swiglu, [(ROWS, 2 * COLS)], "mxfp8", SWIZZLED),
    "relu(x + b), mxfp8 pair": (bias_relu, [SQUARE, (COLS,)], "mxfp8", PAIR),
    "gelu backward, dbias, mxfp8 pair": (
        gelu_backward,
        [SQUARE, SQUARE],
        "mxfp8",
        PAIR | {"dbias": True},
    ),
}


def normal(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def random_bits(shape: tuple[int, ...], size: int) -> torch.Tensor:
    dtype = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[size]
    widened = (*shape[:-1], shape[-1] * size)
    return torch.randint(256, widened, device="cuda", dtype=torch.uint8).view(dtype)


def require_equal(got: Any, want: Any, what: str) -> None:
    if got.shape != want.shape or got.tobytes() != want.tobytes():
        raise AssertionError(f"{what} differs from the spec")


class Bench:
    def __init__(self, peers: bool) -> None:
        self.peers = peers
        self.copy = copy_rate(normal(SQUARE))
        print(f"{torch.cuda.get_device_name()}: copy {self.copy / 1e9:.2f} TB/s")

    def report(self, label: str, moved: int, job: Callable[[], Any], peer: Any = None) -> None:
        """`peer` is a function for torch.compile, and its arguments."""
        elapsed = milliseconds(job)
        line = f"{label:44} {elapsed:6.3f} ms {moved / elapsed / self.copy:6.1%}"
        if peer and self.peers:
            torch.compiler.reset()
            compiled = partial(torch.compile(peer[0], dynamic=False), *peer[1:])
            line += f"   torch.compile {moved / milliseconds(compiled) / self.copy:6.1%}"
        print(line)

    def quantize(self) -> None:
        for label, (function, shapes, recipe, options) in FUSED.items():
            inputs = [normal(shape) for shape in shapes]
            call = partial(bq.quantize_fused, function, inputs, recipe, **options)
            out = call()
            results = out if isinstance(out, tuple) else (out,)
            check_fused(function, inputs, results)
            # An amax pass reads the inputs again.
            reads = 2 if results[0].tensor_scale is not None and "amax" not in options else 1
            moved = reads * sum(x.nbytes for x in inputs)
            moved += sum(q.data.nbytes + q.scales.nbytes for q in results)
            peer = None
            if function is bias_relu and "amax" in options and find_spec("torchao"):
                peer = (torchao_bias_relu, *inputs, results[0].tensor_scale / (6 * 448))
            self.report(label, moved, partial(call, out=out), peer)

    def transposes(self) -> None:
        for size in (1, 2, 4, 8):
            self.transpose(SQUARE, size, (1, 0))
        for size in (1, 2, 4):
            self.transpose((ROWS - 1, COLS - 1), size, (1, 0))
        self.transpose((64, 1024, 56, 128), 2, (0, 2, 1, 3))
        self.transpose((256, 56, 56, 512), 2, (0, 3, 1, 2))
        self.transpose((8, 12, 256, 10, 6, 256), 2, (4, 1, 5, 3, 0, 2))

        a, b = normal(SQUARE), normal(SQUARE)
        call = partial(bq.transpose_fused, lambda a, b: a + b, (a, b))
        out = call()
        want = spec.transpose_fused(lambda a, b: a + b, (to_host(a[-BAND:]), to_host(b[-BAND:])))
        require_equal(to_host(out[:, -BAND:]), want, "a + b")
        peer = (lambda a, b: (a + b).T.contiguous(), a, b)
        self.report("transpose of a + b, bf16", 3 * a.nbytes, partial(call, out=out), peer)

    def transpose(self, shape: tuple[int, ...], size: int, axes: tuple[int, ...]) -> None:
        x = random_bits(shape, size)
        out = bq.transpose(x, axes)
        kept = BAND if len(shape) == 2 else 1
        tail = out.narrow(axes.index(0), shape[0] - kept, kept)
        require_equal(to_host(tail), spec.transpose(to_host(x[-kept:]), axes), "a transpose")
        label = f"{size}-byte {'x'.join(map(str, shape))} {''.join(map(str, axes))}"
        peer = (lambda x: x.permute(axes).contiguous(), x)
        self.report(label, 2 * x.nbytes, partial(bq.transpose, x, axes, out=out), peer)

    def first_calls(self) -> None:
        with tempfile.TemporaryDirectory() as cache:
            for state in ("an empty cache", "the disk cache"):
                print(f"First calls in a new process, from {state}:", flush=True)
                command = [sys.executable, __file__, "--time-first-calls"]
                subprocess.run(command, env=os.environ | {"BLOCKQUANT_CACHE": cache}, check=True)


def check_fused(function: Any, inputs: list[torch.Tensor], results: tuple[Any, ...]) -> None:
    band = [to_host(x[-BAND:] if x.ndim == 2 else x) for x in inputs]
    values = torch.from_numpy(spec.evaluate(function, band).view(np.int16)).view(torch.bfloat16)
    x = torch.empty(SQUARE, device="cuda", dtype=torch.bfloat16)
    x[-BAND:] = values
    for q in results:
        amax = {} if q.tensor_scale is None else {"amax": float(q.tensor_scale)}
        check_last_band(x, q, **amax)
    if results[0].dbias is not None:
        strip = [to_host(x[:, -SAMPLED_COLS:]) for x in inputs]
        want = spec.quantize_fused(function, strip, "mxfp8", dbias=True).dbias
        require_equal(to_host(results[0].dbias[-SAMPLED_COLS:]), want, "dbias")


def time_first_calls() -> None:
    """CUDA has started beforehand. The first line includes loading NVRTC, if that is needed."""
    bq.quantize(normal((BAND, BAND)), "mxfp8")
    for label, (function, shapes, recipe, options) in FUSED.items():
        inputs = [normal(shape) for shape in shapes]
        torch.cuda.synchronize()
        start = time.perf_counter()
        bq.quantize_fused(function, inputs, recipe, **options)
        torch.cuda.synchronize()
        print(f"  {label:42} {1000 * (time.perf_counter() - start):6.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--peers", action="store_true", help="also time torch.compile")
    parser.add_argument("--time-first-calls", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not has_usable_gpu():
        return
    if arguments.time_first_calls:
        time_first_calls()
    else:
        bench = Bench(arguments.peers)
        for section in arguments.only:
            getattr(bench, section)()


if __name__ == "__main__":
    main()
