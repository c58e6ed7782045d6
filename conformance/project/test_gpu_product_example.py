"""The example that checks a GPU's products on a CPU."""

import re
import runpy
import textwrap

import numpy as np
import pytest

import blockquant_spec as spec
from support.paths import ROOT, run_python

EXAMPLE = ROOT / "examples" / "check_gpu_product.py"


def test_the_manual_quotes_the_triton_kernel():
    page = (ROOT / "docs" / "testing-your-kernel.md").read_text()
    (quoted,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert textwrap.indent(quoted, "    ") in (ROOT / "examples" / "triton_matmul.py").read_text()


@pytest.mark.parametrize("wrong_bits", [0, 1])
def test_it_finds_one_wrong_bit(wrong_bits, tmp_path):
    """The spec stands in for the GPU."""
    x, w = np.random.default_rng(0).standard_normal((2, 8, 2048), np.float32)
    results = {
        name: spec.matmul(a, b, dtype=dtype, recipe=recipe).astype(np.float32)
        for name, (a, b, dtype, recipe) in runpy.run_path(str(EXAMPLE))["products"](x, w).items()
    }
    results["triton"].view(np.uint32)[3, 5] ^= wrong_bits
    np.savez(tmp_path / "products.npz", x=x, w=w, **results)
    result = run_python(EXAMPLE, "check", tmp_path / "products.npz")
    assert result.returncode == wrong_bits, result.stderr
    assert re.findall(r"(\d+) of 64 outputs differ", result.stdout) == [str(wrong_bits), "0", "0"]


def test_triton_cublas_and_scaled_mm_give_the_cpus_bits(gpu, tmp_path):
    pytest.importorskip("triton")
    if gpu.torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the example is for Hopper")
    if tuple(map(int, gpu.torch.version.cuda.split("."))) < (12, 9):
        pytest.skip("torch._scaled_mm takes blocks of 128 only with CUDA 12.9 or later")
    for action in ("record", "check"):
        result = run_python(EXAMPLE, action, tmp_path / "products.npz")
        assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(": 0 of 16,777,216 outputs differ") == 3
