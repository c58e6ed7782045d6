"""The selftest's templates, which make a call from any matrix, and the check on every kernel."""

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant.selftest import CASES
from blockquant.selftest.cases import Case, with_each_array
from support import cases
from support.devices import Guarded, Host, assert_same_bits
from support.harness import each_kernel

HOST = Host()
X = cases.random_values((144, 160), cases.BFLOAT16, 0)
RECORDS = (spec.Quantized, spec.Grouped, spec.Int4Weights)


def arrays_in(value, name="result"):
    """Each array of arguments or of a result, by name."""
    if isinstance(value, RECORDS):
        value = vars(value)
    elif type(value) is tuple:
        value = dict(enumerate(value))
    if isinstance(value, dict):
        parts = (arrays_in(item, f"{name}.{key}") for key, item in value.items())
        return {key: array for part in parts for key, array in part.items()}
    return {name: value} if hasattr(value, "__dlpack__") else {}


class Call(Case):
    """A case, with the checks that need the suite's devices and guards."""

    @classmethod
    def of(cls, case):
        call = cls.__new__(cls)
        vars(call).update(vars(case))
        return call

    def each_kernel(self, device, run):
        """As the harness's, with this call's plans."""
        return each_kernel(device, self.op, run, self.plans)

    def check(self, device, result, what=""):
        """A group's spare capacity is not compared."""
        if isinstance(result, bq.PackedWeights):
            result = result.unpack()
        got, wanted = arrays_in(result), arrays_in(self.expected_like(result))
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

        def run(**plan):
            guards = []

            def guarded(array):
                placement = output(array) if output else {}
                guards.append(Guarded(device, array.shape, array.dtype, **placement))
                return guards[-1].array

            out = {"out": with_each_array(self.expected, guarded)} if self.takes_out else {}
            return self(inputs, **out, **more, **plan), guards

        for kernel, (result, guards) in self.each_kernel(device, run):
            self.check(device, result, kernel.name)
            for guard in guards:
                guard.read()


def _templates_for(backend):
    """If the library was built without this backend, all of them, to be skipped with a reason."""
    ops = {kernel.op for kernel in bq.kernels() if kernel.backend == backend} or CASES
    return {
        name: lambda x, template=template: Call.of(template(x))
        for op, op_cases in CASES.items()
        for name, template in op_cases.templates.items()
        if op in ops
    }


CALLS = {backend: _templates_for(backend) for backend in ("cpu", "cuda")}

each_call = pytest.mark.parametrize("make", CALLS["cpu"].values(), ids=CALLS["cpu"])
each_gpu_call = pytest.mark.parametrize("make", CALLS["cuda"].values(), ids=CALLS["cuda"])
each_backends_call = pytest.mark.parametrize(
    ("device", "make"),
    [
        pytest.param(backend, make, id=f"{backend}-{name}", marks=marks)
        for backend, marks in [("cpu", ()), ("cuda", pytest.mark.gpu)]
        for name, make in CALLS[backend].items()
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
    if cases.has_fake_quantize_kernel(q.recipe):
        results_everywhere(device, Call("fake_quantize", x, recipe, **options))
    return q


def decoded(device, q):
    return results_everywhere(device, Call("dequantize", q))
