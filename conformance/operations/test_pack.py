"""pack and unpack: the spec against the index formula, and the kernels against the spec."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec.products.tiling import ELEMENT_TYPES, NIBBLE_TYPES
from support import strategies
from support.devices import Guarded, assert_same_bits
from support.products.matmul_cases import HOST, check_on_each_kernel

both = pytest.mark.parametrize("lib", [spec, bq], ids=["spec", "kernels"])


@st.composite
def tilings(draw):
    dtype = draw(st.sampled_from([*ELEMENT_TYPES, *NIBBLE_TYPES * 2]))
    flags = {name: draw(st.booleans()) for name in ("transpose_inner", "transpose_outer")}
    tile = [draw(st.sampled_from([1, 2, 3, 4, 8, 9, 16, 32])) for _ in range(2)]
    if dtype in NIBBLE_TYPES:
        tile[not flags["transpose_inner"]] *= 2
    batch = draw(st.lists(st.integers(0, 3), max_size=2))
    shape = (*batch, draw(st.integers(0, 70)), draw(st.integers(0, 70)))
    rng = np.random.default_rng(draw(strategies.seeds))
    size = np.dtype(dtype).itemsize
    bits = rng.integers(256, size=(*shape, size), dtype=np.uint8)
    a = (bits & 15 if dtype in NIBBLE_TYPES else bits).view(dtype)[..., 0]
    return a, tuple(tile), flags, draw(st.sampled_from([0, 7, 5 if dtype[0] == "u" else -8]))


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("outer", [False, True])
def test_the_spec_follows_the_index_formula(inner, outer):
    a = np.arange(35, dtype=np.int16).reshape(5, 7)
    packed = spec.pack(a, (2, 3), transpose_inner=inner, transpose_outer=outer, padding=-1)
    assert packed.size == 3 * 3 * 2 * 3
    for i, j, r, c in np.ndindex(3, 3, 2, 3):
        row, col = 2 * i + r, 3 * j + c
        index = ((j, i) if outer else (i, j)) + ((c, r) if inner else (r, c))
        assert packed[index] == (a[row, col] if row < 5 and col < 7 else -1)


@both
def test_the_even_element_is_the_low_nibble(lib):
    a = np.array([[1, 2, -8], [-1, 7, 0]], ml_dtypes.int4)
    assert lib.pack(a, (2, 4), padding=-2).tobytes() == bytes([0x21, 0xE8, 0x7F, 0xE0])
    assert lib.pack(a, (2, 3), transpose_inner=True).tobytes() == bytes([0xF1, 0x72, 0x08])


@both
def test_the_unused_bits_of_a_4_bit_element_are_ignored(lib):
    a = np.full((1, 10), 0xF3, np.uint8).view(ml_dtypes.uint4)
    assert lib.pack(a, (1, 10)).tobytes() == b"\x33" * 5


@given(tilings(), strategies.offsets, strategies.threads)
def test_kernels_match_the_spec(case, offset, threads):
    a, tile, flags, padding = case
    packed = spec.pack(a, tile, padding=padding, **flags)
    assert_same_bits(spec.unpack(packed, a.shape, dtype=a.dtype, **flags), a, "the round trip")
    plain, tiles = (Guarded.holding(HOST, array, offset=offset) for array in (a, packed))
    options = flags | {"threads": threads}

    def pack(out):
        bq.pack(plain.array, tile, padding=padding, out=out, **options)

    def unpack(out):
        bq.unpack(tiles.array, a.shape[-2:], dtype=a.dtype, out=out, **options)

    check_on_each_kernel("pack", packed, pack, offset)
    check_on_each_kernel("unpack", a, unpack, offset)
    plain.assert_untouched()
    tiles.assert_untouched()


def test_a_large_strided_array_on_several_threads():
    a = np.random.default_rng(0).integers(-99, 99, (1001, 700), np.int16)[::2].T
    packed = bq.pack(a, (8, 2), threads=4)
    assert_same_bits(packed, spec.pack(a, (8, 2)), "packed")
    assert_same_bits(bq.unpack(packed, a.shape, threads=4), a, "unpacked")


def test_a_torch_tensor_gets_a_torch_answer():
    torch = pytest.importorskip("torch")
    a = torch.arange(35.0).reshape(5, 7).bfloat16()
    packed = bq.pack(a, (2, 4), padding=1.5)
    assert packed.dtype == torch.bfloat16 and packed[2, 1, 1, 3] == 1.5
    assert torch.equal(bq.unpack(packed, a.shape), a)


A, NIBBLES = np.zeros((5, 7), np.int8), np.zeros((5, 7), ml_dtypes.uint4)
PACKED = np.zeros((3, 2, 2, 4), np.int8)


@both
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lib: lib.pack(A[0], (2, 2)), "at least two axes"),
        (lambda lib: lib.pack(A.astype(complex), (2, 2)), "a is complex128; expected one of"),
        (lambda lib: lib.pack(A, 4), "tile is 4; expected two integers"),
        (lambda lib: lib.pack(A, (1, 32, 8)), "expected two integers"),
        (lambda lib: lib.pack(A, (2, 0)), r"tile\[1\] is 0; expected 1 to 32767"),
        (lambda lib: lib.pack(A, (2, 2), padding=128), "padding is 128; .* -128 to 127"),
        (lambda lib: lib.pack(A, (2, 2), padding=0.5), "padding is 0.5"),
        (lambda lib: lib.pack(A, (2, 2), padding=np.nan), "padding is nan"),
        (lambda lib: lib.pack(A, (2, 2), padding="0"), "expected a number"),
        (lambda lib: lib.pack(A, (2, 2), transpose_inner="yes"), "transpose_inner is 'yes'"),
        (lambda lib: lib.pack(NIBBLES, (2, 3)), "even number of columns"),
        (lambda lib: lib.pack(NIBBLES, (3, 2), transpose_inner=True), "even number of rows"),
        (lambda lib: lib.pack(NIBBLES, (2, 2), padding=-1), "from 0 to 15"),
        (lambda lib: lib.pack(np.zeros((9999, 1, 1)), (32767, 32767)), r"limit is 2\^42"),
        (lambda lib: lib.unpack(A, (5, 7)), r"packed has shape \(5, 7\)"),
        (lambda lib: lib.unpack(PACKED, (5, 9)), r"packs to \(3, 3, 2, 4\)"),
        (lambda lib: lib.unpack(PACKED, (5, 7), transpose_outer=True), "packs to"),
        (lambda lib: lib.unpack(PACKED, (5, -7)), "a size in shape is -7"),
        (lambda lib: lib.unpack(PACKED, (5, 7), dtype="int4"), "dtype is int4 and packed is int8"),
    ],
)
def test_bad_arguments_are_named(lib, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(lib)
