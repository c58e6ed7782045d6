"""What can go stale when a call is given `out`: its cached structs, its extras, and autograd."""

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from support import cases
from support.devices import Host
from support.harness import assert_same_result
from support.replays import only_replays

X = cases.random_values((64, 64), cases.FLOAT32, 0)
PAIR = ("row", "col")


def warmed(x, recipe="mxfp8", **options):
    """An `out` whose next call with these options would be a repeat."""
    out = bq.quantize(x, recipe, **options)
    for _ in range(2):
        bq.quantize(x, recipe, out=out, **options)
    with only_replays():
        bq.quantize(x, recipe, out=out, **options)
    return out


def tensor(array):
    return pytest.importorskip("torch").tensor(array)


each_framework = pytest.mark.parametrize("put", [np.array, tensor], ids=["numpy", "torch"])


@pytest.mark.parametrize("direction", ["row", PAIR], ids=str)
def test_a_repeat_reads_the_new_input_and_checks_nothing_again(device, monkeypatch, direction):
    out = warmed(device.put(X), "nvfp4", direction=direction)
    monkeypatch.setattr(bq.casts, "resolve_input", None)
    x, equal = cases.random_values(X.shape, X.dtype, 1), direction[:1] + direction[1:]
    assert bq.quantize(device.put(x), "nvfp4", out=out, direction=equal) is out
    want = spec.quantize(x, "nvfp4", direction=direction)
    for got, wanted in zip(out, want, strict=True) if direction == PAIR else [(out, want)]:
        assert_same_result(device, got, wanted)


def test_a_repeat_notices_each_option(device):
    x, random = device.put(X), {"rounding": "stochastic", "amax": 9.0}
    for change in [
        {"seed": 1},
        {"offset": 1},
        {"origin": (1, 0)},
        {"member": 1},
        {"amax": 3.0},
        {"rounding": "nearest"},
    ]:
        out = warmed(x, "nvfp4", **random)
        bq.quantize(x, "nvfp4", out=out, **random | change)
        assert_same_result(device, out, spec.quantize(X, "nvfp4", **random | change))
    out = warmed(x, "nvfp4", **random)
    with pytest.raises(TypeError, match=r"member is 0\.0"):
        bq.quantize(x, "nvfp4", out=out, member=0.0, **random)
    with pytest.raises(TypeError, match="x's dtype is int32"):
        bq.quantize(device.put(X.view(np.int32)), "nvfp4", out=out, **random)
    with pytest.raises(ValueError, match="this shape"):
        bq.quantize(x[:32], "nvfp4", out=out, **random)


def test_a_repeat_notices_a_forced_kernel():
    out = warmed(X)
    with bq.use_kernel("quantize_portable"):
        bq.quantize(X, "mxfp8", out=out)
    assert bq.last_kernel() == "quantize_portable"


@each_framework
@pytest.mark.parametrize("name", ["hadamard_signs", "seed", "offset", "amax"])
def test_an_option_that_the_host_reads_may_change_in_place(put, name):
    value = put(np.ones((), "f4" if name == "amax" else "i8"))
    options = {"rounding": "stochastic", "hadamard": "row"}
    for number in (1, 2):
        value[...] = number
        out = bq.quantize(put(X), "nvfp4", **options, **{name: value})
        for _ in range(3):
            bq.quantize(put(X), "nvfp4", out=out, **options, **{name: value})
        assert_same_result(Host(), out, spec.quantize(X, "nvfp4", **options, **{name: number}))
    if name != "hadamard_signs":
        value[...] = 3
        bq.quantize(put(X), "nvfp4", out=out, **options, **{name: value})
        assert_same_result(Host(), out, spec.quantize(X, "nvfp4", **options, **{name: 3}))


@pytest.mark.parametrize(
    ("put", "change", "message"),
    [
        (tensor, lambda q: q.data.t_(), "expected a contiguous array"),
        (tensor, lambda q: q.data.resize_(32, 64), r"shape \(32, 64\)"),
        (tensor, lambda q: q.scales.resize_(2, 64), r"shape \(2, 64\)"),
        (np.array, lambda q: q.data.setflags(write=False), "read-only"),
        (np.array, lambda q: q.data.resize((128, 32), refcheck=False), r"shape \(128, 32\)"),
        (np.array, lambda q: setattr(q, "dbias", X[0]), "dbias=False"),
    ],
)
def test_a_repeat_refuses_an_output_that_was_changed_in_place(put, change, message):
    x = put(X)
    out = warmed(x)
    change(out)
    with pytest.raises(ValueError, match=message):
        bq.quantize(x, "mxfp8", out=out)


def test_a_repeat_gives_out_the_shape_of_each_input():
    out = bq.quantize(X, "mxfp8")
    for shape in [(2, 32, 64), X.shape] * 4:
        assert bq.quantize(X.reshape(shape), "mxfp8", out=out).shape == shape


def test_a_repeat_refuses_a_pair_from_two_calls():
    pairs = [bq.quantize_grouped(X[None], "mxfp8", direction=PAIR) for _ in range(2)]
    for _ in range(2):
        bq.quantize_grouped(X[None], "mxfp8", direction=PAIR, out=pairs[0])
    with only_replays():
        bq.quantize_grouped(X[None], "mxfp8", direction=PAIR, out=pairs[1])
    with pytest.raises(ValueError, match="results of two calls"):
        bq.quantize_grouped(X[None], "mxfp8", direction=PAIR, out=(pairs[0][0], pairs[1][1]))


@pytest.mark.parametrize("extra", ["unquantized", "dbias"])
@pytest.mark.parametrize("sizes", [{}, {"group_rows": [40, 24]}], ids=["plain", "grouped"])
@pytest.mark.parametrize("module", ["blockquant", "blockquant.torch"])
def test_a_fused_calls_extras_cannot_go_stale(module, sizes, extra):
    library = pytest.importorskip(module)
    x = X if library is bq else tensor(X)
    out = library.quantize_fused(bq.ops.neg, x, "mxfp8", **sizes, **{extra: True})
    with pytest.raises(ValueError, match=f"out is not from a call with {extra}=False"):
        (library.quantize_grouped if sizes else library.quantize)(x, "mxfp8", out=out, **sizes)


WRITERS = {
    "dequantize": (lambda x, **o: bq.dequantize(bq.quantize(x, "mxfp8"), **o), None),
    "dequantize a group": (
        lambda x, **o: bq.dequantize(bq.quantize_grouped(x[None], "mxfp8"), **o),
        None,
    ),
    "fake_quantize": (lambda x, **o: bq.fake_quantize(x, "mxfp8", **o), None),
    "amax": (bq.amax, None),
    "transpose": (bq.transpose, None),
    "transpose_fused": (lambda x, **o: bq.transpose_fused(bq.ops.neg, x, **o), None),
    "pack": (lambda x, **o: bq.pack(x, (8, 8), **o), None),
    "unpack": (lambda x, **o: bq.unpack(bq.pack(x, (8, 8)), x.shape, **o), None),
    "matmul_int4": (lambda x, **o: bq.matmul_int4(x, bq.quantize_int4(x), **o), None),
    "quantize": (lambda x, **o: bq.quantize(x, "fp8_1x128", **o), "scales"),
    "quantize_grouped": (lambda x, **o: bq.quantize_grouped(x[None], "nvfp4", **o), "tensor_scale"),
    "quantize_fused": (
        lambda x, **o: bq.quantize_fused(bq.ops.neg, x, "mxfp8", dbias=True, **o),
        "dbias",
    ),
    "convert_scales": (
        lambda x, **o: bq.convert_scales(bq.quantize(x, "fp8_1x128"), "mn_major", **o),
        "scales",
    ),
}


@pytest.mark.parametrize(("write", "attribute"), WRITERS.values(), ids=WRITERS)
def test_autograd_refuses_a_saved_tensor_that_was_overwritten(write, attribute):
    x = tensor(X)
    out = write(x)
    saved = getattr(out, attribute) if attribute else out
    for _ in range(4):  # The last calls are repeats.
        loss = (saved * x.new_ones((), requires_grad=True)).sum()
        write(x, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_call_that_writes_nothing_leaves_autograd_alone():
    x = tensor(X)
    out = bq.transpose_fused(bq.ops.neg, x)
    version = out._version
    bq.transpose_fused(bq.ops.neg, x, out=out, prepare=True)
    with pytest.raises(ValueError, match="threads"):
        bq.transpose(x, out=out, threads=0)
    assert out._version == version


def test_outputs_made_in_inference_mode_can_be_written():
    with pytest.importorskip("torch").inference_mode():
        x = tensor(X)
        out = warmed(x)
        bq.quantize(-x, "mxfp8", out=out)
    assert_same_result(Host(), out, spec.quantize(-X, "mxfp8"))
