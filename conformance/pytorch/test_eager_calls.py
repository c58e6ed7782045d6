"""A repeated call skips its operator, unless something in torch needs to see it."""

from contextlib import nullcontext

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.overrides import TorchFunctionMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import blockquant as bq  # noqa: E402
import blockquant.torch as bt  # noqa: E402
import blockquant_spec as spec  # noqa: E402
from support.replays import only_replays  # noqa: E402
from support.torch_results import assert_same, host, randn  # noqa: E402

CALLS = {
    "quantize": lambda library, x: library.quantize(x, "nvfp4", direction=("row", "col")),
    "fake_quantize": lambda library, x: library.fake_quantize(x, "nvfp4"),
    "quantize_grouped": lambda library, x: library.quantize_grouped(x[None], "nvfp4"),
    "dequantize": lambda library, x: library.dequantize(library.quantize(x, "mxfp4")),
    "convert_scales": lambda library, x: library.convert_scales(
        library.quantize(x, "mxfp4"), "128x4"
    ),
    "amax": lambda library, x: library.amax(x),
    "transpose": lambda library, x: library.transpose(x),
    "quantize_fused": lambda library, x: library.quantize_fused(
        lambda a, k: bq.ops.swiglu(a) * k, (x, 0.5), "mxfp8", unquantized=True
    ),
    "transpose_fused": lambda library, x: library.transpose_fused(bq.ops.neg, x),
}
each_name = pytest.mark.parametrize("name", CALLS)


def warmed(name, device="cpu"):
    for seed in range(2):
        CALLS[name](bt, randn(32, 64, seed=seed, device=device))
    return lambda x: CALLS[name](bt, x)


@each_name
def test_the_third_call_is_a_replay(device, name):
    call, x = warmed(name, device.name), randn(32, 64, seed=2, device=device.name)
    with only_replays():
        got = call(x)
    want = CALLS[name](spec, host(x))
    assert_same(got, np.asarray(want) if name == "amax" else want)


def test_a_replay_takes_a_new_seed(device):
    x = randn(32, 64, device=device.name)
    for step, seed in enumerate([1, 2, 3, 2**64 - 1]):
        options = {"rounding": "stochastic", "seed": seed, "offset": step + 1}
        with only_replays() if step > 1 else nullcontext():
            assert_same(
                bt.quantize(x, "mxfp4", **options), spec.quantize(host(x), "mxfp4", **options)
            )


class Noting:
    def note(self, function, types, arguments=(), keywords=None):
        self.names.append(str(function))
        return function(*arguments, **keywords or {})


class DispatchMode(Noting, TorchDispatchMode):
    __torch_dispatch__ = Noting.note


class FunctionMode(Noting, TorchFunctionMode):
    __torch_function__ = Noting.note


@each_name
@pytest.mark.parametrize("kind", [DispatchMode, FunctionMode])
def test_a_mode_still_sees_the_operator(name, kind):
    call, x, mode = warmed(name), randn(32, 64), kind()
    mode.names = []
    with mode:
        call(x)
    assert any(seen.startswith(f"blockquant.{name}") for seen in mode.names)


def test_the_profiler_and_a_subclass_still_see_the_operator():
    call, x = warmed("fake_quantize"), randn(32, 64)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call(x)
    assert "blockquant::fake_quantize" in [event.name for event in profile.events()]

    class Tagged(torch.Tensor):
        pass

    for _ in range(3):
        assert type(bt.transpose(x.as_subclass(Tagged))) is Tagged


@pytest.mark.parametrize("name", ["fake_quantize", "transpose", "matmul"])
def test_a_gradient_passes_after_calls_that_needed_none(device, name):
    x = randn(32, 32, device=device.name, dtype=torch.float32)
    w = bq.prepack(bq.quantize(torch.eye(32, device=device.name), "mxfp8"))
    call = (lambda x: bt.matmul(x, w)) if name == "matmul" else lambda x: CALLS[name](bt, x)
    plain = [call(x) for _ in range(2)][-1]
    with only_replays(), torch.no_grad():
        assert not call(x.requires_grad_()).requires_grad
    for seed in range(3):
        y, dy = call(x), randn(32, 32, seed=seed, device=device.name, dtype=torch.float32)
        assert_same(y, plain)
        assert torch.equal(torch.autograd.grad(y, x, dy)[0], dy.T if name == "transpose" else dy)


def test_a_replays_results_follow_inference_mode(device):
    call, x = warmed("fake_quantize", device.name), randn(32, 64, device=device.name)
    with only_replays():
        with torch.inference_mode():
            assert call(x).is_inference()
        assert not call(x).is_inference()


def test_autograd_sees_a_replay_that_overwrites_out():
    x = randn(32, 128)
    out = bt.quantize(x, "fp8_1x128")
    for _ in range(4):
        loss = (out.scales * torch.ones((), requires_grad=True)).sum()
        assert bt.quantize(x, "fp8_1x128", out=out) is out
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
