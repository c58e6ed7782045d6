"""The kernels of CPUs that this machine is not, under qemu, against the spec."""

import dataclasses
import platform
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant import dispatch
from blockquant._native.library import LIBRARY_PATH
from support import cases, fusion_cases, strategies
from support.calls import CALLS, X
from support.devices import Host
from support.emulation import build_replay, emulated
from support.harness import (
    amax_options,
    check_along_both_axes,
    check_amax,
    check_dequantize,
    check_every_code_under_every_scale,
    check_fake_quantize,
    check_quantize,
    check_quantize_grouped,
)
from support.paths import require_tools
from support.products import integer_cases, matmul_cases

HOST = Host()


def test_aarch64_prefers_neon_and_can_run_every_row(arm):
    assert all(kernel.runnable for kernel in bq.kernels())
    for op in ("quantize", "dequantize", "fake_quantize", "amax"):
        assert [kernel.name for kernel in arm.kernels(op)] == [f"{op}_neon", f"{op}_portable"]
    bq.quantize(np.ones((2, 32), np.float32), "mxfp4")
    assert bq.last_kernel() == "quantize_neon"


@pytest.mark.parametrize("dtype", [cases.BFLOAT16, cases.FLOAT16], ids=str)
def test_neon_on_all_16_bit_patterns(arm, dtype):
    others = [*cases.FORMAT_RECIPES, "mxfp4:compressed-tensors"]
    for recipe in [*strategies.DEFAULT_RECIPES, *map(spec.recipe, others)]:
        (options,) = amax_options(recipe)
        x = cases.all_patterns(dtype)
        check_quantize(arm, x, recipe, direction=("row", "transpose"), **options)


def test_neon_on_ties_scale_boundaries_and_special_values(arm):
    for index, recipe in enumerate(cases.DISTINCT_RECIPES):
        (options,) = amax_options(recipe)
        dtype = cases.DTYPES[index % 3]
        for x in (
            cases.ties(recipe, cases.AWKWARD_AMAX, cases.FLOAT32),
            cases.special_values(recipe.block, dtype),
        ):
            check_along_both_axes(arm, x, recipe, **options)
        check_quantize(
            arm, cases.scale_boundaries(recipe, cases.AWKWARD_AMAX)[::3], recipe, **options
        )


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
def test_neon_decodes_every_code_under_every_scale(arm, dtype):
    for name in [*cases.ONE_LEVEL_DECODERS, "nvfp4"]:
        check_every_code_under_every_scale(arm, name, dtype, "transpose")


def check_a_random_call(device, data):
    """Any recipe, shape, placement and options, through every op."""
    recipe, dtype = data.draw(strategies.recipes), data.draw(strategies.dtypes)
    options = data.draw(strategies.options(recipe))
    shape = data.draw(strategies.sizes), data.draw(strategies.sizes)
    shape = strategies.fit_to_hadamard(*shape, options)
    x = cases.random_values(
        shape, dtype, data.draw(strategies.seeds), data.draw(strategies.flavours)
    )
    offset, gap = data.draw(strategies.offsets), data.draw(strategies.gaps)
    placement = {"out_offset": offset, "gap": gap, "threads": data.draw(strategies.threads)}
    check_quantize(device, x, recipe, x_offset=offset, **placement, **options)
    q = strategies.as_tuple(spec.quantize(x, recipe, **options))[-1]
    converted = bq.convert_scales(q, data.draw(st.sampled_from(strategies.scale_layouts(recipe))))
    assert np.array_equal(
        converted.scales.view("u1"),
        spec.convert_scales(q, converted.scale_layout).scales.view("u1"),
    )
    check_dequantize(device, converted, dtype, q_offset=offset, **placement)
    hadamard = strategies.as_tuple(options.get("hadamard"))[0]
    check_amax(device, x, offset, gap, hadamard=hadamard)
    if cases.has_fake_quantize_kernel(recipe):
        rounding = options.get("rounding", "nearest")
        check_fake_quantize(
            device, x, recipe, offsets=(offset, 0), gaps=(0, gap), rounding=rounding
        )


@settings(max_examples=80)
@given(st.data())
def test_neon_on_any_shape_and_options(arm, data):
    check_a_random_call(arm, data)


@settings(max_examples=40)
@given(st.sampled_from(strategies.GROUP_KINDS).flatmap(strategies.groups), strategies.threads)
def test_neon_on_groups(arm, group, threads):
    x, recipe, options, _ = group
    check_quantize_grouped(arm, x, recipe, threads=threads, **options)
    g = strategies.as_tuple(spec.quantize_grouped(x, recipe, **options))[-1]
    check_dequantize(arm, g, x.dtype, threads=threads)


def check_a_random_fusion(device, data):
    fusion_cases.check_a_random_transpose(device, data)
    fusion_cases.check_a_random_fused_transpose(device, data)
    fusion_cases.check_a_random_fused_quantization(device, data)


@settings(max_examples=25)
@given(st.data())
def test_neon_on_transposes_and_fused_calls(arm, data):
    check_a_random_fusion(arm, data)


def test_neon_on_every_opcode_and_element_size(arm):
    assert arm.kernels("transpose_fused")[0].name == "transpose_fused_neon"
    fusion_cases.check_every_primitive(arm)
    for itemsize in (1, 2, 4, 8):
        fusion_cases.check_transpose(arm, fusion_cases.random_bits((301, 150), itemsize))


def check_matrix_products():
    rng = np.random.default_rng(0)
    for kernel in HOST.kernels("mmt4d"):
        types, tile = matmul_cases.tuned_tile(kernel.name) or ("s16u4", (3, 5, 6))
        for fills in (("random", "random"), ("least", "most"), ("corners", "corners")):
            operands = matmul_cases.mmt4d_operands(rng, types, tile, (2, 3, 9), fills=fills)
            with bq.use_kernel(kernel):
                matmul_cases.check_mmt4d(types, *operands)
    weights = matmul_cases.random_weights(rng, 37, 300, 128)
    for x in (matmul_cases.edge_rows(300), rng.standard_normal((1, 300), np.float32)):
        for recipe in ("i16", "i16:iree"):
            matmul_cases.check_on_each_kernel(
                "matmul_int4",
                spec.matmul_int4(x, weights, recipe=recipe),
                lambda out, x=x, recipe=recipe: bq.matmul_int4(x, weights, recipe=recipe, out=out),
            )


def test_neon_matrix_products(arm):
    check_matrix_products()


def test_a_core_without_i8mm_takes_the_dot_product(arm_command):
    with emulated(["neoverse-n1" if word == "max,sve=off" else word for word in arm_command]):
        integer_cases.check_rows("nvfp4", 1)
        bq.matmul(X, spec.quantize(X, "nvfp4"))
        assert bq.last_kernel() == "matmul_integer_dotprod"


@pytest.fixture(scope="module")
def x86_replay(tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("this CPU is not x86-64, so neither is the library")
    require_tools("cc", "qemu-x86_64")
    return build_replay("cc", tmp_path_factory.mktemp("x86_64"))


# A qemu model, and the instruction sets that its casts may use, best first.
OLDER_X86 = {
    "AVX2": (
        "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+xsave,+avx,+avx2,+fma,+f16c,+bmi1,+bmi2",
        ["avx2", "portable"],
    ),
    "SSE2": ("qemu64,-sse3", ["portable"]),
}


@pytest.fixture(params=OLDER_X86)
def older_x86(request, x86_replay):
    model, isas = OLDER_X86[request.param]
    with emulated(["qemu-x86_64", "-cpu", model, x86_replay, LIBRARY_PATH]):
        yield isas


def test_an_older_x86_picks_what_it_has(older_x86):
    isas = older_x86
    assert [k.name for k in HOST.kernels("quantize")] == [f"quantize_{isa}" for isa in isas]
    bq.quantize(np.ones((2, 32), np.float32), "nvfp4")
    assert bq.last_kernel() == f"quantize_{isas[0]}"


@pytest.mark.parametrize("feature", ["avx2", "fma", "f16c", "bmi2"])
def test_avx2_kernels_need_each_of_their_features(x86_replay, feature):
    model = OLDER_X86["AVX2"][0].replace(f"+{feature}", f"-{feature}")
    with emulated(["qemu-x86_64", "-cpu", model, x86_replay, LIBRARY_PATH]):
        assert [kernel.name for kernel in HOST.kernels("quantize")] == ["quantize_portable"]


def check_every_operation():
    for make in CALLS["cpu"].values():
        call = make(cases.random_values((35, 70), cases.BFLOAT16, 0))
        call.check(HOST, call(), "as dispatched")
        call.check_each_kernel(HOST)


def test_an_older_x86_runs_every_operation(older_x86):
    check_every_operation()


def test_neon_runs_every_operation(arm):
    check_every_operation()


def test_an_older_x86_refuses_each_kernel_that_it_lacks(older_x86):
    missing = [k for k in bq.kernels() if k.backend == "cpu" and not k.runnable]
    lacked = {"avx512", "avx2", "vnni", "amx"} - set(older_x86)
    assert {k.name for k in missing} == {
        k.name for k in bq.kernels() if lacked & set(k.name.split("_"))
    }
    for kernel in missing:
        with pytest.raises(bq.UnsupportedError, match=r"AVX|AMX"), bq.use_kernel(kernel):
            pass

    # C callers have no such check before the call.
    claimed = [dataclasses.replace(kernel, runnable=True) for kernel in missing]
    calls = {call.op: call for call in (make(X[:3, :40].copy()) for make in CALLS["cpu"].values())}
    for kernel in missing:
        refusal = pytest.raises(bq.UnsupportedError, match=f"{kernel.name} cannot run: .*A[VM]X")
        with mock.patch.object(dispatch, "kernels", claimed.copy), bq.use_kernel(kernel), refusal:
            calls[kernel.op]()


@settings(max_examples=25)
@given(st.data())
def test_an_older_x86_gives_the_same_bytes(older_x86, data):
    check_a_random_call(HOST, data)


def test_an_older_x86_gives_the_same_expressions(older_x86):
    """Without FMA instructions, the portable kernel relies on the C library's fmaf."""
    fusion_cases.check_every_primitive(HOST)


def test_an_older_x86_gives_the_same_products(older_x86):
    check_matrix_products()
