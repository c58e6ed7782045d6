"""Work on the wrong stream or device, and CUDA state that a new thread does not have."""

import contextvars
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant.selftest.cases import with_each_array
from support import cases, devices
from support.calls import CALLS, X, arrays_in, each_gpu_call
from support.devices import captured
from support.harness import assert_same_result, each_kernel
from support.paths import ROOT, checkout_environment

TALL = cases.random_values((256, 384), cases.BFLOAT16, 0)


def copy_arrays(targets, sources):
    pairs = zip(arrays_in(targets).values(), arrays_in(sources).values(), strict=True)
    for target, source in pairs:
        target.copy_(source)


@each_gpu_call
@pytest.mark.parametrize("is_current", [True, False], ids=["current", "given"])
def test_every_launch_waits_for_a_slow_producer(gpu, make, is_current):
    torch, call = gpu.torch, make(X)
    stream, values = torch.cuda.Stream(), call.placed(gpu.put)

    def run(**plan):
        inputs = with_each_array(values, torch.zeros_like)
        call(inputs, **plan)  # Loading a kernel may synchronize.
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(30_000_000)
            copy_arrays(inputs, values)
        with torch.cuda.stream(stream if is_current else None):
            return call(inputs, stream=None if is_current else stream, **plan), inputs

    for kernel, (result, _) in call.each_kernel(gpu, run):
        with torch.cuda.stream(stream):
            call.check(gpu, result, kernel.name)


@each_gpu_call
def test_every_launch_is_captured(gpu, make):
    """The graph is captured on zeros, group sizes included, and replayed on the real inputs."""
    torch, call = gpu.torch, make(X)
    values = call.placed(gpu.put)

    def run(**plan):
        inputs = with_each_array(values, torch.zeros_like)
        graph, result = captured(torch, partial(call, inputs, **plan))
        copy_arrays(inputs, values)
        graph.replay()
        torch.cuda.synchronize()
        return result

    for kernel, result in call.each_kernel(gpu, run):
        call.check(gpu, result, kernel.name)


@pytest.mark.parametrize("how", ["current", "object", "handle"])
def test_work_is_ordered_on_the_callers_stream(gpu, how):
    torch = gpu.torch
    source, x, stream = gpu.put(TALL), gpu.put(np.zeros_like(TALL)), torch.cuda.Stream()
    options = {
        "current": {},
        "object": {"stream": stream},
        "handle": {"stream": stream.cuda_stream},
    }[how]
    out = bq.quantize(x, "nvfp4")
    for _ in range(2):
        bq.quantize(x, "nvfp4", out=out, **options)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        x.copy_(source)
    with torch.cuda.stream(stream if how == "current" else None):
        results = [bq.quantize(x, "nvfp4", **options), bq.quantize(x, "nvfp4", out=out, **options)]
    assert not stream.query(), "a call waited for the device"
    with torch.cuda.stream(stream):
        for q in results:
            assert_same_result(gpu, q, spec.quantize(TALL, "nvfp4"))


def test_a_replayed_graph_takes_new_group_sizes(gpu):
    x, sizes = gpu.put(TALL), gpu.put(np.array([64, 64, 64, 64], np.int32))
    options = {"direction": ("row", "transpose"), "scale_layout": "128x4"}

    def call():
        return captured(
            gpu.torch, lambda: bq.quantize_grouped(x, "nvfp4", group_rows=sizes, **options)
        )

    for _, (graph, results) in each_kernel(gpu, "quantize", call):
        for rows in (
            [0, 200, 3, 17],
            [256, 0, 0, 0],
            [300, 0, 0, 0],
            [0, 0, 0, 0],
            [1, 129, 0, 33],
        ):
            sizes.copy_(gpu.put(np.array(rows, np.int32)))
            graph.replay()
            assert int(results[0].status) == (2 if sum(rows) > len(TALL) else 0)
            if sum(rows) <= len(TALL):
                wanted = spec.quantize_grouped(TALL, "nvfp4", group_rows=rows, **options)
                for got, want in zip(results, wanted, strict=True):
                    for pair in zip(got, want, strict=True):
                        assert_same_result(gpu, *pair)


def call_from_new_threads():
    """Each kernel's first call in this process is some thread's first CUDA call."""
    gpu = devices.gpu_or_skip()
    for make in CALLS["cuda"].values():
        call = make(cases.random_values((64, 128), cases.BFLOAT16, 0))
        inputs = call.placed(gpu.put)

        def run(call=call, inputs=inputs, **plan):
            out = with_each_array(call.expected, lambda array: gpu.put(np.ones_like(array)))
            first = partial(call, inputs, **plan, **{"out": out} if call.takes_out else {})
            with ThreadPoolExecutor(1) as thread:
                forced = contextvars.copy_context()
                return thread.submit(forced.run, first).result(), call(inputs, **plan)

        for kernel, results in call.each_kernel(gpu, run):
            for result in results:
                call.check(gpu, result, kernel.name)


def test_a_new_thread_in_a_new_process(gpu):
    program = f"import {__name__} as tests; tests.call_from_new_threads()"
    environment, folder = checkout_environment(), ROOT / "conformance"
    subprocess.run([sys.executable, "-c", program], check=True, env=environment, cwd=folder)


@each_gpu_call
def test_arrays_on_a_device_that_is_not_current(gpu, make):
    cuda = gpu.torch.cuda
    if cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    call = make(cases.random_values((128, 128), cases.BFLOAT16, 0))
    with cuda.device(1):
        inputs = call.placed(gpu.put)
    with cuda.device(0):
        for kernel, result in call.each_kernel(gpu, partial(call, inputs)):
            assert cuda.current_device() == 0
            devices_used = {str(array.device) for array in arrays_in(result).values()}
            assert (devices_used or {result.device}) == {"cuda:1"}
            call.check(gpu, result, kernel.name)
        if call.takes_out:
            with pytest.raises(ValueError, match="is on cuda:0; expected cuda:1"):
                call(inputs, out=with_each_array(call.expected, gpu.put))


@pytest.mark.parametrize(
    "name", [name for name, make in CALLS["cuda"].items() if make(X).takes_out]
)
def test_outputs_on_the_host_are_refused(gpu, name):
    call = CALLS["cuda"][name](X)
    with pytest.raises(ValueError, match="is on the CPU; expected cuda:0"):
        call(call.placed(gpu.put), out=call.expected)
