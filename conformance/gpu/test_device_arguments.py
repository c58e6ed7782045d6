"""What only a GPU has: scalars on the device, repeated calls, and CuPy."""

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant._native.library import Struct, ffi, lib, text
from support import cases
from support.devices import assert_same_bits, captured
from support.harness import assert_same_result, each_kernel

X = cases.random_values((256, 384), cases.BFLOAT16, 0)
PAIR = ("row", "transpose")


@pytest.mark.parametrize("direction", ["row", PAIR], ids=str)
def test_a_replayed_graph_reads_its_scalars_again(gpu, direction):
    torch = gpu.torch
    x = gpu.put(X)
    seed, offset, flag = (torch.zeros((), dtype=torch.int64, device="cuda") for _ in range(3))
    amax = torch.ones(1, device="cuda")
    options = {"direction": direction, "rounding": "stochastic"}
    scalars = {"amax": amax, "seed": seed, "offset": offset, "noop": flag}
    out = bq.quantize(x, "nvfp4", **options)

    def call():
        return captured(torch, lambda: bq.quantize(x, "nvfp4", out=out, **options, **scalars))

    for _, (graph, _) in each_kernel(gpu, "quantize", call):
        for step, skipped in [(1, False), (2, True), (3, False)]:
            (
                seed.fill_(-step),
                offset.fill_(2**40 + step),
                amax.fill_(9.0 * step),
                flag.fill_(skipped),
            )
            graph.replay()
            done = step - skipped
            values = {"amax": 9.0 * done, "seed": 2**64 - done, "offset": 2**40 + done}
            want = spec.quantize(X, "nvfp4", **options, **values)
            assert_same_result(gpu, *((out, want) if direction == "row" else (out[1], want[1])))


@pytest.mark.parametrize("value", [-3.0, 0.0, 1e-42, np.inf, np.nan])
def test_a_factor_on_the_device_that_cannot_be_used_becomes_one(gpu, value):
    q = bq.quantize(gpu.put(X), "nvfp4:nvfuser", encode_scale=gpu.put(np.float32(value)))
    assert_same_result(gpu, q, spec.quantize(X, "nvfp4:nvfuser", encode_scale=1.0))


def test_a_repeated_call_notices_each_change(gpu):
    x, host_amax = gpu.put(X), np.array(1, np.float32)
    out = bq.quantize(x, "nvfp4")

    def check(view=lambda x: x, **options):
        for _ in range(3):
            out.data.zero_()
            bq.quantize(view(x), "nvfp4", out=out, **options)
            assert_same_result(gpu, out, spec.quantize(view(X), "nvfp4", **options))

    check(amax=5.0)
    check(amax=6.0)
    check(amax=6.0, rounding="stochastic", seed=1)
    check(amax=6.0, rounding="stochastic", seed=2)
    check(amax=host_amax)
    host_amax[...] = 7
    check(amax=host_amax)
    check()
    check(lambda x: x.reshape(384, 256).T)
    check()
    out.data = out.data.clone()
    check()
    out.scales.set_(out.scales.clone())
    check()
    with pytest.raises(ValueError, match="this shape"):
        bq.quantize(x[:128], "nvfp4", out=out)
    with bq.use_kernel("quantize_cuda_tiles"):
        check()
        assert bq.last_kernel() == "quantize_cuda_tiles"


def test_arrays_on_the_wrong_device_are_refused(gpu):
    with pytest.raises(ValueError, match=r"out\.data is on the CPU; expected cuda:0"):
        bq.quantize(gpu.put(X), "mxfp8", out=bq.quantize(X, "mxfp8"))
    with pytest.raises(ValueError, match="amax is on cuda:0; expected the CPU"):
        bq.quantize(X, "nvfp4", amax=gpu.put(np.float32(1)))

    x, result = gpu.put(X), gpu.put(np.float32(0))
    for device, address, status, message in [
        (0, X.ctypes.data, lib.BQ_INVALID_ARGUMENT, "x is in host memory"),
        (0, x.data_ptr() + 1, lib.BQ_INVALID_ARGUMENT, "multiples of 2"),
        (63, x.data_ptr(), lib.BQ_UNSUPPORTED, "no such CUDA device"),
    ]:
        context = Struct("bq_context")(lib.BQ_CUDA, device)
        matrix = Struct("bq_matrix")(lib.BQ_BFLOAT16, address, 4, 4)
        assert lib.bq_amax(context, matrix, ffi.NULL, result.data_ptr()) == status
        assert message in text(lib.bq_last_error())


def test_cupy(gpu):
    cupy = pytest.importorskip("cupy")
    x = X.astype(np.float16)
    want = spec.quantize(x[:, :100], "nvfp4")
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        source = cupy.asarray(x)
        q = bq.quantize(source[:, :100], "nvfp4")
        for _ in range(3):
            bq.quantize(source[:, :100], "nvfp4", out=q)
        assert isinstance(q.data, cupy.ndarray)
        assert_same_bits(q.codes().get(), want.codes(), "codes")
    y = bq.dequantize(q, "float16", stream=stream)
    g = bq.quantize_grouped(source.T, "mxfp4", group_rows=[3, 70], stream=stream)
    stream.synchronize()
    assert_same_bits(y.get(), spec.dequantize(want, "float16"), "values")
    assert_same_bits(g[1].data.get(), spec.quantize(x.T[3:73], "mxfp4").data, "a member")
