"""transpose and transpose_fused, on every kernel."""

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant import ops
from support import cases, fusion_cases
from support.devices import Guarded, assert_same_bits
from support.fusion_cases import (
    Placed,
    check_transpose,
    check_transpose_fused,
    for_examples,
    random_bits,
)

SIZES = [1, 2, 4, 8]


def test_the_spec_moves_each_element_to_its_permuted_index():
    x = np.arange(24).reshape(2, 3, 4)
    y = spec.transpose(x, (2, 0, -2))
    assert y.flags.c_contiguous
    assert all(y[k, i, j] == x[i, j, k] for i, j, k in np.ndindex(x.shape))
    assert not np.shares_memory(spec.transpose(x, (0, 1, 2)), x)


def test_any_permutation(device):
    for_examples(device, 400, 300)(lambda data: fusion_cases.check_a_random_transpose(device, data))


def test_any_program_and_permutation(device):
    run = for_examples(device, 200, 10)
    run(lambda data: fusion_cases.check_a_random_fused_transpose(device, data))


def test_every_opcode_on_hard_operands(device):
    fusion_cases.check_every_primitive(device)


@pytest.mark.parametrize("itemsize", SIZES)
@pytest.mark.parametrize(("rows", "offset"), [(1088, 0), (1088, 16), (1027, 3)])
def test_outputs_too_large_for_the_caches(device, itemsize, rows, offset):
    x = random_bits((rows, 4200 // itemsize), itemsize)
    check_transpose(device, x, out_offset=offset, threads=3)


@pytest.mark.parametrize("itemsize", SIZES)
def test_thin_and_batched_shapes(device, itemsize):
    for shape, axes in [
        ((), None),
        ((70_001,), None),
        ((3, 40_000), None),
        ((40_000, 3), None),
        ((9000, 2, 2), (0, 2, 1)),
        ((150, 140, 2), (1, 0, 2)),
        ((150, 140, 3), (1, 0, 2)),
        ((2, 3, 40_000), (1, 0, 2)),
        ((3, 4, 5, 6, 7, 8), (3, 4, 0, 1, 5, 2)),
    ]:
        check_transpose(device, random_bits(shape, itemsize), axes)


def test_two_large_inputs_that_lie_either_way(device):
    a, b = (cases.random_values((1100, 2050), cases.BFLOAT16, seed, "normal") for seed in (0, 1))
    for order in ((0, 1), (1, 0)):
        check_transpose_fused(device, lambda a, b: a + b, (a, Placed(b, order)), threads=3)


def test_halves_are_views_of_one_input(device):
    x = cases.random_values((3, 70, 2 * 83), cases.FLOAT16, 0, "normal")
    inputs = x, x[0, 0], x[:, :, :1]
    check_transpose_fused(device, lambda x, b, k: ops.geglu((x + b) * k), inputs, (2, 0, 1))


def test_preparing_writes_nothing(device):
    x, out = device.put(np.ones((8, 16), np.float32)), Guarded(device, (16, 8), np.float32)
    assert bq.transpose_fused(ops.neg, x, prepare=True, out=out.array) is out.array
    out.assert_untouched()
    bq.transpose_fused(ops.neg, x, out=out.array)
    assert (out.read() == -1).all()


@pytest.mark.parametrize("dtype", ["bool", "float8_e4m3fn", "bfloat16", "S4", "c8", "M8[ns]"])
def test_any_numpy_dtype_of_these_sizes(dtype):
    x = (random_bits((19, 70), np.dtype(dtype).itemsize) & 0x41).view(dtype)
    assert_same_bits(bq.transpose(x), x.T, dtype)


def test_numpy_views_of_every_kind():
    x = random_bits((90, 140), 4)
    records = np.zeros(x.shape, "i1,i4")
    records["f1"] = x
    repeated = np.broadcast_to(x[:1], x.shape), np.broadcast_to(x[:, :1], x.shape)
    for view in (x[::-1], x[:, ::-3], x[::2, ::2], x.astype(">i4"), records["f1"], *repeated):
        for axes in ((1, 0), (0, 1)):
            assert np.array_equal(bq.transpose(view, axes), view.transpose(axes))


def test_torch_tensors_give_torch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.randn(5, 33, 40)
    for tensor in (x.bfloat16(), x > 0, x.double()[:, ::2], torch.complex(x, x).conj()):
        assert torch.equal(bq.transpose(tensor, (1, 2, 0)), tensor.permute(1, 2, 0))
    y = bq.transpose_fused(lambda a, k: a * k, (x.bfloat16(), torch.tensor(0.5)))
    assert torch.equal(y, (x.bfloat16() * 0.5).permute(2, 1, 0))


@pytest.mark.parametrize("package", [bq, spec])
@pytest.mark.parametrize(
    ("x", "axes", "error", "words"),
    [
        (np.zeros((2, 3)), (0, 0), ValueError, "each of the 2 axes once"),
        (np.zeros((2, 3)), (0,), ValueError, "each of the 2 axes once"),
        (np.zeros((2, 3)), (0, 2), ValueError, "axes is 2; expected -2 to 1"),
        (np.zeros((2, 3)), (0, 1.0), TypeError, "expected an integer"),
        (np.zeros((2, 3)), 1, TypeError, "expected a sequence"),
        (np.zeros((1,) * 7), None, ValueError, "7 axes; the limit is 6"),
        (np.zeros(2, np.complex128), None, TypeError, "1, 2, 4 or 8 bytes"),
        (np.zeros(2, object), None, TypeError, "plain elements"),
    ],
)
def test_bad_arguments(package, x, axes, error, words):
    with pytest.raises(error, match=words):
        package.transpose(x, axes)


def test_a_bad_out_is_refused_and_left_alone():
    x = np.arange(16.0).reshape(4, 4)
    with pytest.raises(ValueError, match="out overlaps x"):
        bq.transpose(x, out=x)
    assert np.array_equal(x.ravel(), np.arange(16))
    with pytest.raises(ValueError, match=r"expected \(4, 2\)"):
        bq.transpose(x[:2], out=np.empty((2, 4)))
    with pytest.raises(TypeError, match="expected float64"):
        bq.transpose(x, out=np.empty((4, 4), np.int64))
