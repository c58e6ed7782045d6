"""The peer recipes against the packages themselves, over the ordinary range."""

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec._support.arrays import to_numpy
from blockquant_spec._support.floats import FLOAT_TYPES
from blockquant_spec.casts.bit_packing import pack_codes
from support import peers
from support.cases import nudged, under_each_amax

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CASES = [(name, dtype) for name, (_, dtypes) in peers.PEERS.items() for dtype in dtypes]

# From here up, compressed-tensors' MX scale overflows float16 and the block becomes zeros.
FLOAT16_OVERFLOW = 57344


def ordinary_amaxes(dtype):
    """Every 16-bit magnitude in the range. For float32, the floats near each scale boundary."""
    if dtype == "float32":
        boundaries = np.outer(2.0 ** np.arange(-100, 101), [1, 1.5, 1.75, 1.875, 1.9375])
        # A float32 log2 goes wrong up to 44 ulps from a boundary.
        ulps = np.outer([1, -1], [0, 1, 2, 3, 5, 6, 11, 12, 22, 23, 44, 45])
        amaxes = np.append(nudged(boundaries, 45)[..., 45 + ulps], np.float32(0))
    else:
        amaxes = np.arange(1 << 15, dtype=np.uint16).view(FLOAT_TYPES[dtype]).astype(np.float32)
    return amaxes[(amaxes == 0) | ((amaxes >= 2.0**-100) & (amaxes <= 2.0**100))]


def assert_same_bytes(x, name, theirs):
    """Compared here and not by the oracle, which is under test too."""
    data, scales, tensor_scale = (*theirs(x), None)[:3]
    data = to_numpy("data", data)[0].reshape(len(x), -1)
    if data.shape == x.shape and spec.recipe(name).element.bits == 6:
        data = pack_codes(data, 6)
    for q in (spec.quantize(x, name), bq.quantize(x, name)):
        np.testing.assert_array_equal(to_numpy("scales", scales)[0].ravel(), q.scales.ravel())
        np.testing.assert_array_equal(data, q.data)
        assert q.tensor_scale == (None if tensor_scale is None else tensor_scale.item())


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_the_recipe_gives_the_package_s_bytes(name, dtype):
    theirs, recipe = peers.PEERS[name][0](), spec.recipe(name)
    amaxes = ordinary_amaxes(dtype)
    if recipe.tensor_rule is None:
        if dtype == "float16" and name.endswith("compressed-tensors"):
            amaxes = amaxes[amaxes < FLOAT16_OVERFLOW]
        assert_same_bytes(under_each_amax(amaxes, 32, FLOAT_TYPES[dtype]), name, theirs)
        return
    # Each tensor has blocks from its amax down to those whose scale underflows, and on to zero.
    amaxes = np.unique(amaxes)
    for top in np.linspace(1, len(amaxes) - 1, 40).astype(int):
        below = amaxes[np.unique(top - np.geomspace(1, top + 1, 400).astype(int) + 1)]
        assert_same_bytes(under_each_amax(below, 16, FLOAT_TYPES[dtype]), name, theirs)


@pytest.mark.parametrize("name", peers.PEERS)
def test_check_names_the_package_s_recipe(name):
    make, dtypes = peers.PEERS[name]
    r = spec.check(make(), name.partition(":")[0])
    assert name in r.recipes and r.differences == []
    assert (
        r.recipes == spec.check(lambda x: spec.quantize(x, name), r.recipe, dtypes=dtypes).recipes
    )
    assert ("normal_float16" in r.refusals) == ("float16" not in dtypes)


def test_the_float16_overflow_of_compressed_tensors_is_not_imitated():
    x = np.full((1, 32), FLOAT16_OVERFLOW, np.float16)
    data, _, _ = peers.compressed_tensors("mxfp4")(x)
    assert not data.any()
    assert spec.quantize(x, "mxfp4:compressed-tensors").data.all()


def test_check_recognises_how_the_packages_store_their_bytes():
    gguf, mx, nvfp4 = peers.gguf_mxfp4(), peers.torchao_mx("mxfp8", "rceil"), peers.torchao_nvfp4()
    r = spec.check(lambda x: gguf(x, repack=False), "mxfp4")
    assert (r.nearest, r.differences) == ("mxfp4:gguf", ["nibble_order"])
    r = spec.check(lambda x: mx(x, swizzled=True), "mxfp8:torchao-rceil")
    assert (r.matches, r.scale_layout) == (True, "128x4")
    r = spec.check(lambda x: nvfp4(x, two_level=False), "nvfp4")
    assert (r.nearest, r.differences) == ("nvfp4:torchao", ["tensor_scale"])


def test_check_can_hand_over_torch_tensors():
    peers.require("torch")
    r = spec.check(lambda x: bq.quantize(x.contiguous(), "nvfp4"), "nvfp4", device="cpu")
    assert r.recipes == ["nvfp4"] and r.is_complete
