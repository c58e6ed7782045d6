"""A Triton matmul that sums along K in the order of the recipes "sm90" and "sm80"."""

import torch
import triton
import triton.language as tl


@triton.jit
def product_kernel(x, w, y, n, k):
    """Compute one 64 x 64 tile of y."""
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)
    cols = tl.program_id(1) * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for segment in range(0, k, 1024):
        chain = tl.zeros((64, 64), tl.float32)
        for offset in range(0, 1024, 64):
            ks = segment + offset + tl.arange(0, 64)
            a = tl.load(x + rows[:, None] * k + ks[None, :])
            b = tl.load(w + cols[None, :] * k + ks[:, None])
            chain = tl.dot(a, b, chain)
        total += chain
    tl.store(y + rows[:, None] * n + cols[None, :], total)


def triton_matmul(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """Return x @ w.T in float32, for bfloat16 matrices on a GPU."""
    (m, k), n = x.shape, len(w)
    if m % 64 or n % 64 or k % 1024:
        raise ValueError(f"M, N and K are {m}, {n} and {k}; expected multiples of 64, 64 and 1024")
    y = torch.empty(m, n, dtype=torch.float32, device=x.device)
    product_kernel[m // 64, n // 64](x.contiguous(), w.contiguous(), y, n, k)
    return y
