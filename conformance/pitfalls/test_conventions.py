"""Bytes that are read under another convention than they were written in."""

import itertools

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant.checkpoints import convert
from support import cases, models
from support.calls import HOST, Call, X, decoded, quantized_every_way, results_everywhere

SIXES, SCALE_448 = np.full((1, 8), 0x77, np.uint8), np.full((1, 1), 0x7E, np.uint8)


@pytest.mark.parametrize(
    ("recipe", "kind", "stored"),
    [
        ("nvfp4:compressed-tensors", "encode", 2688.0),
        ("nvfp4:modelopt", "decode", 1 / 2688),
        ("nvfp4", "amax", 1.0),
    ],
)
def test_the_recipe_says_what_the_tensor_scale_is(device, recipe, kind, stored):
    q = spec.Quantized(recipe, (1, 16), SIXES, SCALE_448, stored)
    assert q.tensor_scale_kind == kind
    np.testing.assert_allclose(decoded(device, q), 1, rtol=2**-23)
    ones = quantized_every_way(device, np.ones((1, 16), np.float32), recipe)
    assert (ones.data.tolist(), ones.scales.tolist()) == (SIXES.tolist(), SCALE_448.tolist())
    assert ones.tensor_scale == np.float32(stored)


@pytest.mark.parametrize("library", [spec, bq], ids=["spec", "kernels"])
@pytest.mark.parametrize(
    ("recipe", "argument"),
    [("nvfp4:compressed-tensors", "decode_scale"), ("nvfp4:modelopt", "encode_scale")],
)
def test_a_factor_of_the_other_kind_is_never_inverted(library, recipe, argument):
    for function, *inputs in (
        ("quantize", X),
        ("quantize_grouped", X[np.newaxis]),
        ("quantize_fused", bq.ops.neg, X),
    ):
        with pytest.raises(ValueError, match=f"{argument} was given, but {recipe} takes"):
            getattr(library, function)(*inputs, recipe, **{argument: 2.0})


@pytest.mark.parametrize(
    ("codes", "factor", "stored"),
    [("weight_packed", "weight_global_scale", [2688]), ("weight", "weight_scale_2", 1 / 2688)],
    ids=["compressed-tensors", "modelopt"],
)
def test_a_checkpoints_names_say_what_the_tensor_scale_is(tmp_path, device, codes, factor, stored):
    tensors = {
        f"a.{codes}": np.full((1, 8), 0x27, np.uint8),
        "a.weight_scale": SCALE_448.view(models.F8),
        f"a.{factor}": np.array(stored, np.float32),
    }
    source = models.save(tmp_path / "source", tensors, None, 1)
    convert(source, tmp_path / "dense", to="dense", dtype="float32", device=device.name)
    values = models.load(tmp_path / "dense")["a.weight"]
    np.testing.assert_allclose(values, [[1, 1 / 6] * 8], rtol=2**-22)


def test_the_low_nibble_comes_first(device):
    x = np.array([[0.5, 1] + [4] * 30], np.float32)
    q = quantized_every_way(device, x, "mxfp4")
    assert (q.data[0, 0], q.codes()[0, :2].tolist()) == (0x21, [1, 2])
    assert decoded(device, q)[0, :2].tolist() == [0.5, 1]


def test_the_low_nibble_comes_first_in_integers_too():
    a = np.array([[1, 2]], "uint4")
    packed = results_everywhere(HOST, Call("pack", a, (1, 2)))
    assert packed.tobytes() == b"\x21"
    assert results_everywhere(HOST, Call("unpack", packed, (1, 2), dtype="uint4")).tolist() == [
        [1, 2]
    ]
    lhs = np.array([[[[1, 100]]]], np.int16)
    assert results_everywhere(HOST, Call("mmt4d", lhs, packed, "s16u4")).item() == 201
    assert results_everywhere(HOST, Call("pack_int4", a, [[1.0]], 0)).data.flat[0] == 0x21


def test_the_other_nibble_order_is_stated_and_converts_both_ways(device):
    data, scales = device.put(np.full((1, 16), 0x21, "u1")), device.put(np.full((1, 1), 127, "u1"))
    for order, values in [("low_first", [0.5, 1]), ("high_first", [1, 0.5])]:
        q = bq.Quantized("mxfp4", (1, 32), data, scales, nibble_order=order)
        assert device.get(bq.dequantize(q))[0].tolist() == values * 16
        assert np.array_equal(device.get(q.packed(order)), device.get(data))
    with pytest.raises(ValueError, match="nibble_order is 'big'"):
        q.packed("big")
    with pytest.raises(ValueError, match="E4M3 codes have 8 bits"):
        bq.Quantized("mxfp8", (1, 16), data, scales, nibble_order="high_first")


def test_the_other_nibble_order_is_named_and_not_accepted():
    x = cases.random_values((8, 64), cases.FLOAT32, 0)
    q = spec.quantize(x, "mxfp4")
    report = spec.explain(x, q.packed("high_first"), q.scales, "mxfp4")
    assert (report.matches, report.differences) == (False, ["nibble_order"])


@pytest.mark.parametrize("layouts", [*itertools.permutations(["128x4", "8x4", "amd"], 2)], ids=str)
def test_scales_survive_every_layout(device, layouts):
    q = original = spec.quantize(X, "nvfp4")
    for layout in (*layouts, "linear"):
        q = results_everywhere(device, Call("convert_scales", q, layout))
        assert np.array_equal(decoded(device, q), spec.dequantize(original))
    assert np.array_equal(q.scales, original.scales)
