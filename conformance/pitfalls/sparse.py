"""Each operation on a matrix too large for the spec, which is zero but for patches at its corners.

A patch starts at a multiple of 128, so its results are those of the patch alone. An index that
wraps reads another patch or zeros, and leaves the last patches unwritten.
"""

import itertools
from functools import partial

import numpy as np

import blockquant as bq
import blockquant_spec as spec
from blockquant import ops
from blockquant_spec.casts.geometry import Geometry
from support import cases
from support.calls import unchanged
from support.devices import assert_same_bits
from support.harness import each_kernel
from support.strategies import as_tuple

SIDE = 128


def zeros(device, shape, dtype):
    """On the CPU these take no memory until they are written."""
    if device.name == "cpu":
        return np.zeros(shape, dtype)
    torch = device.torch
    return torch.zeros(shape, dtype=getattr(torch, np.dtype(dtype).name), device=device.name)


def window(array, corner, shape):
    return array[tuple(slice(at, at + size) for at, size in zip(corner, shape, strict=False))]


def _patch_starts(size):
    last = (size - 1) // SIDE * SIDE
    return sorted({0, max(last - SIDE, 0), last})


class Sparse:
    def __init__(self, device, shape, every_kernel=True):
        self.every_kernel = every_kernel
        self.device, self.shape, self.patches = device, shape, {}
        self.x = zeros(device, shape, cases.BFLOAT16)
        for index, corner in enumerate(itertools.product(*map(_patch_starts, shape))):
            size = tuple(min(SIDE, whole - at) for whole, at in zip(shape, corner, strict=True))
            patch = cases.random_values(size, cases.BFLOAT16, index, "normal")
            patch[-1, -1] = -8 - index  # so the last patch of any part holds its amax
            self.patches[corner] = patch
            self.fill(window(self.x, corner, size), patch)
        # A thin matrix's swizzled scales would be mostly padding, and too large.
        self.is_thin = min(shape) < 32
        self.layout = "linear" if self.is_thin else "128x4"

    def fill(self, view, values):
        view[...] = self.device.put(values)

    def expect(self, view, want, what):
        """It spoils what it has seen, lest the next kernel be given that memory."""
        assert_same_bits(self.device.get(view), want, what)
        view[...] = 5

    def on_each_kernel(self, op, call, check):
        """One result is alive at a time."""
        for _ in each_kernel(self.device, op, lambda **plan: check(call(**plan))):
            if self.device.name == "cuda":
                self.device.torch.cuda.empty_cache()
            if not self.every_kernel:
                break

    def expect_patches(self, y, function=np.asarray, transposed=False):
        for corner, patch in self.patches.items():
            want = function(patch)
            view = window(y, corner[::-1] if transposed else corner, want.shape)
            self.expect(view, want, f"{bq.last_kernel()} at {corner}")

    def expect_quantized(self, results, patches=None, stochastic=False):
        patches = self.patches if patches is None else patches
        for q, (corner, patch) in itertools.product(as_tuple(results), patches.items()):
            options = {"direction": q.direction, "scale_layout": q.scale_layout}
            if q.recipe.tensor_rule:
                options["amax"] = max(map(spec.amax, patches.values()))
                assert self.device.get(q.tensor_scale) == options["amax"]
            if stochastic:
                options |= {"rounding": "stochastic", "origin": corner}
            want = spec.quantize(patch, q.recipe, **options)
            what = f"{bq.last_kernel()}, {q} at {corner}"
            self.expect(_data_of(q, corner, want), want.data, f"{what}, data")
            self.expect(_scales_of(q, corner, want), want.scales, f"{what}, scales")

    def groups(self):
        """Members along the longer axis: the first patches, nearly all, none, and the last."""
        axis = int(self.shape[1] > self.shape[0])
        last = _patch_starts(self.shape[axis])[-1]
        spans = list(itertools.pairwise([0, SIDE, last, last, self.shape[axis]]))
        members = [
            {
                tuple(at - start * (index == axis) for index, at in enumerate(corner)): patch
                for corner, patch in self.patches.items()
                if start <= corner[axis] < end
            }
            for start, end in spans
        ]
        sizes = self.device.put(np.array([end - start for start, end in spans]))
        return {("group_rows", "group_cols")[axis]: sizes}, members

    def expect_members(self, results, members):
        for g in as_tuple(results):
            for q, patches in zip(g, members, strict=True):
                self.expect_quantized(q, patches)


def _data_of(q, corner, part):
    row, col = corner[::-1] if q.direction == "transpose" else corner
    return window(q.data, (row, col * q.recipe.element.bits // 8), part.data.shape)


def _scales_of(q, corner, part):
    line, position = corner if q.direction == "row" else corner[::-1]
    block = position // q.recipe.block
    if q.scale_layout == "128x4":
        bands = q.scales.reshape(-(-q.geometry.lines // 128), -1)
        return window(bands[line // 128], [block * 128], part.scales.shape)
    at = (block, line) if q.direction == "col" else (line, block)
    return window(q.scales, at, part.scales.shape)


def quantize_rows(s):
    call = partial(bq.quantize, s.x, "mxfp8", scale_layout=s.layout)
    s.on_each_kernel("quantize", call, s.expect_quantized)
    call = partial(bq.quantize, s.x, "nvfp4", rounding="stochastic")
    s.on_each_kernel("quantize", call, partial(s.expect_quantized, stochastic=True))


def quantize_columns(s):
    for recipe, direction in ("nvfp4", ("row", "transpose")), ("mxfp8", ("col", "transpose")):
        call = partial(bq.quantize, s.x, recipe, direction=direction)
        s.on_each_kernel("quantize", call, s.expect_quantized)


def quantize_grouped(s):
    sizes, members = s.groups()
    for recipe, direction in ("nvfp4", "row"), ("mxfp8", "transpose"):
        call = partial(bq.quantize_grouped, s.x, recipe, direction=direction, **sizes)
        s.on_each_kernel("quantize", call, partial(s.expect_members, members=members))


def _decoded(patch, recipe="mxfp8", **options):
    return spec.dequantize(spec.quantize(patch, recipe, **options), "bfloat16")


def dequantize(s, direction="row"):
    geometry = Geometry(spec.recipe("mxfp8"), *s.shape, direction)
    arrays = (
        zeros(s.device, shape, "uint8") for shape in (geometry.data_shape, geometry.scales_shape)
    )
    q = spec.Quantized.of(geometry, s.shape, *arrays, None)
    for corner, patch in s.patches.items():
        part = spec.quantize(patch, "mxfp8", direction=direction)
        s.fill(_data_of(q, corner, part), part.data)
        s.fill(_scales_of(q, corner, part), part.scales)
    check = partial(s.expect_patches, function=partial(_decoded, direction=direction))
    s.on_each_kernel("dequantize", partial(bq.dequantize, q, "bfloat16"), check)


def dequantize_columns(s):
    dequantize(s, "transpose")


def dequantize_grouped(s):
    g = bq.quantize_grouped(s.x, "mxfp4", **s.groups()[0])
    check = partial(s.expect_patches, function=partial(_decoded, recipe="mxfp4"))
    s.on_each_kernel("dequantize", partial(bq.dequantize, g, "bfloat16"), check)


def fake_quantize(s):
    check = partial(s.expect_patches, function=partial(_decoded, recipe="mxfp4"))
    s.on_each_kernel("fake_quantize", partial(bq.fake_quantize, s.x, "mxfp4"), check)


def amax(s):
    want = np.array(7 + len(s.patches), np.float32)
    s.on_each_kernel("amax", partial(bq.amax, s.x), lambda got: s.expect(got, want, "amax"))


def convert_scales(s):
    """Here the scales themselves have the matrix's shape. Codes are not read, so there are none."""
    recipe = spec.recipe("mxfp8")

    def scales_alone(shape, layout, device=None):
        geometry = Geometry(recipe, shape[0], shape[1] * recipe.block, "row", layout)
        scales = zeros(device, geometry.scales_shape, "uint8") if device else None
        return spec.Quantized.of(geometry, (geometry.rows, geometry.cols), None, scales, None)

    parts = {}
    for (row, col), patch in s.patches.items():
        part = parts[row, col * recipe.block] = scales_alone(patch.shape, "linear")
        part.scales = patch.view(np.uint16).astype(np.uint8)

    def check(result):
        for corner, part in parts.items():
            want = spec.convert_scales(part, result.scale_layout)
            s.expect(_scales_of(result, corner, want), want.scales, f"scales at {corner}")

    for source, target in itertools.permutations(("linear", "128x4")):
        q = scales_alone(s.shape, source, s.device)
        for corner, part in parts.items():
            stored = spec.convert_scales(part, source)
            s.fill(_scales_of(q, corner, stored), stored.scales)
        s.on_each_kernel("convert_scales", partial(bq.convert_scales, q, target), check)


def transpose(s):
    check = partial(s.expect_patches, function=spec.transpose, transposed=True)
    s.on_each_kernel("transpose", partial(bq.transpose, s.x), check)


def transpose_fused(s):
    function = partial(spec.transpose_fused, ops.neg)
    check = partial(s.expect_patches, function=function, transposed=True)
    s.on_each_kernel("transpose_fused", partial(bq.transpose_fused, ops.neg, s.x), check)


def quantize_fused(s):
    call = partial(bq.quantize_fused, unchanged, s.x, "nvfp4")
    s.on_each_kernel("quantize_fused", call, s.expect_quantized)


def quantize_fused_with_extras(s):
    def check(q):
        s.expect_quantized(q)
        s.expect_patches(q.unquantized)
        for col in _patch_starts(s.shape[1]):
            strip = np.concatenate([p for corner, p in s.patches.items() if corner[1] == col])
            want = spec.fusion.fused.column_sums(strip.astype(np.float32))
            s.expect(window(q.dbias, [col], want.shape), want, f"dbias at {col}")

    call = partial(bq.quantize_fused, unchanged, s.x, "mxfp4", dbias=True, unquantized=True)
    s.on_each_kernel("quantize_fused", call, check)


def quantize_fused_grouped(s):
    sizes, members = s.groups()
    call = partial(bq.quantize_fused, unchanged, s.x, "mxfp8", direction="col", **sizes)
    s.on_each_kernel("quantize_fused", call, partial(s.expect_members, members=members))


def pack_and_unpack(s):
    tile = tuple(min(size, 32) for size in s.shape)
    parts = {
        (row // tile[0], col // tile[1]): spec.pack(patch, tile)
        for (row, col), patch in s.patches.items()
    }

    def check(packed):
        for corner, want in parts.items():
            s.expect(window(packed, corner, want.shape), want, f"tiles at {corner}")

    s.on_each_kernel("pack", partial(bq.pack, s.x, tile), check)
    grid = (-(-size // side) for size, side in zip(s.shape, tile, strict=True))
    packed = zeros(s.device, (*grid, *tile), s.x.dtype)
    for corner, part in parts.items():
        s.fill(window(packed, corner, part.shape), part)
    s.on_each_kernel("unpack", partial(bq.unpack, packed, s.shape), s.expect_patches)


def quantize_int4(s):
    def check(weights):
        for (row, col), patch in s.patches.items():
            part = spec.quantize_int4(patch)
            for field, width in ("data", 8), ("scales", 128), ("zeros", 128):
                want = getattr(part, field)
                view = window(getattr(weights, field), (row // 32, col // width), want.shape)
                assert_same_bits(view, want, f"{field} at {row, col}")

    s.on_each_kernel("quantize_int4", partial(bq.quantize_int4, s.x), check)


def dequantize_int4(s):
    def decoded(patch):
        return spec.dequantize_int4(spec.quantize_int4(patch))

    call = partial(bq.dequantize_int4, bq.quantize_int4(s.x))
    s.on_each_kernel("dequantize_int4", call, partial(s.expect_patches, function=decoded))


ALONG_ROWS = [
    *(quantize_rows, dequantize, fake_quantize, amax),
    *(quantize_fused, transpose, transpose_fused),
]
ALONG_EITHER_AXIS = [
    *ALONG_ROWS,
    *(quantize_columns, quantize_grouped, dequantize_columns, dequantize_grouped),
]
ON_EVERY_BACKEND = [
    *ALONG_EITHER_AXIS,
    *(convert_scales, quantize_fused_with_extras, quantize_fused_grouped),
]
ON_THE_CPU = [pack_and_unpack, quantize_int4, dequantize_int4]
