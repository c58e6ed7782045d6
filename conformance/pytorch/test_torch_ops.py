"""The PyTorch operators against the spec: eager, compiled, exported and in CUDA graphs."""

import io

import numpy as np
import pytest

import blockquant_spec as spec
from support.paths import run_python

torch = pytest.importorskip("torch")

from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import blockquant.torch as bt  # noqa: E402
from support.torch_results import (  # noqa: E402
    assert_same,
    check_one_graph_serves_every_shape,
    compiled,
    host,
    put,
    randn,
)

PAIR = ("row", "transpose")
COMPOSED = spec.recipe("nvfp4:modelopt").replace(name="mine;1", block=32, ties="away")
STOCHASTIC = {"rounding": "stochastic", "origin": (16, 32), "member": 3}


def weights(*shape):
    return np.exp2(3 * np.random.default_rng(1).standard_normal(shape, np.float32))


# A numpy number among the options becomes a tensor on the device.
CASES = {
    "plain": ("mxfp8", {}),
    "six bits": ("mxfp6_e2m3", {"direction": "col", "scale_layout": "128x4"}),
    "float scales": ("fp8_1x128", {"direction": PAIR, "scale_layout": "mn_major"}),
    "composed": (COMPOSED, {"decode_scale": 0.03}),
    "numbers": ("nvfp4", {"amax": 7, "seed": 2**64 - 5, "offset": 2**40, **STOCHASTIC}),
    "tensors": (
        "nvfp4",
        {"direction": PAIR, "hadamard": "transpose", "hadamard_signs": 0x1234, **STOCHASTIC}
        | {"amax": (np.float32(50), None), "seed": np.int64(9), "offset": np.int64(4)},
    ),
    "factors": ("nvfp4:nvfuser", {"direction": PAIR, "encode_scale": (20.0, np.float32(9))}),
    "importance": ("mxfp4:search", {"importance": weights(150)}),
    "listed importance": ("nvfp4:search", {"direction": "col", "importance": weights(48).tolist()}),
    "two importances": (
        "nvfp4:search",
        {"direction": PAIR, "importance": (weights(150), weights(48))},
    ),
    "second importance": ("nvfp4:search", {"direction": PAIR, "importance": (None, weights(48))}),
    "per row": ("nvfp4_per_row:4over6", {"direction": PAIR, "scale_layout": "128x4"}),
}
GROUPS = {
    "rows": ((96, 48), {"group_rows": np.array([32, 0, 48])}),
    "cols": ((32, 96), {"group_cols": np.array([16, 80], np.int32), "cumulative": True}),
    "packed": ((4096,), {"group_rows": np.array([16, 32]), "group_cols": 48}),
    "equal": ((3, 16, 48), {}),
    "lists": ((96, 48), {"group_rows": [16, 64], "amax": ([40.0, 60.0], None)}),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def round_trip(module, name, x, recipe, options):
    results = getattr(module, name)(x, recipe, **options)
    last = results[-1] if isinstance(results, tuple) else results
    return results, module.dequantize(last, "bfloat16")


def assert_round_trip(name, x, recipe, options, device):
    want = round_trip(spec, name, host(x), recipe, options)
    for run in (round_trip, compiled(round_trip)):
        assert_same(run(bt, name, x, recipe, put(options, device)), want)


@pytest.mark.parametrize("case", CASES)
def test_quantize_and_dequantize_equal_the_spec(case, device):
    x = randn(2, 24, 150, device=device.name).requires_grad_()
    assert_round_trip("quantize", x, *CASES[case], device)


@pytest.mark.parametrize("case", GROUPS)
def test_groups_equal_the_spec(case, device):
    shape, sizes = GROUPS[case]
    options = {"direction": PAIR, "hadamard": "transpose", "scale_layout": "128x4", **STOCHASTIC}
    x = randn(*shape, device=device.name)
    assert_round_trip("quantize_grouped", x, "nvfp4", options | sizes, device)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("nvfp4_per_row", {}),
        ("nvfp4:search", {"importance": (weights(3, 48), weights(80))}),
    ],
)
def test_groups_with_an_entry_for_each_line_or_position(recipe, options, device):
    options = options | {"direction": PAIR, "group_rows": np.array([32, 0, 40])}
    assert_round_trip(
        "quantize_grouped", randn(80, 48, device=device.name), recipe, options, device
    )


def test_every_recipe_has_the_shapes_of_its_fake_kernel():
    x = randn(33, 200)
    for recipe in spec.RECIPES:
        real = bt.quantize(x.t(), recipe, direction=("col", "transpose"))
        assert_same(real, spec.quantize(host(x).T, recipe, direction=("col", "transpose")))
        fake = bt.quantize(x.t().to("meta"), recipe, direction=("col", "transpose"))
        for ours, theirs in zip(fake, real, strict=True):
            for name in ("data", "scales", "tensor_scale")[: 2 + bool(ours.recipe.tensor_rule)]:
                a, b = getattr(ours, name), getattr(theirs, name)
                assert (a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "blockquant":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        CASES["tensors"],
        CASES["per row"],
        ("nvfp4:search", {"direction": PAIR, "importance": (weights(80), weights(48))}),
    ],
    ids=["tensors", "per row", "importance"],
)
def test_every_operator_passes_opcheck(recipe, options, device):
    x = randn(48, 80, device=device.name)
    options, sizes = put(options, device), put(np.array([16, 16]), device)
    with Recorder() as recorder:
        pair = bt.quantize(x, recipe, **options)
        bt.quantize(x, recipe, out=pair, **options)
        groups = bt.quantize_grouped(x, recipe, group_rows=sizes, **options)
        bt.quantize_grouped(x, recipe, group_rows=sizes, out=groups, **options)
        bt.dequantize(pair[1]), bt.dequantize(groups[1]), bt.convert_scales(pair[0], "128x4")
        bt.amax(x, hadamard="col"), bt.fake_quantize(x.clone().requires_grad_(), "mxfp4")
        bt.fake_quantize(x.clone().requires_grad_(), "mxfp4:search", importance=x[0].abs())
        gated = (lambda x, k, b: spec.ops.swiglu(x * k) + b, (x.repeat(1, 2), 0.5, x[0, 0]))
        for groups in ({}, {"group_rows": sizes}):
            fused = options | groups | {"unquantized": True, "dbias": True}
            out = bt.quantize_fused(*gated, recipe, **fused)
            bt.quantize_fused(*gated, recipe, out=out, **fused)
        bt.transpose_fused(*gated), bt.transpose(x.clone().requires_grad_())
        experts = bt.quantize_grouped(x.view(2, 24, 80), recipe)
        bt.matmul(x.clone().requires_grad_(), experts, group_rows=sizes).sum().backward()
    names = torch._C._dispatch_get_all_op_names()
    assert {operator.name() for operator, _ in recorder.calls} == {
        name for name in names if name.startswith("blockquant::")
    }
    for operator, args in recorder.calls:
        torch.library.opcheck(operator, args)


def step(module, x, sizes, offset):
    """A call of each kind, with ordinary operations on both sides."""
    random = {"rounding": "stochastic", "offset": offset}
    q, t = module.quantize(x * 2, "nvfp4", direction=PAIR, amax=module.amax(x) * 2, **random)
    g = module.quantize_grouped(x, "mxfp8", group_rows=sizes, scale_layout="128x4")
    values = module.dequantize(t) + module.dequantize(g)
    return module.convert_scales(q, "128x4"), g, values, q.scales ^ 1, t.data ^ 1


def choosing_step(module, x, sizes, _):
    searched = module.quantize(x, "nvfp4:search", importance=abs(x[0]))
    q, t = module.quantize(x, "nvfp4_per_row", direction=PAIR)
    g = module.quantize_grouped(x, "nvfp4_per_row", direction="col", group_rows=sizes)
    values = module.dequantize(t) + module.dequantize(g)
    return searched, module.convert_scales(q, "128x4"), g, values, t.tensor_scale * 2


def step_inputs(rows, cols, device):
    x = randn(rows, cols, seed=rows, device=device.name, dtype=torch.float32)
    return x, put(np.array([rows // 3, 0, rows // 2]), device), put(np.int64(rows), device)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", [step, choosing_step])
def test_one_graph_serves_every_shape(function, backend, device):
    check_one_graph_serves_every_shape(function, step_inputs, backend, device)


def test_an_integer_offset_does_not_recompile_at_every_step():
    counter = CompileCounterWithBackend("aot_eager")
    run, x = compiled(bt.quantize, counter), randn(4, 64)
    for offset in range(2, 7):
        options = {"rounding": "stochastic", "seed": offset + 5, "offset": offset}
        assert_same(run(x, "mxfp4", **options), spec.quantize(host(x), "mxfp4", **options))
    assert counter.frame_count == 2


@pytest.mark.parametrize("name", ["quantize", "quantize_grouped"])
def test_out_is_kept_while_noop_is_set(name, device):
    old, new = (randn(2, 16, 64, seed=seed, device=device.name) for seed in (1, 2))
    function = getattr(bt, name)
    out = function(old, "nvfp4", direction=PAIR)
    refresh = compiled(lambda x, skip: function(x, "nvfp4", direction=PAIR, noop=skip, out=out))
    for skip, x in ((True, old), (False, new)):
        refresh(new, torch.tensor(skip, device=device.name))
        assert_same(out, getattr(spec, name)(host(x), "nvfp4", direction=PAIR))


@pytest.mark.parametrize("compiles", [False, True])
def test_fake_quantize_is_exact_forwards_and_the_identity_backwards(compiles, device):
    x = randn(64, 48, device=device.name).t().requires_grad_()
    gradient = randn(48, 64, seed=1, device=device.name)
    options = {"direction": "col", "hadamard": "col", "amax": np.float32(3)}  # which saturates
    run = compiled(bt.fake_quantize) if compiles else bt.fake_quantize
    y = run(x, "nvfp4", **put(options, device))
    y.backward(gradient)
    assert_same(y, spec.dequantize(spec.quantize(host(x), "nvfp4", **options), "bfloat16"))
    assert_same(x.grad, gradient)


@pytest.mark.parametrize("compiles", [False, True])
def test_no_gradient_reaches_the_importance(compiles):
    x, importance = randn(8, 64).requires_grad_(), torch.tensor(weights(64), requires_grad=True)
    run = compiled(bt.fake_quantize) if compiles else bt.fake_quantize
    y = run(x, "nvfp4:search", importance=importance)
    y.sum().backward()
    want = spec.quantize(host(x), "nvfp4:search", importance=weights(64))
    assert_same(y, spec.dequantize(want, "bfloat16"))
    assert importance.grad is None and bool((x.grad == 1).all())


def test_torch_func_takes_fake_quantize():
    x, weights = randn(3, 8, 64), randn(8, 64, seed=1)
    want = [spec.dequantize(spec.quantize(matrix, "nvfp4"), "bfloat16") for matrix in host(x)]

    def loss(x):
        y = bt.fake_quantize(x, "nvfp4")
        return (y * weights).sum(), y

    gradient = torch.func.grad(loss, has_aux=True)
    assert_same(gradient(x[0]), (weights, want[0]))
    assert_same(torch.func.vmap(gradient)(x), (weights.expand(x.shape), np.stack(want)))


def test_a_composed_recipe_can_be_compiled():
    x = randn(8, 64)
    got = compiled(lambda x: bt.dequantize(bt.quantize(x, COMPOSED)))(x)
    assert_same(got, spec.dequantize(spec.quantize(host(x), COMPOSED)))


def test_an_exported_program_can_be_saved_with_a_composed_recipe():
    class Model(torch.nn.Module):
        def forward(self, x):
            return bt.dequantize(bt.quantize(x, COMPOSED))

    saved, x = io.BytesIO(), randn(9, 64)
    shapes = {"x": {0: torch.export.Dim.DYNAMIC}}
    torch.export.save(torch.export.export(Model(), (randn(4, 64),), dynamic_shapes=shapes), saved)
    saved.seek(0)
    want = spec.dequantize(spec.quantize(host(x), COMPOSED))
    assert_same(torch.export.load(saved).module()(x), want)


def test_a_cuda_graph_reads_new_values_sizes_and_offsets(gpu):
    inputs = step_inputs(256, 512, gpu)
    step(bt, *inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(bt, *inputs)
    for count in (1, 77):
        inputs[0].copy_(randn(256, 512, seed=count) * count)
        inputs[1].copy_(torch.tensor([count, 100, 0]))
        inputs[2].fill_(count)
        graph.replay()
        assert_same(results, step(spec, *host(inputs)))


def test_inductor_captures_the_operators_in_a_cuda_graph(gpu):
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    run = compiled(step, "inductor", mode="reduce-overhead")
    x, sizes, offset = step_inputs(256, 512, gpu)
    for count in range(4):  # a warm-up, the capture, and replays
        inputs = (x * (count + 1), sizes + count, offset + count)
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(run(bt, *inputs), step(spec, *host(inputs)))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: bt.quantize(host(x), "nvfp4"), "x is a ndarray; expected a torch.Tensor"),
        (lambda x: bt.quantize(x.double(), "nvfp4"), "x's dtype is float64"),
        (lambda x: bt.quantize(x, "nvpf4"), "did you mean 'nvfp4'"),
        (lambda x: bt.quantize(x, "nvfp4", seed=-1), "seed is -1"),
        (lambda x: bt.quantize(x, "nvfp4", amax=-1.0), "amax is -1.0"),
        (lambda x: bt.quantize(x, "nvfp4", amax="1"), "amax is '1'"),
        (lambda x: bt.quantize(x, "nvfp4", origin=3), "origin is 3"),
        (lambda x: bt.quantize(x, "nvfp4", member=1.5), "member is 1.5"),
        (lambda x: bt.quantize(x, "mxfp4", amax=1.0), "has no tensor scale"),
        (lambda x: bt.quantize(x, "mxfp4", importance=x[0].abs()), "mxfp4 does not search"),
        (lambda x: bt.quantize(x, "mxfp4:search", importance=2.0), "importance is 2.0; expected"),
        (lambda x: bt.quantize(x, "mxfp4:search", importance=[1, 2]), r"expected \(32,\)"),
        (lambda x: bt.quantize(x, "mxfp4:search", importance=[-1] * 32), r"importance\[0\] is -1"),
        (lambda x: bt.quantize(x, "nvfp4_per_row", amax=1.0), "finds each line's amax itself"),
        (lambda x: bt.quantize(x, "mxfp8", out=bt.quantize(x, "mxint8")), "out is Quantized"),
        (lambda x: bt.fake_quantize(x, "mxfp8", direction=PAIR), "takes only one"),
        (lambda x: bt.quantize_grouped(x, "mxfp8", group_rows=[3, 3]), "need 6 rows; x has 4"),
        (lambda x: bt.dequantize(bt.quantize(x, "mxfp8"), torch.int8), "dtype is int8"),
        (lambda x: bt.dequantize(spec.quantize(host(x), "mxfp8")), "q.data is a ndarray"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(randn(4, 32))


def test_torch_is_optional():
    script = (
        "import sys, blockquant; assert 'torch' not in sys.modules; "
        "sys.modules['torch'] = None; import blockquant.torch"
    )
    last_line = run_python("-c", script).stderr.splitlines()[-1]
    assert last_line.endswith("needs PyTorch: pip install 'blockquant[torch]'")
