"""One call for each operation, made from any matrix, and ways to run it on every kernel."""

import copy
import dataclasses
from functools import cached_property

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant import ops
from support import cases
from support.devices import Guarded, Host, assert_same_bits
from support.harness import each_kernel

HOST = Host()
X = cases.random_values((144, 160), cases.BFLOAT16, 0)
RECORDS = (spec.Quantized, spec.Grouped, spec.Int4Weights)

# The functions that another op's kernels serve.
OPS = {"quantize_grouped": "quantize", "pack_int4": "pack", "unpack_int4": "unpack"}
WITHOUT_OUT = ("quantize_int4", "pack_int4", "unpack_int4")


def with_each_array(value, change):
    """A copy of arguments or of a result. An array that stands twice is changed once."""
    changed = {}

    def visit(value):
        if isinstance(value, dict):
            return {key: visit(each) for key, each in value.items()}
        if type(value) is tuple:
            return tuple(map(visit, value))
        if isinstance(value, spec.Quantized):
            twin = copy.copy(value)
            vars(twin).update(visit(vars(value)))
            return twin
        if isinstance(value, RECORDS):
            return dataclasses.replace(value, **visit(vars(value)))
        if not hasattr(value, "__dlpack__"):
            return value
        if id(value) not in changed:
            changed[id(value)] = change(value)
        return changed[id(value)]

    return visit(value)


def arrays_in(value, name="result"):
    """Each array of arguments or of a result, by name."""
    if isinstance(value, RECORDS):
        value = vars(value)
    elif type(value) is tuple:
        value = dict(enumerate(value))
    if isinstance(value, dict):
        parts = (arrays_in(each, f"{name}.{key}") for key, each in value.items())
        return {key: array for part in parts for key, array in part.items()}
    return {name: value} if hasattr(value, "__dlpack__") else {}


class Call:
    """A call that both `blockquant` and `blockquant_spec` take."""

    def __init__(self, function, *arguments, **options):
        self.function, self.inputs = function, (arguments, options)
        self.op = OPS.get(function, function)
        self.takes_out = function not in WITHOUT_OUT

    def __call__(self, inputs=None, library=bq, **more):
        arguments, options = inputs or self.inputs
        return getattr(library, self.function)(*arguments, **options, **more)

    @cached_property
    def expected(self):
        return self(library=spec)

    def placed(self, place):
        return with_each_array(self.inputs, place)

    def check(self, device, result, what=""):
        """A group's spare capacity is not compared."""
        got, wanted = arrays_in(result), arrays_in(self.expected)
        assert got.keys() == wanted.keys()
        used = {}
        if isinstance(self.expected, spec.Grouped):
            used["result.data"] = slice(self.expected.data_offsets[-1])
            used["result.scales"] = slice(self.expected.scale_offsets[-1])
        for name, want in wanted.items():
            part = used.get(name, ...)
            assert_same_bits(device.get(got[name])[part], want[part], f"{what} {name}")

    def check_each_kernel(self, device, place=None, output=None, **more):
        """Outputs start as poison between guards. `output(array)` gives each one's placement."""
        inputs = self.placed(place or device.put)

        def run():
            guards = []

            def guarded(array):
                placement = output(array) if output else {}
                guards.append(Guarded(device, array.shape, array.dtype, **placement))
                return guards[-1].array

            out = {"out": with_each_array(self.expected, guarded)} if self.takes_out else {}
            return self(inputs, **out, **more), guards

        for kernel, (result, guards) in each_kernel(device, self.op, run):
            self.check(device, result, kernel.name)
            for each in guards:
                each.read()


def _sizes(x):
    return np.array([len(x) // 3, 0, len(x) - len(x) // 3], np.int32)


def _row(x):
    return x[0].copy() if len(x) else np.ones(x.shape[1], x.dtype)


def _integers(x, dtype):
    """Some of the bits of each element."""
    bits = np.array(x, np.float32).view(np.uint32)
    return (bits >> 14 ^ bits >> 16).astype(dtype)


def _weights(x):
    return spec.quantize_int4(x, group_size=32)


def _mmt4d(x):
    m0, n0, k0 = bq.mmt4d_tile("s16u4", len(x))
    lhs = spec.pack(_integers(x, np.int16), (m0, k0))
    rhs = spec.pack((_integers(x[:40], np.uint8) & 15).view("uint4"), (n0, k0))
    acc = np.arange(len(lhs) * len(rhs) * m0 * n0, dtype=np.int32)
    return Call("mmt4d", lhs, rhs, "s16u4", acc=acc.reshape(len(lhs), len(rhs), m0, n0))


def bias_relu(x, bias):
    return ops.relu(x + bias)


ON_EVERY_BACKEND = {
    "quantize": lambda x: Call("quantize", x, "nvfp4", scale_layout="128x4"),
    "quantize columns": lambda x: Call("quantize", x, "mxfp8", direction="col"),
    "quantize a pair": lambda x: Call(
        "quantize", x, "mxfp6_e2m3", direction=("row", "transpose"), rounding="stochastic"
    ),
    "quantize_grouped": lambda x: Call(
        "quantize_grouped", x, "nvfp4", group_rows=_sizes(x), direction="transpose"
    ),
    "dequantize": lambda x: Call("dequantize", spec.quantize(x, "nvfp4"), "bfloat16"),
    "dequantize a group": lambda x: Call(
        "dequantize", spec.quantize_grouped(x, "fp8_1x128", group_rows=_sizes(x), direction="col")
    ),
    "amax": lambda x: Call("amax", x),
    "convert_scales": lambda x: Call("convert_scales", spec.quantize(x, "mxfp8"), "128x4"),
    "transpose": lambda x: Call("transpose", x),
    "transpose_fused": lambda x: Call("transpose_fused", bias_relu, (x, _row(x))),
    "quantize_fused": lambda x: Call("quantize_fused", bias_relu, (x, _row(x)), "nvfp4"),
    "quantize_fused a group": lambda x: Call(
        *("quantize_fused", bias_relu, (x, _row(x)), "mxfp8"),
        group_rows=_sizes(x),
        dbias=True,
        unquantized=True,
    ),
}
ON_THE_CPU = {
    "pack": lambda x: Call("pack", x, (8, 6), padding=0.1),
    "unpack": lambda x: Call("unpack", spec.pack(x, (8, 6)), x.shape),
    "mmt4d": _mmt4d,
    "quantize_int4": lambda x: Call("quantize_int4", x, group_size=32),
    "pack_int4": lambda x: Call("pack_int4", *spec.unpack_int4(_weights(x)), group_size=32),
    "unpack_int4": lambda x: Call("unpack_int4", _weights(x)),
    "dequantize_int4": lambda x: Call("dequantize_int4", _weights(x)),
    "matmul_int4": lambda x: Call("matmul_int4", x, _weights(x[:40])),
}
CALLS = ON_EVERY_BACKEND | ON_THE_CPU

each_call = pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
each_gpu_call = pytest.mark.parametrize("make", ON_EVERY_BACKEND.values(), ids=ON_EVERY_BACKEND)
each_backends_call = pytest.mark.parametrize(
    ("device", "make"),
    [pytest.param("cpu", make, id=f"cpu-{name}") for name, make in CALLS.items()]
    + [
        pytest.param("cuda", make, id=f"cuda-{name}", marks=pytest.mark.gpu)
        for name, make in ON_EVERY_BACKEND.items()
    ],
    indirect=["device"],
)


def results_everywhere(device, call):
    """The spec's result, once every kernel is seen to give it too."""
    call.check_each_kernel(device)
    return call.expected


def unchanged(x):
    return x * 1.0


def quantized_every_way(device, x, recipe, **options):
    """x's rows quantized by the spec, once every operation and kernel is seen to agree."""
    q = results_everywhere(device, Call("quantize", x, recipe, **options))
    turned = Call("quantize", x.T.copy(), recipe, direction="transpose", **options)
    others = [
        results_everywhere(device, turned),
        results_everywhere(device, Call("quantize_grouped", x[np.newaxis], recipe, **options))[0],
        results_everywhere(device, Call("quantize_fused", unchanged, (x,), recipe, **options)),
    ]
    for other in others:
        for name, array in arrays_in(q).items():
            assert_same_bits(arrays_in(other)[name], array, name)
    return q


def decoded(device, q):
    return results_everywhere(device, Call("dequantize", q))
