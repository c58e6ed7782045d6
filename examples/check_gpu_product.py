"""Check a GPU's matrix products bit for bit, on a machine that has no GPU.

python examples/check_gpu_product.py record products.npz    on an H100, with torch and Triton
python examples/check_gpu_product.py check products.npz     anywhere
"""

import argparse
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import blockquant as bq

SIZE = 4096  # of M, N and K
SEGMENT = 1024  # "sm90" is one chain of tensor-core steps for a K up to this


class Product(NamedTuple):
    """The arguments with which `bq.matmul` gives a GPU library's bits."""

    x: Any
    w: bq.Quantized
    dtype: str
    recipe: str


def products(x: NDArray[np.float32], w: NDArray[np.float32]) -> dict[str, Product]:
    """Quantize the operands for each library. MXFP8's values are exact in bfloat16."""
    x16 = x.astype("bfloat16")
    x8 = bq.quantize(x, "fp8_1x128:fp32", scale_layout="mn_major")
    return {
        "triton": Product(x16, bq.quantize(w, "mxfp8"), "float32", "sm90"),
        "cublas": Product(
            x16[:, :SEGMENT], bq.quantize(w[:, :SEGMENT], "mxfp8"), "bfloat16", "sm90"
        ),
        "scaled_mm": Product(x8, bq.quantize(w, "fp8_128x128:fp32"), "float32", "sm90:fp8"),
    }


def record(path: str) -> None:
    """Run each library on the GPU, and save the operands and the results."""
    import torch
    from triton_matmul import triton_matmul

    import blockquant.torch as bt

    def in_bfloat16(product: Product) -> list[torch.Tensor]:
        sides = product.x.astype(np.float32), bq.dequantize(product.w)
        return [torch.from_numpy(side).to("cuda", torch.bfloat16) for side in sides]

    x, w = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
    cases = products(x, w)
    a, b = in_bfloat16(cases["cublas"])
    fp8 = bt.scaled_mm_operands(cases["scaled_mm"].x.to("cuda"), cases["scaled_mm"].w.to("cuda"))
    results = {
        "triton": triton_matmul(*in_bfloat16(cases["triton"])),
        "cublas": a @ b.T,
        "scaled_mm": torch._scaled_mm(*fp8, out_dtype=torch.float32),
    }
    np.savez(path, x=x, w=w, **{name: y.float().cpu().numpy() for name, y in results.items()})


def check(path: str) -> int:
    """Compute each saved product on the CPU, and return how many outputs differ in any bit."""
    total = 0
    with np.load(path) as saved:
        for name, (x, w, dtype, recipe) in products(saved["x"], saved["w"]).items():
            want = bq.matmul(x, w, dtype=dtype, recipe=recipe).astype(np.float32)
            wrong = np.count_nonzero(want.view(np.uint32) != saved[name].view(np.uint32))
            print(f"{name}: {wrong:,} of {want.size:,} outputs differ from {recipe}")
            total += wrong
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("path", help="an .npz file")
    arguments = parser.parse_args()
    if arguments.action == "record":
        record(arguments.path)
    elif check(arguments.path):
        sys.exit(1)
