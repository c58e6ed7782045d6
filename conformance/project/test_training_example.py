"""examples/train_nvfp4.py makes the recipe's products, and learns."""

import re
import runpy

import pytest

import blockquant_spec as spec
from support.paths import ROOT, run_python

torch = pytest.importorskip("torch")
pytest.importorskip("matplotlib")

from support.torch_results import host, randn  # noqa: E402

EXAMPLE = ROOT / "examples" / "train_nvfp4.py"


def test_its_three_products_are_those_of_the_recipe(device):
    shapes = {"x": (32, 48), "weight": (64, 48), "dy": (32, 64)}
    x, weight, dy = (
        randn(*shape, seed=seed, device=device.name, dtype=torch.float32)
        for seed, shape in enumerate(shapes.values())
    )
    step = torch.tensor(7, device=device.name)
    matmul = runpy.run_path(str(EXAMPLE))["Nvfp4Matmul"]
    y = matmul.apply(x.requires_grad_(), weight.requires_grad_(), step, 3)
    y.backward(dy)

    both = {"direction": ("row", "transpose"), "hadamard": "transpose"}
    xs = spec.quantize(host(x), "nvfp4", **both)
    ws = spec.quantize(host(weight), "nvfp4_2d", direction=both["direction"])
    dys = spec.quantize(host(dy), "nvfp4", rounding="stochastic", seed=3, offset=7, **both)
    for got, a, b in ((y, xs[0], ws[0]), (x.grad, dys[0], ws[1]), (weight.grad, dys[1], xs[1])):
        want = spec.scaled_matmul(a, b)
        # Float32 roundings only. One code that differed would be thousands of times more.
        assert abs(host(got) - want).max() < 1e-5 * abs(want).max()


@pytest.mark.slow
def test_both_runs_learn_alike_and_are_plotted(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    result = run_python(EXAMPLE, "--steps", 40, "--plot", tmp_path / "loss.png")
    assert result.returncode == 0, result.stderr
    bf16, nvfp4 = map(float, re.findall(r"([\d.]+) held out", result.stdout))
    assert bf16 < 3 and abs(nvfp4 - bf16) < 0.1  # an untrained model has ln 128, or 4.85
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
