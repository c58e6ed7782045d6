"""The recipe "sm90:fp8" gives the bits of torch._scaled_mm on a Hopper GPU."""

import numpy as np
import pytest

import blockquant_spec as spec
from support.devices import assert_same_bits

torch = pytest.importorskip("torch")

import blockquant.torch as bt  # noqa: E402

M, N, K = 128, 256, 1024


def operand(lines, blocks, scales, seed):
    """Magnitudes differ from block to block, so that the scales do."""
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.standard_normal((lines, K // 128))).repeat(128, 1)
    x = (rng.standard_normal((lines, K)) * sizes).astype(np.float32)
    layout = "mn_major" if blocks == "1x128" else "linear"
    return spec.quantize(x, f"fp8_{blocks}{scales}", scale_layout=layout)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("scales", ["", ":fp32"], ids=["powers of two", "free scales"])
@pytest.mark.parametrize("weight_blocks", ["128x128", "1x128"])
def test_the_recipe_is_scaled_mm(weight_blocks, scales, dtype, gpu):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the recipe is Hopper's")
    if tuple(map(int, torch.version.cuda.split("."))) < (12, 9):
        pytest.skip("torch._scaled_mm takes blocks of 128 only with CUDA 12.9 or later")
    x, w = operand(M, "1x128", scales, 0), operand(N, weight_blocks, scales, 1)
    arguments = bt.scaled_mm_operands(x.to("cuda"), w.to("cuda"))
    theirs = gpu.get(torch._scaled_mm(*arguments, out_dtype=getattr(torch, dtype)))
    assert_same_bits(theirs, spec.matmul(x, w, dtype=dtype, recipe="sm90:fp8"), "the product")
