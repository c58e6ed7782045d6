"""What only a C caller of the transposes and fused calls can see."""

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant._native.library import Struct, check, ffi, lib
from blockquant._native.operands import recipe_struct
from support.c_structs import struct
from support.devices import Guarded, Host, assert_same_bits

X = np.random.default_rng(0).standard_normal((300, 64), np.float32)
MEMORY = np.zeros((5, 1 << 17), np.uint8)
A, B, C, D, E = (row.ctypes.data for row in MEMORY)
LOAD = (lib.BQ_OP_INPUT, 0)
INPUT = (X.ctypes.data, lib.BQ_FLOAT32, (64, 1))
KEPT = []


def expression(steps=(LOAD, (lib.BQ_OP_NEGATE, 0)), **changes):
    KEPT.append(ffi.new("bq_instruction[]", steps))
    fields = (lib.BQ_FLOAT32, KEPT[-1], len(steps), 2, X.shape, 1, 0, [INPUT])
    return struct("bq_expression", fields, **changes)


def fused(axes=ffi.NULL, out=A, size=X.nbytes, plan=ffi.NULL, **changes):
    return lib.bq_transpose_fused(ffi.NULL, expression(**changes), axes, out, size, plan)


def plain(**changes):
    x = struct("bq_array", (4, X.ctypes.data, 2, X.shape, (64, 1)), **changes)
    return lib.bq_transpose(ffi.NULL, x, ffi.NULL, A, X.nbytes, ffi.NULL)


def quantize(outputs=(0, 0, D, 256), workspace=(E, 1 << 17), groups=ffi.NULL, **changes):
    options = struct("bq_options", (), workspace=workspace[0], workspace_bytes=workspace[1])
    q = struct("bq_quantized", (), data=B, data_bytes=1 << 17, scales=C, scales_bytes=1 << 17)
    recipe, x = recipe_struct(spec.recipe("mxfp8")), expression(**changes)
    outputs = Struct("bq_fused_outputs")(*outputs)
    return lib.bq_quantize_fused(
        ffi.NULL, recipe, x, groups, options, q, ffi.NULL, outputs, ffi.NULL
    )


def stored(address, shape):
    return MEMORY[(address - A) >> 17].view(np.float32)[: np.prod(shape)].reshape(shape)


def test_null_axes_reverse_and_unused_instructions_do_no_harm():
    check(plain())
    assert_same_bits(stored(A, X.T.shape), X.T, "plain")
    unused = [LOAD, (lib.BQ_OP_EXP, 0), (lib.BQ_OP_CONSTANT, 7), (lib.BQ_OP_ADD, 0, 0)]
    check(fused(steps=unused))
    assert_same_bits(stored(A, X.T.shape), 2 * X.T, "fused")
    check(fused(steps=[(lib.BQ_OP_SCALAR, 1)], input_count=0, scalar_count=2, scalars=(1, 5)))
    assert (stored(A, X.shape) == 5).all()


def test_a_fused_quantization_takes_its_plan_by_either_route():
    def new(name, **fields):
        return ffi.new(f"{name} *", {"size": ffi.sizeof(name), **fields})

    card = new("bq_card", capability=90, has_tma=1, multiprocessors=132, shared_per_block=227 << 10)
    planned = new("bq_plan")
    dry_run = new("bq_context", card=card, planned=planned)
    q = new("bq_quantized", data=B, data_bytes=1 << 17, scales=C, scales_bytes=1 << 17)

    def kernel_of(in_options, last, context=dry_run):
        operands = (recipe_struct(spec.recipe("mxfp8")), expression(), ffi.NULL)
        options = new("bq_options", plan=in_options)
        check(lib.bq_quantize_fused(context, *operands, options, q, ffi.NULL, ffi.NULL, last))
        return planned.kernel

    tiles = new("bq_plan", kernel=lib.BQ_PLAN_TILES)
    assert kernel_of(ffi.NULL, ffi.NULL) == lib.BQ_PLAN_ROWS
    for routes in [(tiles, ffi.NULL), (ffi.NULL, tiles), (tiles, tiles)]:
        assert kernel_of(*routes) == lib.BQ_PLAN_TILES
        with pytest.raises(ValueError, match="plans are for GPUs"):
            kernel_of(*routes, context=ffi.NULL)
    with pytest.raises(ValueError, match="two plans"):
        kernel_of(tiles, new("bq_plan"))


def test_every_value_may_be_live_at_once():
    constants = [(lib.BQ_OP_CONSTANT, np.float32(k).view("u4")) for k in range(84)]
    sums = [(lib.BQ_OP_FMA, 2 * k, 2 * k + 1, 84 + k) for k in range(42)]
    check(fused(steps=[*constants, LOAD, *sums], shape=(3, 64)))
    want = X[:3].copy()
    for k in range(42):
        want += 2 * k * (2 * k + 1)
    assert_same_bits(stored(A, (64, 3)), want.T, "sums")


@pytest.mark.parametrize("offset", [0, 8])
@pytest.mark.parametrize("arrangement", ["BQ_STACKED", "BQ_SIDE_BY_SIDE"])
def test_the_workspace_is_as_large_as_the_query_says(arrangement, offset):
    stacked = arrangement == "BQ_STACKED"
    groups = Struct("bq_groups")(getattr(lib, arrangement), 2, 0, 150, 32)
    size = np.zeros((), np.int64)
    check(lib.bq_fused_workspace_size(expression(), groups, 1, ffi.from_buffer("int64_t *", size)))
    workspace = Guarded(Host(), (int(size),), np.uint8, offset=offset)
    address, outputs = workspace.array.ctypes.data, (0, 0, D, 512)
    with pytest.raises(ValueError, match=f"with dbias, expected {size}"):
        check(quantize(outputs, (address, size - 1), groups))
    check(quantize(outputs, (address, size), groups))
    workspace.read()
    want = np.array(
        [spec.fusion.fused.column_sums(-member) for member in np.split(X, 2, axis=1 - stacked)]
    )
    assert_same_bits(stored(D, want.shape), want, "dbias")


VARYING = Struct("bq_groups")(lib.BQ_SIDE_BY_SIDE, 2, 0, 0, 0, 0, A, 0, lib.BQ_INT32)


@pytest.mark.parametrize(
    ("call", "changes", "words"),
    [
        (fused, {"steps": [(99, 0)]}, "instruction 0 has opcode 99"),
        (fused, {"steps": [(lib.BQ_OP_INPUT, 1)]}, "reads input 1, but there are 1"),
        (fused, {"steps": [(lib.BQ_OP_SCALAR, 0)]}, "reads scalar 0, but there are 0"),
        (fused, {"steps": [LOAD, (lib.BQ_OP_ADD, 0, 1)]}, "operand b of instruction 1 is 1"),
        (fused, {"steps": [LOAD, LOAD, (lib.BQ_OP_ABS, 0, 0, 1)]}, "does not take it"),
        (fused, {"steps": [(*LOAD, 1)]}, "does not take it"),
        (fused, {"steps": [LOAD] * 129}, "length is 129; expected 1 to 128"),
        (fused, {"length": 0}, "length is 0"),
        (fused, {"program": ffi.NULL}, "program is null"),
        (fused, {"input_count": 9}, "input_count is 9; expected 0 to 8"),
        (fused, {"scalar_count": 17}, "scalar_count is 17; expected 0 to 16"),
        (fused, {"rank": 7}, "rank is 7; expected 0 to 6"),
        (fused, {"shape": (-1, 4)}, "shape is -1"),
        (fused, {"shape": (1 << 40, 1 << 40)}, r"limit is 2\^42 elements"),
        (fused, {"dtype": lib.BQ_INT32}, "x has dtype"),
        (fused, {"inputs": [(INPUT[0], lib.BQ_UINT8)]}, "input 0 has dtype"),
        (fused, {"inputs": [(0, *INPUT[1:])]}, "input 0 is null"),
        (fused, {"inputs": [(*INPUT[:2], (-64, 1))]}, "stride -64 on axis 0"),
        (fused, {"inputs": [(*INPUT[:2], (1 << 62, 1))]}, r"less than 2\^56"),
        (fused, {"axes": [1, 1]}, "names 1 twice"),
        (fused, {"axes": [0, 2]}, "axes is 2"),
        (fused, {"size": X.nbytes - 1}, "out has 76799 bytes"),
        (fused, {"out": 0}, "out is null"),
        (fused, {"plan": ffi.cast("struct bq_plan *", E)}, "plan"),
        (plain, {"element_bytes": 3}, "expected 1, 2, 4 or 8"),
        (plain, {"size": 8}, "x->size is 8"),
        (quantize, {"rank": 0}, "x has no axes"),
        (quantize, {"outputs": (0, 0, D, 255)}, "dbias has 255 bytes"),
        (quantize, {"outputs": (A, 4, 0, 0)}, "result has 4 bytes"),
        (quantize, {"workspace": (0, 0)}, "workspace has 0 bytes"),
        (quantize, {"workspace": (D - 256, 4096)}, "workspace overlaps dbias"),
        (quantize, {"groups": VARYING}, "dbias needs members of one width"),
    ],
)
def test_bad_calls_are_refused_and_write_nothing(call, changes, words):
    MEMORY[...] = 0
    with pytest.raises(ValueError, match=words):
        check(call(**changes))
    assert not MEMORY.any()
