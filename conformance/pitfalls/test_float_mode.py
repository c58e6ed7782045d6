"""A caller that flushes subnormals to zero, or does not round to nearest."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant.checkpoints import convert
from blockquant_spec._support import float_mode
from support import cases, models
from support.calls import HOST, Call, each_backends_call
from support.devices import assert_same_bits
from support.float_modes import LIBM, MODES, WORD, in_mode
from support.paths import checkout_environment

each_mode = pytest.mark.parametrize("mode", MODES)


def values(scale):
    """Enough for a call to use the library's own threads."""
    return (cases.random_values((288, 512), cases.FLOAT32, 0) * np.float32(scale)).astype("f4")


ORDINARY, TINY = values(1), values(1e-41)


def check_in_each_mode(device, call):
    inputs, _ = call.placed(device.put), call.expected
    for mode in MODES:

        def run(mode=mode, **more):
            with in_mode(mode):
                return call(**more)

        call.check(HOST, run(library=spec), f"the spec, {mode}")
        for kernel, result in call.each_kernel(device, partial(run, inputs=inputs, threads=3)):
            call.check(device, result, f"{kernel.name}, {mode}")


@each_backends_call
def test_every_operation(device, make):
    for x in (ORDINARY, TINY):
        check_in_each_mode(device, make(x))


def with_numbers(x, number):
    """Calls in which the bindings turn a number into a float32."""
    codes, q = np.ones((1, 8), np.uint8), spec.quantize(x, "nvfp4")
    q.tensor_scale = number
    return [
        Call("quantize", x, "nvfp4", amax=number),
        Call("quantize_grouped", x, "nvfp4", group_rows=[1, 2], amax=number),
        Call("quantize_grouped", x, "nvfp4", group_rows=[1, 2], amax=[number, number]),
        Call("quantize_fused", lambda x, k: x + k, (x, number), "nvfp4", amax=number),
        Call("transpose_fused", lambda x, k: x + k, (x, number)),
        Call("transpose_fused", lambda x: bq.ops.gelu(x + number), (x,)),
        Call("dequantize", q),
        Call("pack", x, (5, 5), padding=number),
        Call("pack_int4", codes, [[number]], number),
    ]


@pytest.mark.parametrize("number", [0.1, 0.7, 1e-39, np.float32(1e-39)], ids=repr)
def test_numbers_among_the_arguments(number):
    for call in with_numbers((ORDINARY if number > 0.01 else TINY)[:4, :32].copy(), number):
        check_in_each_mode(HOST, call)


@each_mode
def test_the_rest_of_the_spec(mode):
    x, tiny = ORDINARY[:16, :64], TINY[:16, :64]
    q, tiny_q = spec.quantize(x, "nvfp4"), spec.quantize(tiny, "mxfp8")
    wrong = spec.scaled_matmul(q, tiny_q) * 2

    def results():
        product = spec.scaled_matmul(q, tiny_q)
        foreign = spec.Quantized("nvfp4", x.shape, q.data, q.scales, 1.1e-39)
        return [
            spec.evaluate(lambda a, b: bq.ops.exp(a) * b, (x, tiny)),
            spec.E4M3.encode(x),
            spec.scaled_matmul(q, q),
            product,
            product.bound,
            product.admits(wrong),
            foreign.tensor_scale,
            np.array(spec.explain(x, q.data, q.scales, "nvfp4", q.tensor_scale).matches),
            np.array(spec.explain(tiny, tiny_q.data, tiny_q.scales, "mxfp8").matches),
        ]

    with in_mode(mode):
        got = results()
    for index, pair in enumerate(zip(got, results(), strict=True)):
        assert_same_bits(*pair, f"result {index}")


def test_a_function_under_check_runs_in_its_callers_mode():
    modes = set()

    def quantize(x):
        modes.add(float_mode.is_default())
        return bq.quantize(x, "mxfp8")

    with in_mode("ftz"):
        report = spec.check(quantize, "mxfp8", dtypes=["bfloat16"])
    assert (report.matches, report.is_complete, modes) == (True, True, {False})


@each_mode
def test_checkpoints(tmp_path, mode):
    source = models.save(tmp_path / "source", {"a.weight": ORDINARY, "b.weight": TINY}, None, 1)

    def converted(name):
        convert(source, tmp_path / f"{name}-nvfp4")
        convert(tmp_path / f"{name}-nvfp4", tmp_path / name, to="modelopt")
        return models.described(models.load(tmp_path / name))

    with in_mode(mode):
        got = converted("odd")
    assert got == converted("usual")


def test_torch_operators_under_set_flush_denormal():
    torch = pytest.importorskip("torch")
    import blockquant.torch as operators

    x, amaxes = torch.from_numpy(TINY), (1e-39, np.float32(1e-39), torch.tensor(1e-39))
    q = spec.quantize(TINY, "nvfp4", amax=1e-39)

    def add_tiny(x, k):
        return x + k + 3e-39

    assert torch.set_flush_denormal(True)
    try:
        results = [operators.quantize(x, "nvfp4", amax=amax) for amax in amaxes]
        decoded = operators.fake_quantize(x, "mxfp8")
        sums = [operators.transpose_fused(add_tiny, (x, amax)) for amax in amaxes]
    finally:
        torch.set_flush_denormal(False)
    for result in results:
        assert_same_bits(result.data, q.data, "data")
        assert_same_bits(result.tensor_scale, q.tensor_scale, "tensor_scale")
    assert_same_bits(decoded, spec.dequantize(spec.quantize(TINY, "mxfp8")), "values")
    for result in sums:
        assert_same_bits(result, spec.transpose_fused(add_tiny, (TINY, 1e-39)), "sums")


def test_the_specs_constants_do_not_depend_on_the_mode_at_import():
    program = f"""
import ctypes, hashlib, sys, numpy as np
x = np.arange(1 << 15, dtype="u4").reshape(-1, 32) << np.arange(1024, dtype="u4")[:, None] % 16
libm, words = ctypes.CDLL({LIBM._name!r}), (ctypes.c_uint32 * 8)()
libm.fegetenv(words)
words[{WORD}] |= int(sys.argv[1])
libm.fesetenv(words)
import blockquant_spec as spec
results = [spec.dequantize(spec.quantize(x.view("f4"), name)) for name in spec.RECIPES]
results.append(spec.evaluate(spec.ops.dgelu, x.view("f4")))
results.append(np.float32(spec._support.floats.LEAST_SUBNORMAL))
print(hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest())
"""
    usual, odd = (
        subprocess.check_output(
            [sys.executable, "-c", program, str(bits)], env=checkout_environment()
        )
        for bits in (0, MODES["ftz"] | MODES["up"])
    )
    assert odd == usual


def test_where_the_mode_cannot_be_changed_the_spec_refuses(monkeypatch):
    monkeypatch.setattr(float_mode, "_libm", lambda: None)
    with in_mode("ftz"), pytest.raises(RuntimeError, match="flushes subnormals to zero"):
        spec.quantize(TINY, "mxfp8")
