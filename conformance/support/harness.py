"""Runs every kernel of a backend on one case, and compares all bytes with the spec's."""

import dataclasses
import tracemalloc

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant.selftest.cases import PLANS, is_declined
from blockquant_spec.casts.bit_packing import pack_codes
from support import cases
from support.devices import POISON, Guarded, assert_same_bits
from support.strategies import as_tuple

PAYLOAD = ("data", "scales", "tensor_scale")
GROUP_FIELDS = ("data_offsets", "scale_offsets")
SHARED_FIELDS = ("member_rows", "member_cols", "status")


def each_kernel(device, op, call, plans=None):
    """Yields each kernel that took `call`, with its result. Only one with limits may refuse.

    On a GPU, `call(plan=plan)` follows for each plan that the card can run, by default the op's.
    The kernel's name then includes the plan.
    """
    plans = PLANS.get(op, ()) if plans is None else plans
    taken = 0
    for plan in (None, *plans) if device.name == "cuda" else (None,):
        for kernel in device.kernels(op):
            with bq.use_kernel(kernel):
                try:
                    result = call(plan=plan) if plan else call()
                except (bq.UnsupportedError, ValueError) as error:
                    if is_declined(error, kernel, plan):
                        continue
                    raise
            assert bq.last_kernel() == kernel.name
            taken += 1
            named = (
                dataclasses.replace(kernel, name=f"{kernel.name} with {plan}") if plan else kernel
            )
            yield named, result
    assert taken, f"no kernel for {op} took the call"


def poisoned(device, result, fields, offset):
    """Guarded buffers like these fields of a result."""
    arrays = {field: getattr(result, field) for field in fields}
    return {
        field: Guarded(device, array.shape, array.dtype, offset=offset)
        for field, array in arrays.items()
        if array is not None
    }


def with_arrays(result, buffers):
    arrays = {field: buffer.array for field, buffer in buffers.items()}
    if isinstance(result, spec.Grouped):
        return dataclasses.replace(result, **arrays)
    return spec.Quantized.of(result.geometry, result.shape, *map(arrays.get, PAYLOAD))


def on_device(device, result, offset=0):
    """A result of the spec, in guarded buffers on the device."""
    fields = PAYLOAD + (GROUP_FIELDS + SHARED_FIELDS) * isinstance(result, spec.Grouped)
    arrays = {field: getattr(result, field) for field in fields}
    buffers = {
        field: Guarded.holding(device, array, offset=offset)
        for field, array in arrays.items()
        if array is not None
    }
    return with_arrays(result, buffers)


def assert_same_result(device, got, want):
    for field in PAYLOAD:
        if getattr(want, field) is not None:
            assert_same_bits(device.get(getattr(got, field)), getattr(want, field), field)


def check_quantize(device, x, recipe, *, x_offset=0, gap=0, out_offset=0, threads=None, **options):
    wanted = spec.quantize(x, recipe, **options)
    source = Guarded.holding(device, x, offset=x_offset, gap=gap)
    if isinstance(options.get("importance"), np.ndarray):
        options["importance"] = device.put(options["importance"])

    def call():
        buffers = [poisoned(device, q, PAYLOAD, out_offset) for q in as_tuple(wanted)]
        out = tuple(map(with_arrays, as_tuple(wanted), buffers))
        out = out if len(out) == 2 else out[0]
        bq.quantize(source.array, recipe, out=out, threads=threads, **options)
        return buffers

    for kernel, buffers in each_kernel(device, "quantize", call):
        for want, fields in zip(as_tuple(wanted), buffers, strict=True):
            for field, buffer in reversed(fields.items()):
                what = f"{kernel.name}, {want}, {field}"
                assert_same_bits(buffer.read(), getattr(want, field), what)
    source.assert_untouched()


def check_quantize_grouped(
    device, x, recipe, *, x_offset=0, gap=0, out_offset=0, threads=None, **options
):
    """Arrays among the options are moved to the device."""
    wanted = as_tuple(spec.quantize_grouped(x, recipe, **options))
    source = Guarded.holding(device, x, offset=x_offset, gap=gap)
    options = {k: device.put(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}

    def call():
        shared = poisoned(device, wanted[0], SHARED_FIELDS, 0)
        buffers = [
            poisoned(device, g, PAYLOAD, out_offset) | poisoned(device, g, GROUP_FIELDS, 0) | shared
            for g in wanted
        ]
        out = tuple(map(with_arrays, wanted, buffers))
        out = out if len(out) == 2 else out[0]
        bq.quantize_grouped(source.array, recipe, out=out, threads=threads, **options)
        return buffers

    for kernel, buffers in each_kernel(device, "quantize", call):
        for want, fields in zip(wanted, buffers, strict=True):
            used = {"data": want.data_offsets[-1], "scales": want.scale_offsets[-1]}
            for field, buffer in reversed(fields.items()):
                expected = getattr(want, field).copy()
                if field in used:
                    expected[used[field] :].view(np.uint8)[...] = POISON
                assert_same_bits(buffer.read(), expected, f"{kernel.name}, {want}, {field}")
    source.assert_untouched()


def check_dequantize(device, q, dtype, *, q_offset=0, gap=0, out_offset=0, threads=None):
    want = spec.dequantize(q, dtype)
    if isinstance(q, spec.Grouped):
        spare = np.ones(q.shape, bool)
        for member in q.partition.split(spare, q.member_shapes()):
            member[...] = False
        want[spare] = np.full(want.itemsize, POISON, np.uint8).view(want.dtype)[0]
    source = on_device(device, q, q_offset)

    def call():
        out = Guarded(device, q.shape, dtype, offset=out_offset, gap=gap)
        bq.dequantize(source, out=out.array, threads=threads)
        return out

    for kernel, out in each_kernel(device, "dequantize", call):
        assert_same_bits(out.read(), want, f"{kernel.name}, {q}")


def check_fake_quantize(device, x, recipe, *, offsets=(0, 0), gaps=(0, 0), threads=None, **options):
    """Each pair is for x and for the result. Arrays among the options are moved to the device."""
    want = spec.fake_quantize(x, recipe, **options)
    source = Guarded.holding(device, x, offset=offsets[0], gap=gaps[0])
    options = {k: device.put(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}

    def call():
        out = Guarded(device, x.shape, x.dtype, offset=offsets[1], gap=gaps[1])
        bq.fake_quantize(source.array, recipe, out=out.array, threads=threads, **options)
        return out

    for kernel, out in each_kernel(device, "fake_quantize", call):
        assert_same_bits(out.read(), want, f"{kernel.name}, {recipe}")
    source.assert_untouched()


def check_along_both_axes(device, x, recipe, **options):
    """Kernels have separate code for blocks along rows and along columns."""
    check_quantize(device, x, recipe, **options)
    check_quantize(device, np.ascontiguousarray(x.T), recipe, direction="transpose", **options)


def amax_options(recipe, amaxes=(cases.AWKWARD_AMAX,)):
    return [{"amax": amax} for amax in amaxes] if cases.takes_amax(recipe) else [{}]


def check_amax(device, x, offset=0, gap=0, threads=None, **options):
    source = Guarded.holding(device, x, offset=offset, gap=gap)

    def call():
        out = Guarded(device, (), np.float32)
        bq.amax(source.array, out=out.array, threads=threads, **options)
        return out

    for kernel, out in each_kernel(device, "amax", call):
        assert_same_bits(out.read(), spec.amax(x, **options), kernel.name)


def check_every_code_under_every_scale(device, name, dtype, direction):
    recipe = spec.recipe(name)
    codes = np.tile(np.arange(256) % (1 << recipe.element.bits), (256, 1)).astype(np.uint8)
    scales = np.arange(256, dtype=np.uint8)
    if recipe.scale_format == "float32":
        scales = (scales.astype(np.uint32) << 23 | 0x2AAAAB * (scales % 2 > 0).astype("u4")).view(
            "f4"
        )
    scales = np.tile(scales[:, np.newaxis], 256 // recipe.block)
    data = pack_codes(codes, recipe.element.bits)
    for tensor_scale in [cases.AWKWARD_AMAX, 1e-38] if recipe.tensor_rule else [None]:
        if recipe.per_line:
            tensor_scale = np.linspace(tensor_scale, 2 * tensor_scale, 256, dtype=np.float32)
        q = spec.Quantized(recipe, codes.shape, data, scales, tensor_scale, direction)
        check_dequantize(device, q, dtype)


def assert_refused_in_little_memory(call, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            call()
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
