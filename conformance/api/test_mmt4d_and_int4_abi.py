"""What only a C caller of the tiling and int4 functions can see: sizes, checks and buffers."""

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant._native.library import Struct, check, ffi, lib
from support.c_structs import struct
from support.devices import Guarded, assert_same_bits
from support.products.matmul_cases import HOST

X = np.random.default_rng(0).normal(size=(37, 290)).astype(np.float32)
MEMORY = np.zeros((6, 1 << 16), np.uint8)
A, B, C, D, E, F = (row.ctypes.data for row in MEMORY)


def weights(**changes):
    return struct("bq_int4_weights", (1, 37, 290, 32, A, 9472, B, C, 2560), **changes)


def matrix(**changes):
    return struct("bq_matrix", (lib.BQ_FLOAT32, X.ctypes.data, *X.shape), **changes)


def pack(packed=B, size=96, **changes):
    return lib.bq_pack(
        ffi.NULL, struct("bq_tiling", (16, 1, 5, 7, 2, 4), **changes), A, packed, size
    )


def mmt4d(acc=0, **changes):
    shape = struct("bq_mmt4d_shape", (lib.BQ_S16U4, 1, 1, 1, 1, 1, 32, 8), **changes)
    return lib.bq_mmt4d(ffi.NULL, shape, A, B, acc, C)


def matmul(recipe=0, x=None, workspace=E, size=1 << 16, **changes):
    return lib.bq_matmul_int4(
        ffi.NULL, recipe, x or matrix(), weights(**changes), D, workspace, size
    )


def search(importance=None, count=290, at=None):
    given = np.ones(290, np.float32) if importance is None else importance
    address = given.ctypes.data if at is None else at
    return lib.bq_quantize_int4_search(ffi.NULL, matrix(), 0, address, count, weights())


def ending_in(weight):
    return np.array([1] * 289 + [weight], np.float32)


def test_the_size_queries_agree_with_the_spec():
    sizes = np.zeros(2, np.int64)
    answers = ffi.from_buffer("int64_t[]", sizes)
    check(lib.bq_int4_size(weights(), answers, answers + 1))
    packed = spec.quantize_int4(X, group_size=32)
    assert sizes.tolist() == [packed.data.nbytes, packed.scales.nbytes]
    check(lib.bq_packed_size(Struct("bq_tiling")(4, 3, 5, 7, 2, 4), answers))
    assert sizes[0] == spec.pack(np.zeros((3, 5, 7), "uint4"), (2, 4)).nbytes
    assert lib.bq_matmul_int4_workspace_size(-1, 8) < 0


@pytest.mark.parametrize("cols", [256, 290])
@pytest.mark.parametrize("offset", [0, 1, 49])
def test_weights_and_the_workspace_stay_inside_their_sizes(cols, offset):
    want = spec.quantize_int4(X[:, :cols], group_size=32)
    x = matrix(cols=cols, pitch=X.strides[0])
    arrays = {name: getattr(want, name) for name in ("data", "scales", "zeros")}
    buffers = {name: Guarded(HOST, a.shape, a.dtype, offset=offset) for name, a in arrays.items()}
    packed = weights(cols=cols, **{name: b.array.ctypes.data for name, b in buffers.items()})
    check(lib.bq_quantize_int4(ffi.NULL, x, 0, packed))
    for name, buffer in buffers.items():
        assert_same_bits(buffer.read(), arrays[name], name)

    size = lib.bq_matmul_int4_workspace_size(len(X), cols)
    workspace, y = Guarded(HOST, (size,), "uint8", offset=offset), np.empty((37, 37), np.float32)
    check(
        lib.bq_matmul_int4(ffi.NULL, 0, x, packed, y.ctypes.data, workspace.array.ctypes.data, size)
    )
    workspace.read()
    assert_same_bits(y, spec.matmul_int4(X[:, :cols], want), "y")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack(bits=2), "bits is 2; expected 4, 8"),
        (lambda: pack(tile_cols=0), "tile_cols is 0"),
        (lambda: pack(bits=4, tile_cols=3), "last axis is 3"),
        (lambda: pack(padding=1 << 16), "padding is 0x10000; expected at most 16 bits"),
        (lambda: pack(rows=1 << 42, cols=1 << 42), r"limit, 2\^42"),
        (lambda: pack(size=95), "packed_bytes is 95; this tiling needs 96"),
        (lambda: pack(packed=0), "packed is null"),
        (lambda: pack(packed=A + 69), "packed overlaps plain"),
        (lambda: mmt4d(types=5), "types is 5"),
        (lambda: mmt4d(k0=7), "k0 is 7; a 4-bit rhs needs an even one"),
        (lambda: mmt4d(m1=-1), "m1 is -1"),
        (lambda: mmt4d(m1=1 << 30, n1=1 << 30), "out has more elements"),
        (lambda: mmt4d(acc=C + 4), "out overlaps acc"),
        (lambda: lib.bq_mmt4d_tile(0, 1, [0], ffi.NULL, [0]), "null"),
        (lambda: matmul(recipe=2), "recipe is 2"),
        (lambda: matmul(version=2), "version is 2; expected 1"),
        (lambda: matmul(group_size=96), "group_size is 96"),
        (lambda: matmul(data_bytes=9471), "this shape needs 9472 and 2560"),
        (lambda: matmul(zeros=0), "zeros is null"),
        (lambda: matmul(x=matrix(cols=289)), "x->cols is 289; expected weights->cols, 290"),
        (lambda: matmul(size=100), "workspace_bytes is 100; this x needs"),
        (lambda: matmul(workspace=0), "workspace is null"),
        (lambda: lib.bq_quantize_int4(ffi.NULL, matrix(rows=36), 0, weights()), "x->rows is 36"),
        (lambda: search(count=289), "importance_count is 289; expected x->cols, 290"),
        (lambda: search(count=-1), "importance_count is -1"),
        (lambda: search(at=B + 8), "overlaps"),
        (lambda: search(ending_in(-1)), r"importance\[289\] is -1; expected zero or a positive"),
        (lambda: search(ending_in(np.inf)), r"importance\[289\] is inf"),
        (lambda: search(ending_in(np.nan)), r"importance\[289\] is nan"),
        (lambda: lib.bq_dequantize_int4(ffi.NULL, ffi.NULL, F), "weights is null"),
    ],
)
def test_a_bad_call_names_its_cause_and_writes_nothing(call, message):
    MEMORY[...] = np.arange(1, 7)[:, None]
    with pytest.raises(ValueError, match=message):
        check(call())
    assert np.all(np.arange(1, 7)[:, None] == MEMORY)
