"""Shapes whose byte size would overflow 64 bits, and others past the limit on elements."""

import re

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant._native.library import Struct, ffi, lib, text
from blockquant._native.operands import recipe_struct
from support.calls import CALLS, X
from support.harness import assert_refused_in_little_memory

LIMIT = r"2\^42|4398046511104"
PRODUCT_LIMIT = rf"{LIMIT}|2\^30|1073741824"  # A product's sides have a limit of their own.


def repeated(dtype, *shape):
    """It takes no memory. numpy itself refuses 2^63 bytes, so results are what would overflow."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def foreign_codes(rows, cols):
    data, scales = repeated("u1", rows, cols // 2), repeated("u1", rows, cols // 32)
    return spec.Quantized("mxfp4", (rows, cols), data, scales)


def few_weights(outputs):
    return spec.Int4Weights.empty((outputs, 0), 32)


def claimed_weights(rows, cols):
    layouts = spec.records.int4_weights.array_layouts((rows, cols), 32)
    return spec.Int4Weights((rows, cols), 32, *(repeated(dtype, *s) for s, dtype in layouts))


def outer_sum(rows, cols):
    return lambda a, b: a + b, (repeated("f2", rows, 1), repeated("f2", cols))


FROM_PYTHON = {
    "quantize": lambda f, *s: f.quantize(repeated("f2", *s), "nvfp4"),
    "quantize_grouped": lambda f, *s: f.quantize_grouped(repeated("f2", 1, *s), "nvfp4"),
    "fake_quantize": lambda f, *s: f.fake_quantize(repeated("f2", *s), "nvfp4"),
    "amax": lambda f, *s: f.amax(repeated("f2", *s)),
    "dequantize": lambda f, *s: f.dequantize(foreign_codes(*s)),
    "convert_scales": lambda f, *s: f.convert_scales(foreign_codes(*s), "128x4"),
    "transpose": lambda f, *s: f.transpose(repeated(">f2", *s)),
    "transpose_fused": lambda f, *s: f.transpose_fused(*outer_sum(*s)),
    "quantize_fused": lambda f, *s: f.quantize_fused(*outer_sum(*s), "mxfp8", dbias=True),
    "pack": lambda f, *s: f.pack(repeated("f2", *s), (2, 2)),
    "unpack": lambda f, *s: f.unpack(repeated("f2", *s, 1, 1), s),
    "mmt4d": lambda f, rows, cols: f.mmt4d(
        repeated("i1", rows, cols, 1, 1), repeated("i1", 0, cols, 1, 1), "s8s8"
    ),
    "quantize_int4": lambda f, *s: f.quantize_int4(repeated("f2", *s)),
    "pack_int4": lambda f, *s: f.pack_int4(repeated("u1", *s), 1, 0),
    "unpack_int4": lambda f, *s: f.unpack_int4(claimed_weights(*s)),
    "dequantize_int4": lambda f, *s: f.dequantize_int4(claimed_weights(*s)),
    "matmul_int4": lambda f, rows, cols: f.matmul_int4(repeated("f2", rows, 0), few_weights(cols)),
    "matmul": lambda f, rows, cols: f.matmul(repeated("f2", rows, 0), few_weights(cols)),
}
both_libraries = pytest.mark.parametrize("library", [spec, bq], ids=["spec", "kernels"])


def test_every_function_is_here():
    functions = {make(X).function for make in CALLS["cpu"].values()}
    assert FROM_PYTHON.keys() | {"prepack"} == functions - {"unprepack"}


@both_libraries
@pytest.mark.parametrize("shape", [(2**21 + 1, 2**21), (2**31 - 1, 2**31)], ids=str)
@pytest.mark.parametrize("name", FROM_PYTHON)
def test_from_python(library, name, shape):
    limit = PRODUCT_LIMIT if name == "matmul" else LIMIT
    assert_refused_in_little_memory(lambda: FROM_PYTHON[name](library, *shape), limit)


@pytest.mark.parametrize("shape", [(2**21 + 1, 2**21), (2**30, 2**30), (2**32, 2**31)], ids=str)
@pytest.mark.parametrize("weights", [foreign_codes, claimed_weights])
def test_prepack_from_python(weights, shape):
    assert_refused_in_little_memory(lambda: bq.prepack(weights(*shape)), PRODUCT_LIMIT)


@both_libraries
@pytest.mark.parametrize(
    "name", ["transpose_fused", "quantize_fused", "dequantize", "matmul_int4", "dequantize_int4"]
)
def test_results_whose_size_wraps_to_zero(library, name):
    shape = (2**32, 2**31) if "dequantize" in name else (2**32, 2**32)
    assert_refused_in_little_memory(lambda: FROM_PYTHON[name](library, *shape), LIMIT)


def test_the_oracle():
    x = repeated("f2", 2**31, 2**20)
    data, scales = repeated("u1", *x.shape), repeated("u1", 2**31, 2**15)
    assert_refused_in_little_memory(lambda: spec.explain(x, data, scales, "mxfp8"), LIMIT)
    q = spec.Quantized("mxfp8", (2**32, 0), repeated("u1", 2**32, 0), repeated("u1", 2**32, 0))
    assert_refused_in_little_memory(lambda: spec.scaled_matmul(q, q), LIMIT)


def test_torch_operators():
    torch = pytest.importorskip("torch")
    import blockquant.torch as operators

    x = torch.zeros((), dtype=torch.bfloat16).expand(2**31 - 1, 2**31)
    for call in (
        lambda: operators.quantize(x, "nvfp4"),
        lambda: operators.fake_quantize(x, "nvfp4"),
        lambda: operators.quantize_grouped(x, "nvfp4", group_rows=[1]),
        lambda: operators.amax(x),
        lambda: operators.transpose(x),
        lambda: operators.transpose_fused(bq.ops.maximum, (x[:, :1], x[:1])),
        lambda: operators.quantize_fused(bq.ops.maximum, (x[:, :1], x[:1]), "nvfp4"),
        lambda: operators.quantize_fused(bq.ops.neg, x, "nvfp4", group_rows=[1]),
    ):
        with pytest.raises(ValueError, match=LIMIT):
            call()


def c_calls(rows, cols):
    """Each function that takes a shape, with buffers that claim to be large enough."""
    memory = np.zeros((4, 1 << 16), np.uint8)
    a, b, c, d = (row.ctypes.data for row in memory)
    size_c, size_d = (ffi.cast("int64_t *", address) for address in (c, d))
    null, plenty, recipe = ffi.NULL, 2**63 - 1, recipe_struct(spec.recipe("mxfp8"))
    x = Struct("bq_matrix")(lib.BQ_FLOAT32, a, rows, cols)
    q = Struct("bq_quantized")(0, 0, 0, 0, 0, b, plenty, c, plenty)
    groups = Struct("bq_groups")(lib.BQ_STACKED, 1, 0, 1)
    options = Struct("bq_options")()
    options.workspace, options.workspace_bytes = d, plenty
    array = Struct("bq_array")(4, a, 2, (rows, cols))
    program = ffi.new("bq_instruction[]", [(lib.BQ_OP_INPUT, 0)])
    expression = Struct("bq_expression")(0, program, 1, 2, (rows, cols), 1, 0, [(a,)])
    tiling = Struct("bq_tiling")(32, 1, rows, cols, 1, 1)
    product = Struct("bq_mmt4d_shape")(lib.BQ_S8S8, 1, rows, cols, 0, 1, 1, 1)
    weights = Struct("bq_int4_weights")(1, rows, cols, 32, b, plenty, c, d, plenty)
    prepacked = Struct("bq_prepacked")(lib.BQ_CPU, recipe, 0, 1, rows, cols, 0, 0, a, plenty)
    prepacked_int4 = Struct("bq_prepacked")(lib.BQ_CPU, null, 32, 1, rows, cols, 0, 0, a, plenty)
    matmul = Struct("bq_matmul_args")(x=x, weights=prepacked, out=x)
    turned = null, expression, null, b, plenty, null
    fused = null, recipe, expression, null, options, q, null, null, null
    return (memory, program), {
        "bq_quantized_size": (recipe, rows, cols, q, size_c, size_d),
        "bq_quantize": (null, recipe, x, null, q, null),
        "bq_dequantize": (null, recipe, q, x),
        "bq_fake_quantize": (null, recipe, x, null, q, x),
        "bq_amax": (null, x, null, b),
        "bq_convert_scales": (null, recipe, rows, cols, q, q),
        "bq_grouped_size": (recipe, x, groups, q, size_c, size_d),
        "bq_quantize_grouped": (null, recipe, x, groups, options, q, null),
        "bq_dequantize_grouped": (null, recipe, q, groups, options, x),
        "bq_transpose": (null, array, null, b, plenty, null),
        "bq_transpose_fused": turned,
        "bq_prepare_transpose_fused": turned,
        "bq_fused_workspace_size": (expression, null, 1, size_d),
        "bq_quantize_fused": fused,
        "bq_prepare_quantize_fused": fused,
        "bq_packed_size": (tiling, size_d),
        "bq_pack": (null, tiling, a, b, plenty),
        "bq_unpack": (null, tiling, b, plenty, a),
        "bq_mmt4d": (null, product, a, b, 0, c),
        "bq_int4_size": (weights, size_c, size_d),
        "bq_quantize_int4": (null, x, 0, weights),
        "bq_dequantize_int4": (null, weights, a),
        "bq_matmul_int4": (null, 0, x, weights, a, d, plenty),
        "bq_prepacked_size": (prepacked, size_d),
        "bq_prepack": (null, q, prepacked),
        "bq_unprepack": (null, prepacked, q),
        "bq_prepack_int4": (null, weights, prepacked_int4),
        "bq_unprepack_int4": (null, prepacked_int4, weights),
        "bq_matmul": (null, matmul),
    }


@pytest.mark.parametrize(
    "shape",
    [(2**21 + 1, 2**21), (2**31, 2**31), (2**32, 2**32), (2**42, 2**22), (2**62 + 1, 4)],
    ids=str,
)
def test_from_c(shape):
    (memory, _), calls = c_calls(*shape)
    assert {f"bq_{kernel.op}" for kernel in bq.kernels()} <= calls.keys()
    for name, arguments in calls.items():
        assert getattr(lib, name)(*arguments) == lib.BQ_INVALID_ARGUMENT, name
        message = text(lib.bq_last_error())
        limit = PRODUCT_LIMIT if "prepack" in name or name == "bq_matmul" else LIMIT
        assert re.search(limit, message), f"{name}: {message}"
    assert lib.bq_matmul_workspace_size(*calls["bq_matmul"]) < 0
    assert lib.bq_matmul_int4_workspace_size(*shape) < 0
    assert not memory.any()


def test_the_size_queries_at_the_limit():
    (memory, _), calls = c_calls(2**21, 2**21)
    for name, sizes in {
        "bq_quantized_size": [2**42, 2**37],
        "bq_int4_size": [2**41, 2**39],
        "bq_packed_size": [2**44],
    }.items():
        assert getattr(lib, name)(*calls[name]) == lib.BQ_OK
        assert memory.view(np.int64)[-len(sizes) :, 0].tolist() == sizes
