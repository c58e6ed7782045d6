"""The PyTorch operators for transposes and fused calls: eager, compiled, exported and captured."""

import io

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant import ops
from support.fusion_cases import any_primitive

torch = pytest.importorskip("torch")


import blockquant.torch as bt  # noqa: E402
from blockquant.torch.programs import program_text  # noqa: E402
from support.torch_results import (  # noqa: E402
    assert_same,
    check_one_graph_serves_every_shape,
    compiled,
    host,
    put,
    randn,
)

PAIR = ("row", "transpose")
EXTRAS = {"unquantized": True, "dbias": True}
NEEDS_2_13 = pytest.mark.skipif(torch.__version__ < "2.13", reason="torch may not follow these")

# The shape of the expression's value, and the options.
CASES = {
    "plain": ((2, 24, 75), "mxfp8", {"dtype": "float32", "dbias": True}),
    "pair": (
        (48, 80),
        "nvfp4",
        {"direction": PAIR, "hadamard": "transpose", "amax": (np.float32(50), None), **EXTRAS}
        | {"rounding": "stochastic", "offset": np.int64(4), "scale_layout": "128x4"},
    ),
    "rows": ((96, 48), "nvfp4", {"direction": PAIR, "group_rows": np.array([32, 0, 48]), **EXTRAS}),
    "cols": ((32, 96), "mxfp4", {"group_cols": [16, 80], "cumulative": True, "unquantized": True}),
    "packed": ((40, 64), "mxfp8", {"group_rows": np.array([16, 32]), "group_cols": 48, **EXTRAS}),
    "equal": ((3, 16, 48), "fp8_1x128", {"grouped": True, "dbias": True}),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def gated(x, bias, number, scalar):
    return ops.swiglu(x + bias) * number - scalar


def gated_inputs(shape, device, seed=0):
    width = 2 * shape[-1]
    x = randn(*shape[:-1], width, seed=seed, device=device.name)
    return x, randn(width, seed=9, device=device.name), 0.3, put(np.float32(seed + 2), device)


@pytest.mark.parametrize("case", CASES)
def test_quantize_fused_equals_the_spec(case, device):
    shape, recipe, options = CASES[case]
    inputs = gated_inputs(shape, device)
    inputs[0].requires_grad_()
    want = spec.quantize_fused(gated, host(inputs), recipe, **options)
    for run in (bt.quantize_fused, compiled(bt.quantize_fused)):
        assert_same(run(gated, inputs, recipe, **put(options, device)), want)


@pytest.mark.parametrize("grouped", [False, True])
def test_out_is_kept_while_noop_is_set(grouped, device):
    old, new = (gated_inputs((2, 16, 64), device, seed) for seed in (1, 2))
    options = {"direction": PAIR, "grouped": grouped, **EXTRAS}
    out = bt.quantize_fused(gated, old, "nvfp4", **options)
    refresh = compiled(
        lambda inputs, skip: bt.quantize_fused(
            gated, inputs, "nvfp4", noop=skip, out=out, **options
        )
    )
    for skip, inputs in ((True, old), (False, new)):
        refresh(new, torch.tensor(skip, device=device.name))
        assert_same(out, spec.quantize_fused(gated, host(inputs), "nvfp4", **options))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int32, torch.float64], ids=str)
def test_transpose_equals_the_spec(dtype, device):
    x = randn(5, 33, 18, device=device.name).relu().to(dtype)[:, 1:, ::2]
    for axes in (None, (1, -1, 0)):
        for run in (bt.transpose, compiled(bt.transpose)):
            assert_same(run(x, axes), spec.transpose(host(x), axes))


@pytest.mark.parametrize("compiles", [False, True])
def test_the_gradient_of_a_transpose_is_its_inverse(compiles, device):
    x = randn(3, 4, 5, device=device.name).requires_grad_()
    gradient = randn(4, 5, 3, seed=1, device=device.name)
    (compiled(bt.transpose) if compiles else bt.transpose)(x, (1, 2, 0)).backward(gradient)
    assert_same(x.grad, gradient.permute(2, 0, 1))


def every_operator(a, b):
    arithmetic = (1 + a) * (2 - b) / (3 * ops.neg(a)) + 4 / abs(+b) - ops.cast(a, torch.float16)
    logic = (a > b) * (a >= 1) + (a != 2) * (a == b) + (a < 1) * (a <= b)
    return ops.where(logic, arithmetic, ops.clamp(a, -0.0, float("inf")))


def newer_operators(a, b):
    return (0 | (1 < -a)) & (7 >= b) | 1 & (2 != a)  # noqa: SIM300


def doubling(x):
    for _ in range(60):  # 2^60 paths
        x = x + x
    return x


@pytest.mark.parametrize(
    "function",
    [
        any_primitive,
        every_operator,
        doubling,
        ops.dgelu,
        ops.clamped_swiglu,
        lambda a, b: b,
        pytest.param(newer_operators, marks=NEEDS_2_13),
    ],
    ids=lambda function: function.__name__,
)
def test_the_compiler_traces_a_function_to_the_same_program(function):
    want = bq.trace(function)
    run = compiled(lambda x: (x + 1, program_text(function, want.arguments)), "eager")
    assert run(torch.zeros(()))[1] == want.text


def scaled_by(factor):
    return lambda x: x * factor


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda run, x, k: run(lambda: bt.transpose_fused(lambda x: x * k, x)),
        lambda run, x, k: run(lambda: bt.transpose_fused(lambda x, k: x * k, (x, k))),
        lambda run, x, k: run(bt.transpose_fused, scaled_by(k), x),
        lambda run, x, k: run(bt.transpose_fused, bq.trace(scaled_by(k)), x),
    ],
    ids=["lambda", "input", "closure", "program"],
)
def test_a_number_that_changes_is_never_stale(call, dynamic):
    x = randn(4, 8)
    run = compiled(lambda function, *arguments: function(*arguments), dynamic=dynamic)
    for k in (0.5, 3.0, 7.25, 5, 6):
        assert_same(call(run, x, k), spec.transpose_fused(scaled_by(k), host(x)))


def step(module, x, bias, scalar, sizes):
    """A call of each kind, with ordinary operations on both sides."""
    q, t = module.quantize_fused(
        lambda x, b, k: ops.swiglu(x + b) * k,
        (x * 2, bias, scalar),
        "nvfp4",
        direction=PAIR,
        **EXTRAS,
    )
    g = module.quantize_fused(ops.maximum, (x, 0.25), "mxfp8", group_rows=sizes, **EXTRAS)
    y = module.transpose_fused(lambda a, b: a - b, (x, bias), dtype="bfloat16")
    return module.convert_scales(q, "128x4"), t, g, y, module.transpose(t.data ^ 1), q.dbias * 2


def step_inputs(rows, cols, device):
    x = randn(rows, cols, seed=rows, device=device.name, dtype=torch.float32)
    sizes = np.array([rows // 3, 0, rows // 2])
    return x, randn(cols, device=device.name), *put((np.float32(rows / 7), sizes), device)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_every_shape(backend, device):
    check_one_graph_serves_every_shape(step, step_inputs, backend, device)


class BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(context, x, bias):
        context.save_for_backward(x, bias)
        return bt.dequantize(bt.quantize_fused(lambda x, b: ops.gelu(x + b), (x, bias), "mxfp8"))

    @staticmethod
    def backward(context, gradient):
        inputs = (gradient, *context.saved_tensors)
        q = bt.quantize_fused(lambda g, x, b: g * ops.dgelu(x + b), inputs, "mxfp8", dbias=True)
        return bt.dequantize(q), q.dbias


def test_a_training_step_compiles_with_lambdas_in_both_passes(device):
    x, bias, gradient = (
        randn(*shape, seed=seed, device=device.name, dtype=torch.float32)
        for seed, shape in enumerate([(24, 64), (64,), (24, 64)])
    )
    y = compiled(lambda x, b: BiasGelu.apply(x, b))(x.requires_grad_(), bias.requires_grad_())
    y.backward(gradient)
    inputs = host((gradient, x, bias))
    forward = spec.quantize_fused(lambda g, x, b: ops.gelu(x + b), inputs, "mxfp8")
    q = spec.quantize_fused(lambda g, x, b: g * ops.dgelu(x + b), inputs, "mxfp8", dbias=True)
    want = (spec.dequantize(forward), spec.dequantize(q), q.dbias)
    assert_same((y, x.grad, bias.grad), want)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_can_be_saved(strict):
    def call(module, x, bias, scalar):
        q = module.quantize_fused(gated, (x, bias, 0.3, scalar), "nvfp4", dbias=True)
        y = module.transpose_fused(ops.reglu, x)
        return module.dequantize(q), q.dbias, y, module.transpose(q.data)

    class Model(torch.nn.Module):
        def forward(self, x, bias, scalar):
            return call(bt, x, bias, scalar)

    saved, rest = io.BytesIO(), (randn(64, seed=1), torch.tensor(2.0))
    shapes = ({0: torch.export.Dim.DYNAMIC}, None, None)
    exported = torch.export.export(
        Model(), (randn(4, 64), *rest), dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(exported, saved)
    saved.seek(0)
    inputs = (randn(9, 64), *rest)
    assert_same(torch.export.load(saved).module()(*inputs), call(spec, *host(inputs)))


def test_a_call_with_a_program_of_version_1_still_runs():
    """Saved models hold calls like this one, so it is never to be edited."""
    x, text = randn(4, 8), "1;2;0.0,0.1,1;0;leaf 0,leaf 1,add 0 1,leaf 2,multiply 3 2"
    got = torch.ops.blockquant.transpose_fused(text, [x, None], [3.0], torch.float32, [1, 0], None)
    assert_same(got, ((x[:, :4].float() + x[:, 4:].float()) * 3).T)


def test_a_cuda_graph_reads_new_values_scalars_and_sizes(gpu):
    inputs = x, bias, scalar, sizes = step_inputs(256, 512, gpu)
    step(bt, *inputs)  # which compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(bt, *inputs)
    for count in (1, 77):
        x.copy_(randn(256, 512, seed=count))
        bias.copy_(randn(512, seed=count))
        scalar.fill_(count)
        sizes.copy_(torch.tensor([count, 100, 0]))
        graph.replay()
        assert_same(results, step(spec, *host(inputs)))


def test_inductor_captures_the_operators_in_a_cuda_graph(gpu):
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    run = compiled(step, "inductor", mode="reduce-overhead")
    inputs = step_inputs(256, 512, gpu)
    for count in range(4):  # a warm-up, the capture, and replays
        changed = tuple(tensor + count for tensor in inputs)
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(run(bt, *changed), step(spec, *host(changed)))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def relu_of(x, **options):
    return bt.quantize_fused(ops.relu, x, "mxfp8", **options)


def saved_call(text, tensors, numbers=()):
    return torch.ops.blockquant.transpose_fused(text, tensors, numbers, torch.float32, [1, 0], None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: relu_of(host(x)), r"inputs\[0\] is a ndarray; expected a torch.Tensor"),
        (lambda x: relu_of(x.double()), r"the dtype of inputs\[0\] is float64"),
        (lambda x: relu_of(1.0), "inputs has no array"),
        (lambda x: relu_of(x, dtype=torch.int8), "dtype is int8"),
        (lambda x: relu_of(x, group_cols=[32], dbias=True), "members of one width"),
        (lambda x: relu_of(x, dbias=True, out=relu_of(x)), "not from a call with dbias=True"),
        (lambda x: relu_of(x, out=relu_of(x, dbias=True)), "not from a call with dbias=False"),
        (lambda x: relu_of(x, out=relu_of(x[:2])), "out is Quantized"),
        (lambda x: bt.transpose_fused(ops.maximum, (x, x.T)), "do not broadcast"),
        (lambda x: bt.transpose_fused(ops.swiglu, x[:, 1:]), "even size"),
        (lambda x: bt.transpose_fused(bq.trace(ops.fma), x), "the program takes 3"),
        (lambda x: bt.transpose(x, (0, 0)), "each of the 2 axes once"),
        (lambda x: saved_call("2;1;0;;leaf 0", [x]), "version is '2'"),
        (lambda x: saved_call("1;1;0;;leaf 1", [x.to("meta")]), "malformed: an operand"),
        (lambda x: saved_call("1;2;0;;leaf 0", [x, None]), "there are 0 numbers"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(randn(4, 32))
