"""The selftest's cases, which the other files and the GPU's sanitizer share, leave nothing out."""

import inspect

import pytest

import blockquant as bq
from blockquant.selftest import CASES
from blockquant.selftest.cases import is_declined
from support import devices
from support.calls import HOST, Call, X

OPS_WITH_PLANS = ["transpose", "transpose_fused", "quantize_fused", "matmul"]


def test_every_op_has_a_template():
    assert {kernel.op for kernel in bq.kernels()} <= CASES.keys()
    for op, op_cases in CASES.items():
        assert {template(X).op for template in op_cases.templates.values()} == {op}


def test_every_function_that_runs_a_kernel_has_a_template():
    functions = {name: f for name, f in vars(bq).items() if inspect.isfunction(f)}
    threaded = {
        name for name, f in functions.items() if "threads" in inspect.signature(f).parameters
    }
    called = {template(X).function for op in CASES.values() for template in op.templates.values()}
    assert called - {"unprepack"} == threaded - {"set_threads"}


@pytest.mark.parametrize("kernel", bq.kernels(), ids=lambda kernel: kernel.name)
def test_each_kernel_runs_here_or_says_why_not(kernel):
    if not kernel.runnable:
        with pytest.raises(bq.UnsupportedError, match=kernel.name), bq.use_kernel(kernel):
            pass
        pytest.skip(f"{kernel.backend} kernels were not tested: {kernel.reason}")
    device = HOST if kernel.backend == "cpu" else devices.gpu_or_skip()
    for call in map(Call.of, CASES[kernel.op].cases()):
        try:
            with bq.use_kernel(kernel):
                result = call(call.placed(device.put))
        except bq.UnsupportedError as error:
            assert is_declined(error, kernel, None)
        else:
            assert bq.last_kernel() == kernel.name
            return call.check(device, result, kernel.name)
    pytest.fail("it takes none of its op's cases")


@pytest.mark.parametrize("op", OPS_WITH_PLANS)
def test_an_h100_takes_the_cases_plans(op):
    """A plan that a card declines is passed over, so a mistaken one would test nothing."""
    wanted, taken = set(), set()
    for case in CASES[op].cases():
        arguments, options = case.inputs
        for plan in case.plans:
            wanted.add(plan)
            try:
                bq.plan_for(getattr(bq, op), *arguments, card=bq.Card.H100, plan=plan, **options)
                taken.add(plan)
            except ValueError as error:
                assert op == "matmul" and "shared memory" in str(error), f"{case}, {plan}"
    assert wanted and taken == wanted
