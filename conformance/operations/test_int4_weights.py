"""Quantizing, packing and saving 4-bit weights."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec.records.int4_weights import GROUP_SIZES
from support import cases, strategies
from support.devices import assert_same_bits
from support.products.matmul_cases import (
    assert_same_weights,
    check_edge_groups,
    check_int4_weights,
    random_weights,
)

both = pytest.mark.parametrize("lib", [spec, bq], ids=["spec", "kernels"])
WEIGHTS = random_weights(np.random.default_rng(0), 40, 100, 64)


@both
def test_known_groups(lib):
    w = np.array([[-3, 0, 0.5, 1.5, 12], [3, 6, 9, 15, 30], [0] * 5, [1, 2, np.inf, 4, 5]], "f4")
    codes, scales, zeros = lib.unpack_int4(lib.quantize_int4(w))
    assert codes.tolist() == [[0, 3, 3, 5, 15], [2, 3, 4, 8, 15], [0] * 5, [0] * 5]
    assert np.array_equal(scales.ravel(), [1, 2, 0, np.nan], equal_nan=True)
    assert zeros.ravel().tolist() == [3, 0, 0, 0]
    w = np.array([[-7.5, -1, 0, 2.5, 7.5]], np.float32)
    codes, scales, zeros = lib.unpack_int4(lib.quantize_int4(w, symmetric=True))
    assert (codes.tolist(), scales.item(), zeros.item()) == ([[0, 7, 8, 10, 15]], 1, 8)


@both
def test_a_zero_point_ties_to_even(lib):
    w = np.array([[-below, 15 - below] for below in (0.5, 1.5, 2.5, 7.5)], np.float32)
    w *= 15  # so that each end's share of the scale is exact
    _, scales, zeros = lib.unpack_int4(lib.quantize_int4(w))
    assert (scales.ravel().tolist(), zeros.ravel().tolist()) == ([15] * 4, [0, 2, 2, 8])


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_values_move_by_half_a_step_at_most(group_size, symmetric):
    w = np.random.default_rng(0).normal(0.3, 1, (20, 512)).astype(np.float32)
    w[:, ::7] = 0
    packed = spec.quantize_int4(w, group_size=group_size, symmetric=symmetric)
    values, steps = spec.dequantize_int4(packed), spec.unpack_int4(packed)[1]
    assert np.all(np.abs(values - w) <= np.repeat(steps, group_size, 1) * 0.50001)
    assert not values[:, ::7].any()


@given(
    shape=st.tuples(st.integers(0, 100), st.integers(0, 600)),
    group_size=st.sampled_from(GROUP_SIZES),
    symmetric=st.booleans(),
    values=st.tuples(strategies.dtypes, strategies.seeds, strategies.flavours),
    placement=st.tuples(strategies.offsets, strategies.gaps, strategies.threads),
)
def test_kernels_match_the_spec(shape, group_size, symmetric, values, placement):
    w = cases.random_values(shape, *values)
    check_int4_weights(w, *placement, group_size=group_size, symmetric=symmetric)


@pytest.mark.parametrize("symmetric", [False, True])
def test_edge_groups(symmetric):
    check_edge_groups(symmetric)


@both
@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, ml_dtypes.uint4])
def test_packed_weights_unpack_to_the_same_codes(lib, group_size, dtype):
    rng = np.random.default_rng(0)
    codes = rng.integers(16, size=(37, 523), dtype=np.uint8)
    scales, zeros = rng.normal(size=(2, 37, -(-523 // group_size))).astype(np.float32)
    packed = lib.pack_int4(codes.astype(dtype), scales, zeros)
    assert packed.group_size == group_size
    assert_same_weights(packed, spec.pack_int4(codes, scales, zeros))
    for got, want in zip(lib.unpack_int4(packed), (codes, scales, zeros), strict=True):
        assert_same_bits(got, want, "unpacked")


def test_torch_weights():
    torch = pytest.importorskip("torch")
    w = torch.randn(70, 40, generator=torch.Generator().manual_seed(0)).bfloat16().T
    packed = bq.quantize_int4(torch.nn.Parameter(w), group_size=32)
    assert_same_weights(packed, spec.quantize_int4(w.float().numpy(), group_size=32))
    codes, scales, zeros = map(torch.tensor, bq.unpack_int4(packed))
    assert_same_weights(bq.pack_int4(codes, scales, zeros.bfloat16()), packed)


def test_a_weight_takes_four_and_a_half_bits():
    packed = bq.quantize_int4(np.zeros((64, 11008), np.float32))
    assert packed.nbytes * 8 / (64 * 11008) == 4.5


def test_the_stored_format_is_fixed(tmp_path):
    codes = np.arange(20).reshape(2, 10) % 16
    bq.pack_int4(codes, [[0.5], [2]], [[8], [1.5]]).save(tmp_path / "weights")
    assert [path.name for path in tmp_path.iterdir()] == ["weights"]
    with np.load(tmp_path / "weights") as stored:
        header = [stored[name].tolist() for name in ("format", "version", "shape", "group_size")]
        assert header == ["blockquant.int4", 1, [2, 10], 32]
        steps = "10325476badcfe10", "9800000032000000"
        assert stored["data"].tobytes() == b"".join(bytes.fromhex(s) + bytes(120) for s in steps)
        assert stored["scales"].ravel().tolist() == [0.5, 2] + [0] * 30
        assert stored["zeros"].ravel().tolist() == [8, 1.5] + [0] * 30


def test_weights_survive_saving_and_pickling(tmp_path):
    WEIGHTS.save(tmp_path / "w.npz")
    with np.load(tmp_path / "w.npz") as stored:
        swapped = {k: v.astype(v.dtype.newbyteorder()) for k, v in stored.items()}
    np.savez_compressed(tmp_path / "swapped.npz", **swapped)
    copies = [spec.Int4Weights.load(tmp_path / name) for name in ("w.npz", "swapped.npz")]
    for copy in (*copies, pickle.loads(pickle.dumps(WEIGHTS))):
        assert_same_weights(copy, WEIGHTS)
        assert copy.data.ctypes.data % 64 == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "version is 2; this release reads 1"),
        ({"format": "other"}, "format is 'other'"),
        ({"group_size": 48}, "group_size is 48"),
        ({"shape": [40, 200]}, r"data is uint8 of shape \(2, 13, 32, 4\); expected"),
        ({"scales": np.zeros((2, 2, 32, 1))}, "scales is float64"),
        ({"zeros": None}, "no 'zeros' field"),
    ],
)
def test_a_wrong_field_is_named(tmp_path, changes, message):
    path = tmp_path / "w.npz"
    WEIGHTS.save(path)
    with np.load(path) as stored:
        fields = dict(stored) | changes
    np.savez(path, **{name: value for name, value in fields.items() if value is not None})
    with pytest.raises(ValueError, match=f"cannot load .*w.npz as Int4Weights: .*{message}"):
        spec.Int4Weights.load(path)


def test_a_failed_save_names_the_path_and_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    for name, kind in (("folder", IsADirectoryError), ("absent/w.npz", FileNotFoundError)):
        with pytest.raises(kind) as raised:
            WEIGHTS.save(tmp_path / name)
        assert raised.value.filename == str(tmp_path / name)
    assert list(tmp_path.rglob("*")) == [tmp_path / "folder"]


def test_a_damaged_file_is_refused(tmp_path):
    path = tmp_path / "w.npz"
    WEIGHTS.save(path)
    whole = path.read_bytes()
    at = whole.index(WEIGHTS.data.tobytes())
    for damaged in (b"", whole[:-30], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="cannot load"):
            spec.Int4Weights.load(path)


CODES, SCALES = np.ones((2, 256), np.int8), np.ones((2, 2), np.float32)


@both
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lib: lib.quantize_int4(SCALES[0]), r"is \(2,\); expected two axes"),
        (lambda lib: lib.quantize_int4(CODES), "int8; expected float32"),
        (lambda lib: lib.quantize_int4(SCALES, group_size=16), "16; expected one of 32, 64, 128"),
        (lambda lib: lib.quantize_int4(SCALES, symmetric="no"), "symmetric is 'no'"),
        (lambda lib: lib.pack_int4(CODES * 16, SCALES, 8), "codes hold 16; expected 0 to 15"),
        (lambda lib: lib.pack_int4(-CODES, SCALES, 8), "codes hold -1"),
        (lambda lib: lib.pack_int4(CODES.astype("int4"), SCALES, 8), "codes are int4; .*add 8"),
        (lambda lib: lib.pack_int4(CODES * 1.0, SCALES, 8), "codes are float64"),
        (lambda lib: lib.pack_int4(CODES, np.ones((2, 3)), 8), r"\(2, 2\) for groups of 128"),
        (lambda lib: lib.pack_int4(CODES, SCALES, 8, group_size=64), r"expected \(2, 4\)"),
        (lambda lib: lib.pack_int4(CODES, SCALES, SCALES[0]), r"zeros have shape \(2,\)"),
        (lambda lib: lib.pack_int4(CODES, SCALES, None), "zeros are object"),
        (lambda lib: lib.unpack_int4(CODES), "expected the Int4Weights"),
    ],
)
def test_bad_arguments_are_named(lib, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(lib)
