"""The table of calls, which the other files run over, leaves nothing out."""

import inspect

import blockquant as bq
from support.calls import CALLS, ON_EVERY_BACKEND, X


def parameters(function):
    return inspect.signature(function).parameters


def test_every_op_of_every_backend_has_a_call():
    on_gpus = {make(X).op for make in ON_EVERY_BACKEND.values()}
    assert {make(X).op for make in CALLS.values()} == {kernel.op for kernel in bq.kernels()}
    assert {kernel.op for kernel in bq.kernels() if kernel.backend != "cpu"} <= on_gpus


def test_every_function_that_runs_a_kernel_has_a_call():
    functions = {name: f for name, f in vars(bq).items() if inspect.isfunction(f)}
    threaded = {name for name, f in functions.items() if "threads" in parameters(f)}
    assert {make(X).function for make in CALLS.values()} == threaded - {"set_threads"}
