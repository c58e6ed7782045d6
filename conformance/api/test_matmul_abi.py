"""What only a C caller of prepacking and of bq_matmul can see: sizes, checks and buffers."""

import dataclasses
import inspect

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant._native.library import Struct, check, ffi, lib, text
from blockquant._native.operands import recipe_struct
from support.cases import BFLOAT16, FLOAT32, random_values
from support.devices import Guarded, Host, assert_same_bits

HOST = Host()
M, N, K = 5, 24, 96
X = random_values((M, K), BFLOAT16, 0)
W = spec.quantize(random_values((N, K), FLOAT32, 1), "nvfp4")
INT4 = spec.quantize_int4(random_values((N, K), FLOAT32, 1), group_size=32)
NVFP4, H100 = recipe_struct(W.recipe), Struct("bq_card")(**dataclasses.asdict(bq.Card.H100))
COUNTS = np.array([2, 3, -1, 9], np.int64)
LIMIT = lib.BQ_MAX_MATMUL_SIZE


def address(array):
    return array.ctypes.data


def quantized(data, scales, tensor_scale):
    return Struct("bq_quantized")(
        data=address(data),
        data_bytes=data.nbytes,
        scales=address(scales),
        scales_bytes=scales.nbytes,
        tensor_scale=address(tensor_scale),
    )


def matrix(array, dtype):
    return Struct("bq_matrix")(dtype, address(array), *array.shape)


class Operands:
    """The structs of valid calls, for a test to change. With a card, the calls are only planned."""

    def __init__(self, card=None, offset=0):
        self.context = Struct("bq_context")(card=card or ffi.NULL)
        self.offset, self.outputs = offset, []
        self.q = quantized(W.data, W.scales, W.tensor_scale)
        self.int4 = Struct("bq_int4_weights")(
            *(lib.BQ_INT4_LAYOUT_VERSION, N, K, 32, address(INT4.data), INT4.data.nbytes),
            *(address(INT4.scales), address(INT4.zeros), INT4.scales.nbytes),
        )
        backend = lib.BQ_CUDA if card else lib.BQ_CPU
        self.weights = self.allocated(Struct("bq_prepacked")(backend, NVFP4, 0, 1, N, K))
        self.int4_weights = self.allocated(Struct("bq_prepacked")(backend, ffi.NULL, 32, 1, N, K))
        self.x, self.bias = matrix(X, lib.BQ_BFLOAT16), matrix(X[:1, :N], lib.BQ_BFLOAT16)
        self.out = matrix(self.output((M, N), FLOAT32), lib.BQ_FLOAT32)
        self.args = Struct("bq_matmul_args")(
            x=self.x, weights=self.weights, bias=self.bias, out=self.out
        )
        self.give_workspace()

    def output(self, shape, dtype=np.uint8):
        self.outputs.append(Guarded(HOST, shape, dtype, offset=self.offset))
        return self.outputs[-1].array

    def allocated(self, weights):
        size = ffi.new("int64_t *")
        check(lib.bq_prepacked_size(weights, size))
        weights.data, weights.data_bytes = address(self.output((size[0],))), size[0]
        return weights

    def give_workspace(self):
        size = lib.bq_matmul_workspace_size(self.context, self.args)
        assert size >= 0, text(lib.bq_last_error())
        self.args.workspace, self.args.workspace_bytes = address(self.output((size,))), size

    def change(self, changes):
        """Sets fields such as "weights.rows". A function gets the old value and these operands."""
        for path, value in changes.items():
            name, _, field = path.rpartition(".")
            owner = getattr(self, name) if name else self
            if inspect.isfunction(value):
                value = value(getattr(owner, field), self)
            setattr(owner, field, value)

    def call(self, function):
        arguments = {
            "prepack": (self.q, self.weights),
            "unprepack": (self.weights, self.q),
            "prepack_int4": (self.int4, self.int4_weights),
            "unprepack_int4": (self.int4_weights, self.int4),
            "matmul": (self.args,),
        }
        return getattr(lib, f"bq_{function}")(self.context, *arguments[function])

    def assert_refused(self, function, message, status=lib.BQ_INVALID_ARGUMENT):
        assert self.call(function) == status
        assert message in text(lib.bq_last_error())
        for buffer in self.outputs:
            buffer.assert_untouched()


def one_less(value, _):
    return value - 1


def at(name):
    return lambda _, operands: getattr(operands, name).data


each_backend = pytest.mark.parametrize("card", [None, H100], ids=["cpu", "a described card"])


@pytest.mark.parametrize("offset", [0, 1, 49])
@pytest.mark.parametrize("recipe", [None, "sm90", "sm80"])
def test_a_product_stays_inside_the_sizes_that_it_asked_for(offset, recipe):
    operands = Operands(offset=offset)
    out = operands.outputs[2]
    operands.args.recipe = getattr(lib, f"BQ_MATMUL_{recipe or 'default'}".upper())
    operands.give_workspace()
    check(operands.call("prepack"))
    check(operands.call("matmul"))
    assert_same_bits(out.read(), spec.matmul(X, W, X[0, :N], "float32", recipe), "out")
    for buffer in operands.outputs:
        buffer.read()


def test_a_null_context_means_the_cpu():
    operands = Operands()
    operands.context = ffi.NULL
    check(operands.call("prepack"))
    check(operands.call("matmul"))
    assert_same_bits(operands.outputs[2].read(), spec.matmul(X, W, X[0, :N], "float32"), "out")


def test_weights_come_back_in_another_direction_and_layout():
    w = random_values((N, K), FLOAT32, 1)
    want, operands = spec.quantize(w.T, "nvfp4", direction="col", scale_layout="128x4"), Operands()
    check(operands.call("prepack"))
    arrays = want.data, want.scales, want.tensor_scale
    operands.q = quantized(*(operands.output(array.shape, array.dtype) for array in arrays))
    operands.change({"q.direction": lib.BQ_COL, "q.scale_layout": lib.BQ_LAYOUT_128X4})
    check(operands.call("unprepack"))
    for buffer, array in zip(operands.outputs[-3:], arrays, strict=True):
        assert_same_bits(buffer.read(), array, "unpacked")


@pytest.mark.parametrize("function", ["prepack", "unprepack", "prepack_int4", "matmul"])
def test_a_dry_run_writes_nothing(function):
    operands = Operands(H100)
    check(operands.call(function))
    for buffer in operands.outputs:
        buffer.assert_untouched()


BAD_WEIGHTS = [
    ({"weights.size": 8}, "weights"),
    ({"weights.backend": 2}, "weights->backend is 2"),
    ({"weights.backend": lambda backend, _: 1 - backend}, "the weights are prepacked for a"),
    ({"weights.recipe": ffi.NULL}, "weights->recipe is null, and weights->group_size is 0"),
    ({"weights.group_size": 32}, "expected 0 beside a recipe"),
    ({"weights.experts": -1}, "weights->experts is -1"),
    ({"weights.rows": -1}, "weights->rows is -1"),
    ({"weights.cols": -1}, "weights->cols is -1"),
    ({"weights.hadamard": 2}, "weights->hadamard is 2"),
    ({"weights.data": 0}, "weights->data is null"),
    ({"weights.data_bytes": one_less}, "weights->data_bytes is"),
]
BAD_UNPACKED = [
    ({"weights": ffi.NULL}, "weights is null"),
    ({"q": ffi.NULL}, "is null"),
    ({"q.data": 0}, "data is null"),
    ({"q.scales": 0}, "scales is null"),
    ({"q.tensor_scale": 0}, "tensor_scale is null"),
    ({"q.data_bytes": one_less}, "q->data_bytes is"),
    ({"q.scales_bytes": one_less}, "scales_bytes"),
    ({"q.direction": 3}, "direction is 3"),
    ({"q.data": at("weights")}, "overlaps"),
    ({"q.hadamard": 1}, "same Hadamard signs"),
    ({"q.hadamard": 1, "weights.hadamard": 1, "weights.hadamard_signs": 5}, "same Hadamard signs"),
    ({"q.hadamard": 1, "weights.hadamard": 1, "weights.cols": 40}, "multiple of 16"),
    ({"weights": lambda _, operands: operands.int4_weights}, "null exactly for int4"),
]
BAD_INT4 = [
    ({"int4": ffi.NULL}, "is null"),
    ({"int4.zeros": 0}, "zeros is null"),
    ({"int4.data_bytes": one_less}, "data_bytes is"),
    ({"int4.rows": N - 1}, "the same rows, cols and group_size"),
    ({"int4.group_size": 64}, "the same rows, cols and group_size"),
    ({"int4.scales": at("int4_weights")}, "overlaps"),
    ({"int4_weights.experts": 2}, "int4 weights have one expert"),
    ({"int4_weights": lambda _, operands: operands.weights}, "null exactly for int4"),
]
QUANTIZED_X = {
    "args.x": ffi.NULL,
    "args.x_recipe": NVFP4,
    "args.x_quantized": lambda _, operands: operands.q,
}
BAD_PRODUCTS = [
    ({"args": ffi.NULL}, "args is null"),
    ({"args.size": 16}, "args"),
    ({"args.recipe": -1}, "recipe is -1"),
    ({"args.recipe": lib.BQ_MATMUL_SM100_MX + 1}, "recipe is 7"),
    ({"args.weights": ffi.NULL}, "weights is null"),
    ({"args.out": ffi.NULL}, "out is null"),
    ({"args.x": ffi.NULL}, "expected either x, or both"),
    ({"args.x_recipe": NVFP4}, "expected either x, or both"),
    (QUANTIZED_X | {"args.x_recipe": ffi.NULL}, "expected either x, or both"),
    (QUANTIZED_X | {"q.data_bytes": M * K // 2 - 1}, "x_quantized->data_bytes is"),
    (QUANTIZED_X | {"q.hadamard": 1}, "same Hadamard signs"),
    ({"weights.hadamard": 1}, "x must be quantized with the same signs"),
    ({"x.data": 0}, "is null"),
    ({"x.cols": K - 1}, "x is 5 x 95; expected"),
    ({"x.rows": M - 1}, "x is 4 x 96; expected"),
    ({"x.dtype": lib.BQ_INT32}, "dtype"),
    ({"x.pitch": 2}, "pitch"),
    ({"out.data": 0}, "is null"),
    ({"out.cols": N + 1}, "out->cols is 25; expected weights->rows, 24"),
    ({"out.data": at("x")}, "overlaps"),
    ({"out.data": at("weights")}, "overlaps"),
    ({"bias.data": at("out")}, "overlaps"),
    ({"bias.cols": N - 1}, "bias is 1 x 23"),
    ({"bias.rows": 2}, "bias is 2 x 24"),
    ({"args.cumulative": 2}, "cumulative is 2"),
    ({"args.group_rows": address(COUNTS)}, "expected BQ_INT32 or BQ_INT64"),
    ({"weights.experts": 2, "weights.data_bytes": 1 << 20}, "group_rows is null"),
    ({"args.workspace_bytes": one_less}, "workspace_bytes is"),
]


@each_backend
@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        pytest.param(function, *row, id=f"{function} {index}, {' '.join(row[0])}")
        for functions, table in [
            (("prepack", "unprepack"), BAD_WEIGHTS + BAD_UNPACKED),
            (("prepack_int4", "unprepack_int4"), BAD_INT4),
            (("matmul",), BAD_WEIGHTS + BAD_PRODUCTS),
        ]
        for function in functions
        for index, row in enumerate(table)
    ],
)
def test_a_bad_call_is_refused_and_writes_nothing(card, function, changes, message):
    operands = Operands(card)
    operands.change(changes)
    operands.assert_refused(function, message)


def test_the_size_queries_refuse_too():
    operands = Operands()
    assert lib.bq_prepacked_size(operands.weights, ffi.NULL) == lib.BQ_INVALID_ARGUMENT
    assert lib.bq_prepacked_size(ffi.NULL, ffi.new("int64_t *")) == lib.BQ_INVALID_ARGUMENT
    assert lib.bq_matmul_workspace_size(ffi.NULL, ffi.NULL) < 0
    operands.x.cols = K - 1
    assert lib.bq_matmul_workspace_size(ffi.NULL, operands.args) < 0
    assert lib.bq_default_matmul_recipe(Struct("bq_context")(backend=2)) < 0


@pytest.mark.parametrize("index", [2, 3], ids=["negative", "past x"])
def test_a_cpu_refuses_bad_counts(index):
    operands = Operands()
    operands.args.group_rows, operands.args.group_rows_dtype = address(COUNTS[index:]), lib.BQ_INT64
    operands.assert_refused("matmul", "group_rows")


def test_a_cpu_refuses_a_plan():
    operands = Operands()
    operands.args.plan = plan = Struct("bq_matmul_plan")()  # noqa: F841
    operands.assert_refused("matmul", "plans are for GPUs")


@pytest.mark.parametrize(
    ("capability", "own"), [(80, "sm80"), (89, "sm80"), (90, "sm90"), (100, "sm90"), (120, "sm90")]
)
def test_a_card_takes_only_its_own_recipe(capability, own):
    card = Struct("bq_card")(capability, 0, 100, 99 << 10)
    operands, own_code = Operands(card), getattr(lib, f"BQ_MATMUL_{own.upper()}")
    assert lib.bq_default_matmul_recipe(operands.context) == own_code
    assert lib.bq_default_matmul_recipe(ffi.NULL) == lib.BQ_MATMUL_I16
    for operands.args.recipe in range(1, lib.BQ_MATMUL_SM100_MX + 1):
        if operands.args.recipe == own_code:
            check(operands.call("matmul"))
        else:
            operands.assert_refused("matmul", f'give only "{own}"', lib.BQ_UNSUPPORTED)


def test_a_card_needs_a_workspace_only_to_stage_x():
    operands = Operands(H100)
    operands.x.data = address(operands.output((M, K + 8), BFLOAT16)) + 15 & -16
    assert lib.bq_matmul_workspace_size(operands.context, operands.args) == 0
    operands.x.data += 2
    operands.give_workspace()
    assert operands.args.workspace_bytes >= X.nbytes
    check(operands.call("matmul"))
    operands.args.workspace = operands.out.data
    operands.assert_refused("matmul", "overlaps")
    operands.args.workspace = 0
    operands.assert_refused("matmul", "workspace is null")


def size_of_weights(backend, experts, rows, cols):
    weights = Struct("bq_prepacked")(backend, NVFP4, 0, experts, rows, cols)
    return lib.bq_prepacked_size(weights, ffi.new("int64_t *"))


@pytest.mark.parametrize("backend", [lib.BQ_CPU, lib.BQ_CUDA], ids=["cpu", "cuda"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1, LIMIT, 16), 1),
        ((1, 1, LIMIT), 2),
        ((4, LIMIT // 4, 16), 1),
        ((lib.BQ_MAX_MEMBERS, 1, 16), 0),
    ],
    ids=["N", "K", "experts * N", "experts"],
)
def test_the_largest_weights_are_accepted_and_one_more_is_refused(backend, shape, axis):
    check(size_of_weights(backend, *shape))
    larger = [size + (index == axis) for index, size in enumerate(shape)]
    assert size_of_weights(backend, *larger) == lib.BQ_INVALID_ARGUMENT
    assert f"is {larger[axis]}" in text(lib.bq_last_error())


def test_a_gpu_counts_the_weights_with_their_padding():
    check(size_of_weights(lib.BQ_CUDA, 1, 2**21 - 16, 2**21))
    assert size_of_weights(lib.BQ_CUDA, 1, 2**21 - 15, 2**21) == lib.BQ_INVALID_ARGUMENT
    assert "padded elements" in text(lib.bq_last_error())


def huge_product(rows, outputs):
    """Planning reads no memory, so the buffers need only lie apart."""
    operands = Operands(H100)
    operands.change({"x.rows": rows, "out.rows": rows, "out.cols": outputs, "args.bias": ffi.NULL})
    operands.change({"weights.rows": outputs, "weights.data_bytes": 1 << 50})
    operands.change({"x.data": 1 << 52, "out.data": 2 << 52, "weights.data": 3 << 52})
    return operands


def test_the_most_rows_are_accepted_and_one_more_is_refused():
    check(huge_product(LIMIT, N).call("matmul"))
    huge_product(LIMIT + 1, N).assert_refused("matmul", f"out->rows is {LIMIT + 1}")


def test_a_plan_may_not_make_2_to_the_31_tiles():
    plan = Struct("bq_matmul_plan")(lib.BQ_MATMUL_MMA, 8, 32)
    most, too_many = huge_product(LIMIT - 8, 512), huge_product(LIMIT, 512)
    most.args.plan = too_many.args.plan = plan
    check(most.call("matmul"))
    too_many.assert_refused("matmul", "2147483648 tiles")
